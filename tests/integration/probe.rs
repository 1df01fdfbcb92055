//! The `probe` tracker, on real KVM guests that share a cgroup.

use std::collections::HashSet;
use std::fs::File;
use std::os::unix::fs::FileExt;

use crate::support::background::Background;
use crate::support::guest::{Guest, kernel_has_kvm};
use crate::support::vm::{MIB, NEEDS, PAGE, TestVm, bytes, can_swap_guests, rollup};
use crate::support::{require, require_kvm};

/// A guest, and an idle one in the same cgroup. The neighbour comes first, so that it is
/// dropped before that cgroup.
fn with_neighbour(args: &str) -> (Guest, TestVm) {
    let vm = TestVm::start(args);
    (Guest::start_in(&[vm.cgroup.dir()], &["--memory", "32M", "--duty", "0%"]), vm)
}

/// The numbers of the guest's pages that are not mapped.
fn paged_out(vm: &TestVm) -> HashSet<u64> {
    let pagemap = File::open(format!("/proc/{}/pagemap", vm.guest.pid())).unwrap();
    let mut words = vec![0; (vm.size() / PAGE * 8) as usize];
    let first = vm.guest.ready["ram_address"].as_u64().unwrap() / PAGE;
    pagemap.read_exact_at(&mut words, first * 8).unwrap();
    (0..).zip(words.chunks(8)).filter(|(_, word)| word[7] >> 7 == 0).map(|(page, _)| page).collect()
}

/// Only a VM gets `probe` unasked.
fn probing(command: &str) -> String {
    if kernel_has_kvm() { command.into() } else { format!("{command} --tracker probe") }
}

fn hot(vm: &mut TestVm) -> HashSet<u64> {
    vm.guest.hot_pages().into_iter().flatten().collect()
}

/// The share of the pages called cold that are cold, and of the cold pages that were found.
fn precision_and_recall(vm: &mut TestVm) -> (f64, f64) {
    let out = paged_out(vm);
    let hot = hot(vm);
    let right = out.difference(&hot).count() as f64;
    (right / out.len().max(1) as f64, right / (vm.size() / PAGE - hot.len() as u64) as f64)
}

#[test]
fn a_vm_without_a_cgroup_of_its_own_gives_up_exactly_its_cold_pages() {
    require!(can_swap_guests(), NEEDS);
    for pages in ["4k", "memfd"] {
        let (neighbour, vm) =
            &mut with_neighbour(&format!("--memory 512M --hot 25% --pages {pages}"));
        let row = vm.row(&probing("reclaim --older-than 2s"));
        let (precision, recall) = precision_and_recall(vm);
        eprintln!("{pages}: precision {precision:.4}, recall {recall:.4}: {row}");
        assert!(row["tracker"] == "probe" && precision >= 0.99 && recall >= 0.95);
        assert_eq!(bytes(&row, "freed"), 0, "the swap cache is still charged");
        assert!(bytes(&row, "reclaimable").abs_diff(vm.cold()) < vm.cold() / 20);
        assert_eq!(rollup(neighbour.pid(), "Swap"), 0);
        vm.guest.assert_intact();
    }
}

#[test]
fn only_huge_pages_that_are_mostly_cold_stay_split() {
    require!(can_swap_guests(), NEEDS);
    let (_, vm) = &mut with_neighbour("--memory 256M --hot 20% --pages thp");
    let huge = vm.huge();
    vm.row(&probing("reclaim --older-than 2s"));
    assert!(vm.huge() >= huge * 9 / 10, "unasked, {} of {huge} stayed", vm.huge());
    vm.row(&probing("reclaim --older-than 2s --split-huge"));
    let (precision, recall) = precision_and_recall(vm);
    assert!(precision >= 0.99 && recall >= 0.90, "{precision} {recall}");
    vm.guest.assert_intact();

    let (_, vm) = &mut with_neighbour("--memory 256M --hot 50% --pages thp --layout contiguous");
    vm.row(&probing("reclaim --older-than 2s --split-huge"));
    assert!(
        vm.huge() >= vm.hot() * 95 / 100 && precision_and_recall(vm).1 >= 0.95,
        "{}",
        vm.huge()
    );
    vm.guest.assert_intact();
}

#[test]
fn the_daemon_follows_a_hot_set_that_drifts() {
    require!(can_swap_guests(), NEEDS);
    let (_, vm) = &mut with_neighbour("--memory 128M --hot 16M --drift 40s");
    let mut daemon = Background::daemon(&probing("--cold-after 2s"), &[&vm.target()]);
    let first = hot(vm);
    let mut left = HashSet::new();
    daemon.wait_until("a third of the hot set replaced", |_| {
        left = &first - &hot(vm);
        left.len() > first.len() / 3
    });
    daemon.wait_until("what turned cold found", |_| {
        let (precision, recall) = precision_and_recall(vm);
        precision >= 0.99 && recall >= 0.95 && (&left - &paged_out(vm)).len() < left.len() / 20
    });
    daemon.stop();
    vm.guest.assert_intact();
}

#[test]
fn warm_brings_back_the_most_recently_used_first() {
    require!(can_swap_guests(), NEEDS);
    let (_, vm) = &mut with_neighbour("--memory 64M --hot 4M --layout contiguous");
    let mut daemon = Background::daemon(&probing("-v --cold-after 1s"), &[&vm.target()]);
    let settle = |daemon: &mut Background, vm: &mut TestVm| {
        daemon.wait_until("the cold pages found", |_| precision_and_recall(vm).1 >= 0.97);
        let harvests = |daemon: &Background| daemon.log().matches("harvest").count();
        let goal = harvests(daemon) + 2;
        daemon.wait_until("their ages noted", |daemon| harvests(daemon) >= goal);
    };
    settle(&mut daemon, vm);
    vm.guest.ask("touch 75% 100%");
    settle(&mut daemon, vm);

    let out = paged_out(vm);
    let row = vm.row(&format!("warm --at-most 12M --state-dir {}", daemon.state_dir().display()));
    let back = &out - &paged_out(vm);
    let recent = back.iter().filter(|page| **page >= vm.size() / PAGE * 3 / 4).count();
    assert!(row["by_age"] == true && bytes(&row, "warmed") == 12 * MIB, "{row}");
    assert!(recent > back.len() * 9 / 10, "{recent} of {}", back.len());
}

#[test]
fn the_heat_map_shows_where_the_hot_set_lies() {
    require_kvm!();
    require!(can_swap_guests(), NEEDS);
    let vm = TestVm::start("--memory 256M --fill 75% --hot 64M --layout contiguous");
    let shown = vm.run("wss --window 2s --map").succeeds().stdout;
    let rows: Vec<&str> = shown.lines().filter_map(|line| line.split('│').nth(1)).collect();
    assert_eq!(rows, ["█", "░", "░", " "].map(|shade| shade.repeat(64)), "{shown}");
}
