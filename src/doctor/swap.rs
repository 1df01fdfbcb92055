//! Checks of swap: that there is some, that it is safe, and that it keeps guests' secrets.

use std::fs;
use std::path::{Path, PathBuf};

use super::Check;
use super::Status::{Ok, Problem, Warning};
use crate::linux::cgroup::unescape;
use crate::linux::meminfo::MemInfo;
use crate::linux::root::Root;
use crate::linux::swap::{SwapArea, areas};
use crate::memory::obstacle::SWAP_RESERVE;
use crate::text::printable;
use crate::units::Bytes;

pub fn checks(root: &Root) -> Vec<Check> {
    let memory = MemInfo::read(root).unwrap_or_default();
    let (used, total) = (memory.swap_used(), memory.swap_total);
    let amount = match () {
        _ if total == Bytes::ZERO => {
            Check::new(Problem, "swap", "none, so cold memory has nowhere to go")
                .fix(how_to_add(root, memory.total))
        }
        _ if memory.swap_free <= total.scale(SWAP_RESERVE) => {
            let detail = format!("{used} of {total} is in use, and the rest is the host's reserve");
            Check::new(Problem, "swap", detail).fix(how_to_add(root, memory.total))
        }
        _ => Check::new(Ok, "swap", format!("{used} of {total} in use")),
    };
    [amount].into_iter().chain(areas(root).iter().map(|area| safety(root, area))).collect()
}

fn how_to_add(root: &Root, ram: Bytes) -> Vec<String> {
    let gib = (ram.0 >> 31).max(1);
    let taken = root.path("/swapfile").exists();
    let file = if taken { "/swapfile2" } else { "/swapfile" };
    let to_keep = format!("echo '{file} none swap defaults 0 0' >> /etc/fstab");
    match mount_holding(root, Path::new("/")).map(|mount| mount.kind).as_deref() {
        Some(kind @ ("zfs" | "overlay" | "tmpfs" | "9p")) => vec![
            format!("The root is {kind}, which must not hold swap. Use a spare partition:"),
            "mkswap /dev/PARTITION && swapon /dev/PARTITION".into(),
            "or compressed memory:".into(),
            format!("modprobe zram && z=$(zramctl -f -s {gib}G) && mkswap $z && swapon $z"),
        ],
        Some("btrfs") => {
            vec![
                format!("btrfs filesystem mkswapfile --size {gib}G {file} && swapon {file}"),
                to_keep,
            ]
        }
        _ => vec![
            format!(
                "fallocate -l {gib}G {file} && chmod 600 {file} && mkswap {file} && swapon {file}"
            ),
            to_keep,
        ],
    }
}

fn safety(root: &Root, area: &SwapArea) -> Check {
    let path = printable(area.path.as_os_str().as_encoded_bytes());
    let check = |status, detail: &str| Check::new(status, "swap area", format!("{path} {detail}"));
    let device = match area.is_file {
        true => mount_holding(root, &area.path).map(|mount| mount.source),
        false => Some(area.path.clone()),
    };
    let device = device.and_then(|device| fs::canonicalize(root.path(device)).ok());
    let name = device.as_deref().and_then(Path::file_name).unwrap_or_default().to_string_lossy();
    match () {
        _ if area.zram_name().is_some() => {
            check(Ok, "is compressed memory: only what compression saves is freed")
        }
        _ if rests_on(root, &name, &|device| device.starts_with("zd")) => {
            check(Problem, "is on a ZFS volume, which can deadlock the host when it is short of memory")
                .fix([format!("Add swap on a plain partition or zram, then: swapoff {path}")])
        }
        _ if rests_on(root, &name, &|device| is_dm_crypt(root, device)) => check(Ok, "is encrypted"),
        _ => check(Warning, "is not encrypted: guest memory, keys included, will be readable on that disk")
            .fix([
                "Put swap on an encrypted volume. For a new key at each boot, in /etc/crypttab:",
                "swap /dev/disk/by-id/PARTITION /dev/urandom plain,swap,cipher=aes-xts-plain64,size=512",
                "and in /etc/fstab: /dev/mapper/swap none swap defaults 0 0",
            ]),
    }
}

fn is_dm_crypt(root: &Root, device: &str) -> bool {
    let uuid = root.read(format!("/sys/class/block/{device}/dm/uuid")).unwrap_or_default();
    // cryptsetup sets up dm-verity and dm-integrity too, and neither encrypts.
    uuid.starts_with("CRYPT-") && !uuid.contains("VERITY") && !uuid.contains("INTEGRITY")
}

/// Whether `device` passes `test`, or every device under it does, as with LVM on LUKS.
fn rests_on(root: &Root, device: &str, test: &dyn Fn(&str) -> bool) -> bool {
    let under = fs::read_dir(root.path(format!("/sys/class/block/{device}/slaves")));
    let under: Vec<_> =
        under.into_iter().flatten().flatten().map(|entry| entry.file_name()).collect();
    test(device)
        || !under.is_empty()
            && under.iter().all(|name| rests_on(root, &name.to_string_lossy(), test))
}

struct Mount {
    source: PathBuf,
    point: PathBuf,
    kind: String,
}

fn mount_holding(root: &Root, path: &Path) -> Option<Mount> {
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::doctor::Status;

    /// A made-up host: no real ZFS pool or encrypted disk is involved.
    fn examine(root_mount: &str, swap_line: &str, files: &[(&str, &str)]) -> Vec<Check> {
        let dir = tempfile::tempdir().unwrap();
        let kib = if swap_line.is_empty() { 0 } else { 1 << 20 };
        let meminfo = format!("MemTotal: 67108864 kB\nSwapTotal: {kib} kB\nSwapFree: {kib} kB\n");
        let base =
            [("proc/meminfo", &*meminfo), ("proc/mounts", root_mount), ("proc/swaps", swap_line)];
        for (path, text) in base.iter().chain(files) {
            let path = dir.path().join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        checks(&Root::at(dir.path()))
    }

    #[test]
    fn the_advice_for_adding_swap_suits_the_root_filesystem() {
        let advice = |mount| examine(mount, "", &[])[0].fix.join("\n");
        assert!(advice("/dev/sda1 / ext4 rw").contains("fallocate -l 32G /swapfile"));
        assert!(advice("/dev/sda1 / btrfs rw").contains("mkswapfile"));
        let on_zfs = advice("rpool/ROOT / zfs rw");
        assert!(on_zfs.contains("zram") && !on_zfs.contains("/swapfile"));
    }

    #[test]
    fn swap_on_a_zfs_volume_is_a_problem() {
        let checks =
            examine("rpool / zfs rw", "/dev/zd0 partition 1048576 0 -2", &[("dev/zd0", "")]);
        assert_eq!(checks[1].status, Status::Problem);
        assert!(checks[1].detail.contains("deadlock"));
    }

    #[test]
    fn encryption_is_found_under_a_file_on_lvm() {
        let status = |uuid| {
            let files = [
                ("dev/dm-1", ""),
                ("sys/class/block/dm-1/slaves/dm-0", ""),
                ("sys/class/block/dm-0/dm/uuid", uuid),
            ];
            examine("/dev/dm-1 / ext4 rw", "/swapfile file 1048576 0 -2", &files)[1].status
        };
        assert_eq!(status("CRYPT-LUKS2-1234-root"), Status::Ok);
        assert_eq!(status("LVM-1234"), Status::Warning);
    }
}
