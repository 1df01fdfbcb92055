//! What is learned from a target that takes its memory back: whether it is waking, how much is
//! worth reading ahead of it, and how long it should be idle before it is reclaimed again.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::limits::{
    Allowance, BUDGET_PERIOD, BUSY_ROUND, MAX_DOUBLINGS, MAX_WINDOWS, MIN_RECLAIM,
};
use crate::units::Bytes;

/// A burst is over once the target has taken back next to nothing for this long.
pub const QUIET: Duration = Duration::from_secs(1);

/// A run of reports in which a target took pages back from swap in earnest.
#[derive(Clone, Copy, Debug)]
pub struct Burst {
    pub since: Duration,
    pub last: Duration,
    pub returned: Bytes,
    /// What it has in memory and in swap.
    pub filled: Bytes,
}

impl Burst {
    /// Whether `returned` in `elapsed` is far more than the budget allows for. What a slow poll
    /// finds may all have come at its end, so it counts as if it had.
    pub fn is_earnest(returned: Bytes, elapsed: Duration, allowance: Allowance) -> bool {
        const LEAST_PAGES_A_SECOND: f64 = 200.0;
        let rate = (10.0 * allowance.refaults as f64 / BUDGET_PERIOD.as_secs_f64())
            .max(LEAST_PAGES_A_SECOND);
        returned.pages().0 as f64 > rate * elapsed.min(BUSY_ROUND).as_secs_f64()
    }

    /// One report alone does not show that it goes on.
    pub fn is_wake(&self) -> bool {
        self.last > self.since && self.returned >= MIN_RECLAIM
    }

    /// How much it has earned by its own faults. That grows with the square, so a guest that faults
    /// on a two-hundredth of its memory gets a sixteenth.
    pub fn earned(&self) -> Bytes {
        const LEAST_FACTOR: f64 = 4.0;
        /// A guest that has faulted on this share gets everything.
        const ALL_AT: f64 = 0.02;
        let share = self.returned.share_of(self.filled);
        self.returned.scale((share / (ALL_AT * ALL_AT)).max(LEAST_FACTOR))
    }
}

/// A target's idle age is `cold_after`, doubled for each time that it woke soon after it was
/// reclaimed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct IdleAge {
    pub doublings: u32,
    /// When one is taken back, since its habits may have changed.
    pub halves_at: Duration,
}

impl IdleAge {
    pub fn of(&self, cold_after: Duration) -> Duration {
        cold_after.saturating_mul(1 << self.doublings.min(MAX_DOUBLINGS))
    }

    /// No idle age would have kept in memory what `slept` for longer than the longest.
    pub fn note_wake(&mut self, now: Duration, slept: Duration, cold_after: Duration) {
        if slept < cold_after.saturating_mul(1 << MAX_DOUBLINGS) {
            self.set(now, self.doublings.saturating_add(1), cold_after);
        }
    }

    pub fn decay(&mut self, now: Duration, cold_after: Duration) {
        if self.doublings > 0 && now >= self.halves_at {
            self.set(now, self.doublings - 1, cold_after);
        }
    }

    fn set(&mut self, now: Duration, doublings: u32, cold_after: Duration) {
        self.doublings = doublings.min(MAX_DOUBLINGS);
        self.halves_at = now.saturating_add(self.of(cold_after).saturating_mul(MAX_WINDOWS));
    }
}

/// One wake, or the sum of several.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Wake {
    /// From the first faults that were seen to the end of the last read.
    pub took: Duration,
    pub prefetched: Bytes,
    pub used: Bytes,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Wakes {
    pub count: u64,
    pub total: Wake,
    /// With the time at which it ended.
    pub last: Option<(Duration, Wake)>,
    /// Brought back for a floor, a `keep-warm` window or a migration.
    pub warmed: Bytes,
}

impl Wakes {
    pub fn add(&mut self, now: Duration, wake: Wake) {
        (self.count, self.last) = (self.count + 1, Some((now, wake)));
        self.total.took += wake.took;
        self.total.prefetched += wake.prefetched;
        self.total.used += wake.used;
    }
}
