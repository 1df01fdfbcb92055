//! Guests that replay a trace, alone and in the experiment.

use std::fs;
use std::time::Instant;

use overbook_trace::{Role, Trace};
use serde_json::Value;
use tempfile::NamedTempFile;

use crate::microvm::Ram;
use crate::support::guest::{Guest, can_start_guests};
use crate::support::program::{Finished, command, overbook};
use crate::support::{WAIT_TIMEOUT, is_root, require, require_kvm, wait_until};

fn trace_file(pages: u32, seconds: &[Vec<u32>]) -> NamedTempFile {
    let mut words = vec![pages];
    for used in seconds {
        words.push(used.len() as u32);
        words.extend(used);
    }
    let file = NamedTempFile::new().unwrap();
    fs::write(&file, words.into_iter().flat_map(u32::to_le_bytes).collect::<Vec<_>>()).unwrap();
    file
}

fn replayed(speed: &Value) -> usize {
    speed["waits"]["replayed_seconds"].as_u64().unwrap() as usize
}

/// Lets a guest that stands still replay at least this many more seconds, and stops it again.
fn replay(guest: &mut Guest, seconds: usize) -> Value {
    let goal = replayed(&guest.ask("speed")) + seconds;
    guest.ask("duty 100%");
    wait_until("it has replayed", WAIT_TIMEOUT, || replayed(&guest.ask("speed")) >= goal);
    guest.ask("duty 0%");
    guest.ask("speed")
}

#[test]
fn each_page_is_written_as_often_as_the_trace_says() {
    require!(can_start_guests() && is_root(), "needs /dev/kvm and root");
    // The last is more than one burst can hold.
    let seconds = [vec![0, 9, 300], vec![], vec![9, 9999], (500..9500).collect()];
    let file = trace_file(10_000, &seconds);
    let counts = |ram: &Ram| -> Vec<u64> {
        let last_word = |page: Vec<u8>| u64::from_ne_bytes(*page.last_chunk().unwrap());
        ram.pages(10_240).into_iter().map(last_word).collect()
    };
    for kind in ["--pages=4k", "--pages=thp", "--pages=memfd", "--no-kvm"] {
        let path = file.path().to_str().unwrap();
        let mut guest =
            Guest::start(&["--trace", path, "--offset=6s", "--speed-up=20", "--duty=0%", kind]);
        assert_eq!(guest.ready["filled_bytes"], 40 << 20);
        let ram = Ram::of(&guest);
        let mut expected = counts(&ram);
        assert!(!expected.contains(&0), "all of RAM is filled");

        let done = replayed(&replay(&mut guest, 5));
        for page in seconds.iter().cycle().skip(6).take(done).flatten() {
            expected[*page as usize] += 1;
        }
        assert!(counts(&ram) == expected, "{kind}");
        guest.assert_intact();
        ram.overwrite(9, &[0; 4096]);
        assert_eq!(guest.ask("verify")["bad_pages"], 1);
    }
}

#[test]
fn a_generated_guest_follows_its_role_and_seed_at_the_pace_of_its_clock() {
    require!(can_start_guests(), "cannot open /dev/kvm");
    let mut guest =
        Guest::start(&["--role=web", "--seed=7", "--memory=32M", "--speed-up=100", "--duty=0%"]);
    let began = Instant::now();
    let speed = replay(&mut guest, 150);
    assert!(replayed(&speed) as f64 <= 100.0 * began.elapsed().as_secs_f64() + 1.0, "{speed}");
    let trace = Trace::generate(Role::Web, 7, 8192, 3600);
    let uses = trace.seconds().iter().cycle().take(replayed(&speed)).map(Vec::len);
    assert_eq!(speed["hops"], uses.sum::<usize>());
    assert!(guest.ask("map")["message"].as_str().unwrap().contains("no hot set"));
}

#[test]
fn the_waits_of_the_periods_add_up_to_the_whole() {
    let file = trace_file(4096, &[(0..4096).collect(), vec![1]]);
    let options = "load microvm --no-kvm --speed-up 50 --duration 1s --report-every 200ms --json";
    let run = overbook(options.split(' ').chain(["--trace", file.path().to_str().unwrap()]));
    let events: Vec<Value> = run.succeeds().stdout.lines().map(|it| it.parse().unwrap()).collect();
    let [_ready, speeds @ .., _verified] = &events[..] else { panic!("{events:?}") };
    let all = |field| speeds.iter().map(move |speed| speed["waits"][field].as_f64().unwrap());
    let [total, longest] =
        ["total_seconds", "longest_seconds"].map(|it| all(it).next_back().unwrap());
    assert!(speeds.len() > 1 && 0.0 < longest && longest < total, "{speeds:?}");
    assert!((all("period_seconds").sum::<f64>() - total).abs() < 1e-9, "{speeds:?}");
    assert_eq!(all("period_longest_seconds").fold(0.0, f64::max), longest);
}

