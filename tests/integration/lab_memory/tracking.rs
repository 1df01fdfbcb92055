//! Which tracker is chosen, and what `mglru` sees.

use std::fs;
use std::time::Duration;

use super::host::*;
use crate::support::cgroup::TestCgroup;
use crate::support::lab;
use crate::support::program::overbook;

#[test]
#[ignore = "runs in the lab"]
fn doctor_tells_what_aging_can_do() {
    lab::inside!();
    fs::write("/sys/kernel/mm/lru_gen/enabled", "n").unwrap();
    let off = doctor_says("mglru");
    turn_mglru_on();
    assert!(off.contains("echo y > /sys/kernel/mm/lru_gen/enabled"), "{off}");

    let (check, phrase) = match lab::kernel().unwrap().as_str() {
        "6.1" => ("aging", "does not see what guests use (shown by a self-test)"),
        "6.12" => ("aging lock", "so it is paced"),
        _ => ("aging lock", "lockless"),
    };
    let said = doctor_says(check);
    assert!(said.contains(phrase), "{said}");
    assert!(doctor_says("aging").contains("shown by a self-test"));
}

#[test]
#[ignore = "runs in the lab"]
fn bands_of_different_age_show_apart() {
    lab::inside!();
    let mut vm = Vm::start("--memory 20M --hot 20% --layout contiguous");
    assert_hot_share(&only_row(vm.wss(&[])), 0.20);
    std::thread::sleep(Duration::from_millis(3 * vm.window_ms()));
    vm.guest.ask("touch 70% 100%");

    // By the end of this the kernel has merged the two idle bands into one generation.
    let row = only_row(vm.wss(&[]));
    let sizes = row["ages"].as_array().unwrap().iter().map(|band| number(band, "bytes"));
    let bands: Vec<_> = sizes.filter(|bytes| *bytes > 2 * MIB).collect();
    assert_eq!(bands.len(), 3, "{row}");
    for (bytes, mib) in bands.into_iter().zip([4, 6, 10]) {
        assert!(bytes.abs_diff(mib * MIB) <= MIB, "{row}");
    }

    vm.guest.ask("hot 60%");
    assert_hot_share(&only_row(vm.wss(&[])), 0.60);
    let drawn = overbook(["wss", &vm.target, "--window", "200ms"]).succeeds().stdout;
    assert!(drawn.contains("LAST USED") && drawn.contains(" ago"), "{drawn}");
    assert_eq!(vm.cgroup.swap(), 0);
}

#[test]
#[ignore = "runs in the lab"]
fn huge_pages_are_measured_in_base_pages_and_stay_huge() {
    lab::inside!();
    let mut vm = Vm::start("--memory 32M --hot 25% --pages thp --layout scattered");
    // Splitting makes the guest fault on every hot page, which its fill did not.
    vm.guest.ready["fill_seconds"] =
        (vm.guest.ready["fill_seconds"].as_f64().unwrap() * 8.0).into();
    let huge = vm.cgroup.stat("anon_thp");
    assert!(huge >= 28 * MIB);
    let row = only_row(vm.wss(&[]));
    assert_eq!(row["tracker"], "mglru");
    assert_hot_share(&row, 0.25);
    assert!(vm.cgroup.stat("anon_thp") >= huge * 9 / 10);
    vm.guest.assert_intact();
}

#[test]
#[ignore = "runs in the lab"]
fn a_cgroup_of_processes_is_measured_with_its_children() {
    lab::inside!();
    let parent = TestCgroup::new();
    parent.write("cgroup.subtree_control", "+cpu");
    let start = |name, hot| {
        let flags = format!("--memory 16M --no-kvm --hot {hot}");
        Vm::start_behind(&[], parent.child(name), &flags)
    };
    let (first, second) = (start("first", "20%"), start("second", "60%"));
    let window = format!("{}ms", first.window_ms().max(second.window_ms()));
    let row = only_row(overbook(["wss", &parent.target(), "--window", &window, "--json"]));
    assert_eq!(row["tracker"], "mglru");
    assert_hot_share(&row, 0.40);
}

#[test]
#[ignore = "runs in the lab"]
fn blind_aging_is_refused_for_a_guest_but_serves_a_process() {
    lab::inside!();
    let vm = Vm::start("--memory 16M");
    let reason = ["does not see what guests use", "self-test"];
    vm.wss(&["--tracker", "mglru"]).exits(1, &reason);
    assert_eq!(only_row(vm.wss(&[]).exits(0, &reason))["tracker"], "sample");
    drop(vm);

    let mut process = Vm::start("--memory 32M --hot 40% --no-kvm");
    process.target = format!("pid:{}", process.guest.pid());
    let row = only_row(process.wss(&[]));
    assert_eq!(row["tracker"], "mglru");
    assert_hot_share(&row, 0.40);
    assert!(!shell("ls /sys/fs/cgroup").contains("self-test"));
}

#[test]
#[ignore = "runs in the lab"]
fn under_lockdown_guests_are_sampled() {
    lab::inside!();
    let vm = Vm::start("--memory 16M");
    fs::write("/sys/kernel/security/lockdown", "integrity").unwrap();
    let row = only_row(vm.wss(&[]).exits(0, &["not mglru", "lockdown (integrity)"]));
    assert_eq!(row["tracker"], "sample");
    assert!(doctor_says("mglru").contains("Secure Boot"));
}
