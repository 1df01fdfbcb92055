//! A cgroup's `cpuset.cpus`, on v1 and v2.

use std::io;
use std::path::{Path, PathBuf};

use super::cgroup::{self, Hierarchy};
use super::cpus::CpuSet;
use super::process::Pid;
use super::root::{self, Root};

const CPUS: &str = "cpuset.cpus";

/// The CPUs that the thread's cpuset leaves it; `None` where cpusets are not in use or in sight.
pub fn cpus_of(tid: Pid) -> Option<CpuSet> {
    let own = Hierarchy::with("cpuset")?.cgroup_of_thread(tid)?;
    // On v2 a cgroup has the files only if its parent passes the controller down.
    own.lineage().find_map(|cgroup| effective(cgroup.dir()).ok())
}

/// Whether the thread is a vCPU that libvirt has pinned. It writes the pin to the vCPU's own cgroup
/// as well as to its mask, so the mask is no narrower than the cpuset.
pub fn pins_vcpu(tid: Pid) -> bool {
    let is_for_a_vcpu = |dir: &Path| {
        let number = dir.file_name().and_then(|name| name.to_str()?.strip_prefix("vcpu"));
        number.is_some_and(|number| number.parse::<u32>().is_ok())
    };
    let own = Hierarchy::with("cpuset").and_then(|tree| tree.cgroup_of_thread(tid));
    own.is_some_and(|own| {
        let dir = own.dir();
        is_for_a_vcpu(dir)
            && effective(dir).is_ok_and(|cpus| ceiling(dir).is_ok_and(|all| cpus != all))
    })
}

/// What was written. On v2, empty means the same as the parent.
pub fn configured(dir: &Path) -> io::Result<CpuSet> {
    read(&dir.join(CPUS))
}

/// What the cgroup would get if it asked for everything.
pub fn ceiling(dir: &Path) -> io::Result<CpuSet> {
    effective(dir.parent().unwrap_or(dir))
}

fn effective(dir: &Path) -> io::Result<CpuSet> {
    read(&dir.join("cpuset.cpus.effective")).or_else(|_| read(&dir.join("cpuset.effective_cpus")))
}

fn read(path: &Path) -> io::Result<CpuSet> {
    root::read(path)?.parse().map_err(|error| root::naming(path, io::Error::other(error)))
}

pub(super) fn write(dir: &Path, cpus: &CpuSet) -> io::Result<()> {
    // The newline makes an empty set a write that the kernel sees.
    root::write_once(&dir.join(CPUS), &format!("{cpus}\n"))
}

pub(super) fn is_v1(dir: &Path) -> bool {
    dir.join("tasks").is_file()
}

/// Whether the cgroup's CPUs can be narrowed and later put back, overriding nobody's choice.
pub fn can_narrow(dir: &Path) -> bool {
    let Ok(own) = configured(dir) else { return false };
    let says = |file: &str, plain| root::read(&dir.join(file)).map_or(true, |text| text == plain);
    let follows = |child: &PathBuf| {
        configured(child).map_or(true, |cpus| cpus.is_empty() || (is_v1(dir) && cpus == own))
    };
    says("cpuset.cpu_exclusive", "0")
        && says("cpuset.cpus.partition", "member")
        && (!own.is_empty() || (!is_v1(dir) && can_be_emptied()))
        && cgroup::subtree(dir).iter().skip(1).all(follows)
}

/// Before Linux 7.0, a cpuset that has tasks refuses an empty `cpuset.cpus` even on v2, so one that
/// inherited its CPUs could never be made to again.
fn can_be_emptied() -> bool {
    Root::host().kernel_version() >= (7, 0)
}

/// Moves the cgroup from one set to another, and on v1 the children that have the same.
///
/// A v1 child must stay within its parent, so the tree passes through the union of the two.
pub fn change(dir: &Path, from: &CpuSet, to: &CpuSet) -> io::Result<()> {
    if !is_v1(dir) {
        return write(dir, to);
    }
    let mut dirs = cgroup::subtree(dir);
    dirs.retain(|dir| configured(dir).is_ok_and(|cpus| cpus == *from));
    let union: CpuSet = [from, to].into_iter().collect();
    let widened = dirs.iter().map(|dir| (dir, &union));
    for (dir, cpus) in widened.chain(dirs.iter().rev().map(|dir| (dir, to))) {
        match write(dir, cpus) {
            Err(_) if !dir.exists() => {}
            written => written?,
        }
    }
    Ok(())
}
