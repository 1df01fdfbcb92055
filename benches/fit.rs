//! How long `overbook fit` takes, from its start to its exit. It needs root, swap and KVM.
//!
//!     cargo bench --bench fit             64 and then 640 guests
//!     cargo bench --bench fit -- 200      another number

#![allow(clippy::print_stdout, clippy::print_stderr, clippy::unwrap_used)]

#[allow(dead_code, unused_imports, unused_macros)]
#[path = "../tests/integration/support/mod.rs"]
mod support;

use std::time::Instant;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use support::background::Background;
use support::cgroup::{TestCgroup, unique};
use support::vm::{NEEDS, TestVm, can_swap_guests};

const RUNS: usize = 50;

fn main() {
    assert!(can_swap_guests(), "{NEEDS}");
    // Each guest takes some pipes.
    let most = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most }).unwrap();
    let counts: Vec<usize> = std::env::args().filter_map(|word| word.parse().ok()).collect();
    for count in if counts.is_empty() { vec![64, 640] } else { counts } {
        let host = TestCgroup::new();
        let start =
            |_| TestVm::start_in(host.child(&unique("guest")), "--memory 16M --fill 25% --duty 0%");
        let _guests: Vec<TestVm> = (0..count).map(start).collect();
        let mut daemon = Background::daemon("--dry-run", &[&host.target()]);
        daemon.wait_until("every guest's size", |it| {
            it.status()["host"]["safe_overcommit_ratio"].is_f64()
        });
        println!("{count} guests, with a daemon: {}", time(&daemon, count));
        daemon.stop();
        println!("{count} guests, with none: {}", time(&daemon, count));
    }
}

fn time(daemon: &Background, count: usize) -> String {
    let run = |_| {
        let began = Instant::now();
        let finished = daemon.ask(&["fit", "1G", "--json"]);
        let took = began.elapsed();
        assert!(finished.json()["targets"].as_array().unwrap().len() >= count);
        took
    };
    let mut times: Vec<_> = (0..RUNS).map(run).collect();
    times.sort();
    format!("median {:.0?}, slowest {:.0?}", times[RUNS / 2], times[RUNS - 1])
}
