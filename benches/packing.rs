//! `run --pack` against no packing, on this machine. Run it as root with nothing else going on:
//!
//!     cargo bench --bench packing [-- light full widen overhead]

#![allow(clippy::print_stdout, clippy::print_stderr, clippy::unwrap_used)]

#[allow(dead_code, unused_imports, unused_macros)]
#[path = "../tests/integration/support/mod.rs"]
mod support;

use std::process::{Child, Stdio};
use std::thread::sleep;
use std::time::{Duration, Instant};

use rustix::process::Signal;
use serde_json::Value;
use statrs::distribution::{ContinuousCDF, StudentsT};
use statrs::statistics::{Data, Median, Statistics};

use support::background::Background;
use support::cgroup::{TestCgroup, unique};
use support::daemon::Killed;
use support::guest::{Guest, command_in, kernel_has_kvm};
use support::packing::{NEEDS, can_pack, mask, packed, thread_named};
use support::program::{OVERBOOK, overbook};

fn search(cgroup: &TestCgroup, args: &str) -> Child {
    let mut command = command_in(&[cgroup.dir()], OVERBOOK);
    command.args(["load", "search", "--json"]).args(args.split(' '));
    command.stdout(Stdio::piped()).spawn().unwrap()
}

fn outcome(search: Child) -> Value {
    serde_json::from_slice(&search.wait_with_output().unwrap().stdout).unwrap()
}

/// Each round runs every arm, in a random order. The first arm is the one without packing.
fn interleaved(arms: usize, rounds: usize, mut run: impl FnMut(usize) -> Value) -> Vec<Vec<Value>> {
    let mut random = fastrand::Rng::with_seed(1);
    let (mut order, mut results) = (Vec::from_iter(0..arms), vec![Vec::new(); arms]);
    for _ in 0..rounds {
        random.shuffle(&mut order);
        order.iter().for_each(|&arm| results[arm].push(run(arm)));
    }
    results
}

fn column(arm: &[Value], pointer: &str) -> Vec<f64> {
    arm.iter().map(|run| run.pointer(pointer).and_then(Value::as_f64).unwrap()).collect()
}

fn print_row(title: &str, values: impl Iterator<Item = f64>) {
    let values: String = values.map(|value| format!("{value:>12.2}")).collect();
    println!("  {title:<28}{values}");
}

fn print_medians(arms: &[Vec<Value>], title: &str, pointer: &str) {
    print_row(title, arms.iter().map(|arm| Data::new(column(arm, pointer)).median()));
}

/// Each packed arm's mean change over the rounds, with its 95% interval.
fn print_throughput(arms: &[Vec<Value>]) {
    print_medians(arms, "records/s", "/records_per_second");
    let without = column(&arms[0], "/records_per_second");
    for with in arms[1..].iter().map(|arm| column(arm, "/records_per_second")) {
        let changes: Vec<_> =
            without.iter().zip(with).map(|(a, b)| 100.0 * (b / a - 1.0)).collect();
        let rounds = changes.len() as f64;
        let t = StudentsT::new(0.0, 1.0, rounds - 1.0).unwrap().inverse_cdf(0.975);
        let (mean, margin) = ((&changes).mean(), t * (&changes).std_dev() / rounds.sqrt());
        let (low, high) = (mean - margin, mean + margin);
        println!("  throughput {mean:+.2}% ({low:+.2}% to {high:+.2}%), {rounds} rounds");
    }
}

fn light() {
    println!("light load: two threads, each 20% busy in bursts (unpacked, packed, --slice 0)");
    let cgroups = [(); 3].map(|()| TestCgroup::new());
    let burst = &outcome(search(&cgroups[0], "-t 1 -S 0.1 --duty 20%"))["burst_records"];
    // Keeps a cgroup packed between runs, so that no run includes the packer's first look.
    let keep_packed = |cgroup: &TestCgroup, flags: &[&str]| {
        let resident = Killed(command_in(&[cgroup.dir()], "sleep").arg("1h").spawn().unwrap());
        let mut packer = Background::packer(&[flags, &[&cgroup.target()]].concat());
        packer.wait_for_mask(&[resident.0.id()], &packed());
        (packer, resident)
    };
    let _packers = [keep_packed(&cgroups[1], &[]), keep_packed(&cgroups[2], &["--slice", "0"])];
    let arms = interleaved(3, 12, |arm| {
        let search = search(&cgroups[arm], &format!("-t 2 -S 4 --duty 20% --burst {burst}"));
        let usage = overbook(["stat", "3.8", "1", "--json"]).succeeds().json();
        let mut outcome = outcome(search);
        outcome["awake"] = usage["awake"].clone();
        outcome
    });
    print_throughput(&arms);
    print_row("big cores awake, mean", arms.iter().map(|arm| column(arm, "/awake").mean()));
    print_medians(&arms, "wake-up latency p50, us", "/wakeup_latency_us/p50");
    print_medians(&arms, "wake-up latency p99, us", "/wakeup_latency_us/p99");
    print_medians(&arms, "burst done p50, us", "/burst_latency_us/p50");
    print_medians(&arms, "burst done p99, us", "/burst_latency_us/p99");
}

