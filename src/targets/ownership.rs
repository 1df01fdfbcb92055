//! Whether a target has a cgroup to itself. Reclaim acts on a whole cgroup, so it must.
//!
//! A page stays charged to the cgroup in which it was first touched, wherever its process goes. So
//! the list of members is not enough: the charge has to match what they map.

use std::io;
use std::os::unix::fs::MetadataExt;
use std::sync::LazyLock;
use std::time::Duration;

use anyhow::{Result, anyhow, bail, ensure};

use super::vm::{NamedBy, holds_vm, runs_qemu};
use super::{Kind, Target};
use crate::linux::cpu_layout;
use crate::linux::maps::span;
use crate::linux::memcg::Memcg;
use crate::linux::pagemap::{PageCharges, PageState, Pagemap};
use crate::linux::process::{Pid, Stat};
use crate::linux::root::Root;
use crate::linux::rss::Rss;
use crate::text::printable;
use crate::units::Bytes;

/// What managers start beside a VM, in its cgroup.
const VM_HELPERS: [&str; 14] = [
    "swtpm",
    "virtiofsd",
    "passt",
    "passt.avx2",
    "slirp-helper",
    "qemu-pr-helper",
    "vhost-user-gpu",
    "nbdkit",
    "dbus-daemon",
    "qemu-storage-daemon",
    "virt-launcher",
    "virt-launcher-monitor",
    "virtqemud",
    "virtlogd",
];

/// The kernel cuts a process's name to this many bytes.
const COMM_LENGTH: usize = 15;

/// A smaller mismatch means nothing: each CPU holds back some of its changes to the counters.
static TOLERANCE: LazyLock<Bytes> = LazyLock::new(|| {
    let cpus = cpu_layout::online(&Root::host()).map_or(1, |online| online.len());
    Bytes::mib(8) + Bytes::kib(512 * cpus as u64)
});

const FIX: &str = "Start it in a cgroup of its own, as with `systemd-run --scope`.";
const FIX_FOR_CHARGE: &str = "Memory stays charged to the cgroup in which it was first touched.\n\
    Name each process as pid:N and leave out --tracker, or restart it in a new cgroup.";

impl Target {
    /// The memory cgroup that it is charged to, whoever else is in there.
    pub fn memcg(&self) -> Result<Option<Memcg>> {
        Ok(match &self.kind {
            Kind::Vm(vm) => Memcg::of(&vm.process)?,
            Kind::Process(process) => Memcg::of(process)?,
            Kind::Cgroup(cgroup) => cgroup.with("memory").and_then(Memcg::new),
        })
    }

    /// Its memory cgroup, if every process in there and all that they are charged for belong to it.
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
                shown(&memcg),
                printable(name)
            );
        }
        let foreign = foreign_charge(&memcg)?;
        ensure!(
            foreign == Bytes::ZERO,
            "the cgroup {} is charged for {foreign} that processes outside it use\n{FIX_FOR_CHARGE}",
            shown(&memcg)
        );
        Ok(memcg)
    }

    /// Fails if much of its memory is charged elsewhere, as after a move. Reclaiming `memcg` would
    /// then take hot pages in place of the cold ones that it cannot reach. The counters cannot tell
    /// that from sharing by fork or KSM, so this walks the page tables and looks up a few pages.
    pub fn check_charged_to(&self, memcg: &Memcg) -> Result<()> {
        const STRIDE: u64 = Bytes::mib(2).0;
        const MOST_ELSEWHERE: f64 = 0.1;
        let Ok(charges) = PageCharges::open() else { return Ok(()) };
        let subtree = memcg.cgroup().subtree();
        let inodes: Vec<u64> =
            subtree.iter().filter_map(|it| Some(it.dir().metadata().ok()?.ino())).collect();
        let (mut resident, mut elsewhere) = (0u64, Bytes::ZERO);
        for space in self.memory()? {
            // A cgroup's members come and go.
            let Ok(pagemap) = Pagemap::open(&space.process) else { continue };
            for mapping in &space.mappings {
                let _ = pagemap.scan(&mapping.addresses, |run, state| {
                    if state == PageState::Swapped {
                        return;
                    }
                    let first = run.start + (resident.next_multiple_of(STRIDE) - resident);
                    resident += span(&run).0;
                    for address in (first..run.end).step_by(STRIDE as usize) {
                        let page = pagemap.entry(address).ok().filter(|it| it.holds_memory());
                        let inode = page.and_then(|page| charges.cgroup_inode(page));
                        if inode.is_some_and(|inode| !inodes.contains(&inode)) {
                            elsewhere += Bytes(STRIDE);
                        }
                    }
                });
            }
        }
        ensure!(
            elsewhere <= Bytes(resident).scale(MOST_ELSEWHERE).max(*TOLERANCE),
            "about {elsewhere} of its memory is not charged to its cgroup {}\n{FIX_FOR_CHARGE}",
            shown(memcg)
        );
        Ok(())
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
            Kind::Vm(vm) if vm.emulated == Some(NamedBy::Cgroup) => !runs_qemu(pid),
            Kind::Vm(vm) => is_helper(&stat.comm) || descends(&stat, vm.process.pid()),
            Kind::Process(_) => false,
            Kind::Cgroup(_) => true,
        };
        (!belongs || holds_vm(pid)).then_some((pid, stat.comm))
    }
}

