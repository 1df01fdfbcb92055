//! The CPUs that a thread may run on, and the journal's record of narrowing them.

use std::collections::BTreeSet;
use std::ffi::c_ulong;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;
use std::{fmt, io};

use serde::{Deserialize, Serialize};

use super::cpus::{Cpu, CpuSet};
use super::process::{Pid, Process, Stat};
use super::root::{self, Root};
use super::{cgroup, cpu_layout, cpu_time, cpuset};

/// The largest `NR_CPUS`. libc's `cpu_set_t` stops at 1,024, which POWER machines pass.
const MASK_BITS: u32 = 8192;
type Mask = [c_ulong; (MASK_BITS / c_ulong::BITS) as usize];
const NO_CPUS: Mask = [0; (MASK_BITS / c_ulong::BITS) as usize];

/// A thread inherits a mask before it can be listed, so one pass is not enough.
const MOST_UNDO_PASSES: usize = 20;

static ISOLATED: LazyLock<CpuSet> = LazyLock::new(|| cpu_layout::isolated(&Root::host()));

/// Only the CPUs that are online.
pub fn get(tid: Pid) -> io::Result<CpuSet> {
    let mut mask = NO_CPUS;
    // SAFETY: the kernel writes at most `size_of::<Mask>()` bytes, to a live array of that size.
    let written = unsafe {
        libc::syscall(libc::SYS_sched_getaffinity, tid.0, size_of::<Mask>(), mask.as_mut_ptr())
    };
    let bits = u32::try_from(written).map_err(|_| io::Error::last_os_error())? * 8;
    let is_set = |cpu: &u32| mask[(cpu / c_ulong::BITS) as usize] >> (cpu % c_ulong::BITS) & 1 == 1;
    Ok((0..bits).filter(is_set).map(Cpu).collect())
}

pub fn set(tid: Pid, cpus: &CpuSet) -> io::Result<()> {
    set_mask(tid, &mask_of(cpus))
}

/// Asks for every CPU that could ever exist, but the isolated ones. Since 6.2 the kernel remembers
/// the request, so asking for today's CPUs would keep the thread off any that are added later.
pub fn unpin(tid: Pid) -> io::Result<()> {
    set_mask(tid, &mask_of(&ISOLATED).map(|word| !word))
}

fn mask_of(cpus: &CpuSet) -> Mask {
    let mut mask = NO_CPUS;
    for Cpu(cpu) in cpus.iter().take_while(|cpu| cpu.0 < MASK_BITS) {
        mask[(cpu / c_ulong::BITS) as usize] |= 1 << (cpu % c_ulong::BITS);
    }
    mask
}

fn set_mask(tid: Pid, mask: &Mask) -> io::Result<()> {
    // SAFETY: the kernel reads at most `size_of::<Mask>()` bytes, from a live array of that size.
    let result = unsafe {
        libc::syscall(libc::SYS_sched_setaffinity, tid.0, size_of::<Mask>(), mask.as_ptr())
    };
    if result == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}

/// The mask that the thread would have if nobody had pinned it.
pub fn unpinned(tid: Pid) -> io::Result<CpuSet> {
    let cpus = cpuset::cpus_of(tid).map_or_else(|| cpu_layout::online(&Root::host()), Ok)?;
    Ok(&cpus - &ISOLATED)
}

/// Whether `current` is what the kernel would now make of a request for `given`. It falls back
/// on all that is allowed once none of `given` is, and shows a sleeper on offline CPUs as empty.
pub fn stems_from(current: &CpuSet, given: &CpuSet, unpinned: &CpuSet) -> bool {
    let left = given & unpinned;
    *current == left || (left.is_empty() && unpinned.is_subset(current))
}

pub fn is_real_time(tid: Pid) -> bool {
    const SCHED_DEADLINE: i32 = 6;
    // SAFETY: the call takes no pointer. It is made directly because musl's wrapper is a stub.
    let policy = unsafe { libc::syscall(libc::SYS_sched_getscheduler, tid.0) } as i32;
    matches!(
        policy & !libc::SCHED_RESET_ON_FORK,
        libc::SCHED_FIFO | libc::SCHED_RR | SCHED_DEADLINE
    )
}

/// Whether the error only says that the thread has exited.
pub fn has_exited(tid: Pid, error: &io::Error) -> bool {
    error.kind() == io::ErrorKind::NotFound
        || get(tid).is_err_and(|error| error.raw_os_error() == Some(libc::ESRCH))
}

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
    /// A thread that has any other mask was pinned by someone else, and is left alone.
    pub masks: BTreeSet<CpuSet>,
}

impl Narrowed {
    pub fn covers(&self, tid: Pid, started: u64) -> bool {
        started >= self.since || self.threads.contains(&(tid, started))
    }

    pub fn undo(&self) -> io::Result<()> {
        let mut seen = BTreeSet::new();
        let mut outcome = Ok(());
        for _ in 0..MOST_UNDO_PASSES {
            let Threads { own, descendants } = self.family.threads(|_| true);
            let strays = self.threads.iter().map(|(tid, _)| (*tid, false));
            let family = own.into_iter().chain(descendants).map(|tid| (tid, true));
            let mut any_put_back = false;
            for (tid, in_family) in family.chain(strays).filter(|(tid, _)| seen.insert(*tid)) {
                match self.put_back(tid, in_family) {
                    Ok(put_back) => any_put_back |= put_back,
                    Err(error) if has_exited(tid, &error) => {}
                    Err(error) => outcome = Err(error),
                }
            }
            if !any_put_back {
                break;
            }
        }
        outcome
    }

    fn put_back(&self, tid: Pid, in_family: bool) -> io::Result<bool> {
        let started = Stat::of_thread(tid)?.started;
        if !(self.threads.contains(&(tid, started)) || in_family && started >= self.since) {
            return Ok(false);
        }
        let (current, unpinned) = (get(tid)?, unpinned(tid)?);
        let ours = self.masks.iter().any(|given| stems_from(&current, given, &unpinned));
        if ours { unpin(tid).map(|()| true) } else { Ok(false) }
    }
}
