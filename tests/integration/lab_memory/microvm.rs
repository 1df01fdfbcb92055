//! The microVM stands for real guests, so KVM must treat it as one.

use super::host::*;
use crate::support::lab;

fn major_faults(pid: u32) -> u64 {
    let stat = read(format!("/proc/{pid}/stat"));
    stat.rsplit_once(") ").unwrap().1.split(' ').nth(9).unwrap().parse().unwrap()
}

fn pages_swapped_in() -> u64 {
    let vmstat = read("/proc/vmstat");
    vmstat.lines().find_map(|line| line.strip_prefix("pswpin ")).unwrap().parse().unwrap()
}

/// Not for 6.1, where the process does count a swap-in that has no readahead.
#[test]
#[ignore = "runs in the lab"]
fn swap_ins_are_counted_for_the_cgroup_and_not_for_the_process() {
    lab::inside!();
    // Without readahead, each page that comes back is a major fault.
    let cluster = "/proc/sys/vm/page-cluster";
    let usual = read(cluster);
    let _undo = Afterwards(format!("echo {usual} >{cluster}; swapoff /dev/nullb0; rmmod null_blk"));
    shell(&format!("echo 0 >{cluster}"));
    // KVM hands over only a read that it would wait for, and to an emulated CPU a disk is instant.
    shell(
        "modprobe null_blk gb=1 memory_backed=1 irqmode=2 completion_nsec=10000000
         mkswap /dev/nullb0 32768; swapon -p 100 /dev/nullb0",
    );
    let mut vm = Vm::start("--memory 4M --duty 0%");
    let pages = 4 * MIB / PAGE;
    crate::support::wait_until("its RAM is in swap", crate::support::WAIT_TIMEOUT, || {
        // This fails when it falls short.
        let _ = std::fs::write(vm.cgroup.dir().join("memory.reclaim"), "16M");
        vm.cgroup.stat("anon") + vm.cgroup.stat("swapcached") < MIB / 2
    });
    // The VMM's own pages come back first, so that they are not counted.
    vm.guest.ask("touch 0% 1%");

    let counts =
        |vm: &Vm| [major_faults(vm.guest.pid()), vm.cgroup.stat("pgmajfault"), pages_swapped_in()];
    let before = counts(&vm);
    vm.guest.ask("touch 0% 100%");
    let after = counts(&vm);
    let [process, cgroup, read] = [0, 1, 2].map(|at| after[at] - before[at]);
    eprintln!("of {read} pages read, the process counted {process} and the cgroup {cgroup}");
    // An eighth may have stayed in memory, and a hundredth has been touched.
    assert!(read > pages * 4 / 5);
    assert!(cgroup > read * 9 / 10 && process < read / 10);
    vm.guest.assert_intact();
}
