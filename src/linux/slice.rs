//! How long a thread may run before another on its CPU gets a turn (Linux 6.12).

use std::io;
use std::iter::repeat;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::affinity::undo_in_passes;
use super::check;
use super::process::{Pid, Process, all_pids};

/// The kernel's bounds are 100 µs and 100 ms. Below this, a slice is no longer than its own.
pub const SHORTEST: Duration = Duration::from_millis(4);
pub const LONGEST: Duration = Duration::from_millis(100);

/// The first version of the kernel's `sched_attr`, which leaves utilisation clamps alone.
#[repr(C)]
#[derive(Default)]
struct Attributes {
    size: u32,
    policy: i32,
    flags: u64,
    nice: i32,
    priority: u32,
    runtime: u64,
    deadline: u64,
    period: u64,
}

impl Attributes {
    fn of(tid: Pid) -> io::Result<Self> {
        let mut read = Self::default();
        // SAFETY: the kernel writes at most `size_of::<Self>()` bytes, to a live `Self`.
        let result = unsafe {
            libc::syscall(libc::SYS_sched_getattr, tid.0, &raw mut read, size_of::<Self>(), 0)
        };
        check(result).map(|()| read)
    }

    fn set(&self, tid: Pid) -> io::Result<()> {
        // SAFETY: the kernel reads `self.size` bytes, which it set to no more than `Self` has.
        check(unsafe { libc::syscall(libc::SYS_sched_setattr, tid.0, &raw const *self, 0) })
    }

    /// Under any other policy `runtime` means something else, or nothing.
    fn slice(&self) -> Option<u64> {
        let fair = matches!(self.policy, libc::SCHED_OTHER | libc::SCHED_BATCH);
        Some(self.runtime).filter(|nanos| fair && *nanos > 0)
    }
}

/// A slice whose last digits are random. The kernel does not say who set a slice, and children
/// inherit it, so those digits are what marks it as ours. Part of the journal's format.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Slice {
    nanos: u64,
}

impl Slice {
    /// `None` on a kernel that has no slices for single threads.
    pub fn about(length: Duration) -> Option<Self> {
        let nanos = length.clamp(SHORTEST, LONGEST).as_nanos() as u64 - fastrand::u64(1..100_000);
        usual().map(|_| Self { nanos })
    }

    /// Leaves alone a thread that has a slice of its own, and not the [`usual`] one.
    pub fn give(self, tid: Pid, usual: Option<u64>) -> io::Result<()> {
        let attributes = Attributes::of(tid)?;
        if attributes.slice().is_none_or(|nanos| Some(nanos) != usual) {
            return Ok(());
        }
        Attributes { runtime: self.nanos, ..attributes }.set(tid)
    }

    /// Says whether the thread had it.
    pub fn take_back(self, tid: Pid) -> io::Result<bool> {
        let attributes = Attributes::of(tid)?;
        if attributes.slice() != Some(self.nanos) {
            return Ok(false);
        }
        Attributes { runtime: 0, ..attributes }.set(tid).map(|()| true)
    }

    /// Looks at every thread on the host, since an heir can be anywhere by now.
    pub fn undo(self) -> io::Result<()> {
        let threads = |pid| Process::open(pid).ok()?.thread_ids().ok();
        let list =
            || Ok(all_pids()?.into_iter().filter_map(threads).flatten().zip(repeat(())).collect());
        undo_in_passes(list, |tid, ()| self.take_back(tid))
    }
}

/// The slice of a thread that nobody has given one, going by init's. It changes with the number
/// of CPUs.
pub fn usual() -> Option<u64> {
    Attributes::of(Pid(1)).ok()?.slice()
}
