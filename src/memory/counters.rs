//! What a target holds, and whose faults are whose.

use std::collections::VecDeque;
use std::io;
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use super::model::FaultStats;
use crate::linux::cgroup::Version;
use crate::linux::cpu_time;
use crate::linux::memcg::Memcg;
use crate::linux::process::Process;
use crate::linux::root::Root;
use crate::linux::rss::Rss;
use crate::targets::Target;
use crate::units::{Bytes, Pages};

/// The most pages that one fault reads from swap.
static READAHEAD: LazyLock<u64> =
    LazyLock::new(|| 1 << Root::host().value("/proc/sys/vm/page-cluster").unwrap_or(3u32).min(31));

/// On a host with many CPUs, `memory.stat` can be 2 s behind.
pub const STAT_DELAY: Duration = Duration::from_millis(2500);

/// What the kernel says at one moment.
#[derive(Clone, Copy, Debug, Default)]
pub struct Counters {
    /// The memory that swap could take.
    pub held: Bytes,
    /// The part of that which is not already on its way to swap.
    pub mapped: Bytes,
    /// Its cgroup's charge, if it has one to itself. Without one, its processes are counted.
    pub charge: Option<Bytes>,
    major_faults: u64,
    anon_refaults: u64,
    stalled: Duration,
    /// Of processes: mapped shared memory, and private memory in swap.
    shared: Bytes,
    swapped: Bytes,
    /// Of a restored snapshot: its clean pages, and its written ones in memory or in swap. Writing
    /// and swapping leave this as it is, so it falls as clean pages are dropped.
    pub snapshot: Bytes,
    /// Of processes.
    pub user_time: Duration,
}

impl Counters {
    pub fn read(target: &Target, own: Option<&Memcg>, maps_snapshot: bool) -> io::Result<Self> {
        let Some(memcg) = own else {
            let add =
                |sum: Self, process: &std::sync::Arc<Process>| sum.with(process, maps_snapshot);
            return Ok(target.processes()?.iter().fold(Self::default(), add));
        };
        let stat = memcg.fresh_stat()?;
        Ok(Self {
            held: stat.swappable,
            mapped: stat.anon.min(stat.swappable),
            charge: Some(memcg.charge()?),
            major_faults: stat.major_faults,
            anon_refaults: stat.anon_refaults,
            ..Self::default()
        })
    }

    /// With the time that the cgroup has waited for memory. Only v2 has it.
    pub fn with_stalls(self, memcg: Option<&Memcg>) -> Self {
        let memcg = memcg.filter(|it| it.cgroup().version() == Version::V2);
        Self { stalled: memcg.and_then(Memcg::stalled).unwrap_or_default(), ..self }
    }

    /// A process that has exited adds nothing.
    fn with(self, process: &Process, maps_snapshot: bool) -> Self {
        let Rss { anon: private, shmem: shared, file, swap: swapped } =
            Rss::of(process).unwrap_or_default();
        let clean = if maps_snapshot { file } else { Bytes::ZERO };
        let (major_faults, user_ticks) =
            process.stat().map_or((0, 0), |stat| (stat.major_faults, stat.user_ticks));
        Self {
            user_time: self.user_time + cpu_time::from_ticks(user_ticks),
            held: self.held + private + shared + clean,
            mapped: self.mapped + private + shared + clean,
            snapshot: if maps_snapshot { clean + private + swapped } else { Bytes::ZERO },
            shared: self.shared + shared,
            swapped: self.swapped + swapped,
            major_faults: self.major_faults + major_faults,
            ..self
        }
    }
}

/// Tells the guest's faults from those that measuring causes.
pub struct FaultCounter {
    pub last: Counters,
    /// Shared memory that has been unmapped. No counter says how much of it is in swap.
    shared_out: Bytes,
    /// The most that `Counters::snapshot` has been. No counter says how much has been dropped.
    pub snapshot_peak: Bytes,
    /// Faults of our own making that no counter has shown yet, and until when they may.
    expected: VecDeque<(Instant, u64)>,
    /// For the caller to take.
    pub faults: FaultStats,
}

impl FaultCounter {
    /// `swapped` is all that the target has in swap.
    pub fn new(first: Counters, swapped: Bytes) -> Self {
        let (expected, faults) = Default::default();
        let (shared_out, snapshot_peak) = (swapped - first.swapped, first.snapshot);
        Self { last: first, shared_out, snapshot_peak, expected, faults }
    }

    /// Clean pages of a snapshot that have left memory, and not come back.
    pub fn dropped(&self) -> Bytes {
        self.snapshot_peak - self.last.snapshot
    }

    /// What its processes have in swap.
    pub fn swapped(&self) -> Bytes {
        self.last.swapped + self.shared_out
    }

    /// Excuses up to `pages` faults, as far as the first reading at or after `until`.
    pub fn expect(&mut self, pages: u64, until: Instant) {
        self.expected.extend((pages > 0).then_some((until, pages)));
    }

    /// Reading `pages` ahead makes the kernel count them as refaults.
    pub fn ignore_reads(&mut self, pages: u64) {
        self.last.anon_refaults += pages;
    }

