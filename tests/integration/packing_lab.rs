//! `run --pack` on real kernels with SMT, NUMA, hotplug and cgroup v2. The CPUs are emulated, so
//! these tests look at masks and never at speed.

use std::fs;
use std::thread::sleep;
use std::time::Duration;

use serde_json::json;

use crate::support::background::Background;
use crate::support::lab::{self, Lab};
use crate::support::packing::{TestCpuset, mask, pin};
use crate::support::process::TestProcess;
use crate::support::program::overbook;
use crate::support::require;

fn cpus(range: std::ops::Range<u32>) -> Vec<u32> {
    range.collect()
}

fn set_online(cpus: std::ops::Range<u32>, online: bool) {
    for cpu in cpus {
        let file = format!("/sys/devices/system/cpu/cpu{cpu}/online");
        fs::write(file, if online { "1" } else { "0" }).unwrap();
    }
}

#[test]
fn four_cores_of_four_threads_on_a_new_kernel() {
    require!(lab::available(), lab::NEEDS);
    Lab::new("7.3").flags(["--cpus", "16", "--threads", "4"]).run_checks(&[
        "packing_lab::a_vcpupin_range_is_left_alone",
        "packing_lab::an_inherited_v2_cpuset_is_narrowed_and_inherits_again",
        "packing_lab::light_load_takes_the_lowest_core_and_heavy_load_all",
        "packing_lab::packed_cpus_going_offline_are_survived",
    ]);
}

#[test]
fn two_nodes_and_an_isolated_cpu_on_an_old_kernel() {
    require!(lab::available(), lab::NEEDS);
    Lab::new("6.1").flags(["--cpus", "6", "--nodes", "2", "--append", "isolcpus=3"]).run_checks(&[
        "packing_lab::a_process_is_packed_on_the_node_that_holds_its_memory",
        "packing_lab::old_v2_cpusets_are_put_back_with_their_pins",
    ]);
}

#[test]
#[ignore = "runs in the lab"]
fn an_inherited_v2_cpuset_is_narrowed_and_inherits_again() {
    lab::inside!();
    assert!(!TestCpuset::is_v1());
    crate::packing::cpuset_tree_is_narrowed_and_put_back();
}

#[test]
#[ignore = "runs in the lab"]
fn light_load_takes_the_lowest_core_and_heavy_load_all() {
    lab::inside!();
    let topology = overbook(["topology", "--json", "--plan", "2"]).succeeds().json();
    assert_eq!([&topology["cpus"], &topology["big_cores"]], [16, 4]);
    assert_eq!(topology["plan"]["cpus"], json!([0, 4]));

    let mut process = TestProcess::start();
    let mut packer = Background::packer(&[&process.target()]);
    packer.wait_for_mask(&[process.pid()], &cpus(0..4));
    let one = process.busy_thread();
    packer.wait_for_mask(&[process.pid(), one], &cpus(0..8));
    let many = [(); 4].map(|()| process.busy_thread());
    packer.wait_for_mask(&many, &cpus(0..16));
    process.rest();
    packer.wait_for_mask(&many, &cpus(0..4));
    packer.stop();
}

#[test]
#[ignore = "runs in the lab"]
fn a_vcpupin_range_is_left_alone() {
    lab::inside!();
    let domain = TestCpuset::new();
    fs::write(domain.0.join("cgroup.subtree_control"), "+cpuset").unwrap();
    let vcpus = [0, 1, 2].map(|number| {
        let own = TestCpuset(domain.0.join(format!("vcpu{number}")));
        fs::create_dir(&own.0).unwrap();
        fs::write(own.0.join("cgroup.type"), "threaded").unwrap();
        own
    });
    let mut process = TestProcess::start_in(&domain.0);
    let tids = vcpus.each_ref().map(|own| {
        let tid = process.thread();
        fs::write(own.0.join("cgroup.threads"), tid.to_string()).unwrap();
        tid
    });
    // As libvirt does, it writes both.
    let vcpupin = |number: usize| {
        vcpus[number].set_cpus("4-15");
        pin(tids[number], &cpus(4..16));
    };
    vcpupin(0);
    let mut packer = Background::packer(&[&process.target()]);
    packer.wait_for_mask(&tids[1..], &cpus(0..4));
    assert_eq!(mask(tids[0]), cpus(4..16));

    vcpupin(1);
    let busy = process.busy_thread();
    packer.wait_for_mask(&[busy, tids[2]], &cpus(0..8));
    sleep(Duration::from_secs(2));
    assert_eq!([tids[0], tids[1]].map(mask), [cpus(4..16), cpus(4..16)]);
    packer.stop();
    assert_eq!(tids.map(mask), [cpus(4..16), cpus(4..16), cpus(0..16)]);
}

