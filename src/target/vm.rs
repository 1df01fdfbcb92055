//! A process that holds a KVM VM.

use std::io;
use std::os::unix::ffi::OsStrExt;
use std::sync::Arc;

use super::Name;
use super::identify::{Manager, identify};
use crate::linux::maps::{self, Mapping};
use crate::linux::process::{Pid, Process, open_files};
use crate::units::Bytes;

/// Smaller mappings are a VMM's stacks, buffers and firmware.
const SMALLEST_RAM: Bytes = Bytes::mib(16);

#[derive(Clone, Debug)]
pub struct Vm {
    pub process: Arc<Process>,
    pub manager: Manager,
    /// As its manager gave it, which another VM may share.
    pub name: Name,
}

pub fn holds_vm(pid: Pid) -> bool {
    open_files(pid).is_ok_and(|mut files| files.any(|file| file.as_os_str() == "anon_inode:kvm-vm"))
}

impl Vm {
    pub fn open(pid: Pid) -> Option<Self> {
        // Asked twice: to pass over most processes cheaply, and again once the pid is held.
        let process = holds_vm(pid).then(|| Process::open(pid).ok())??;
        let (manager, name) = identify(&process.arguments().ok()?);
        let name = name.unwrap_or(Name::new(format!("{}-{pid}", process.stat().ok()?.comm)));
        let still_holds = process.confirmed(Ok(holds_vm(pid))).ok()?;
        still_holds.then(|| Self { process: Arc::new(process), manager, name })
    }

    /// Nothing tells an outsider where guest RAM is, so this is every large mapping of memory.
    pub fn ram(&self) -> io::Result<Vec<Mapping>> {
        let mut mappings = maps::writable_memory(&self.process, SMALLEST_RAM)?;
        mappings.retain(|mapping| !["[heap]", "[stack]"].contains(&mapping.name.as_str()));
        Ok(mappings)
    }

    /// Known by name or, since QEMU names its threads only when asked, by time spent in the guest.
    pub fn vcpu_threads(&self) -> io::Result<Vec<Pid>> {
        let threads = self.process.threads()?.into_iter();
        let vcpus = threads.filter(|(_, stat)| stat.guest_ticks > 0 || is_vcpu_name(&stat.comm));
        Ok(vcpus.map(|(tid, _)| tid).collect())
    }

    pub fn is_migrating(&self) -> io::Result<bool> {
        let migrates = |name: &str| {
            name.starts_with("mig/") || name.starts_with("multifd") || name == "live_migration"
        };
        Ok(self.process.threads()?.iter().any(|(_, stat)| migrates(&stat.comm)))
    }

    /// Whether a device is passed through, for which all guest RAM is pinned.
    pub fn pins_ram_for_a_device(&self) -> bool {
        const PINNING: [&[u8]; 3] =
            [b"/dev/vfio/", b"anon_inode:[vfio-device]", b"/dev/vhost-vdpa"];
        open_files(self.process.pid()).is_ok_and(|mut files| {
            files.any(|file| {
                PINNING.iter().any(|name| file.as_os_str().as_bytes().starts_with(name))
            })
        })
    }
}

fn is_vcpu_name(name: &str) -> bool {
    let number = name.strip_suffix("/KVM").unwrap_or(name);
    ["CPU ", "fc_vcpu ", "vcpu", "crosvm_vcpu"]
        .iter()
        .any(|prefix| number.strip_prefix(prefix).is_some_and(|n| n.parse::<u32>().is_ok()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn vcpu_threads_are_told_from_the_others() {
        for name in ["CPU 12/KVM", "fc_vcpu 0", "vcpu3", "crosvm_vcpu1"] {
            assert!(is_vcpu_name(name), "{name}");
        }
        for name in ["CPU 0/TCG", "vcpu_control", "IO mon_iothread", "fc_api"] {
            assert!(!is_vcpu_name(name), "{name}");
        }
    }
}