    /// Whether anything has happened since the last reading that may need excusing.
    pub fn has_faulted(&self, now: &Counters) -> bool {
        self.faults_until(now) > 0 || now.stalled > self.last.stalled
    }

    fn faults_until(&self, now: &Counters) -> u64 {
        let last = &self.last;
        let major = now.major_faults.saturating_sub(last.major_faults);
        // KVM hands a guest's swap-ins to a kernel thread, so a process's own count misses them.
        let private = (now.held - now.shared) - (last.held - last.shared);
        let shared = (now.shared - last.shared).min(self.shared_out);
        let clean = (now.snapshot - last.snapshot).min(self.dropped());
        major.max((private.min(last.swapped - now.swapped) + shared + clean).pages().0)
    }

    /// `caused` faults are known to be of our own making since the last reading.
    pub fn update(&mut self, now: Counters, caused: u64, time: Instant) {
        self.expect(caused, time + STAT_DELAY);
        let (counted, last) = (self.faults_until(&now), self.last);
        let mut unexcused = counted;
        self.expected.retain_mut(|(until, pages)| {
            let excused = unexcused.min(*pages);
            (*pages, unexcused) = (*pages - excused, unexcused - excused);
            *pages > 0 && time < *until
        });
        let own = counted - unexcused;
        // By the larger of two counters: under MGLRU one misses some, and the other misses what
        // readahead brings in. But a neighbour's fault reads this target's pages ahead too, where
        // they lie together in swap, so no more count than its own faults could have read.
        let read = now.anon_refaults.saturating_sub(last.anon_refaults + own);
        self.faults.refaults += read.clamp(unexcused, unexcused.saturating_mul(*READAHEAD));
        self.faults.own_faults += own;
        if own + caused == 0 {
            self.faults.stalled += now.stalled.saturating_sub(last.stalled);
        }
        self.shared_out = self.shared_out + last.shared - now.shared;
        self.snapshot_peak = self.snapshot_peak.max(now.snapshot);
        self.last = now;
    }
}

/// Counts the pages that a target's processes take back from swap. It is exact at once, as a
/// cgroup's counters are not, and needs no tracker.
pub struct ReturnCounter {
    pub counter: FaultCounter,
    /// Faults of our own making since the last reading.
    pub caused: u64,
}

impl ReturnCounter {
    pub fn new(target: &Target, swapped: Bytes) -> io::Result<Self> {
        Ok(Self {
            counter: FaultCounter::new(Counters::read(target, None, false)?, swapped),
            caused: 0,
        })
    }

    /// What has come back since it was last asked.
    pub fn take(&mut self, target: &Target) -> io::Result<Bytes> {
        let now = Counters::read(target, None, false)?;
        self.counter.update(now, std::mem::take(&mut self.caused), Instant::now());
        Ok(Pages(std::mem::take(&mut self.counter.faults).refaults).bytes())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn of_cgroup(major_faults: u64, anon_refaults: u64) -> Counters {
        Counters { major_faults, anon_refaults, ..Counters::default() }
    }

    /// The refaults in each of `readings`, a second apart, after `own` faults of our making.
    fn refaults<const N: usize>(first: Counters, own: u64, readings: [Counters; N]) -> [u64; N] {
        let (mut counter, mut time) = (FaultCounter::new(first, Bytes::ZERO), Instant::now());
        counter.update(first, own, time);
        readings.map(|reading| {
            time += Duration::from_secs(1);
            counter.update(reading, 0, time);
            std::mem::take(&mut counter.faults).refaults
        })
    }

    #[test]
    fn what_a_neighbour_or_an_excused_fault_reads_ahead_is_no_refault() {
        let once = |own, major, read| refaults(of_cgroup(0, 0), own, [of_cgroup(major, read)])[0];
        assert_eq!([once(0, 0, 5000), once(0, 10, 0), once(10, 10, 80)], [0, 10, 0]);
        assert_eq!(once(0, 10, u64::MAX), 10 * *READAHEAD);
    }

    #[test]
    fn faults_of_our_own_are_excused_when_they_show_late_but_not_for_ever() {
        let after =
            |totals: [u64; 4]| refaults(of_cgroup(0, 0), 500, totals.map(|n| of_cgroup(n, n)));
        assert_eq!(after([0, 500, 500, 520]), [0, 0, 0, 20]);
        assert_eq!(after([100, 100, 530, 530]), [0, 0, 30, 0]);
        assert_eq!(after([0, 0, 0, 500]), [0, 0, 0, 500]);
    }

    #[test]
    fn without_a_cgroup_pages_that_come_back_count_and_new_or_discarded_ones_do_not() {
        let pages = |[private, shared, swapped]: [u64; 3]| {
            let [held, shared, swapped] =
                [private + shared, shared, swapped].map(|n| Pages(n).bytes());
            Counters { held, shared, swapped, ..Counters::default() }
        };
        let private = [[400, 0, 600], [900, 0, 600], [900, 0, 100]].map(pages);
        assert_eq!(refaults(pages([100, 0, 900]), 0, private), [300, 0, 0]);
        let shared = [[0, 100, 0], [0, 400, 0], [0, 2000, 0]].map(pages);
        assert_eq!(refaults(pages([0, 1000, 0]), 0, shared), [0, 300, 600]);
    }
}
