//! Whether a target has a cgroup to itself. Reclaim acts on a whole cgroup, so it must.

use anyhow::{Result, anyhow, bail};

use super::vm::holds_vm;
use super::{Kind, Target};
use crate::linux::memcg::Memcg;
use crate::linux::process::{Pid, Stat};
use crate::text::printable;

/// What managers start beside a VM, in its cgroup.
const VM_HELPERS: [&str; 9] = [
    "swtpm",
    "virtiofsd",
    "passt",
    "passt.avx2",
    "slirp-helper",
    "qemu-pr-helper",
    "vhost-user-gpu",
    "nbdkit",
    "dbus-daemon",
];

const FIX: &str = "Start it in a cgroup of its own, as with `systemd-run --scope`.";

impl Target {
    /// The memory cgroup that it is charged to, whoever else is in there.
    pub fn memcg(&self) -> Result<Option<Memcg>> {
        Ok(match &self.kind {
            Kind::Vm(vm) => Memcg::of(&vm.process)?,
            Kind::Process(process) => Memcg::of(process)?,
            Kind::Cgroup(cgroup) => cgroup.with("memory").and_then(Memcg::new),
        })
    }

    /// Its memory cgroup, if everything in there belongs to it.
    pub fn own_memcg(&self) -> Result<Memcg> {
        let memcg = self.memcg()?.filter(|memcg| !memcg.cgroup().is_top());
        let memcg = memcg.ok_or_else(|| anyhow!("it has no memory cgroup of its own\n{FIX}"))?;
        let members = memcg.cgroup().pids()?;
        let mut strangers = members.into_iter().filter_map(|pid| self.stranger(pid));
        if let Some((pid, name)) = strangers.next() {
            let more = match strangers.count() {
                0 => String::new(),
                count => format!(" and {count} more"),
            };
            bail!(
                "it shares the cgroup {} with {} (pid {pid}){more}\n{FIX}",
                printable(memcg.cgroup().path().as_os_str().as_encoded_bytes()),
                printable(name)
            );
        }
        Ok(memcg)
    }

    fn stranger(&self, pid: Pid) -> Option<(Pid, String)> {
        if self.pid() == Some(pid) {
            return None;
        }
        if pid == Pid(0) {
            return Some((pid, "a process in another namespace".into()));
        }
        let stat = Stat::of(pid).ok().filter(|stat| !stat.kernel_thread && !stat.exiting)?;
        let belongs = match &self.kind {
            Kind::Vm(vm) => {
                VM_HELPERS.contains(&stat.comm.as_str()) || descends(&stat, vm.process.pid())
            }
            Kind::Process(_) => false,
            Kind::Cgroup(_) => true,
        };
        (!belongs || holds_vm(pid)).then_some((pid, stat.comm))
    }
}

fn descends(stat: &Stat, ancestor: Pid) -> bool {
    let parents = std::iter::successors(Some(stat.parent), |&pid| Some(Stat::of(pid).ok()?.parent));
    parents.take(16).any(|pid| pid == ancestor)
}
