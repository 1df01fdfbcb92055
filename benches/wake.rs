//! A real Linux guest that wakes, under an emulated QEMU, so it shows counts and not speed. The
//! daemon is at its default settings. Run it as root, with swap and QEMU:
//!
//!     cargo bench --bench wake

#![allow(clippy::print_stdout, clippy::print_stderr, clippy::unwrap_used)]

#[path = "support/mod.rs"]
mod numbers;
#[allow(dead_code, unused_imports, unused_macros)]
#[path = "../tests/integration/support/mod.rs"]
mod support;

use std::io::{BufRead, BufReader};
use std::process::Stdio;

use numbers::median;
use support::background::Background;
use support::cgroup::TestCgroup;
use support::daemon::Killed;
use support::guest::command_in;
use support::program::OVERBOOK;
use support::vm::{MIB, NEEDS, can_swap_guests};
use support::{WAIT_TIMEOUT, lab, wait_until};

const ROUNDS: usize = 3;
/// It sums 400 MiB of random files, sleeps until the file `$0/wake` is there, and sums them in another order.
const SCRIPT: &str = "cd /dev/shm; head -c 400M /dev/urandom | split -b 256K -a 3
    sum() { xargs cksum | sort | md5sum; }
    ls | sum; until [ -e $0/wake ]; do sleep 1; done; ls | shuf | sum; sleep 1000";

fn main() {
    assert!(can_swap_guests() && lab::available(), "{NEEDS}, and {}", lab::NEEDS);
    let mut faults = [Vec::new(), Vec::new()];
    for _ in 0..ROUNDS {
        for (with_daemon, faults) in [false, true].into_iter().zip(&mut faults) {
            faults.push(major_faults(with_daemon) as f64);
        }
    }
    println!(
        "major faults with the kernel alone: {:?}, and with overbook: {:?}",
        faults[0], faults[1]
    );
    let [alone, helped] = faults.map(median);
    println!(
        "its data was the same each time; the medians' ratio is {:.3} (target: 0.2)",
        helped / alone
    );
}

fn major_faults(with_daemon: bool) -> u64 {
    let (cgroup, dir) = (TestCgroup::new(), tempfile::tempdir().unwrap());
    let mut lab = command_in(&[cgroup.dir()], OVERBOOK);
    lab.args("lab --accel tcg --kernel 6.12 --memory 768M --cpus 1 --writable".split(' '));
    lab.arg(dir.path()).args(["--", "sh", "-c", SCRIPT]).arg(dir.path());
    let mut lab = Killed(lab.stdout(Stdio::piped()).spawn().unwrap());
    let mut sums = BufReader::new(lab.0.stdout.take().unwrap()).lines().map(Result::unwrap);
    let before = sums.next().expect("the guest did not boot");
    wait_until("it is in swap", WAIT_TIMEOUT, || {
        cgroup.empty();
        cgroup.charge() < 64 * MIB
    });
    let _daemon = with_daemon.then(|| Background::daemon("", &[&cgroup.target()]));
    std::thread::sleep(std::time::Duration::from_secs(5));

    let asleep = cgroup.stat("pgmajfault");
    std::fs::write(dir.path().join("wake"), "").unwrap();
    assert_eq!(sums.next(), Some(before));
    cgroup.stat("pgmajfault") - asleep
}
