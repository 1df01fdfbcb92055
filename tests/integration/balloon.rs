//! Pulses of a real Linux guest's balloon. The guest is emulated, so this needs no KVM.

use std::time::{Duration, Instant};

use serde_json::{Value, json};

use crate::support::background::Background;
use crate::support::daemon::http;
use crate::support::linux_guest::LinuxGuest;
use crate::support::program::overbook;
use crate::support::vm::{MIB, PAGE, bytes, rollup};
use crate::support::{WAIT_TIMEOUT, is_root, lab, require, wait_until};

const NEEDS: &str = "this needs root, swap, and QEMU on an x86-64 host: use scripts/test";
const SIZE: u64 = 384 * MIB;

fn can_run() -> bool {
    is_root()
        && lab::available()
        && std::fs::read_to_string("/proc/swaps").unwrap().lines().count() > 1
}

/// A file of the host's, for the guest to have in its cache.
fn file_of(guest: &LinuxGuest, name: &str, mib: u64) -> String {
    let (path, mut data) = (guest.dir.path().join(name), vec![0; (mib * MIB) as usize]);
    fastrand::Rng::with_seed(mib).fill(&mut data);
    std::fs::write(&path, data).unwrap();
    format!("/run/host{}", path.display())
}

fn reclaim(guest: &LinuxGuest, flags: &str) -> Value {
    let (state, target) = (guest.dir.path().join("state"), guest.cgroup.target());
    let words = [
        "reclaim",
        "--json",
        "--older-than",
        "3s",
        "--state-dir",
        state.to_str().unwrap(),
        &target,
    ];
    let row =
        overbook(words.into_iter().chain(flags.split_whitespace())).succeeds().json()["targets"][0]
            .take();
    eprintln!("{row}");
    row
}

/// By `assess`, which has to ask for the guest's figures.
fn would_drop(guest: &LinuxGuest) -> u64 {
    let (flags, target) = ("assess --for 3s --balloon --json".split(' '), guest.cgroup.target());
    let mut assess = Background::start(flags.chain([target.as_str()]));
    let foretold = bytes(&assess.finish().succeeds().json(), "would_drop");
    assert_eq!((guest.size(), guest.period(), assess.journals()), (SIZE, json!(0), 0));
    eprintln!("assess foretells that {} MiB would be dropped", foretold / MIB);
    foretold
}

/// Returns once the guest has given up a sixth of its memory.
fn in_mid_pulse(guest: &LinuxGuest, command: &str) -> Background {
    guest.run("use 200");
    let target = guest.cgroup.target();
    let mut running = Background::start(command.split(' ').chain(["--balloon", &target]));
    let before = guest.size();
    running.wait_until("a pulse under way", |_| guest.size() < before - SIZE / 6);
    running
}

#[test]
fn a_pulse_frees_as_much_as_swap_with_far_fewer_writes_and_reads() {
    require!(can_run(), NEEDS);
    let [alone, pulsed] = ["--split-huge", "--split-huge --balloon"].map(|flags| {
        let guest = LinuxGuest::start("qmp", "--memory 384M");
        let cache = file_of(&guest, "cache", 80);
        let sum = guest.run(&format!("cat {cache} >/dev/null; head -c 4M {cache} >/dev/shm/kept; use 192; md5sum /dev/shm/kept"));
        // QEMU's reads have charged its cgroup for some of the host's page cache too.
        let held = || guest.cgroup.stat("active_anon") + guest.cgroup.stat("inactive_anon");
        let foretold = flags.contains("balloon").then(|| would_drop(&guest));
        let before = held();
        let row = reclaim(&guest, flags);
        let (freed, written, refaults) = (before - held(), rollup(guest.pid, "Swap"), guest.cgroup.refaults());
        guest.run("use 160");
        let read = (guest.cgroup.refaults() - refaults) * PAGE;
        assert_eq!((guest.run("md5sum /dev/shm/kept"), guest.size()), (sum, SIZE));
        let dropped = bytes(&row, "dropped");
        assert!(dropped <= bytes(&row, "freed") && (dropped > SIZE / 2) == flags.contains("balloon"));
        assert!(foretold.is_none_or(|it| it.abs_diff(dropped) < dropped / 4), "{foretold:?}");
        eprintln!("{flags}: {} MiB freed, {} written, {} read back", freed / MIB, written / MIB, read / MIB);
        [freed, written, read]
    });
    assert!(pulsed[0] + SIZE / 10 >= alone[0]);
    assert!(pulsed[1] <= alone[1] * 4 / 10);
    assert!(pulsed[2] <= alone[2] / 10);
}

