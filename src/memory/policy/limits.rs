//! The settings that the memory policy works within, and its constants.

use std::time::Duration;

use crate::memory::pools::DEFAULT_KEEP_FREE;
use crate::units::{Amount, Bytes};

// Rates, in bytes a second for the whole host, and the rounds in which they are shared out.
pub const SHORT_RATE: Bytes = Bytes::gib(1);
pub const EASY_RATE: Bytes = Bytes::mib(64);
pub const BUSY_ROUND: Duration = Duration::from_millis(250);
pub const CALM_ROUND: Duration = Duration::from_millis(500);

// Eviction. The guest's faults are read after each step.
pub const STEP: Bytes = Bytes::mib(8);
pub const MIN_STEP: Bytes = Bytes::kib(256);
/// For `probe`, whose faults are known only after a step, and within a reading's margin.
pub const CAREFUL_STEP: Bytes = Bytes::mib(1);
/// Less is not worth disturbing a target for.
pub const MIN_RECLAIM: Bytes = Bytes::mib(1);
/// Under skewed access a little of the hot set always looks idle, and each reclaim costs a pass
/// over every page. So less than this share of a target is taken only once in [`MAX_WINDOWS`].
pub const MIN_RECLAIM_SHARE: f64 = 1.0 / 8.0;
/// What priming may evict of a guest. Even in a new one, 1 to 3% of the pages have no accessed bit.
pub const PRIMING_SHARE: f64 = 1.0 / 32.0;
/// A pass over idle flags rests for this many times as long as each part of it took.
pub const REST_AFTER_FLAGS: u32 = 3;
/// If zram keeps more than this share of what it is given, swapping gains next to nothing.
pub const MAX_KEPT_SHARE: f64 = 0.9;

// Windows.
pub const MIN_WINDOW: Duration = Duration::from_millis(100);
/// No window is extended, and no back-off doubled, to more than this many times `cold_after`.
pub const MAX_WINDOWS: u32 = 16;
/// Between readings of the counters while nothing else is done.
pub const POLL: Duration = Duration::from_secs(10);
/// The same while a target grows, khugepaged is at its sample, or the host reads from swap.
pub const FAST_POLL: Duration = Duration::from_secs(1);

// Waking.
/// Between readings of the host's count of swap-ins.
pub const SWAP_IN_TICK: Duration = Duration::from_millis(75);
/// Between rounds, and readings of a target's counters, while it may be waking.
pub const WAKE_ROUND: Duration = Duration::from_millis(25);
/// The most that a target may read from swap in such a round.
pub const MAX_PREFETCH: Bytes = Bytes::mib(128);
/// The idle age of a target that keeps waking doubles, up to this many times.
pub const MAX_DOUBLINGS: u32 = 6;

// Overflow.
/// Between looks at the pages that are kept out.
pub const KEEP_OUT_TICK: Duration = Duration::from_millis(20);

// Failures.
pub const FIRST_RETRY: Duration = Duration::from_secs(1);
pub const LONGEST_RETRY: Duration = Duration::from_secs(16);
/// The longest commands walk the page tables of a large guest, which takes seconds.
pub const COMMAND_TIMEOUT: Duration = Duration::from_secs(60);

/// A budget may be spent this far ahead.
pub const BUDGET_PERIOD: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Goal {
    /// It is paused or excluded. Even measuring would page some of it out.
    #[default]
    LeaveAlone,
    /// Watch for one window.
    Measure,
    /// Watch for one window, and take what was idle throughout.
    Reclaim {
        split_huge: bool,
    },
    /// Window follows window.
    Manage,
    DryRun,
}

impl Goal {
    pub fn is_continuous(self) -> bool {
        matches!(self, Self::Manage | Self::DryRun)
    }

    pub fn evicts(self) -> bool {
        matches!(self, Self::Manage | Self::Reclaim { .. })
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct HostLimits {
    /// Of each pool's capacity. With less free, the pool is short.
    pub keep_free: Amount,
    /// Of the host's RAM: what may be written to swap in a day at ease.
    pub daily_swap_writes: Amount,
}

impl Default for HostLimits {
    fn default() -> Self {
        Self { keep_free: DEFAULT_KEEP_FREE, daily_swap_writes: Amount::Share(1.0) }
    }
}

/// For one target.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Limits {
    pub cold_after: Duration,
    /// Of the target's size: what always stays in memory.
    pub floor: Amount,
    /// The share of the hot set that may fault back in a minute at ease.
    pub refault_budget: f64,
    /// The share of time that it may wait for memory at ease.
    pub pressure_budget: f64,
    /// When short, targets of lower priority give all that they can first.
    pub priority: i32,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            cold_after: Duration::from_secs(120),
            floor: Amount::Size(Bytes::ZERO),
            refault_budget: 0.002,
            pressure_budget: 0.001,
            priority: 0,
        }
    }
}

/// For each [`BUDGET_PERIOD`].
#[derive(Clone, Copy, Debug, Default)]
pub struct Allowance {
    pub refaults: u64,
    pub stall: Duration,
}

impl Limits {
    pub fn allowance(&self, hot: Bytes, short: bool) -> Allowance {
        /// An idle guest has next to no hot set. But its VMM's pages are reclaimed with its own,
        /// and fault back whenever it wakes.
        const MIN_HOT_SET: Bytes = Bytes::mib(256);
        let factor = if short { 10.0 } else { 1.0 };
        Allowance {
            refaults: (hot.max(MIN_HOT_SET).pages().0 as f64 * self.refault_budget * factor) as u64,
            stall: BUDGET_PERIOD.mul_f64(self.pressure_budget * factor),
        }
    }

    /// Even a host that is short takes nothing younger than this.
    pub fn least_age(&self) -> Duration {
        const EVEN_IF_SHORT: Duration = Duration::from_secs(10);
        (self.cold_after / 8).max(EVEN_IF_SHORT).min(self.cold_after)
    }
}
