//! The host, as a report describes it.

use std::process::Command;

use anyhow::Result;

use super::shell;
use crate::bench::experiment::plan::HostSize;
use crate::bench::record::{Capture, Host};
use crate::linux::meminfo::MemInfo;
use crate::linux::root::Root;
use crate::qemu::launch::command_line;

/// One that fails or prints nothing is left out. None names the host.
const HARDWARE: [&str; 6] = [
    "lscpu | grep -v '^ *Flags:'",
    "numactl -H",
    "grep MemTotal /proc/meminfo",
    "lsblk --nodeps --exclude 1,7,43 --output NAME,SIZE,ROTA,MODEL",
    "grep -E '^(shared_processor_mode|capped|DesEntCap)=' /proc/ppc64/lparcfg",
    "cat /sys/devices/system/cpu/cpu0/cpufreq/scaling_governor",
];

const SOFTWARE: [&str; 9] = [
    "grep PRETTY_NAME /etc/os-release",
    "uname -srvm",
    "cat /proc/swaps",
    "cat /sys/module/zswap/parameters/enabled",
    "cat /proc/sys/vm/swappiness",
    "cat /sys/kernel/mm/lru_gen/enabled",
    "cat /sys/kernel/mm/transparent_hugepage/enabled",
    "cat /sys/kernel/mm/transparent_hugepage/defrag",
    "grep -E ' cgroup2 | cgroup .*memory' /proc/mounts",
];

pub fn kernel_release() -> String {
    rustix::system::uname().release().to_string_lossy().into()
}

pub fn host_size() -> Result<HostSize> {
    let cpus = std::thread::available_parallelism()?.get();
    Ok(HostSize { cpus, memory: MemInfo::read(&Root::host())?.total })
}

/// `programs` are the versions of what the experiment needs.
pub fn host(programs: Vec<Capture>) -> Host {
    let all = |commands: &[&str]| -> Vec<Capture> {
        let captures = commands.iter().filter_map(|command| shell::capture(command, ".".as_ref()));
        captures.filter(|capture| !capture.output.is_empty()).collect()
    };
    let own = Capture {
        command: "overbook --version".into(),
        output: format!("overbook {}", env!("CARGO_PKG_VERSION")),
    };
    Host {
        kernel: kernel_release(),
        command: command_line(Command::new("overbook").args(std::env::args_os().skip(1))),
        hardware: all(&HARDWARE),
        software: all(&SOFTWARE).into_iter().chain([own]).chain(programs).collect(),
    }
}