#[test]
fn the_daemon_leaves_the_cache_in_use_and_shares_a_monitor_as_proxmox_needs() {
    require!(can_run(), NEEDS);
    let guest = LinuxGuest::start("qemu-server/101.qmp", "--memory 384M --swap 64M");
    let (cold, hot) = (file_of(&guest, "cold", 64), file_of(&guest, "hot", 16));
    // The reader would bring back what it lost, but that counts as refaults in the guest.
    let count = |key: &str| {
        guest
            .run(&format!("grep '^{key} ' /proc/vmstat | cut -d' ' -f2"))
            .trim()
            .parse::<u64>()
            .unwrap()
    };
    let sum = guest.run(&format!("md5sum {hot}; cat {cold} >/dev/null; use 180; while :; do cat {hot} >/dev/null; sleep 0.5; done >/dev/null 2>&1 &"));
    let target = format!("pid:{}", guest.pid);
    let listed = overbook(["vms", "--json", &target]).succeeds().json();
    assert!(listed["targets"][0]["manager"] == "proxmox", "{listed}");
    assert!(bytes(&listed["targets"][0], "size") < 2 * SIZE, "the emulator's code is no RAM");

    let mut daemon =
        Background::daemon("--balloon --cold-after 4s --listen 127.0.0.1:0", &[&target]);
    let (mut least, mut longest) = (SIZE, Duration::ZERO);
    daemon.wait_until("a pulse", |daemon| {
        let asked = Instant::now();
        (least, longest) = (least.min(guest.size()), longest.max(asked.elapsed()));
        daemon.log().contains(": dropped ")
    });
    let row = daemon.wait_for_row(&target, "swapped too", |row| bytes(row, "swapped") > 16 * MIB);
    eprintln!("down to {} MiB; the other client waited {longest:?} at most: {row}", least / MIB);
    assert!(longest < Duration::from_secs(3) && least < SIZE / 2);
    assert!(guest.size() == SIZE && guest.period() == 0 && row["pulses"] == 1);
    assert!(bytes(&row, "dropped") > 150 * MIB && bytes(&row, "saved") >= bytes(&row, "dropped"));
    assert!(
        http(&daemon.metrics_address(), "GET /metrics").contains("overbook_target_dropped_bytes{")
    );
    assert!(daemon.ask(&["status"]).stdout.contains("DROPPED"));

    daemon.ask(&["warm", "--strict", &target]).succeeds();
    daemon.stop();
    let resident = bytes(&overbook(["vms", "--json", &target]).json()["targets"][0], "resident");
    assert!(
        resident < bytes(&listed["targets"][0], "resident") - 120 * MIB,
        "the holes were filled: {resident}"
    );
    let refaults = count("workingset_refault_file");
    eprintln!("{refaults} pages of any file were read again");
    assert!(refaults < 16 * MIB / PAGE / 8 && count("pswpout") + count("oom_kill") == 0);
    assert_eq!(guest.run(&format!("fincore -bno RES {hot}")).trim(), (16 * MIB).to_string());
    assert_eq!(guest.run(&format!("md5sum {hot}")), sum);
}

#[test]
fn the_guest_gets_its_size_back_unless_an_admin_has_set_another() {
    require!(can_run(), NEEDS);
    let guest = LinuxGuest::start("qmp", "--memory 384M");
    let mut rng = fastrand::Rng::with_seed(1);
    for command in ["reclaim --older-than 1s", "run --cold-after 1s"] {
        let mut running = in_mid_pulse(&guest, command);
        std::thread::sleep(Duration::from_millis(rng.u64(..700)));
        running.kill();
        assert!(
            running
                .ask(&["doctor", &guest.cgroup.target()])
                .stdout
                .contains("has left the balloon of pid")
        );
        running.undo().succeeds();
        assert!(guest.size() == SIZE && guest.period() == 0 && running.journals() == 0);
    }

    let mut daemon = in_mid_pulse(&guest, "run --cold-after 1s");
    daemon.stop();
    assert_eq!(guest.size(), SIZE);

    let admins = 350 * MIB;
    let mut daemon = in_mid_pulse(&guest, "run --cold-after 1s");
    guest.qmp("balloon", json!({"value": admins}));
    daemon.wait_for_log("which is kept");
    daemon.stop();
    assert!(guest.size() == admins && guest.period() == 0);

    // That is then the size to give back, here by the next start.
    let mut daemon = in_mid_pulse(&guest, "run --cold-after 1s");
    daemon.kill();
    guest.qmp("stop", json!({}));
    daemon.restart();
    daemon.wait_for_log("without its balloon: it is paused");
    guest.qmp("cont", json!({}));
    daemon.stop();
    wait_until("it has its size", WAIT_TIMEOUT, || guest.size() == admins);
}

#[test]
fn a_guest_whose_balloon_is_out_of_reach_is_swapped_with_the_reason() {
    require!(can_run(), NEEDS);
    let guest = LinuxGuest::start("qmp", "--memory 256M");
    let target = format!("pid:{}", guest.pid);
    let doctor = overbook(["doctor", &target]).succeeds().stdout;
    assert!(
        doctor.contains("reachable; free page reporting is off")
            && doctor.contains("free-page-reporting=on"),
        "{doctor}"
    );
    // What worked for it as a process.
    for tracker in ["referenced", "sample"] {
        overbook(["wss", "--window", "300ms", "--tracker", tracker, &target]).succeeds();
    }

    guest.run("use 100");
    let held = guest.hold_monitor();
    let row = reclaim(&guest, "--balloon --split-huge --tracker sample");
    assert!(row["balloon"].as_str().unwrap().starts_with("another client holds its monitor"));
    assert!(bytes(&row, "dropped") == 0 && bytes(&row, "freed") > 100 * MIB);
    drop(held);

    assert_eq!(guest.run("rmmod virtio_balloon; use 100"), "");
    let mut daemon = Background::daemon("--balloon --cold-after 2s", &[&target]);
    let row = daemon.wait_for_row(&target, "a reason", |row| row["last_pulse"].is_object());
    assert!(row["last_pulse"]["reason"].as_str().unwrap().contains("figures"), "{row}");
    assert!(
        daemon
            .ask(&["status"])
            .stdout
            .contains("is swapped without its balloon: its balloon driver")
    );
    daemon.wait_for_row(&target, "swapped", |row| bytes(row, "reclaimed") > 30 * MIB);
    daemon.stop();
    assert_eq!(guest.period(), 0);
}
