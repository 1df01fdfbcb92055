//! A running `overbook run --pack`, and the kernel's own word on masks and cpusets.

use std::fs;
use std::path::{Path, PathBuf};

use rustix::process::Pid;

use super::background::Background;
use super::cgroup::unique;
use super::sysroot::cpu_list;

pub const NEEDS: &str = "packing needs root and two big cores";

pub fn can_pack() -> bool {
    super::is_root() && packed().len() < mask(std::process::id()).len()
}

/// The CPUs of the first big core that this process may use, where idle targets end up.
pub fn packed() -> Vec<u32> {
    let allowed = mask(std::process::id());
    let siblings =
        format!("/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list", allowed[0]);
    let siblings = cpu_list(&fs::read_to_string(siblings).unwrap());
    siblings.into_iter().filter(|cpu| allowed.contains(cpu)).collect()
}

pub fn mask(tid: u32) -> Vec<u32> {
    let set = rustix::thread::sched_getaffinity(Pid::from_raw(tid as i32)).unwrap();
    (0..1024).filter(|cpu| set.is_set(*cpu as usize)).collect()
}

/// In nanoseconds; `None` on a kernel that does not show it.
pub fn slice(tid: u32) -> Option<u64> {
    let sched = fs::read_to_string(format!("/proc/{tid}/sched")).ok()?;
    sched.lines().find(|line| line.starts_with("se.slice"))?.rsplit(' ').next()?.parse().ok()
}

/// Pins one thread as an admin would.
pub fn pin(tid: u32, cpus: &[u32]) {
    let mut set = rustix::thread::CpuSet::new();
    cpus.iter().for_each(|cpu| set.set(*cpu as usize));
    rustix::thread::sched_setaffinity(Pid::from_raw(tid as i32), &set).unwrap();
}

pub fn threads(pid: u32) -> Vec<u32> {
    let tasks = fs::read_dir(format!("/proc/{pid}/task")).unwrap().flatten();
    tasks.map(|task| task.file_name().to_str().unwrap().parse().unwrap()).collect()
}

pub fn thread_named(pid: u32, name: &str) -> u32 {
    let comm = |tid: &u32| fs::read_to_string(format!("/proc/{pid}/task/{tid}/comm")).unwrap();
    threads(pid).into_iter().find(|tid| comm(tid).trim() == name).unwrap()
}

impl Background {
    pub fn packer(args: &[&str]) -> Self {
        Self::start(["run", "--pack", "--no-reclaim"].iter().chain(args).copied())
    }

    #[track_caller]
    pub fn wait_for_mask(&mut self, tids: &[u32], cpus: &[u32]) {
        let what = format!("threads {tids:?} on CPUs {cpus:?}");
        self.wait_until(&what, |_| tids.iter().all(|tid| mask(*tid) == cpus));
    }
}

/// A cgroup with the cpuset controller, on v1 or v2. Drop its processes and children first.
pub struct TestCpuset(pub PathBuf);

const V1_MOUNT: &str = "/sys/fs/cgroup/cpuset";

impl TestCpuset {
    pub fn is_v1() -> bool {
        Path::new(V1_MOUNT).join("tasks").exists()
    }

    pub fn available() -> bool {
        let enabled = fs::read_to_string("/sys/fs/cgroup/cgroup.subtree_control");
        Self::is_v1() || enabled.is_ok_and(|controllers| controllers.contains("cpuset"))
    }

    /// With all its parent's CPUs: by copy on v1, and by inheritance on v2.
    pub fn new() -> Self {
        let top = if Self::is_v1() { V1_MOUNT } else { "/sys/fs/cgroup" };
        Self::below(Path::new(top), &unique("overbook-test"))
    }

    pub fn child(&self) -> Self {
        Self::below(&self.0, &unique("child"))
    }

    fn below(parent: &Path, name: &str) -> Self {
        let made = Self(parent.join(name));
        fs::create_dir(&made.0).unwrap();
        for file in ["cpuset.cpus", "cpuset.mems"].iter().filter(|_| Self::is_v1()) {
            fs::write(made.0.join(file), fs::read(parent.join(file)).unwrap()).unwrap();
        }
        made
    }

    pub fn target(&self) -> String {
        format!("cgroup:{}", self.0.display())
    }

    /// Empty where it inherits.
    pub fn cpus(&self) -> String {
        fs::read_to_string(self.0.join("cpuset.cpus")).unwrap_or_default().trim().into()
    }

    pub fn set_cpus(&self, list: &str) {
        fs::write(self.0.join("cpuset.cpus"), format!("{list}\n")).unwrap();
    }
}

impl Drop for TestCpuset {
    fn drop(&mut self) {
        super::cgroup::remove(&self.0);
    }
}
