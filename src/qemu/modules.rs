//! A kernel's `lib/modules/RELEASE` directory.

use std::collections::HashMap;
use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use super::tool;

const INDEX: &str = "modules.dep";

/// Drivers for hardware that no guest here has. They are three quarters of a Debian kernel.
const UNUSED: &str = "sound drivers/bluetooth drivers/comedi drivers/gpu drivers/hid drivers/hwmon \
    drivers/iio drivers/infiniband drivers/input drivers/isdn drivers/media drivers/mtd \
    drivers/net/can drivers/net/ethernet drivers/net/usb drivers/net/wireless drivers/platform \
    drivers/staging drivers/usb";

pub fn is_indexed(dir: &Path) -> bool {
    dir.join(INDEX).is_file()
}

/// Debian's packages leave the index to be made at installation.
pub fn prune_and_index(dir: &Path, release: &str) -> Result<()> {
    for unused in UNUSED.split_whitespace() {
        let _ = fs::remove_dir_all(dir.join("kernel").join(unused));
    }
    // depmod looks only under BASE/lib/modules, or BASE/usr/lib/modules in newer builds.
    let base = tempfile::tempdir()?;
    fs::create_dir_all(base.path().join("lib/modules"))?;
    symlink(".", base.path().join("usr"))?;
    symlink(dir, base.path().join("lib/modules").join(release))?;
    // It is in sbin, which a plain user's PATH lacks.
    let path = std::env::var("PATH").unwrap_or_default() + ":/usr/sbin:/sbin";
    let mut depmod = Command::new("depmod");
    tool::output(depmod.env("PATH", path).arg("-b").arg(base.path()).arg(release), "kmod")?;
    Ok(())
}

/// The files of `wanted` and what they need, in an order that loads. A module that the index
/// lacks is taken to be built in.
pub fn load_order(dir: &Path, wanted: &[&str]) -> Result<Vec<PathBuf>> {
    let index = fs::read_to_string(dir.join(INDEX)).map_err(|error| {
        anyhow::anyhow!(
            "cannot read {}: {error}\n\
             Name the lib/modules/RELEASE directory that `make modules_install` fills.",
            dir.join(INDEX).display()
        )
    })?;
    Ok(order_in(&index, wanted).into_iter().map(|file| dir.join(file)).collect())
}

fn order_in<'a>(index: &'a str, wanted: &[&str]) -> Vec<&'a str> {
    let lines = index.lines().filter_map(|line| line.split_once(':'));
    let by_name: HashMap<_, _> = lines.map(|line| (name(Path::new(line.0)), line)).collect();
    let mut order = Vec::new();
    for (file, needs) in wanted.iter().filter_map(|name| by_name.get(*name)) {
        for file in needs.split_whitespace().rev().chain([*file]) {
            if !order.contains(&file) {
                order.push(file);
            }
        }
    }
    order
}

pub fn name(file: &Path) -> String {
    let file = file.file_name().unwrap_or_default().to_string_lossy();
    file.split('.').next().unwrap_or_default().replace('-', "_")
}

/// A module's ELF image. The host unpacks it many times faster than an emulated guest would.
pub fn read(file: &Path) -> Result<Vec<u8>> {
    let unpack =
        |program, package| tool::output(Command::new(program).arg("-dc").arg(file), package);
    match file.extension().and_then(|extension| extension.to_str()) {
        Some("xz") => unpack("xz", "xz-utils"),
        Some("zst") => unpack("zstd", "zstd"),
        Some("gz") => unpack("gzip", "gzip"),
        _ => fs::read(file).map_err(Into::into),
    }
    .with_context(|| format!("cannot read {}", file.display()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_module_loads_once_and_after_what_it_needs() {
        let index = "fs/9p.ko.xz: net/9pnet.ko.xz fs/netfs.ko.xz\n\
                     net/9pnet-virtio.ko.xz: net/9pnet.ko.xz fs/netfs.ko.xz\n\
                     net/9pnet.ko.xz: fs/netfs.ko.xz\n\
                     fs/netfs.ko.xz:\n";
        assert_eq!(
            order_in(index, &["built_in", "9pnet_virtio", "9p"]),
            ["fs/netfs.ko.xz", "net/9pnet.ko.xz", "net/9pnet-virtio.ko.xz", "fs/9p.ko.xz"]
        );
    }
}
