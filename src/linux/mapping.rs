//! Memory that this process maps for a guest.

use std::ffi::c_void;
use std::io;
use std::ptr;
use std::sync::atomic::AtomicU64;

use rustix::fs::{MemfdFlags, ftruncate, memfd_create};
use rustix::mm::{Advice, MapFlags, ProtFlags, madvise, mlock, mmap, mmap_anonymous, munmap};

use crate::units::Bytes;

const ALIGNMENT: usize = 2 << 20;
const READ_WRITE: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);

/// Zeroed memory, aligned to 2 MiB. An inaccessible margin on each side keeps the kernel from
/// merging it with a neighbour, so it is exactly one line of `/proc/PID/maps`.
#[derive(Debug)]
pub struct Mapping {
    reserved: *mut c_void,
    start: *mut c_void,
    len: usize,
}

// SAFETY: the memory belongs to no thread, and is only ever reached as atomics.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

impl Mapping {
    /// Private anonymous memory, in base pages.
    pub fn base_pages(size: Bytes) -> io::Result<Self> {
        let mapping = Self::anonymous(size)?;
        // Only a kernel without huge pages refuses, and there the request already holds.
        let _ = mapping.advise(Advice::LinuxNoHugepage);
        Ok(mapping)
    }

    /// Private anonymous memory, in transparent huge pages where the kernel has them to give.
    pub fn huge_pages(size: Bytes) -> io::Result<Self> {
        let mapping = Self::anonymous(size)?;
        mapping.advise(Advice::LinuxHugepage)?;
        Ok(mapping)
    }

    /// Shared memory, as a VMM uses for virtiofs or vhost-user.
    pub fn memfd(size: Bytes) -> io::Result<Self> {
        let mapping = Self::reserve(size)?;
        let file = memfd_create("guest-ram", MemfdFlags::CLOEXEC)?;
        ftruncate(&file, size.0)?;
        let flags = MapFlags::SHARED | MapFlags::FIXED;
        // SAFETY: this replaces part of a reservation that `mapping` owns and has not lent out.
        unsafe { mmap(mapping.start, mapping.len, READ_WRITE, flags, &file, 0) }?;
        Ok(mapping)
    }

    fn anonymous(size: Bytes) -> io::Result<Self> {
        let mapping = Self::reserve(size)?;
        let flags = MapFlags::PRIVATE | MapFlags::FIXED | MapFlags::NORESERVE;
        // SAFETY: this replaces part of a reservation that `mapping` owns and has not lent out.
        unsafe { mmap_anonymous(mapping.start, mapping.len, READ_WRITE, flags) }?;
        Ok(mapping)
    }

    fn reserve(size: Bytes) -> io::Result<Self> {
        let len = isize::try_from(size.0).map_err(|_| io::ErrorKind::OutOfMemory)? as usize;
        let (closed, flags) = (ProtFlags::empty(), MapFlags::PRIVATE | MapFlags::NORESERVE);
        // SAFETY: the kernel picks an address that nothing uses.
        let reserved =
            unsafe { mmap_anonymous(ptr::null_mut(), len + 2 * ALIGNMENT, closed, flags) }?;
        let start = reserved.map_addr(|address| (address + 1).next_multiple_of(ALIGNMENT));
        Ok(Self { reserved, start, len })
    }

    fn advise(&self, advice: Advice) -> io::Result<()> {
        // SAFETY: the range is this mapping, and advice on page size leaves its contents alone.
        Ok(unsafe { madvise(self.start, self.len, advice) }?)
    }

    /// Lets KSM merge the first `size` of it.
    pub fn allow_merging(&self, size: Bytes) -> io::Result<()> {
        // SAFETY: the range lies in this mapping, and merging leaves its contents alone.
        Ok(unsafe { madvise(self.start, self.len.min(size.0 as usize), Advice::LinuxMergeable) }?)
    }

    pub fn lock(&self) -> io::Result<()> {
        // SAFETY: the range is this mapping.
        Ok(unsafe { mlock(self.start, self.len) }?)
    }

    pub fn address(&self) -> u64 {
        self.start.expose_provenance() as u64
    }

    pub fn size(&self) -> Bytes {
        Bytes(self.len as u64)
    }

    /// Atomics, because a guest may write to any word at any time.
    pub fn words(&self) -> &[AtomicU64] {
        // SAFETY: the range is mapped, aligned and initialised for as long as `self` lives.
        unsafe { std::slice::from_raw_parts(self.start.cast(), self.len / size_of::<u64>()) }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: the reservation is this value's own, and nothing borrows from it any more.
        let _ = unsafe { munmap(self.reserved, self.len + 2 * ALIGNMENT) };
    }
}
