//! Block devices and mounts: what a file or a device rests on.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};

use rustix::fs::statfs;

use super::cgroup::unescape;
use super::root::Root;

/// The kernel's name for the device at `path`, such as `dm-0`.
pub fn name_of(root: &Root, path: &Path) -> String {
    let device = fs::canonicalize(root.path(path)).unwrap_or_else(|_| path.into());
    device.file_name().unwrap_or_default().to_string_lossy().into()
}

pub fn is_on_zvol(root: &Root, device: &str) -> bool {
    device.starts_with("zd") || under(root, device).iter().any(|it| is_on_zvol(root, it))
}

/// Whether it is, or every device under it is, as with LVM on LUKS.
pub fn is_encrypted(root: &Root, device: &str) -> bool {
    let uuid = root.read(format!("/sys/class/block/{device}/dm/uuid")).unwrap_or_default();
    let under = under(root, device);
    // cryptsetup sets up dm-verity and dm-integrity too, and neither encrypts.
    uuid.starts_with("CRYPT-") && !uuid.contains("VERITY") && !uuid.contains("INTEGRITY")
        || !under.is_empty() && under.iter().all(|it| is_encrypted(root, it))
}

fn under(root: &Root, device: &str) -> Vec<String> {
    let entries = fs::read_dir(root.path(format!("/sys/class/block/{device}/slaves")));
    entries
        .into_iter()
        .flatten()
        .flatten()
        .map(|it| it.file_name().to_string_lossy().into())
        .collect()
}

pub struct Mount {
    pub source: PathBuf,
    point: PathBuf,
    pub kind: String,
}

pub fn mount_holding(root: &Root, path: &Path) -> Option<Mount> {
    let parse = |line: &str| match line.split(' ').collect::<Vec<_>>()[..] {
        [source, point, kind, ..] => {
            Some(Mount { source: unescape(source), point: unescape(point), kind: kind.into() })
        }
        _ => None,
    };
    let mounts = root.read("/proc/mounts").ok()?;
    let holding = mounts.lines().filter_map(parse).filter(|mount| path.starts_with(&mount.point));
    holding.max_by_key(|mount| mount.point.components().count())
}

/// The filesystems that matter to a swap file, or to guest RAM.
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
