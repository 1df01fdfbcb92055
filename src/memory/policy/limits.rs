//! The settings that the memory policy works within.

use std::time::Duration;

use crate::units::{Amount, Bytes};

/// Bytes a second for the whole host.
pub const SHORT_RATE: Bytes = Bytes::gib(1);
pub const EASY_RATE: Bytes = Bytes::mib(64);

/// A budget may be spent this far ahead.
pub const BUDGET_PERIOD: Duration = Duration::from_secs(60);
const SHORT_BUDGET_FACTOR: f64 = 10.0;
/// An idle guest has next to no hot set, and must still be allowed the odd fault.
const LEAST_HOT_SET: Bytes = Bytes::mib(64);

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct HostLimits {
    /// Of each pool's capacity. With less free, the pool is short.
    pub keep_free: Amount,
    /// Of the host's RAM: what may be written to swap in a day at ease.
    pub daily_swap_writes: Amount,
}

impl Default for HostLimits {
    fn default() -> Self {
        Self { keep_free: Amount::Share(0.10), daily_swap_writes: Amount::Share(1.0) }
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

fn factor(short: bool) -> f64 {
    if short { SHORT_BUDGET_FACTOR } else { 1.0 }
}

impl Limits {
    /// Pages for each [`BUDGET_PERIOD`].
    pub fn refault_allowance(&self, hot: Bytes, short: bool) -> u64 {
        (hot.max(LEAST_HOT_SET).pages().0 as f64 * self.refault_budget * factor(short)) as u64
    }

    /// For each [`BUDGET_PERIOD`].
    pub fn stall_allowance(&self, short: bool) -> Duration {
        BUDGET_PERIOD.mul_f64(self.pressure_budget * factor(short))
    }

    /// Even a host that is short takes nothing younger than this.
    pub fn least_age(&self, short: bool) -> Duration {
        const EVEN_IF_SHORT: Duration = Duration::from_secs(10);
        match short {
            true => (self.cold_after / 8).max(EVEN_IF_SHORT).min(self.cold_after),
            false => self.cold_after,
        }
    }
}
