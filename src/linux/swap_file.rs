//! Making and removing a swap file.

use std::ffi::CString;
use std::fs::{self, OpenOptions};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;

use rustix::fs::{FallocateFlags, IFlags, fallocate, ioctl_setflags};

use super::block::Filesystem;
use super::check;
use crate::units::{Bytes, page_size};

/// Creates a swap file and turns it on. On failure the caller removes it.
pub fn add(path: &Path, size: Bytes) -> io::Result<()> {
    let file = OpenOptions::new().write(true).create_new(true).mode(0o600).open(path)?;
    if Filesystem::holding(path)? == Filesystem::Btrfs {
        ioctl_setflags(&file, IFlags::NOCOW)?;
    }
    fallocate(&file, FallocateFlags::empty(), 0, size.pages().bytes().0)?;

    // The header that mkswap writes: version 1, the last page's number, and a signature.
    let last_page = u32::try_from(size.pages().0.saturating_sub(1)).map_err(io::Error::other)?;
    file.write_all_at(&[1u32.to_ne_bytes(), last_page.to_ne_bytes()].concat(), 1024)?;
    file.write_all_at(b"SWAPSPACE2", page_size().0 - 10)?;
    file.sync_all()?;
    drop(file);

    let path = CString::new(path.as_os_str().as_bytes())?;
    // SAFETY: `path` is a live, NUL-terminated string.
    check(unsafe { libc::swapon(path.as_ptr(), 0) })
}

/// Turns a swap file off, which brings its pages back into memory, and deletes it.
pub fn remove(path: &Path) -> io::Result<()> {
    let c_path = CString::new(path.as_os_str().as_bytes())?;
    // SAFETY: `c_path` is a live, NUL-terminated string.
    while unsafe { libc::swapoff(c_path.as_ptr()) } != 0 {
        let error = io::Error::last_os_error();
        match error.raw_os_error() {
            Some(libc::EINTR) => continue,
            Some(libc::ENOENT) => return Ok(()),
            // It was never turned on.
            Some(libc::EINVAL | libc::EPERM) => break,
            _ => return Err(error),
        }
    }
    fs::remove_file(path)
}