/// The machine's speed drifts by far more than 1% in a few seconds, so the turns are short. A
/// packer that has seen the full load is stopped and continued, which spares its first look.
fn full() {
    println!("full load: a busy thread for each CPU (unpacked, packed)");
    let cgroup = TestCgroup::new();
    let load = Killed(search(&cgroup, "-S 1h"));
    let mut packer = Background::packer(&[&cgroup.target()]);
    packer.wait_for_log("need every core");
    drop(load);
    let arms = interleaved(2, 200, |arm| {
        let search = search(&cgroup, "-S 0.25");
        packer.signal([Signal::STOP, Signal::CONT][arm]);
        outcome(search)
    });
    packer.signal(Signal::CONT);
    print_throughput(&arms);
}

fn widen() {
    println!("widening: two packed guests go to 100% busy, beside 500 idle vCPUs");
    let (_idle, idle_targets) = idle_guests(125, 4);
    for duty in ["20%", "0%"] {
        widen_from(duty, &idle_targets);
    }
}

/// The guests, and their targets.
fn idle_guests(count: usize, vcpus: usize) -> (Vec<Guest>, Vec<String>) {
    let start = |_| {
        let name = unique("idle");
        let flags = format!("--name {name} --vcpus {vcpus} --memory 2M --fill 1M --duty 0%");
        let flags = if kernel_has_kvm() { flags } else { flags + " --no-kvm" };
        let guest = Guest::start(&flags.split(' ').collect::<Vec<_>>());
        let target = guest.target(&name);
        (guest, target)
    };
    (0..count).map(start).unzip()
}

fn widen_from(duty: &str, idle_targets: &[String]) {
    let names = [unique("widen"), unique("widen")];
    let start = |name: &String| Guest::start(&["--name", name, "--memory", "32M", "--duty", duty]);
    let mut guests = names.each_ref().map(start);
    let vcpus = guests.each_ref().map(|guest| thread_named(guest.pid(), "vcpu0"));
    let own = [0, 1].map(|at| guests[at].target(&names[at]));
    let targets: Vec<&str> = own.iter().chain(idle_targets).map(String::as_str).collect();
    let (narrow, mut random) = (packed(), fastrand::Rng::with_seed(1));
    let trial = |_| {
        let mut packer = Background::packer(&targets);
        packer.wait_for_mask(&vcpus, &narrow);
        // The burst falls anywhere within a tick.
        sleep(Duration::from_millis(random.u64(500..600)));
        if vcpus.iter().any(|tid| mask(*tid) != narrow) {
            println!("  a trial widened before its burst: something else is running");
            return None;
        }
        let burst = Instant::now();
        guests.iter_mut().for_each(|guest| drop(guest.ask("duty 100%")));
        while vcpus.iter().any(|tid| mask(*tid) == narrow) {
            sleep(Duration::from_millis(1));
        }
        let millis = burst.elapsed().as_secs_f64() * 1e3;
        guests.iter_mut().for_each(|guest| drop(guest.ask(&format!("duty {duty}"))));
        Some(millis)
    };
    let times: Vec<f64> = (0..12).filter_map(trial).collect();
    let (least, most) = (Statistics::min(&times), Statistics::max(&times));
    let (trials, median) = (times.len(), Data::new(times).median());
    println!("  from {duty}: median {median:.0} ms, {least:.0} to {most:.0} ms, {trials} trials");
}

fn overhead() {
    println!("the packing thread's CPU time, with idle guests that are packed");
    for (count, vcpus) in [(2, 250), (125, 4), (500, 1)] {
        let (guests, targets) = idle_guests(count, vcpus);
        let mut packer =
            Background::packer(&targets.iter().map(String::as_str).collect::<Vec<_>>());
        let firsts: Vec<u32> = guests.iter().map(|it| thread_named(it.pid(), "vcpu0")).collect();
        packer.wait_for_mask(&firsts, &packed());
        sleep(Duration::from_secs(1));
        let schedstat = format!("/proc/{}/schedstat", thread_named(packer.pid(), "pack"));
        let nanos = || {
            let text = std::fs::read_to_string(&schedstat).unwrap();
            text.split(' ').next().unwrap().parse::<f64>().unwrap()
        };
        let before = nanos();
        // Long enough for two of the slowest periodic checks.
        sleep(Duration::from_secs(45));
        println!("  {count:>3} x {vcpus:>3} vCPUs: {:.2}% of a CPU", (nanos() - before) / 45e7);
    }
}

fn main() {
    assert!(can_pack(), "{NEEDS}");
    if !kernel_has_kvm() {
        println!("this kernel has no KVM: processes and their threads stand in for VMs and vCPUs");
    }
    let asked: Vec<String> = std::env::args().skip(1).filter(|arg| !arg.starts_with('-')).collect();
    let parts: [(&str, fn()); 4] =
        [("light", light), ("full", full), ("widen", widen), ("overhead", overhead)];
    for (name, part) in parts {
        if asked.is_empty() || asked.iter().any(|asked| asked == name) {
            part();
        }
    }
}
