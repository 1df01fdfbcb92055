//! The daemon, on real KVM guests.

use std::time::Duration;

use rustix::process::Signal;

use crate::support::background::Background;
use crate::support::cgroup::TestCgroup;
use crate::support::vm::{MIB, NEEDS, TestVm, can_swap_guests};
use crate::support::{require, require_kvm};

#[test]
fn guests_are_served_as_they_come_and_an_all_hot_one_loses_nothing() {
    require_kvm!();
    require!(can_swap_guests(), NEEDS);
    let host = TestCgroup::new();
    let mut busy = TestVm::start_in(host.child("busy"), "--memory 512M --hot 100%");
    let full = busy.cgroup.charge();
    let mut daemon = Background::start(["run", "--cold-after", "2s", &host.target()]);
    daemon.wait_for_log("nothing more is cold");

    // Until it has filled its RAM even its hot set is idle, and would rightly be taken.
    daemon.signal(Signal::STOP);
    let mut late = TestVm::start_in(host.child("late"), "--memory 512M --hot 20%");
    late.lap();
    daemon.signal(Signal::CONT);
    let goal = late.size() - late.cold() * 9 / 10;
    daemon.wait_until("its cold memory gone", |_| late.cgroup.charge() < goal);
    assert!(late.hot_refaulted() < 0.03, "{}", daemon.log());
    late.guest.assert_intact();
    let gone = format!("{}: gone", late.target());
    drop(late);
    daemon.wait_for_log(&gone);

    daemon.stop();
    assert!(busy.cgroup.charge() > full - MIB, "{}", daemon.log());
    assert!(!daemon.log().contains(&format!("{}: reclaim", busy.target())), "{}", daemon.log());
    busy.guest.assert_intact();
}

#[test]
fn huge_pages_are_split_only_once_memory_is_short() {
    require!(can_swap_guests(), NEEDS);
    let host = TestCgroup::new();
    host.write(host.limit_file(), 4096 * MIB);
    let mut vm = TestVm::start_in(host.child("vm"), "--memory 512M --hot 20% --pages thp");
    let huge = vm.huge();
    let mut daemon =
        Background::start(["run", "--cold-after", "2s", "--keep-free", "1G", &vm.target()]);
    daemon.wait_for_log("in huge pages that are in use");
    assert!(vm.cgroup.charge() > vm.size() - 32 * MIB && vm.huge() > huge / 2);

    host.write(host.limit_file(), 1280 * MIB);
    daemon.wait_until("room made", |_| host.charge() <= 256 * MIB);
    assert!(daemon.log().contains("split huge pages: cgroup"), "{}", daemon.log());
    daemon.stop();
    assert!(vm.hot_refaulted() < 0.10);
    vm.guest.assert_intact();
}

#[test]
fn memory_that_is_seldom_used_is_watched_for_longer_and_stays() {
    require!(can_swap_guests(), NEEDS);
    let mut vm = TestVm::start("--memory 512M --hot 50% --duty 0%");
    let (goal, target) = (vm.size() - vm.cold() * 3 / 4, vm.target());
    let mut bands = (0..50).cycle();
    // A lap of its first half takes four windows or more.
    let mut go_on = |vm: &mut TestVm| {
        let from = bands.next().unwrap();
        vm.guest.ask(&format!("touch {from}% {}%", from + 1));
        std::thread::sleep(Duration::from_millis(80));
    };
    let mut daemon = Background::start(["run", "--cold-after", "1s", &target]);
    daemon.wait_until("its cold memory gone", |_| {
        go_on(&mut vm);
        vm.cgroup.charge() < goal
    });
    daemon.stop();
    vm.guest.ask("touch 0% 50%");
    assert!(daemon.log().contains("keeps coming back into use"), "{}", daemon.log());
    assert!(vm.hot_refaulted() < 0.05, "{}: {}", vm.hot_refaulted(), daemon.log());
}

#[test]
fn a_guest_that_is_over_its_budget_is_not_primed() {
    require!(can_swap_guests(), NEEDS);
    let mut vm = TestVm::start("--memory 256M --hot 4M --duty 0%");
    vm.row("reclaim --older-than 1s");
    vm.guest.ask("touch 0% 50%");
    // Half of it now looks cold, and would be primed for a quarter of the way through the window.
    let mut daemon = Background::start(["-v", "run", "--cold-after", "24s", &vm.target()]);
    daemon.wait_for_row(&vm.target(), "a window begun", |row| !row["tracker"].is_null());
    vm.guest.ask("touch 50% 55%");
    daemon.wait_for_log("over its refault budget");
    std::thread::sleep(Duration::from_secs(6));
    daemon.stop();
    assert!(!daemon.log().contains("priming"), "{}", daemon.log());
}

#[test]
fn a_dry_run_says_what_it_would_do_and_takes_nothing() {
    require!(can_swap_guests(), NEEDS);
    let vm = TestVm::start("--memory 256M --hot 20%");
    let mut daemon = Background::start(["run", "--dry-run", "--cold-after", "1s", &vm.target()]);
    daemon.wait_for_log("would reclaim");
    let row =
        daemon.wait_for_row(&vm.target(), "what it would do", |row| row["state"] == "holding");
    assert!(row["decision"]["action"] == "would reclaim" && row["last_action"].is_null(), "{row}");
    std::thread::sleep(Duration::from_secs(2));
    daemon.stop();
    assert!(vm.cgroup.charge() > vm.size());
}
