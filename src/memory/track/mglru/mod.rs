//! The `mglru` tracker: has the kernel sort a cgroup's pages into generations by last use, and
//! evicts the old ones. It pages nothing out to learn that, and so needs no swap to measure.

mod history;
mod self_test;
pub mod support;
mod watch;

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

pub use self::self_test::{STATE_DIR as SELF_TEST_STATE_DIR, Subject};
use self::watch::Watch;
use super::sample::Sample;
use super::{Eviction, Plan, Progress, Tracker, TrackerKind};
use crate::linux::root::Root;
use crate::memory::huge::HugePages;
use crate::memory::obstacle;
use crate::memory::reading::Reading;
use crate::memory::survey::footprint;
use crate::target::Target;
use crate::units::Bytes;

/// The most of the time that may go on aging one target.
const LOCKLESS_DUTY: f64 = 0.10;
/// Under KVM's MMU lock, that is also the time for which the guest's faults can stall.
const LOCKED_DUTY: f64 = 0.02;

/// With more than this share in huge pages, a sample finds how much of them is in use.
const MANY_HUGE: f64 = 0.05;
/// A target with less than this share of its memory in its cgroup's generations is refused.
const LEAST_LISTED: f64 = 0.9;
/// Libraries' data, and the like, that a small process has from before it entered its cgroup.
const FEW_UNLISTED: Bytes = Bytes::mib(4);
/// Lets pages that are being written to swap come back to the oldest generation.
const NOTHING_OLD_PAUSE: Duration = Duration::from_millis(20);

pub struct Mglru {
    target: Target,
    plan: Plan,
    watch: Watch,
    duty: f64,
    /// The CPU time of the latest aging.
    cost: Duration,
    /// No window begins before this, to keep to `duty`.
    rested: Instant,
    /// The waits before each aging that is still to come in this window, the last first.
    gaps: Vec<Duration>,
    /// The waits that have passed.
    watched: Duration,
    due: Instant,
    inside: Option<Inside>,
}

/// A huge page has one accessed bit, so aging cannot tell how much of it is in use.
struct Inside {
    sample: Sample,
    due: Option<Instant>,
    reading: Option<Reading>,
}

impl Mglru {
    pub fn new(target: &Target, plan: Plan) -> Result<Self> {
        support::check_interface(&Root::host())?;
        let memcg = target.own_memcg()?;
        obstacle::check_pinning(target)?;
        let is_vm = target.vm().is_some();
        support::check(if is_vm { Subject::Guest } else { Subject::Process })?;
        if plan.evicts {
            obstacle::check_paging(target)?;
        }

        let mut watch = Watch::new(memcg.cgroup().clone());
        let resident = footprint(target)?.resident;
        watch.refresh()?;
        ensure!(
            watch.total() + FEW_UNLISTED >= resident.scale(LEAST_LISTED),
            "only {} of its {resident} is in its cgroup's generations\n\
             Memory stays with the cgroup in which it was first touched: start it inside its own.",
            watch.total()
        );
        let locked = is_vm && !support::is_lockless(&Root::host());
        Ok(Self {
            target: target.clone(),
            plan,
            watch,
            duty: if locked { LOCKED_DUTY } else { LOCKLESS_DUTY },
            cost: Duration::ZERO,
            rested: Instant::now(),
            gaps: Vec::new(),
            watched: Duration::ZERO,
            due: Instant::now(),
            inside: None,
        })
    }

    fn age(&mut self) -> Result<()> {
        let began = Instant::now();
        self.cost = self.watch.age()?;
        self.rested = self.rested.max(began) + self.cost.div_f64(self.duty);
        tracing::debug!("{}: aging took {:.1?} of CPU", self.target, self.cost);
        Ok(())
    }

    /// Ages once, so that whatever stays behind from now on is idle.
    fn open_window(&mut self) -> Result<()> {
        if self.plan.evicts {
            obstacle::check_paging(&self.target)?;
        } else {
            obstacle::check_state(&self.target)?;
        }
        self.inside = self.sample_huge_pages()?;
        self.age()?;
        self.gaps = gaps(self.plan, self.cost.div_f64(self.duty));
        Ok(())
    }

    fn sample_huge_pages(&self) -> Result<Option<Inside>> {
        let footprint = footprint(&self.target)?;
        if footprint.huge.share_of(footprint.resident) <= MANY_HUGE {
            return Ok(None);
        }
        let begun = Sample::beside_another(&self.target, self.plan).and_then(|mut sample| {
            let due = Some(sample.begin()?).map(|delay| Instant::now() + delay);
            Ok(Inside { sample, due, reading: None })
        });
        // The margin then covers the huge pages in use.
        Ok(begun.inspect_err(|error| tracing::debug!("{}: no sample: {error:#}", self.target)).ok())
    }

    fn until_due(&self) -> Duration {
        let sample_due = self.inside.as_ref().and_then(|inside| inside.due);
        sample_due
            .map_or(self.due, |due| due.min(self.due))
            .saturating_duration_since(Instant::now())
    }

    /// The ages that the bands start at. They double beyond the window, as far as anything is old.
    fn band_ages(&self) -> Vec<Duration> {
        let window = self.plan.window;
        let mut ages = vec![window / 8, window / 2];
        if !self.gaps.is_empty() {
            ages.retain(|age| *age <= self.watched);
            return ages;
        }
        let doubled = std::iter::successors(Some(window * 2), |age| age.checked_mul(2));
        ages.push(window);
        ages.extend(doubled.take_while(|age| self.watch.idle(*age) > Bytes::ZERO));
        ages
    }

