//! Which manager started a VM, and what it calls it, from the command line.

use std::ffi::OsStr;
use std::fmt;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use serde::Serialize;

use super::Name;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Manager {
    Libvirt,
    Proxmox,
    /// LXD too.
    Incus,
    Qemu,
    Firecracker,
    CloudHypervisor,
    Crosvm,
    Other,
}

impl fmt::Display for Manager {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

struct CommandLine<'a>(&'a [Vec<u8>]);

impl CommandLine<'_> {
    fn program(&self) -> &[u8] {
        let path = Path::new(OsStr::from_bytes(self.0.first().map_or(&[][..], Vec::as_slice)));
        path.file_name().unwrap_or_default().as_bytes()
    }

    /// The last value of `-option V`, `--option V` or `--option=V`.
    fn value(&self, option: &str) -> Option<&[u8]> {
        (1..self.0.len()).rev().find_map(|index| {
            let word = self.0[index].strip_prefix(b"-")?;
            match word.strip_prefix(b"-").unwrap_or(word).strip_prefix(option.as_bytes())? {
                [] => self.0.get(index + 1).map(Vec::as_slice),
                rest => rest.strip_prefix(b"="),
            }
        })
    }

    fn mentions(&self, text: &str) -> bool {
        self.0.iter().any(|word| word.windows(text.len()).any(|window| window == text.as_bytes()))
    }

    fn manager(&self) -> Manager {
        let is = |prefix: &str| self.program().starts_with(prefix.as_bytes());
        match () {
            _ if is("firecracker") => Manager::Firecracker,
            _ if is("cloud-hypervisor") => Manager::CloudHypervisor,
            _ if is("crosvm") => Manager::Crosvm,
            _ if !is("qemu") && self.program() != b"kvm" => Manager::Other,
            _ if self.mentions("/qemu-server/") => Manager::Proxmox,
            _ if self.mentions("/libvirt/") => Manager::Libvirt,
            _ if self.mentions("/incus/") || self.mentions("/lxd/") => Manager::Incus,
            _ => Manager::Qemu,
        }
    }
}

/// The manager, and the name if the command line gives one.
pub fn identify(arguments: &[Vec<u8>]) -> (Manager, Option<Name>) {
    let line = CommandLine(arguments);
    let manager = line.manager();
    let name = match manager {
        Manager::Firecracker => line.value("id").map(Vec::from),
        Manager::CloudHypervisor => line.value("api-socket").and_then(name_in_socket_path),
        Manager::Crosvm => (line.value("name").map(Vec::from))
            .or_else(|| line.value("socket").or(line.value("s")).and_then(name_in_socket_path)),
        Manager::Other => line.value("name").map(Vec::from),
        _ => line.value("name").and_then(qemu_name).or_else(|| line.value("id").map(Vec::from)),
    };
    (manager, name.filter(|name| !name.is_empty()).map(Name::new))
}

/// QEMU's `-name [guest=]NAME,key=value`, in which a doubled comma is a comma.
fn qemu_name(option: &[u8]) -> Option<Vec<u8>> {
    let mut items = vec![Vec::new()];
    let mut bytes = option.iter().copied().peekable();
    while let Some(byte) = bytes.next() {
        if byte == b',' && bytes.next_if_eq(&b',').is_none() {
            items.push(Vec::new());
        } else {
            items.last_mut()?.push(byte);
        }
    }
    let keyed = items.iter().find_map(|item| item.strip_prefix(b"guest="));
    keyed.or(items.first().map(Vec::as_slice).filter(|first| !first.contains(&b'='))).map(Vec::from)
}

/// The socket's own name or, where that is only a word like `api`, its directory's.
fn name_in_socket_path(option: &[u8]) -> Option<Vec<u8>> {
    const GENERIC: [&str; 8] =
        ["api", "clh", "ch", "cloud", "hypervisor", "crosvm", "vm", "control"];
    let path = option.strip_prefix(b"path=").unwrap_or(option);
    if path.starts_with(b"fd=") {
        return None;
    }
    let path = Path::new(OsStr::from_bytes(path));
    let stem = path.file_stem()?;
    let generic = stem.to_string_lossy().split(['-', '_']).all(|word| GENERIC.contains(&word));
    let dir = path.parent().and_then(Path::file_name);
    let dir = dir.filter(|dir| generic && !["tmp", "run"].iter().any(|shared| dir == shared));
    Some(dir.unwrap_or(stem).as_bytes().to_vec())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn identified(line: &str) -> (Manager, String) {
        let words: Vec<Vec<u8>> = line.split_whitespace().map(Vec::from).collect();
        let (manager, name) = identify(&words);
        (manager, name.map(|name| name.to_string()).unwrap_or_default())
    }

    #[test]
    fn each_manager_has_its_own_way_to_name_a_vm() {
        for (line, manager, name) in [
            ("qemu-kvm -name debug-threads=on,guest=a,,b", Manager::Qemu, "a,b"),
            ("/opt/qemu-system-ppc64 --name db,process=x", Manager::Qemu, "db"),
            ("qemu-system-x86_64 -name process=x -m 1g", Manager::Qemu, ""),
            ("kvm -id 7 -pidfile /run/qemu-server/7.pid", Manager::Proxmox, "7"),
            ("firecracker-v1.9 --id=fn-3", Manager::Firecracker, "fn-3"),
            ("cloud-hypervisor --api-socket path=/tmp/web.sock", Manager::CloudHypervisor, "web"),
            ("crosvm run -s /run/mail/crosvm.sock", Manager::Crosvm, "mail"),
            ("lkvm run --name a,b=c", Manager::Other, "a,b=c"),
            ("my-vmm --name", Manager::Other, ""),
            ("", Manager::Other, ""),
        ] {
            assert_eq!(identified(line), (manager, name.into()), "{line}");
        }
    }

    #[test]
    fn command_lines_from_real_hosts_are_understood() {
        let Some(data) = std::env::var_os("OVERBOOK_TEST_DATA") else {
            eprintln!("skipped: OVERBOOK_TEST_DATA is not set");
            return;
        };
        for (file, manager, name) in [
            ("libvirt", Manager::Libvirt, "win7_bios_q35"),
            ("proxmox", Manager::Proxmox, "win10"),
            ("proxmox-numeric-name", Manager::Proxmox, "107107"),
            ("incus", Manager::Incus, "demo-vm"),
            ("lxd", Manager::Incus, "demo-vm"),
            ("firecracker", Manager::Firecracker, "manual1"),
            ("cloud-hypervisor", Manager::CloudHypervisor, &format!("{:064}", 1)),
        ] {
            let path = Path::new(&data).join(format!("samples/cmdline-{file}.txt"));
            let text = std::fs::read_to_string(path).unwrap();
            // Some begin with the columns of `ps`.
            let line = text[text.find('/').unwrap()..].lines().next().unwrap();
            assert_eq!(identified(line), (manager, name.into()), "{file}");
        }
    }
}