#[test]
fn a_replay_that_cannot_be_is_refused_with_the_cause() {
    let file = trace_file(10, &[vec![10]]);
    let bad = format!("--trace {}", file.path().display());
    for (args, status, cause) in [
        (&*bad, 1, "second 0 does not list pages below 10"),
        ("--trace /no/such/file", 1, "cannot read the trace /no/such/file"),
        ("--trace file --memory 1G", 2, "--memory"),
        ("--trace file --role web", 2, "--role"),
        ("--role web --hot 10%", 2, "--hot"),
        ("--role mail", 2, "idle, web, db"),
        ("--role web --vcpus 2", 2, "one vCPU"),
        ("--role web --speed-up 0", 2, "1 to 10000"),
        ("--speed-up 2 --duration 1s", 2, "--trace"),
    ] {
        overbook(["load", "microvm"].into_iter().chain(args.split(' '))).exits(status, &[cause]);
    }
}

#[test]
fn the_experiment_measures_each_role_with_and_without_the_daemon() {
    require_kvm!();
    require!(is_root(), "experiments need root");
    let (results, _) = tiny("traces --arm kernel --arm overbook");
    let value = |arm: &str, figure: &str| {
        let run = run_of(&results, arm);
        assert!(run["way"].as_str().unwrap().contains("generated"));
        run["values"][figure].as_f64().unwrap_or_else(|| panic!("no {figure} in {}", run["values"]))
    };
    for role in Role::ALL {
        let alone = |figure| value("kernel", &format!("{role}_{figure}"));
        for figure in ["held_mib", "sixth_minute_mib"] {
            assert!((64.0..80.0).contains(&alone(figure)), "{role} {figure}: {}", alone(figure));
        }
        // The second half is 360 s of the trace.
        let (waited, longest) =
            (alone("waited_percent") / 100.0 * 360.0, alone("longest_wait_seconds"));
        assert!(longest < waited && waited < 360.0 * longest, "{longest} s of {waited}");
    }
    let [alone, managed] = ["kernel", "overbook"].map(|arm| value(arm, "idle_held_mib"));
    assert!(managed < alone - 8.0, "{managed} MiB against {alone}");
    assert!(value("overbook", "swap_out_mib") >= alone - managed);
}

/// The report of an experiment at its smallest, and the directory of its result file, `r`.
fn tiny(arguments: &str) -> (Value, tempfile::TempDir) {
    let dir = tempfile::tempdir().unwrap();
    let arguments = format!("bench run {arguments} --scale tiny --json -o r");
    let mut run = command(arguments.split(' '));
    run.current_dir(&dir).env("OVERBOOK_STATE_DIR", dir.path().join("state"));
    (Finished::of(&mut run).succeeds().json(), dir)
}

fn run_of<'a>(results: &'a Value, arm: &str) -> &'a Value {
    results["runs"].as_array().unwrap().iter().find(|run| run["arm"] == arm).unwrap()
}

#[test]
fn peers_include_the_kernel_in_as_much_memory_as_the_daemon_left() {
    require_kvm!();
    require!(is_root(), "experiments need root");
    let (results, dir) =
        tiny("traces --set roles=idle,db --set size=256M --arm kernel-limited --arm overbook");
    // The idle guest's limit is a fraction of what it fills.
    for figure in ["idle_held_mib", "db_held_mib"] {
        let held = |arm| run_of(&results, arm)["values"][figure].as_f64().unwrap();
        let (kernel, ours) = (held("kernel-limited"), held("overbook"));
        assert!(kernel <= ours && ours < 256.0, "{results}");
    }
    let file = dir.path().join("r");
    let plot = ["bench", "report", file.to_str().unwrap(), "--plot", "saved-against-waited"];
    assert_eq!(overbook(plot).succeeds().stdout.matches("class=\"run\"").count(), 4);

    let (file, state) = (dir.path().join("alone"), dir.path().join("state"));
    let alone = "bench run traces --scale tiny --arm kernel-limited -o".split(' ');
    let paths = [file.to_str().unwrap(), "--state-dir", state.to_str().unwrap()];
    overbook(alone.chain(paths)).exits(1, &["Add --arm overbook"]);
}

#[test]
fn peers_are_compared_by_the_guests_that_keep_to_the_rule() {
    require_kvm!();
    require!(is_root(), "experiments need root");
    for (rule, fit, remark) in [
        ("--set most_waited=100% --set longest_wait=1m", 4.0, "all 4 guests fit"),
        ("--set longest_wait=1us", 0.0, "with 1 guest, guest 1 (idle) waited"),
    ] {
        let (results, _) = tiny(&format!("traces-fit --arm kernel --set memory=256M {rule}"));
        let run = run_of(&results, "kernel");
        assert_eq!(run["values"]["guests_fit"], fit, "{run}");
        assert!(run["remark"].as_str().unwrap().starts_with(remark), "{run}");
    }
}

#[test]
fn the_experiment_takes_recorded_traces_from_a_directory() {
    let dir = tempfile::tempdir().unwrap();
    fs::copy(trace_file(512, &[vec![1]]), dir.path().join("web.trace.xz")).unwrap();
    let traces = format!("traces={}", dir.path().display());
    let plan =
        |roles| overbook(["bench", "run", "traces", "--dry-run", "--set", &traces, "--set", roles]);
    let steps = plan("roles=web").succeeds().stdout;
    assert!(steps.contains("web.trace.xz") && !steps.contains("--role"), "{steps}");
    assert!(steps.contains("overbook run cgroup:GUESTS &"), "no setting is changed: {steps}");
    let refused = plan("roles=web db");
    assert!(refused.status != Some(0) && refused.stderr.contains("db.trace.xz"), "{refused:?}");
}