    fn reading(&self) -> Result<Option<Reading>> {
        let ages = self.band_ages();
        let Some(&cold_age) = ages.iter().rfind(|age| **age <= self.plan.window) else {
            return Ok(None);
        };
        let sampled = self.inside.as_ref().and_then(|inside| inside.reading.as_ref());
        let (now, listed) = (footprint(&self.target)?, self.watch.total());
        // The sample's own pages are in swap for the moment, and belong to the target still.
        let footprint = sampled.map_or(now, |sampled| sampled.footprint);

        // The generations also hold the VMM's own memory. All of it that is in use is counted as
        // the guest's, and so is what is not listed, which errs on the side of hot.
        let (extra, unlisted) = (listed - now.resident, now.resident - listed);
        let hot = |age| listed - self.watch.idle(age) + unlisted;
        let idle = |age| footprint.resident - hot(age);
        let unproven = self.watch.idle(cold_age) - self.watch.surely_idle(cold_age);
        let mut margin = extra.min(hot(cold_age)) + unlisted + unproven;

        let (mut mixed_huge, mut stranded) = (Bytes::ZERO, Bytes::ZERO);
        match sampled {
            Some(sampled) if sampled.mixed_huge > Bytes::ZERO => {
                mixed_huge = sampled.mixed_huge;
                stranded = sampled.stranded.min(sampled.older_than(cold_age) - idle(cold_age));
                margin += sampled.margin;
            }
            Some(_) => {}
            // Reclaim subtracts the margin from what it may take, and whole idle pages are certain.
            None if self.plan.evicts => mixed_huge = hot(cold_age).min(footprint.huge),
            None => margin += hot(cold_age).min(footprint.huge),
        }

        let with_stranded = |age| idle(age) + if age <= cold_age { stranded } else { Bytes::ZERO };
        let idle: Vec<_> = ages.into_iter().map(|age| (age, with_stranded(age))).collect();
        let mut reading = Reading::from_idle(footprint, &idle, margin.min(footprint.resident));
        reading.ages.retain(|band| {
            band.bytes > Bytes::ZERO || [Duration::ZERO, cold_age].contains(&band.at_least)
        });
        Ok(Some(Reading { mixed_huge, stranded, ..reading }))
    }
}

/// The waits between a window's agings, the last first. `spacing` is what one aging earns as rest.
///
/// After the first aging the kernel keeps only two more apart before it merges. So the last two
/// waits add up to the window, and what is older than that is known exactly.
fn gaps(plan: Plan, spacing: Duration) -> Vec<Duration> {
    let window = plan.window;
    let (eighth, half) = (window / 8, window / 2);
    match plan {
        // A host that is short takes what has been idle for an eighth of the window.
        Plan { continuous: true, .. } if spacing <= window / 4 => {
            vec![eighth, window - eighth, eighth]
        }
        Plan { continuous: false, evicts: false, .. } if spacing <= window * 4 => {
            vec![half, window - half]
        }
        _ => vec![window],
    }
}

impl Tracker for Mglru {
    fn kind(&self) -> TrackerKind {
        TrackerKind::Mglru
    }

    fn begin(&mut self) -> Result<Duration> {
        self.rest();
        self.watched = Duration::ZERO;
        if self.plan.continuous && self.rested > Instant::now() {
            self.due = self.rested;
        } else {
            self.open_window()?;
            self.due = Instant::now() + self.gaps.last().copied().unwrap_or_default();
        }
        Ok(self.until_due())
    }

    fn advance(&mut self) -> Result<Progress> {
        // The sample goes first: it heals huge pages, and the aging then sees them whole.
        while let Some(inside) = &mut self.inside
            && inside.due.is_some_and(|due| due <= Instant::now())
        {
            let progress = inside.sample.advance()?;
            inside.reading = progress.reading.or(inside.reading.take());
            inside.due = progress.again_in.map(|delay| Instant::now() + delay);
        }
        if Instant::now() < self.due {
            return Ok(Progress { reading: None, again_in: Some(self.until_due()) });
        }
        let Some(gap) = self.gaps.pop() else {
            return Ok(Progress { reading: None, again_in: Some(self.begin()?) });
        };
        self.watched += gap;
        self.age()?;
        let next = self.gaps.last().copied();
        self.due = Instant::now() + next.unwrap_or_default();
        Ok(Progress { reading: self.reading()?, again_in: next.map(|_| self.until_due()) })
    }

    fn evict(&mut self, bytes: Bytes, older_than: Duration) -> Result<Eviction> {
        if let Some(inside) = &mut self.inside {
            inside.sample.note_eviction();
        }
        if !self.watch.evict(bytes, older_than)? {
            std::thread::sleep(NOTHING_OLD_PAUSE);
        }
        Ok(Eviction::Tried)
    }

    fn own_faults(&mut self, exactly: bool) -> u64 {
        self.inside.as_mut().map_or(0, |inside| inside.sample.own_faults(exactly))
    }

    fn rest(&mut self) {
        self.gaps.clear();
        if let Some(inside) = &mut self.inside {
            inside.sample.rest();
            (inside.due, inside.reading) = (None, None);
        }
    }

    fn take_split(&mut self) -> HugePages {
        self.inside.as_mut().map(|inside| inside.sample.take_split()).unwrap_or_default()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_window_ages_less_often_where_aging_is_dear() {
        let window = Duration::from_secs(120);
        let plan = Plan { window, evicts: true, continuous: true, tracker: None };
        let spacing = |duty| Duration::from_secs(1).div_f64(duty);
        let (lockless, locked) =
            (gaps(plan, spacing(LOCKLESS_DUTY)), gaps(plan, spacing(LOCKED_DUTY)));
        assert_eq!((lockless.len(), lockless[0] + lockless[1]), (3, window));
        assert_eq!(locked, [window]);
    }
}