fn shown(memcg: &Memcg) -> String {
    printable(memcg.cgroup().path().as_os_str().as_encoded_bytes())
}

fn is_helper(comm: &str) -> bool {
    VM_HELPERS.iter().any(|name| name.get(..COMM_LENGTH).unwrap_or(name) == comm)
}

/// Mapped memory that is charged to the cgroup, beyond what its members map; zero if it is too
/// little to be sure of. The swap cache and shared memory that nobody maps do not count.
fn foreign_charge(memcg: &Memcg) -> io::Result<Bytes> {
    /// The counters are not read at one instant, so a mismatch has to last.
    const PAUSES_MS: [u64; 4] = [0, 10, 40, 150];
    /// With KSM, a few pages that it has given up live on in other VMs.
    const MOST_FOREIGN: f64 = 1.0 / 64.0;
    let mut foreign = Bytes::ZERO;
    for pause in PAUSES_MS {
        std::thread::sleep(Duration::from_millis(pause));
        // On both sides of the charge, since they may be growing or shrinking fast.
        let (before, charged, after) =
            (mapped_by_members(memcg), memcg.fresh_stat()?, mapped_by_members(memcg));
        let Some((before, after)) = before.zip(after) else { return Ok(Bytes::ZERO) };
        let [private, shared, file] = [0, 1, 2].map(|kind| before[kind].max(after[kind]));
        // No counter has mapped shared memory alone, but it is no more than either of these.
        let foreign_shared = charged.shmem.min(charged.mapped_file - file) - shared;
        foreign = (charged.anon - charged.shmem - private) + foreign_shared;
        if foreign <= *TOLERANCE + (private + shared).scale(MOST_FOREIGN) {
            return Ok(Bytes::ZERO);
        }
    }
    Ok(foreign)
}

/// Private memory, shared memory and files. `None` while a member exits: its counters are gone
/// seconds before its memory is.
fn mapped_by_members(memcg: &Memcg) -> Option<[Bytes; 3]> {
    let mut totals = [Bytes::ZERO; 3];
    for pid in memcg.cgroup().pids().ok()? {
        let status = std::fs::read(format!("/proc/{pid}/status")).unwrap_or_default();
        let rss = match Rss::parse(&String::from_utf8_lossy(&status)) {
            None if Stat::of(pid).is_ok_and(|stat| stat.exiting) => return None,
            rss => rss.unwrap_or_default(),
        };
        totals = [totals[0] + rss.anon, totals[1] + rss.shmem, totals[2] + rss.file];
    }
    Some(totals)
}

fn descends(stat: &Stat, ancestor: Pid) -> bool {
    let parents = std::iter::successors(Some(stat.parent), |&pid| Some(Stat::of(pid).ok()?.parent));
    parents.take(16).any(|pid| pid == ancestor)
}
