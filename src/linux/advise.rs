//! Advice on another process's memory. None of it can change what that memory holds.

use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::fs::FileExt;
use std::sync::LazyLock;

use super::maps::Addresses;
use super::process::{Exited, Process};
use super::root::Root;

#[derive(Clone, Copy, Debug)]
pub enum Advice {
    /// Unmaps pages and writes them to swap. On disk swap they then wait in the swap cache.
    PageOut = 21,
    /// Puts pages first in line for reclaim. On part of a huge page, this splits it.
    Cold = 20,
    /// Starts reading swapped pages into the swap cache.
    WillNeed = 3,
    /// Rebuilds a huge page (Linux 6.1), swapping in or allocating whatever is missing.
    Collapse = 25,
}

/// The kernel's limit on one call.
const MOST_RANGES: usize = 1024;

/// Returns how many of the ranges the kernel refused, as it does locked or unmapped ones.
/// Each range must be shorter than 2 GiB.
pub fn advise(process: &Process, ranges: &[Addresses], advice: Advice) -> io::Result<usize> {
    // Before Linux 6.9, page-out spares a page that KVM has marked as accessed, however long ago,
    // and only clears the mark.
    static SPARES_ACCESSED: LazyLock<bool> =
        LazyLock::new(|| Root::host().kernel_version() < (6, 9));
    if matches!(advice, Advice::PageOut) && *SPARES_ACCESSED {
        advise_once(process, ranges, advice)?;
    }
    advise_once(process, ranges, advice)
}

fn advise_once(process: &Process, ranges: &[Addresses], advice: Advice) -> io::Result<usize> {
    let as_iovec = |range: &Addresses| libc::iovec {
        iov_base: range.start as *mut _,
        iov_len: (range.end - range.start) as usize,
    };
    let all: Vec<libc::iovec> = ranges.iter().map(as_iovec).collect();
    let (mut left, mut refused) = (&all[..], 0);
    while !left.is_empty() {
        let (pidfd, count) = (process.as_fd().as_raw_fd(), left.len().min(MOST_RANGES));
        // SAFETY: the kernel reads `count` live iovecs, and no advice here alters memory.
        let advised = unsafe {
            libc::syscall(libc::SYS_process_madvise, pidfd, left.as_ptr(), count, advice as i32, 0)
        };
        // An error after the first range shows only as a short count; the next call reports it.
        let done = match usize::try_from(advised) {
            Ok(mut bytes) => {
                let covered = |range: &&libc::iovec| {
                    bytes.checked_sub(range.iov_len).map(|rest| bytes = rest).is_some()
                };
                left.iter().take_while(covered).count()
            }
            Err(_) => match io::Error::last_os_error() {
                error if error.raw_os_error() == Some(libc::ESRCH) => return Err(Exited.into()),
                error if error.kind() == io::ErrorKind::PermissionDenied => return Err(error),
                error if error.kind() == io::ErrorKind::Unsupported => return Err(error),
                _ => 0,
            },
        };
        refused += usize::from(done == 0);
        left = &left[done.max(1)..];
    }
    Ok(refused)
}

/// Maps each page again by reading a byte of it, which no advice can do from outside.
pub fn fault_in(process: &Process, pages: impl IntoIterator<Item = u64>) -> io::Result<()> {
    let memory = process.file("mem")?;
    for address in pages {
        // An error means that the page has been unmapped since.
        if let Ok(0) = memory.read_at(&mut [0], address) {
            return Err(Exited.into());
        }
    }
    Ok(())
}

/// Whether this kernel knows the advice: an empty range is checked for nothing else.
pub fn is_known(advice: Advice) -> bool {
    // SAFETY: an empty range touches no memory.
    unsafe { libc::madvise(std::ptr::null_mut(), 0, advice as i32) == 0 }
}
