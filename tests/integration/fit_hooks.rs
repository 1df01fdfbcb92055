//! The example hooks. Neither libvirt nor Proxmox runs here: the tests call them as those would.

use std::fs;
use std::os::unix::fs::symlink;
use std::process::Command;

use tempfile::TempDir;

use crate::support::daemon::{in_repository, is_installed};
use crate::support::program::{Finished, OVERBOOK};
use crate::support::{is_root, require};

/// A directory that comes first in `PATH`, and stands in for the state directory and `/etc/pve`.
struct Host(TempDir);

impl Host {
    /// Its `overbook`, `virsh` and `qm` say how they were called, and exit with `$STATUS`.
    fn mocked() -> Self {
        let dir = TempDir::new().unwrap();
        for name in ["overbook", "virsh", "qm"] {
            symlink(in_repository("tests/fixtures/echo-call"), dir.path().join(name)).unwrap();
        }
        Self(dir)
    }

    fn real() -> Self {
        let dir = TempDir::new().unwrap();
        symlink(OVERBOOK, dir.path().join("overbook")).unwrap();
        Self(dir)
    }

    fn call(&self, hook: &str, args: &[&str], stdin: &str, status: i32) -> Finished {
        let (dir, path) = (self.0.path(), std::env::var("PATH").unwrap());
        fs::write(dir.join("stdin"), stdin).unwrap();
        let mut command = Command::new(in_repository(&format!("dist/hooks/{hook}")));
        command.args(args).stdin(fs::File::open(dir.join("stdin")).unwrap()).current_dir(dir);
        command.env("PATH", format!("{}:{path}", dir.display())).env("STATUS", status.to_string());
        let finished = Finished::of(command.env("OVERBOOK_STATE_DIR", dir).env("PVE_DIR", dir));
        assert_eq!(finished.stdout, "", "libvirt can take that for the domain's XML");
        finished
    }

    fn libvirt(&self, operation: &str, elements: &str, status: i32) -> Finished {
        let name = "$(virsh list) '; qm list";
        let xml = format!(
            "<domain type='kvm'>\n  <name>{name}</name>\n  <metadata><a:b xmlns:a='urn:a'>\n  \
             <memory unit='KiB'>1</memory>\n<memoryBacking><hugepages/></memoryBacking>\
             </a:b></metadata>\n  {elements}\n</domain>\n"
        );
        self.call("libvirt-qemu", &[name, operation, "begin", "-"], &xml, status)
    }

    fn proxmox(&self, phase: &str, lines: &str, status: i32) -> Finished {
        let dir = self.0.path().join("nodes/elsewhere/qemu-server");
        fs::create_dir_all(&dir).unwrap();
        let config =
            format!("#memory: 1\nname: $(qm list)\n{lines}\n\n[old]\nmemory: 2\nhugepages: 2\n");
        fs::write(dir.join("101.conf"), config).unwrap();
        self.call("proxmox", &["101", phase], "", status)
    }
}

/// Every call that a hook made, without the cgroup that depends on this machine.
#[track_caller]
fn calls(finished: Finished) -> String {
    let calls = finished.succeeds().stderr;
    calls.trim().replace(" --cgroup machine.slice", "").replace(" --cgroup qemu.slice", "")
}

#[test]
fn the_libvirt_hook_asks_for_the_domains_size_and_calls_nothing_else() {
    require!(is_installed("xmllint"), "this needs xmllint");
    let (host, memory) = (Host::mocked(), "<memory unit='KiB'>4194304</memory>");
    let bound = |nodes| format!("<numatune><memory mode='strict' nodeset='{nodes}'/></numatune>");
    for (operation, more, expected) in [
        ("prepare", "", "overbook fit 4194304K"),
        ("prepare", &bound("1"), "overbook fit 4194304K --node 1"),
        ("prepare", &bound("0-1"), "overbook fit 4194304K"),
        ("prepare", "<memoryBacking><hugepages/></memoryBacking>", ""),
        ("stopped", "", ""),
    ] {
        assert_eq!(calls(host.libvirt(operation, &format!("{memory}{more}"), 0)), expected);
    }
    host.libvirt("prepare", memory, 2).succeeds();
    host.libvirt("prepare", memory, 1).exits(1, &[]);
    fs::write(host.0.path().join("admit-all"), "").unwrap();
    host.libvirt("prepare", memory, 1).succeeds();

    require!(is_root(), "this needs root");
    let huge = "<memory unit='KiB'>1099511627776</memory>";
    Host::real().libvirt("prepare", huge, 0).exits(1, &["no: 1 PiB does not fit"]);
}

#[test]
fn the_proxmox_hookscript_asks_for_the_vms_size_and_calls_nothing_else() {
    let host = Host::mocked();
    for (phase, lines, expected) in [
        ("pre-start", "memory: 4096", "overbook fit 4096M"),
        ("pre-start", "memory: current=8192", "overbook fit 8192M"),
        ("pre-start", "cores: 2", "overbook fit 512M"),
        ("pre-start", "memory: 4096\nhugepages: 1024", ""),
        ("post-stop", "memory: 4096", ""),
    ] {
        assert_eq!(calls(host.proxmox(phase, lines, 0)), expected);
    }
    host.proxmox("pre-start", "", 2).succeeds();
    host.proxmox("pre-start", "", 1).exits(1, &[]);
    fs::write(host.0.path().join("admit-all"), "").unwrap();
    host.proxmox("pre-start", "", 1).succeeds();

    require!(is_root(), "this needs root");
    let refused = Host::real().proxmox("pre-start", "memory: 1073741824", 0);
    refused.exits(1, &["no: 1 PiB does not fit"]);
}
