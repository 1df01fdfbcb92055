//! What a target may suffer, and what the host may write.

use std::collections::VecDeque;
use std::time::Duration;

use super::Reason;
use super::limits::{BUDGET_PERIOD, Limits};
use crate::memory::steward::Strain;
use crate::units::Bytes;

/// The pause doubles with each overrun, up to this many times.
const MOST_DOUBLINGS: u32 = 4;

/// The VMM's own pages are reclaimed with the guest's, and fault back whenever it wakes.
const VMM_ALLOWANCE: Bytes = Bytes::mib(256);

/// Refaults and stalls as debts that are paid off at the budgeted rate.
#[derive(Clone, Debug, Default)]
pub struct Budget {
    seen: Option<(Duration, Strain)>,
    refault_debt: f64,
    stall_debt: Duration,
    refault_allowance: u64,
    stall_allowance: Duration,
    /// Refaults a minute, smoothed over [`BUDGET_PERIOD`].
    refault_rate: f64,
    overruns: u32,
    /// Until when reclaim backs off, and why.
    pause: Option<(Duration, Reason)>,
}

impl Budget {
    pub fn update(
        &mut self,
        now: Duration,
        strain: Strain,
        hot: Bytes,
        limits: &Limits,
        short: bool,
    ) {
        let (then, before) = self.seen.replace((now, strain)).unwrap_or((now, strain));
        let periods = now.saturating_sub(then).div_duration_f64(BUDGET_PERIOD);
        let refaults = strain.refaults.saturating_sub(before.refaults) as f64;
        // What was spent under the short mode's budget is not held against the smaller one.
        let (refault_allowance, stall_allowance) = (
            limits.refault_allowance(hot.max(VMM_ALLOWANCE), short),
            limits.stall_allowance(short),
        );
        let kept = refault_allowance as f64 / self.refault_allowance.max(1) as f64;
        (self.refault_allowance, self.stall_allowance) = (refault_allowance, stall_allowance);
        let paid = refault_allowance as f64 * periods;
        self.refault_debt = (self.refault_debt * kept.min(1.0) + refaults - paid).max(0.0);
        self.stall_debt = (self.stall_debt.mul_f64(kept.min(1.0))
            + strain.stalled.saturating_sub(before.stalled))
        .saturating_sub(stall_allowance.mul_f64(periods));
        self.refault_rate = self.refault_rate * (-periods).exp() + refaults;

        let overrun = match () {
            _ if self.refault_debt > refault_allowance as f64 => Some(Reason::Refaults),
            _ => (self.stall_debt > stall_allowance).then_some(Reason::Pressure),
        };
        let pause = |overruns: u32| limits.cold_after * (1 << overruns.min(MOST_DOUBLINGS));
        match (overrun, &self.pause) {
            (Some(reason), _) => {
                self.overruns += u32::from(self.pause.is_some() && self.backing_off(now).is_none());
                self.pause = Some((now + pause(self.overruns), reason));
                (self.refault_debt, self.stall_debt) = (0.0, Duration::ZERO);
            }
            (None, Some((until, _))) if now > *until + 4 * pause(self.overruns) => {
                (self.overruns, self.pause) = (0, None);
            }
            (None, _) => {}
        }
    }

    pub fn backing_off(&self, now: Duration) -> Option<Reason> {
        self.pause.clone().filter(|(until, _)| now < *until).map(|(_, reason)| reason)
    }

    /// The refaults and the stall that are still allowed.
    pub fn left(&self) -> (u64, Duration) {
        let refaults = self.refault_allowance.saturating_sub(self.refault_debt as u64);
        (refaults, self.stall_allowance.saturating_sub(self.stall_debt))
    }

    /// Refaults a minute, and the budget for them.
    pub fn refaults_per_minute(&self) -> (f64, u64) {
        (self.refault_rate, self.refault_allowance)
    }
}

/// Swap writes over the last day, by the hour.
#[derive(Debug, Default)]
pub struct WriteLedger(VecDeque<(u64, Bytes)>);

impl WriteLedger {
    pub fn add(&mut self, now: Duration, bytes: Bytes) {
        let hour = now.as_secs() / 3600;
        self.0.retain(|(then, _)| then + 24 >= hour);
        match self.0.back_mut() {
            Some((latest, written)) if *latest == hour => *written += bytes,
            _ => self.0.push_back((hour, bytes)),
        }
    }

    pub fn last_day(&self) -> Bytes {
        self.0.iter().map(|(_, written)| *written).sum()
    }
}
