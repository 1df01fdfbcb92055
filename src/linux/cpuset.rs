//! A cgroup's `cpuset.cpus`, on v1 and v2, and the journal's record of narrowing it.

use std::collections::BTreeSet;
use std::io;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::cgroup::{self, Hierarchy};
use super::cpus::CpuSet;
use super::process::Pid;
use super::{affinity, root};

const CPUS: &str = "cpuset.cpus";

/// The CPUs that the thread's cpuset leaves it; `None` where cpusets are not in use or in sight.
pub fn cpus_of(tid: Pid) -> Option<CpuSet> {
    let own = Hierarchy::with("cpuset")?.cgroup_of_thread(tid)?;
    // On v2 a cgroup has the files only if its parent passes the controller down.
    own.lineage().find_map(|cgroup| effective(cgroup.dir()).ok())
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

fn write(dir: &Path, cpus: &CpuSet) -> io::Result<()> {
    // The newline makes an empty set a write that the kernel sees.
    root::write_once(&dir.join(CPUS), &format!("{cpus}\n"))
}

fn is_v1(dir: &Path) -> bool {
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
    let uname = rustix::system::uname();
    let major = uname.release().to_str().ok().and_then(|release| release.split('.').next());
    major.and_then(|major| major.parse::<u32>().ok()).is_some_and(|major| major >= 7)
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

/// A cgroup that was given fewer CPUs. Part of the journal's format.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Narrowed {
    pub dir: PathBuf,
    pub original: CpuSet,
    /// Any other value was written by someone else, and is left alone.
    pub masks: BTreeSet<CpuSet>,
}

impl Narrowed {
    pub fn undo(&self) -> io::Result<()> {
        let pins = pinned_threads(&self.dir);
        let dirs =
            if is_v1(&self.dir) { cgroup::subtree(&self.dir) } else { vec![self.dir.clone()] };
        for dir in dirs {
            match self.put_back(&dir) {
                Err(_) if !dir.exists() => {}
                put_back => put_back?,
            }
        }
        // Before 6.2, a write to `cpuset.cpus` wipes the masks of the threads inside.
        for (tid, pin) in pins {
            if affinity::get(tid).ok() == cpus_of(tid) {
                let _ = affinity::set(tid, &pin);
            }
        }
        Ok(())
    }

    fn put_back(&self, dir: &Path) -> io::Result<()> {
        let (current, ceiling) = (configured(dir)?, ceiling(dir)?);
        // v1 strikes a CPU from every cpuset when it goes offline, and refuses it from then on.
        let kept = |cpus: &CpuSet| if is_v1(dir) { cpus & &ceiling } else { cpus.clone() };
        let ours = self.masks.iter().any(|given| current == kept(given));
        if ours { write(dir, &kept(&self.original)) } else { Ok(()) }
    }
}

fn pinned_threads(dir: &Path) -> Vec<(Pid, CpuSet)> {
    let pin = |tid| {
        let mask = affinity::get(tid).ok()?;
        (mask != cpus_of(tid)?).then_some((tid, mask))
    };
    super::family::cgroup_threads(dir).into_iter().filter_map(pin).collect()
}
