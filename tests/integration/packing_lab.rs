//! `run --pack` on real kernels with SMT, NUMA, hotplug and cgroup v2. The CPUs are emulated, so
//! these tests look at masks and never at speed.

use std::fs;
use std::thread::sleep;
use std::time::Duration;

use serde_json::json;

use crate::support::background::Background;
use crate::support::lab::{self, Lab};
use crate::support::packing::{TestCpuset, mask, pin};
use crate::support::program::overbook;
use crate::support::puppet::Puppet;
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

    let mut puppet = Puppet::start();
    let mut packer = Background::packer(&[&puppet.target()]);
    packer.wait_for_mask(&[puppet.pid()], &cpus(0..4));
    let one = puppet.busy_thread();
    packer.wait_for_mask(&[puppet.pid(), one], &cpus(0..8));
    let many = [(); 4].map(|()| puppet.busy_thread());
    packer.wait_for_mask(&many, &cpus(0..16));
    puppet.rest();
    packer.wait_for_mask(&many, &cpus(0..4));
    packer.stop();
}

#[test]
#[ignore = "runs in the lab"]
fn packed_cpus_going_offline_are_survived() {
    lab::inside!();
    let cgroup = TestCpuset::new();
    cgroup.set_cpus("4-15");
    let puppet = Puppet::start_in(&cgroup.0);
    let mut packer = Background::packer(&[&puppet.target()]);
    packer.wait_for_mask(&[puppet.pid()], &cpus(4..8));
    set_online(4..8, false);
    packer.wait_for_mask(&[puppet.pid()], &cpus(8..12));
    packer.stop();

    // It was freed while CPUs were offline or forbidden, and must get those too.
    set_online(4..8, true);
    cgroup.set_cpus("0-15");
    assert_eq!(mask(puppet.pid()), cpus(0..16));
}

#[test]
#[ignore = "runs in the lab"]
fn a_process_is_packed_on_the_node_that_holds_its_memory() {
    lab::inside!();
    let second_node = TestCpuset::new();
    fs::write(second_node.0.join("cpuset.mems"), "1").unwrap();
    let moved = Puppet::start_in(&second_node.0);
    let stays = Puppet::start();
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
    let (heir, mut other) = (Puppet::start_in(&inherits.0), Puppet::start_in(&explicit.0));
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
    sleep(Duration::from_millis(500));
    assert_eq!(mask(pinned), [1]);
    packer.stop();
    assert_eq!([heir.pid(), other.pid(), pinned].map(mask), [cpus(0..3), cpus(0..3), vec![1]]);
    assert!(fs::write(explicit.0.join("cpuset.cpus"), "\n").is_err(), "the kernel does refuse");
}
