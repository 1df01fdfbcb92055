//! The CPUs that a thread may run on.

use std::ffi::c_ulong;
use std::io;
use std::sync::LazyLock;

use super::cpus::{Cpu, CpuSet};
use super::process::Pid;
use super::root::Root;
use super::{check, cpu_layout, cpuset};

/// The largest `NR_CPUS`. libc's `cpu_set_t` stops at 1,024, which POWER machines pass.
const MASK_BITS: u32 = 8192;
type Mask = [c_ulong; (MASK_BITS / c_ulong::BITS) as usize];
const NO_CPUS: Mask = [0; (MASK_BITS / c_ulong::BITS) as usize];

/// A thread inherits its settings before it can be listed, so one pass is not enough.
const MOST_UNDO_PASSES: usize = 20;

/// What the kernel takes for the caller.
pub const THIS_THREAD: Pid = Pid(0);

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
    check(unsafe {
        libc::syscall(libc::SYS_sched_setaffinity, tid.0, size_of::<Mask>(), mask.as_ptr())
    })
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

/// Calls `put_back` on each thread that `list` gives, with its note, until a pass finds none to
/// put back. A failure does not stop the rest.
pub fn undo_in_passes<T>(
    mut list: impl FnMut() -> io::Result<Vec<(Pid, T)>>,
    put_back: impl Fn(Pid, T) -> io::Result<bool>,
) -> io::Result<()> {
    let mut outcome = Ok(());
    for _ in 0..MOST_UNDO_PASSES {
        let mut any_put_back = false;
        for (tid, note) in list()? {
            match put_back(tid, note) {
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

/// Keeps the thread that made it on some CPUs, until it is dropped.
pub struct Confinement {
    /// `None` if nobody had pinned the thread.
    before: Option<CpuSet>,
}

impl Confinement {
    pub fn to(cpus: &CpuSet) -> io::Result<Self> {
        let before = get(THIS_THREAD)?;
        let own_id = Pid(rustix::thread::gettid().as_raw_pid());
        let pinned = before != unpinned(own_id)?;
        set(THIS_THREAD, cpus).map(|()| Self { before: pinned.then_some(before) })
    }
}

impl Drop for Confinement {
    fn drop(&mut self) {
        let _ = self.before.as_ref().map_or_else(|| unpin(THIS_THREAD), |it| set(THIS_THREAD, it));
    }
}
