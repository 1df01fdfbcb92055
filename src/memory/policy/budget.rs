//! What a target may suffer.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::Reason;
use super::limits::{Allowance, BUDGET_PERIOD, MAX_WINDOWS};
use crate::memory::model::FaultStats;

/// Refaults and stalls as debts that are paid off at the budgeted rate.
#[derive(Clone, Debug, Default)]
pub struct Budget {
    updated: Duration,
    pub allowance: Allowance,
    refault_debt: f64,
    stall_debt: Duration,
    /// Refaults a minute, smoothed over [`BUDGET_PERIOD`].
    pub refault_rate: f64,
    pub back_off: Option<BackOff>,
    /// When the faults that probing has caused are paid for.
    probing_paid: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct BackOff {
    pub until: Duration,
    /// Its length, in windows.
    windows: u32,
    /// Otherwise it was for refaults.
    for_pressure: bool,
}

impl Budget {
    pub fn spend(
        &mut self,
        now: Duration,
        faults: FaultStats,
        allowance: Allowance,
        window: Duration,
    ) {
        let elapsed = now.saturating_sub(std::mem::replace(&mut self.updated, now));
        let (periods, refaults) = (elapsed.div_duration_f64(BUDGET_PERIOD), faults.refaults as f64);
        // What was spent under the short mode's budget is not held against the smaller one.
        let kept =
            (allowance.refaults.max(1) as f64 / self.allowance.refaults.max(1) as f64).min(1.0);
        let paid = allowance.refaults as f64 * periods;
        self.refault_debt = (self.refault_debt * kept + refaults - paid).max(0.0);
        self.stall_debt = (self.stall_debt.mul_f64(kept) + faults.stalled)
            .saturating_sub(allowance.stall.mul_f64(periods));
        self.refault_rate = self.refault_rate * (-periods).exp() + refaults;
        self.allowance = allowance;

        // Good behaviour for four times as long as the last back-off wipes the record.
        self.back_off.take_if(|last| now > last.until + window * last.windows.min(MAX_WINDOWS) * 4);
        let for_pressure = match () {
            _ if self.refault_debt > allowance.refaults as f64 => false,
            _ if self.stall_debt > allowance.stall => true,
            _ => return,
        };
        let windows = match &self.back_off {
            None => 1,
            Some(last) if now < last.until => last.windows,
            Some(last) => last.windows.saturating_mul(2),
        };
        let windows = windows.clamp(1, MAX_WINDOWS);
        self.back_off = Some(BackOff { until: now + window * windows, windows, for_pressure });
        (self.refault_debt, self.stall_debt) = (0.0, Duration::ZERO);
    }

    pub fn backing_off(&self, now: Duration) -> Option<Reason> {
        let reason =
            |it: BackOff| if it.for_pressure { Reason::Pressure } else { Reason::Refaults };
        self.back_off.filter(|it| now < it.until).map(reason)
    }

    pub fn is_half_spent(&self) -> bool {
        self.refault_debt * 2.0 > self.allowance.refaults as f64
            || self.stall_debt * 2 > self.allowance.stall
    }

    /// Gives the time from which probing may go on after `faults` more of its own.
    pub fn pay_for_probing(&mut self, now: Duration, faults: u64) -> Duration {
        /// At 10 to 20 µs each, these take at most 2% of one vCPU.
        const FAULTS_PER_SECOND: f64 = 1000.0;
        const BURST: Duration = Duration::from_secs(1);
        let cost = Duration::from_secs_f64(faults as f64 / FAULTS_PER_SECOND);
        self.probing_paid = (self.probing_paid.max(now) + cost).min(now + BUDGET_PERIOD);
        self.probing_paid.saturating_sub(BURST)
    }
}
