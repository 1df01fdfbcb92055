//! A target's counters: what it holds, what it costs the host, and how much it is suffering.

use std::io;
use std::sync::LazyLock;
use std::time::Duration;

use crate::linux::cgroup::Version;
use crate::linux::memcg::Memcg;
use crate::linux::meminfo::MemInfo;
use crate::linux::process::Process;
use crate::linux::root::{Root, field};
use crate::linux::swap::{areas, zram_occupied};
use crate::target::Target;
use crate::units::Bytes;

/// The most pages that one fault reads from swap.
static READAHEAD: LazyLock<u64> =
    LazyLock::new(|| 1 << Root::host().value("/proc/sys/vm/page-cluster").unwrap_or(3u32).min(31));

#[derive(Clone, Copy, Debug, Default)]
pub struct Counters {
    /// The memory that swap could take.
    pub held: Bytes,
    /// The part of that which is not already on its way to swap.
    pub mapped: Bytes,
    /// Its cgroup's charge, if it has one to itself.
    pub charge: Option<Bytes>,
    major_faults: u64,
    anon_refaults: u64,
    pub stalled: Option<Duration>,
}

impl Counters {
    /// By the larger of two counters: under MGLRU one misses some, and the other misses
    /// whatever readahead brings in. But a neighbour's fault reads this target's pages ahead too,
    /// where they lie together in swap, so no more count than its own faults could have read.
    /// `excused` faults are left out, with what they read ahead.
    pub fn refaults_since(&self, earlier: &Self, excused: u64) -> u64 {
        let major = self.major_faults.saturating_sub(earlier.major_faults + excused);
        let read = self.anon_refaults.saturating_sub(earlier.anon_refaults + excused);
        read.clamp(major, major.saturating_mul(*READAHEAD))
    }

    pub fn stalled_since(&self, earlier: &Self) -> Duration {
        self.stalled.unwrap_or_default().saturating_sub(earlier.stalled.unwrap_or_default())
    }
}

/// Reads the cgroup where the target has its own, and otherwise its processes.
pub fn counters(target: &Target, own: Option<&Memcg>) -> io::Result<Counters> {
    if let Some(memcg) = own {
        let stat = memcg.fresh_stat()?;
        return Ok(Counters {
            held: stat.swappable,
            mapped: stat.anon.min(stat.swappable),
            charge: Some(memcg.charge()?),
            major_faults: stat.major_faults,
            anon_refaults: stat.anon_refaults,
            stalled: (memcg.cgroup().version() == Version::V2).then(|| memcg.stalled()).flatten(),
        });
    }
    let mut counters = Counters::default();
    for process in target.processes()? {
        counters.held += resident(&process);
        counters.major_faults += process.stat().map_or(0, |stat| stat.major_faults);
    }
    Ok(Counters { mapped: counters.held, ..counters })
}

/// A process's mapped anonymous and shared memory; none once it has exited.
pub fn resident(process: &Process) -> Bytes {
    let status = process.read("status").unwrap_or_default();
    Bytes::kib(["RssAnon", "RssShmem"].iter().filter_map(|key| field(&status, key)).sum())
}

/// The share of what is in swap that still has its page in memory, in the swap cache.
pub fn cached_share() -> io::Result<f64> {
    let host = MemInfo::read(&Root::host())?;
    Ok(host.swap_cached.share_of(host.swap_used()).min(1.0))
}

/// Whether all swap is zram, which keeps nothing in the swap cache.
pub fn swap_is_all_zram() -> bool {
    areas(&Root::host()).iter().all(|area| area.zram_name().is_some())
}

/// Swap that is itself in memory, and that the cgroup's charge does not show.
#[derive(Clone, Copy, Debug)]
pub struct Compression {
    occupied: Bytes,
    swap_used: Bytes,
}

impl Compression {
    pub fn now(own: Option<&Memcg>) -> io::Result<Self> {
        let (root, host) = (Root::host(), MemInfo::read(&Root::host())?);
        let zswap_is_charged = own.is_some_and(|memcg| memcg.cgroup().version() == Version::V2);
        let zswap = if zswap_is_charged { Bytes::ZERO } else { host.zswap };
        Ok(Self { occupied: zram_occupied(&root) + zswap, swap_used: host.swap_used() })
    }

    /// What the copies of `evicted` bytes occupy. Others may have swapped meanwhile, so this
    /// goes by the host's ratio since `earlier`.
    pub fn cost_since(&self, earlier: &Self, evicted: Bytes) -> Bytes {
        let swapped = (self.swap_used - earlier.swap_used).max(evicted);
        evicted.scale((self.occupied - earlier.occupied).share_of(swapped).min(1.0))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_a_neighbour_reads_ahead_is_no_refault() {
        let refaults = |major_faults, anon_refaults| {
            Counters { major_faults, anon_refaults, ..Counters::default() }
                .refaults_since(&Counters::default(), 0)
        };
        assert_eq!([refaults(0, 5000), refaults(10, 0)], [0, 10]);
        assert_eq!(refaults(10, u64::MAX), 10 * *READAHEAD);
    }

    #[test]
    fn what_an_excused_fault_reads_ahead_is_no_refault() {
        let now = Counters { major_faults: 10, anon_refaults: 80, ..Counters::default() };
        assert_eq!(now.refaults_since(&Counters::default(), 10), 0);
    }
}
