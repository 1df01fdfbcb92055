//! A real KVM guest in a cgroup of its own, and what the kernel says of its memory.

use std::fs;

use serde_json::Value;

use super::cgroup::{TestCgroup, unique};
use super::guest::{Guest, can_start_guests};
use super::program::{Finished, overbook};

pub const MIB: u64 = 1 << 20;
pub const PAGE: u64 = 4096;

pub const NEEDS: &str = "this needs root, swap, and access to /dev/kvm: use scripts/test";

pub fn can_swap_guests() -> bool {
    let has_swap = fs::read_to_string("/proc/swaps").is_ok_and(|swaps| swaps.lines().count() > 1);
    super::is_root() && can_start_guests() && has_swap
}

/// Fields drop in order: the guest before its cgroup.
pub struct TestVm {
    pub guest: Guest,
    pub cgroup: TestCgroup,
    pub name: String,
}

impl TestVm {
    /// `args` are those of `load microvm`, split at spaces.
    #[track_caller]
    pub fn start(args: &str) -> Self {
        Self::start_in(TestCgroup::new(), args)
    }

    #[track_caller]
    pub fn start_in(cgroup: TestCgroup, args: &str) -> Self {
        let name = unique("test");
        let args: Vec<&str> =
            ["--name", &name].into_iter().chain(args.split_whitespace()).collect();
        Self { guest: Guest::start_in(&[cgroup.dir()], &args), cgroup, name }
    }

    pub fn target(&self) -> String {
        self.guest.target(&self.name)
    }

    /// `overbook` with `args`, split at spaces, and this VM as the target.
    pub fn run(&self, args: &str) -> Finished {
        overbook(args.split_whitespace().chain([self.target().as_str()]))
    }

    /// Its row in the JSON of a command that must succeed.
    #[track_caller]
    pub fn row(&self, args: &str) -> Value {
        self.run(&format!("{args} --json")).succeeds().json()["targets"][0].take()
    }

    pub fn size(&self) -> u64 {
        bytes(&self.guest.ready, "filled")
    }

    pub fn hot(&self) -> u64 {
        bytes(&self.guest.ready, "hot")
    }

    pub fn cold(&self) -> u64 {
        self.size() - self.hot()
    }

    pub fn huge(&self) -> u64 {
        rollup(self.guest.pid(), "AnonHugePages")
    }

    /// The share of its hot pages that have come back from swap.
    pub fn hot_refaulted(&self) -> f64 {
        (self.cgroup.refaults() * PAGE) as f64 / self.hot() as f64
    }

    /// Returns once every hot page has been visited again, so that any refault has happened.
    pub fn lap(&mut self) {
        let goal = self.guest.hops() + 3 * self.hot() / PAGE;
        super::wait_until("the guest has gone round", super::WAIT_TIMEOUT, || {
            self.guest.hops() > goal
        });
    }
}

/// The field `NAME_bytes`.
#[track_caller]
pub fn bytes(row: &Value, name: &str) -> u64 {
    row[format!("{name}_bytes")].as_u64().unwrap_or_else(|| panic!("no {name}_bytes in {row}"))
}

/// A field of `smaps_rollup`, in bytes.
pub fn rollup(pid: u32, key: &str) -> u64 {
    proc_size(pid, "smaps_rollup", key)
}

/// A line such as `Swap: 12 kB` in a file of the process, in bytes.
pub fn proc_size(pid: u32, file: &str, key: &str) -> u64 {
    let text = fs::read_to_string(format!("/proc/{pid}/{file}")).unwrap();
    let kib = text.lines().find_map(|line| line.strip_prefix(key)?.strip_prefix(':')).unwrap();
    kib.split_whitespace().next().unwrap().parse::<u64>().unwrap() << 10
}
