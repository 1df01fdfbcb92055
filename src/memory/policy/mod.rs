//! Decides what to take from whom. It is pure: observations and the time in, decisions out.
//!
//! At ease it slowly takes what has been idle for `cold_after`. When a pool is short it takes
//! the coldest memory in that pool first, faster, and splits huge pages if that is not enough.

mod budget;
mod decision;
mod entrant;
mod limits;
mod round;
#[cfg(test)]
mod simulation;

use std::collections::BTreeMap;
use std::time::Duration;

pub use decision::{Action, Decision, Host, Observation, Order, Phase, Reason};
pub use limits::{HostLimits, Limits, SHORT_RATE};

use self::budget::{Budget, WriteLedger};
use self::entrant::Entrant;
use self::round::Round;
use super::pools::Pool;
use crate::units::Bytes;

/// A pool that lacks this share of what it should keep free takes even crumbs.
const DIRE: f64 = 0.5;

/// Whether this window has led to reclaim, and the most pressing reason for it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Gave {
    #[default]
    Nothing,
    AtEase,
    ForShortage,
}

/// What the policy remembers of a target.
#[derive(Clone, Debug, Default)]
struct History {
    budget: Budget,
    hot: Bytes,
    evicted: Bytes,
    /// When its window was first seen to have ended.
    measured_at: Option<Duration>,
    /// Windows in a row that led to no reclaim.
    fruitless: u32,
    gave: Gave,
    /// Until when a little cold memory is not worth reclaiming.
    no_crumbs_until: Option<Duration>,
    /// What splitting its huge pages should free, until a reading shows it.
    promised: Bytes,
    /// This window's reading has been used to collapse huge pages, or has proved wrong.
    collapsed: bool,
    discredited: bool,
    short: bool,
}

#[derive(Debug, Default)]
pub struct Policy {
    histories: BTreeMap<u64, History>,
    writes: WriteLedger,
    last_round: Option<Duration>,
    short: Vec<Pool>,
}

impl Policy {
    /// Gives a decision for each target, in order. A target keeps its key from round to round.
    pub fn decide(
        &mut self,
        now: Duration,
        host: &Host,
        limits: &HostLimits,
        targets: &[(u64, Limits, &Observation)],
    ) -> Vec<Decision> {
        let deficits = deficits(host, limits, targets);
        self.short = deficits.keys().cloned().collect();
        let is_dire = |pool: &Pool| {
            let wanted = host.pools.get(pool).map(|level| limits.keep_free.of(level.capacity));
            deficits.get(pool).zip(wanted).is_some_and(|(lack, wanted)| *lack > wanted.scale(DIRE))
        };
        let mut histories = std::mem::take(&mut self.histories);
        let mut entrants = Vec::new();
        for &(key, limits, seen) in targets {
            let mut history = histories.remove(&key).unwrap_or_default();
            let written = seen.evicted - history.evicted;
            self.writes.add(now, if history.short { Bytes::ZERO } else { written });
            let short = seen.pools.iter().find(|pool| deficits.contains_key(pool)).cloned();
            history.observe(now, seen, &limits, short.is_some());
            history
                .no_crumbs_until
                .take_if(|until| now >= *until || seen.pools.iter().any(is_dire));
            entrants.push(Entrant { limits, seen, history, short, granted: Bytes::ZERO });
        }

        let ram = host.pools.get(&Pool::Host).map_or(Bytes::ZERO, |level| level.capacity);
        let elapsed = now.saturating_sub(self.last_round.replace(now).unwrap_or(now));
        let writes_left = limits.daily_swap_writes.of(ram) - self.writes.last_day();
        let decisions =
            Round::new(now, elapsed, host.swap, writes_left, deficits).play(&mut entrants);
        let keys = targets.iter().map(|(key, ..)| *key);
        self.histories = keys.zip(entrants.into_iter().map(|entrant| entrant.history)).collect();
        decisions
    }

    /// The pools that were short in the last round.
    pub fn short_pools(&self) -> &[Pool] {
        &self.short
    }

    /// A target's refaults a minute, and its budget for them.
    pub fn refaults_per_minute(&self, key: u64) -> Option<(f64, u64)> {
        self.histories.get(&key).map(|history| history.budget.refaults_per_minute())
    }
}

/// For each pool that is short, what it needs. That is a little more than it lacks, so that it
/// does not go in and out of shortage with every round.
fn deficits(
    host: &Host,
    limits: &HostLimits,
    targets: &[(u64, Limits, &Observation)],
) -> BTreeMap<Pool, Bytes> {
    const OVERSHOOT: f64 = 1.0625;
    let mut relief: BTreeMap<&Pool, Bytes> = BTreeMap::new();
    for (_, _, seen) in targets {
        seen.pools.iter().for_each(|pool| *relief.entry(pool).or_default() += seen.relief);
    }
    let deficit = |(pool, level): (&Pool, &super::pools::Level)| {
        let wanted = limits.keep_free.of(level.capacity);
        let free = level.free + relief.get(pool).copied().unwrap_or_default();
        (free < wanted).then(|| (pool.clone(), wanted.scale(OVERSHOOT) - free))
    };
    host.pools.iter().filter_map(deficit).collect()
}

impl History {
    fn observe(&mut self, now: Duration, seen: &Observation, limits: &Limits, short: bool) {
        if let Some(reading) = &seen.reading {
            let watched = reading.ages.last().map_or(Duration::ZERO, |band| band.at_least);
            self.hot = reading.younger_than(watched.min(limits.cold_after));
            if watched >= limits.least_age(true) || seen.phase == Phase::Measured {
                self.promised = Bytes::ZERO;
            }
        }
        self.budget.update(now, seen.strain, self.hot, limits, short);
        self.discredited |= self.budget.backing_off(now).is_some();
        self.measured_at = (seen.phase == Phase::Measured).then(|| self.measured_at.unwrap_or(now));
        (self.evicted, self.short) = (seen.evicted, short);
    }
}
