//! One target as a round of the policy sees it: what it could give, and what is remembered of it.

use std::time::Duration;

use super::{Action, Gave, History, Limits, Observation};
use crate::memory::pools::Pool;
use crate::memory::reading::Reading;
use crate::units::Bytes;

/// A reading of a short window is still acted on for this long.
const LEAST_SHELF_LIFE: Duration = Duration::from_secs(30);
/// Less is not worth disturbing a target for.
pub const LEAST_WORTH: Bytes = Bytes::mib(1);
/// Under skewed access a little of the hot set always looks idle, and each reclaim costs a pass
/// over every page. So less than this share of a target is taken only once in so many windows.
const CRUMB_SHARE: f64 = 1.0 / 8.0;
const WINDOWS_PER_CRUMB: u32 = 16;

pub struct Entrant<'a> {
    pub limits: Limits,
    pub seen: &'a Observation,
    pub history: History,
    /// The first of its pools that is short.
    pub short: Option<Pool>,
    pub granted: Bytes,
}

impl Entrant<'_> {
    pub fn least_age(&self) -> Duration {
        self.limits.least_age(self.short.is_some())
    }

    pub fn floor(&self, reading: &Reading) -> Bytes {
        self.limits.floor.of(reading.footprint.size).max(self.seen.protected)
    }

    pub fn since_measured(&self, now: Duration) -> Option<Duration> {
        self.history.measured_at.map(|then| now.saturating_sub(then))
    }

    pub fn is_stale(&self, now: Duration) -> bool {
        self.since_measured(now)
            .is_some_and(|age| age > self.limits.cold_after.max(LEAST_SHELF_LIFE))
    }

    /// What is surely idle for `age` and could go whole.
    pub fn cold(&self, age: Duration) -> Bytes {
        let cold = self.seen.reading.as_ref().map(|reading| reading.takeable(age) - reading.margin);
        cold.filter(|cold| *cold >= LEAST_WORTH && !self.seen.exhausted).unwrap_or_default()
    }

    fn has_only_a_crumb(&self) -> bool {
        let crumb = |reading: &Reading| reading.footprint.resident.scale(CRUMB_SHARE);
        self.seen.reading.as_ref().is_some_and(|it| self.cold(self.least_age()) < crumb(it))
    }

    pub fn keeps_its_crumb(&self) -> bool {
        let History { no_crumbs_until, gave, .. } = self.history;
        no_crumbs_until.is_some() && gave == Gave::Nothing && self.has_only_a_crumb()
    }

    /// It is short, or began to give for a shortage: the next may follow soon.
    pub fn is_hurried(&self) -> bool {
        self.short.is_some() || self.history.gave == Gave::ForShortage
    }

    /// At ease there is time to find out which of its idle memory stays idle.
    pub fn awaits_a_longer_window(&self) -> bool {
        !self.is_hurried() && self.seen.reading.as_ref().is_some_and(|it| it.still_returning)
    }

    /// The part of its cold memory that may be taken now.
    pub fn offer(&self, age: Duration, now: Duration) -> Bytes {
        match &self.seen.reading {
            _ if self.keeps_its_crumb() || self.awaits_a_longer_window() => Bytes::ZERO,
            Some(reading) if !self.history.discredited && !self.is_stale(now) => {
                let offer = self.cold(age).min(reading.footprint.resident - self.floor(reading));
                if offer >= LEAST_WORTH { offer } else { Bytes::ZERO }
            }
            _ => Bytes::ZERO,
        }
    }

    /// What splitting would free, if its huge pages in use are mostly cold.
    pub fn worth_splitting(&self) -> Option<Bytes> {
        let reading = self.seen.reading.as_ref()?;
        let stranded = reading.stranded.min(reading.older_than(self.least_age()));
        let gain = stranded.min(reading.footprint.resident - self.floor(reading));
        (stranded > reading.mixed_huge.scale(0.5) && gain >= LEAST_WORTH).then_some(gain)
    }

    /// Only a whole window that finds nothing cold shows that what is still resident is hot.
    pub fn has_proved_hot(&self) -> bool {
        let none_cold = |reading: &Reading| {
            reading.takeable(self.least_age())
                <= reading.margin + reading.footprint.resident.scale(1.0 / 8.0)
        };
        self.history.fruitless > 0 && self.seen.reading.as_ref().is_some_and(none_cold)
    }

    /// Notes what was decided for it.
    pub fn remember(&mut self, action: Action, now: Duration) {
        match action {
            Action::Hold => {}
            Action::Reclaim(_) => {
                if self.history.gave == Gave::Nothing && self.has_only_a_crumb() {
                    self.history.no_crumbs_until =
                        Some(now + self.limits.cold_after * WINDOWS_PER_CRUMB);
                }
                let gave = if self.is_hurried() { Gave::ForShortage } else { Gave::AtEase };
                (self.history.fruitless, self.history.gave) = (0, gave);
            }
            Action::SplitHuge => {
                self.history.promised = self.worth_splitting().unwrap_or_default();
                self.history.fruitless = 0;
            }
            Action::Collapse => self.history.collapsed = true,
            Action::Measure => {
                let history = &mut self.history;
                history.fruitless += u32::from(history.measured_at.take().is_some());
                (history.collapsed, history.discredited) = (false, false);
                history.gave = Gave::Nothing;
            }
        }
    }
}
