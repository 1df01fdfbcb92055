//! Overflow under a cgroup's limit. `lab_memory` has it on a host and on a node that are short.

use std::fs;

use crate::support::background::Background;
use crate::support::cgroup::TestCgroup;
use crate::support::daemon::http;
use crate::support::overfull::{higher_priority_for, keep_statistics_fresh, wait_until_spared};
use crate::support::vm::{MIB, NEEDS, TestVm, bytes, can_swap_guests, rollup};
use crate::support::{WAIT_TIMEOUT, require, wait_until};

#[test]
fn the_lower_priority_alone_bears_a_shortfall_until_there_is_room() {
    require!(can_swap_guests(), NEEDS);
    let host = TestCgroup::new();
    let mut low = TestVm::start_in(host.child("low"), "--memory 160M --hot 100%");
    let mut high = TestVm::start_in(host.child("high"), "--memory 160M --hot 100% --duty 0%");
    let _fresh = keep_statistics_fresh(&[&low.cgroup, &high.cgroup, &host]);
    // The kernel falls on whichever guest is behind, so that is made the wrong one.
    wait_until("it is in swap", WAIT_TIMEOUT, || {
        high.cgroup.empty();
        high.cgroup.charge() < 32 * MIB
    });
    fs::write(host.dir().join(host.limit_file()), (300 * MIB).to_string()).unwrap();
    high.guest.ask("duty 100%");

    let config = higher_priority_for(&high.name);
    let flags = format!("--config {} --cold-after 2s --listen 0", config.path());
    let mut daemon = Background::daemon(&flags, &[&low.target(), &high.target()]);
    let pool = wait_until_spared(&mut daemon, (&low.target(), &low.cgroup), &high.cgroup);
    // The guests are 20 MiB over, and their VMMs and page tables take a few more.
    daemon.wait_until("the shortfall", |daemon| {
        let shortfall = daemon.status()["host"]["overfull"][0]["shortfall_bytes"].as_u64();
        shortfall.is_some_and(|it| (16 * MIB..36 * MIB).contains(&it))
    });
    assert!(
        pool["pool"].as_str().unwrap().ends_with(host.dir().file_name().unwrap().to_str().unwrap())
    );

    let borne_by = format!(", borne by {}, in cgroup", low.target());
    let bears = format!("overbook_target_bears_shortfall{{target=\"{}\"}} 1\n", low.target());
    daemon.wait_until("every view says so", |daemon| {
        let metrics = http(&daemon.metrics_address(), "GET /metrics");
        let row = daemon.row(&low.target());
        daemon.ask(&["status"]).stdout.contains(&borne_by)
            && metrics.contains("overbook_host_overfull 1\n")
            && metrics.contains(&bears)
            && row["state"] == "overflowing"
            && bytes(&row, "overflow") > 20 * MIB
    });

    host.write(host.limit_file(), 1024 * MIB);
    daemon.wait_for_log("is no longer overfull");
    wait_until("its memory is back", WAIT_TIMEOUT, || rollup(low.guest.pid(), "Swap") < 8 * MIB);
    daemon.stop();
    low.guest.assert_intact();
    high.guest.assert_intact();
}

#[test]
fn by_default_a_guest_alone_is_only_reported() {
    require!(can_swap_guests(), NEEDS);
    let host = TestCgroup::new();
    let mut vm = TestVm::start_in(host.child("vm"), "--memory 192M --hot 100% --duty 0%");
    let _fresh = keep_statistics_fresh(&[&vm.cgroup, &host]);
    wait_until("it is in swap", WAIT_TIMEOUT, || {
        vm.cgroup.empty();
        vm.cgroup.charge() < 32 * MIB
    });
    host.write(host.limit_file(), 170 * MIB);
    vm.guest.ask("duty 100%");
    let mut daemon = Background::daemon("--cold-after 2s", &[&vm.target()]);
    daemon.wait_until("it says who bears it", |daemon| {
        let pool = &daemon.status()["host"]["overfull"][0];
        pool["borne_by"][0] == vm.target() && pool["reason"].to_string().contains("overflow is off")
    });
    assert_eq!(daemon.row(&vm.target())["overflow_bytes"], 0);
    daemon.stop();
    assert!(!daemon.log().contains("keep pages out"), "{}", daemon.log());
}
