//! The architectures that a guest can have, and what each is called where.

use std::fmt;
use std::str::FromStr;

use anyhow::{Context, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Arch {
    Amd64,
    Arm64,
    Ppc64el,
}

impl Arch {
    pub fn host() -> Result<Self> {
        let machine = rustix::system::uname().machine().to_string_lossy().into_owned();
        machine.parse().ok().with_context(|| {
            format!("cannot start {machine} guests\nEmulate another architecture with --arch.")
        })
    }

    pub fn is_native(self) -> bool {
        Self::host().is_ok_and(|host| host == self)
    }

    pub fn qemu_program(self) -> &'static str {
        match self {
            Self::Amd64 => "qemu-system-x86_64",
            Self::Arm64 => "qemu-system-aarch64",
            Self::Ppc64el => "qemu-system-ppc64",
        }
    }

    pub fn qemu_package(self) -> &'static str {
        match self {
            Self::Amd64 => "qemu-system-x86",
            Self::Arm64 => "qemu-system-arm",
            Self::Ppc64el => "qemu-system-ppc",
        }
    }

    pub(super) fn console(self) -> &'static str {
        match self {
            Self::Amd64 => "ttyS0",
            Self::Arm64 => "ttyAMA0",
            Self::Ppc64el => "hvc0",
        }
    }

    /// Debian's kernel flavours, the preferred one first. POWER hosts run 64 KiB pages, which
    /// newer Debian kernels have only in a flavour of their own.
    pub(super) fn flavours(self) -> &'static [&'static str] {
        match self {
            Self::Amd64 => &["amd64"],
            Self::Arm64 => &["arm64"],
            Self::Ppc64el => &["powerpc64le-64k", "powerpc64le"],
        }
    }

    /// Where `make` leaves the bootable image in a kernel tree.
    pub(super) fn image_in_tree(self) -> &'static str {
        match self {
            Self::Amd64 => "arch/x86/boot/bzImage",
            Self::Arm64 => "arch/arm64/boot/Image",
            Self::Ppc64el => "vmlinux",
        }
    }
}

/// Debian's name.
impl fmt::Display for Arch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Amd64 => "amd64",
            Self::Arm64 => "arm64",
            Self::Ppc64el => "ppc64el",
        })
    }
}

/// Debian's name or the kernel's.
impl FromStr for Arch {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text.trim().to_ascii_lowercase().as_str() {
            "amd64" | "x86_64" | "x86-64" => Ok(Self::Amd64),
            "arm64" | "aarch64" => Ok(Self::Arm64),
            "ppc64el" | "ppc64le" | "powerpc64le" => Ok(Self::Ppc64el),
            _ => Err("choose amd64, arm64 or ppc64el"),
        }
    }
}
