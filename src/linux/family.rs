//! The threads that can inherit a CPU mask, and the journal's record of narrowing them.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::{fmt, io};

use serde::{Deserialize, Serialize};

use super::affinity::{get, stems_from, undo_in_passes, unpin, unpinned};
use super::cpus::CpuSet;
use super::process::{Pid, Process, Stat};
use super::{cgroup, cpu_time, root};

/// The present, on the clock of a thread's start time.
pub fn ticks_since_boot() -> u64 {
    (cpu_time::uptime().as_secs_f64() * rustix::param::clock_ticks_per_second() as f64) as u64
}

/// Where threads that inherit a mask turn up.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Family {
    /// A process and its descendants.
    Process {
        pid: Pid,
        started: u64,
    },
    Cgroup {
        dir: PathBuf,
    },
}

impl fmt::Display for Family {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Process { pid, .. } => write!(f, "pid {pid}"),
            Self::Cgroup { dir } => write!(f, "the threads in {}", dir.display()),
        }
    }
}

/// A family's threads.
#[derive(Debug, Default)]
pub struct Threads {
    pub own: Vec<Pid>,
    /// Those of a process's children, and of theirs.
    pub descendants: Vec<Pid>,
}

impl Family {
    /// `may_have_forked` says which of a process's threads are worth asking for their children.
    pub fn threads(&self, may_have_forked: impl Fn(Pid) -> bool) -> Threads {
        match self {
            Self::Cgroup { dir } => Threads { own: cgroup_threads(dir), descendants: Vec::new() },
            Self::Process { pid, started } => {
                let process = Process::open(*pid).ok().filter(|now| now.started() == *started);
                let own = process.and_then(|held| held.thread_ids().ok()).unwrap_or_default();
                let mut parents: Vec<Pid> = own.clone();
                parents.retain(|tid| may_have_forked(*tid));
                let mut descendants = Vec::new();
                while let Some(parent) = parents.pop() {
                    let children =
                        ids(Path::new(&format!("/proc/{parent}/task/{parent}/children")));
                    let threads = |child| Process::open(child).ok()?.thread_ids().ok();
                    let threads: Vec<Pid> =
                        children.into_iter().filter_map(threads).flatten().collect();
                    descendants.extend(&threads);
                    parents.extend(threads);
                }
                Threads { own, descendants }
            }
        }
    }
}

/// The threads in a cgroup and below it.
pub fn cgroup_threads(dir: &Path) -> Vec<Pid> {
    let file = if dir.join("tasks").is_file() { "tasks" } else { "cgroup.threads" };
    cgroup::subtree(dir).iter().flat_map(|dir| ids(&dir.join(file))).collect()
}

/// A thread in another pid namespace is listed as 0, which in a syscall would mean ourselves.
fn ids(path: &Path) -> Vec<Pid> {
    let listed = root::read(path).unwrap_or_default();
    listed
        .split_whitespace()
        .filter_map(|id| id.parse().ok().filter(|id| *id > 0))
        .map(Pid)
        .collect()
}

/// Unpinned threads that were given a narrower mask. Part of the journal's format.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Narrowed {
    pub family: Family,
    /// Each thread's id and start time.
    pub threads: BTreeSet<(Pid, u64)>,
    /// A thread of the family that started at this tick or later may have inherited a mask.
    pub since: u64,
    /// Those of them that are known to be someone else's. A tick is too coarse to tell them by.
    #[serde(default)]
    pub others: BTreeSet<(Pid, u64)>,
    /// A thread that has any other mask was pinned by someone else, and is left alone.
    pub masks: BTreeSet<CpuSet>,
}

impl Narrowed {
    pub fn covers(&self, tid: Pid, started: u64) -> bool {
        self.may_have_inherited(tid, started) || self.threads.contains(&(tid, started))
    }

    fn may_have_inherited(&self, tid: Pid, started: u64) -> bool {
        started >= self.since && !self.others.contains(&(tid, started))
    }

    pub fn undo(&self) -> io::Result<()> {
        let mut seen = BTreeSet::new();
        let list = || {
            let Threads { own, descendants } = self.family.threads(|_| true);
            let strays = self.threads.iter().map(|(tid, _)| (*tid, false));
            let family = own.into_iter().chain(descendants).map(|tid| (tid, true));
            Ok(family.chain(strays).filter(|(tid, _)| seen.insert(*tid)).collect())
        };
        undo_in_passes(list, |tid, in_family| self.put_back(tid, in_family))
    }

    fn put_back(&self, tid: Pid, in_family: bool) -> io::Result<bool> {
        let started = Stat::of_thread(tid)?.started;
        let may_have_inherited = in_family && self.may_have_inherited(tid, started);
        if !(self.threads.contains(&(tid, started)) || may_have_inherited) {
            return Ok(false);
        }
        let (current, unpinned) = (get(tid)?, unpinned(tid)?);
        let ours = self.masks.iter().any(|given| stems_from(&current, given, &unpinned));
        if ours { unpin(tid).map(|()| true) } else { Ok(false) }
    }
}
