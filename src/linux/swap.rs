//! Swap areas: listing them, and making and removing a swap file.

use std::ffi::CString;
use std::fs::{self, OpenOptions};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use rustix::fs::{FallocateFlags, IFlags, fallocate, ioctl_setflags, major, minor, statfs};

use super::cgroup::unescape;
use super::root::{Root, field};
use crate::units::{Bytes, Pages, page_size};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SwapArea {
    pub path: PathBuf,
    pub is_file: bool,
    pub size: Bytes,
    pub used: Bytes,
}

impl SwapArea {
    pub fn zram_name(&self) -> Option<&str> {
        let name = self.path.file_name()?.to_str()?;
        (!self.is_file && name.starts_with("zram")).then_some(name)
    }

    /// On its whole device. `None` where it has no single one, as on btrfs.
    pub fn writes_in_flight(&self, root: &Root) -> Option<u64> {
        let file = fs::metadata(&self.path).ok()?;
        let device = if self.is_file { file.dev() } else { file.rdev() };
        let counts = format!("/sys/dev/block/{}:{}/inflight", major(device), minor(device));
        root.read(counts).ok()?.split_whitespace().nth(1)?.parse().ok()
    }
}

pub fn areas(root: &Root) -> Vec<SwapArea> {
    let parse = |line: &str| match line.split_whitespace().collect::<Vec<_>>()[..] {
        [path, kind, size, used, _priority] => Some(SwapArea {
            path: unescape(path),
            is_file: kind == "file",
            size: Bytes::kib(size.parse().ok()?),
            used: Bytes::kib(used.parse().ok()?),
        }),
        _ => None,
    };
    root.read("/proc/swaps").unwrap_or_default().lines().filter_map(parse).collect()
}

/// The memory that zram swap devices occupy.
pub fn zram_occupied(root: &Root) -> Bytes {
    let occupied = |area: &SwapArea| {
        let stats = root.read(format!("/sys/block/{}/mm_stat", area.zram_name()?)).ok()?;
        stats.split_whitespace().nth(2)?.parse().ok().map(Bytes)
    };
    areas(root).iter().filter_map(occupied).sum()
}

/// How much anonymous memory reclaim has looked at since boot, on the whole host.
pub fn scanned(root: &Root) -> Bytes {
    let vmstat = root.read("/proc/vmstat").unwrap_or_default();
    Pages(field(&vmstat, "pgscan_anon").unwrap_or(0)).bytes()
}

/// The filesystems that matter to a swap file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Filesystem {
    Btrfs,
    Zfs,
    Tmpfs,
    Overlay,
    Hugetlbfs,
    Other,
}

impl Filesystem {
    pub fn holding(path: &Path) -> io::Result<Self> {
        Ok(match statfs(path)?.f_type as u32 {
            0x9123_683e => Self::Btrfs,
            0x2fc1_2fc1 => Self::Zfs,
            0x0102_1994 => Self::Tmpfs,
            0x794c_7630 => Self::Overlay,
            0x9584_58f6 => Self::Hugetlbfs,
            _ => Self::Other,
        })
    }

    /// Why a swap file must not go here.
    pub fn unfit_for_swap(self) -> Option<&'static str> {
        match self {
            Self::Zfs => Some("swap on ZFS can deadlock the host"),
            Self::Tmpfs | Self::Hugetlbfs => Some("it is itself in memory"),
            Self::Overlay => Some("overlayfs cannot hold a swap file"),
            Self::Btrfs | Self::Other => None,
        }
    }
}

/// Creates a swap file and turns it on. On failure the caller removes it.
pub fn add_file(path: &Path, size: Bytes) -> io::Result<()> {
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
    match unsafe { libc::swapon(path.as_ptr(), 0) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

/// Turns a swap file off, which brings its pages back into memory, and deletes it.
pub fn remove_file(path: &Path) -> io::Result<()> {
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