#[test]
#[ignore = "runs in the lab"]
fn packed_cpus_going_offline_are_survived() {
    lab::inside!();
    let cgroup = TestCpuset::new();
    cgroup.set_cpus("4-15");
    let process = TestProcess::start_in(&cgroup.0);
    let mut packer = Background::packer(&[&process.target()]);
    packer.wait_for_mask(&[process.pid()], &cpus(4..8));
    set_online(4..8, false);
    packer.wait_for_mask(&[process.pid()], &cpus(8..12));
    packer.stop();

    // It was freed while CPUs were offline or forbidden, and must get those too.
    set_online(4..8, true);
    cgroup.set_cpus("0-15");
    assert_eq!(mask(process.pid()), cpus(0..16));
}

#[test]
#[ignore = "runs in the lab"]
fn a_process_is_packed_on_the_node_that_holds_its_memory() {
    lab::inside!();
    let second_node = TestCpuset::new();
    fs::write(second_node.0.join("cpuset.mems"), "1").unwrap();
    let moved = TestProcess::start_in(&second_node.0);
    let stays = TestProcess::start();
    // Joining a cpuset gave it the isolated CPU too, which would mark it as the admin's.
    let unpinned = mask(stays.pid());
    assert_eq!(unpinned, [0, 1, 2, 4, 5]);
    pin(moved.pid(), &unpinned);

    let mut packer = Background::packer(&[&moved.target(), &stays.target()]);
    packer.wait_for_mask(&[moved.pid()], &[4]);
    packer.wait_until("both packed", |_| mask(stays.pid()) != unpinned);
    packer.stop();
    assert_eq!([mask(moved.pid()), mask(stays.pid())], [unpinned.clone(), unpinned]);
}

#[test]
#[ignore = "runs in the lab"]
fn old_v2_cpusets_are_put_back_with_their_pins() {
    lab::inside!();
    let (top, explicit) = (TestCpuset::new(), TestCpuset::new());
    top.set_cpus("0-2");
    explicit.set_cpus("0-2");
    for cgroup in [&top, &explicit] {
        fs::write(cgroup.0.join("cpuset.mems"), "0").unwrap();
    }
    fs::write(top.0.join("cgroup.subtree_control"), "+cpuset").unwrap();
    let inherits = top.child();
    let (heir, mut other) =
        (TestProcess::start_in(&inherits.0), TestProcess::start_in(&explicit.0));
    let pinned = other.thread();
    let mut packer = Background::packer(&[&inherits.target(), &explicit.target()]);
    packer.wait_for_mask(&[heir.pid(), other.pid()], &[0]);
    // This kernel could never empty it again, so its threads are packed instead.
    assert_eq!([inherits.cpus(), explicit.cpus()], ["", "0"]);

    other.busy_thread();
    packer.wait_for_mask(&[other.pid()], &[0, 1]);
    pin(pinned, &[1]);
    other.rest();
    packer.wait_until("the cpuset given up", |_| explicit.cpus() == "0-2");
    // This kernel resets the mask just after the write, and the packer then sets it again.
    sleep(Duration::from_millis(500));
    packer.wait_for_mask(&[pinned], &[1]);
    packer.stop();
    assert_eq!([heir.pid(), other.pid(), pinned].map(mask), [cpus(0..3), cpus(0..3), vec![1]]);
    assert!(fs::write(explicit.0.join("cpuset.cpus"), "\n").is_err(), "the kernel does refuse");
}
