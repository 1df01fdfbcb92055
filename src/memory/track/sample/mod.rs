//! The `sample` tracker: pages out a few pages at random, and counts those that come back.
//!
//! It sees guests on any kernel, because a guest cannot use a page that is not mapped. It learns
//! how much is cold but not where, so the kernel's LRU picks the pages to evict.

mod draw;
mod estimate;
mod patience;
mod window;

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use fastrand::Rng;

use self::draw::Effort;
use self::patience::Patience;
use self::window::Window;
use super::{Eviction, Plan, Progress, Tracker, TrackerKind};
use crate::memory::gauge;
use crate::memory::heat::Picks;
use crate::memory::huge::HugePages;
use crate::memory::lru::Lru;
use crate::memory::obstacle;
use crate::memory::reading::Reading;
use crate::target::Target;
use crate::units::Bytes;

const TO_MEASURE: Effort = Effort { pages: 2048, sparseness: 8, least_pages: 256, huge_pages: 512 };
/// Sparse, so that the sample's own faults stay small beside the refault budget.
const TO_RECLAIM: Effort = Effort { sparseness: 64, ..TO_MEASURE };
const TO_WATCH: Effort = Effort { pages: 1024, sparseness: 64, least_pages: 128, huge_pages: 64 };
/// After a window with nothing to take, it is enough to notice when that changes.
const TO_CHECK: Effort = Effort { pages: 128, huge_pages: 8, ..TO_WATCH };
/// Of the resident size: no more than this is as good as nothing to take.
const NEXT_TO_NOTHING: f64 = 0.02;
const SAME_SIZE: f64 = 1.1;

/// Huge pages in use that a continuous sample keeps split, to see how much of each is hot.
const KEPT_SPLIT: usize = 4;
const PROBED_WHOLE: usize = 8;
/// Most of what is hot has come back by then, so its huge pages can be healed.
const FIRST_LOOK: Duration = Duration::from_millis(250);

pub struct Sample {
    target: Target,
    plan: Plan,
    rng: Rng,
    window: Option<Window>,
    /// The ages at which the window is still to be looked at, the last first.
    looks: Vec<Duration>,
    looks_taken: usize,
    patience: Patience,
    /// No other tracker is at work, so the window is its own to draw out, and the LRU evicts.
    alone: bool,
    lru: Option<Lru>,
    /// Nothing was asked for after the last priming, as when the target is at its floor.
    primed_in_vain: bool,
    /// This window may lead to eviction. Priming reorders the LRU that the kernel is relying on
    /// for a target in trouble, whose slowness also makes it look cold.
    may_evict: bool,
    evicted: bool,
    /// The resident size at which the last window found nothing to take.
    settled_at: Option<Bytes>,
    split: HugePages,
    faults: u64,
}

impl Sample {
    pub fn new(target: &Target, plan: Plan) -> Result<Self> {
        let mut sample = Self::beside_another(target, plan)?;
        if plan.evicts {
            obstacle::reclaimable_memcg(target)?;
        }
        sample.alone = true;
        Ok(sample)
    }

    /// One that only measures, while another tracker does any evicting.
    pub fn beside_another(target: &Target, plan: Plan) -> Result<Self> {
        obstacle::check_paging(target)?;
        Ok(Self {
            target: target.clone(),
            plan,
            rng: Rng::new(),
            window: None,
            looks: Vec::new(),
            looks_taken: 0,
            patience: Patience::new(plan.window),
            alone: false,
            lru: None,
            primed_in_vain: false,
            may_evict: true,
            evicted: false,
            settled_at: None,
            split: HugePages::default(),
            faults: 0,
        })
    }

    /// The other tracker has evicted, so cold huge pages are not to be put back.
    pub fn note_eviction(&mut self) {
        self.evicted = true;
    }

    fn resident(&self) -> Result<Bytes> {
        Ok(self.target.processes()?.iter().map(|process| gauge::resident(process)).sum())
    }

    /// Primes early in the window, so that its wait mostly overlaps the sample's; but only if
    /// something will still be idle at its end, since priming costs a pass over every page. A
    /// guest that takes a while to go round its memory looks cold at first too, but less each time.
    fn prime_if_promising(&mut self, reading: &Reading) -> Result<()> {
        let Some(&end) = self.looks.first().filter(|_| self.may_evict) else { return Ok(()) };
        // A longer window is of no use unless the LRU has watched for as long.
        let promising = reading.still_returning
            || !self.primed_in_vain && self.patience.idle_at(end) > reading.margin.scale(2.0);
        if let Some(lru) = self.lru.as_mut().filter(|lru| promising && !lru.is_primed()) {
            lru.prime(!self.primed_in_vain)?;
            self.primed_in_vain |= lru.is_primed();
        }
        Ok(())
    }
}

impl Tracker for Sample {
    fn kind(&self) -> TrackerKind {
        TrackerKind::Sample
    }

    fn begin(&mut self) -> Result<Duration> {
        self.rest();
        obstacle::check_paging(&self.target)?;
        let uses_lru = self.alone && self.plan.evicts;
        let memcg = uses_lru.then(|| obstacle::reclaimable_memcg(&self.target));
        self.lru = memcg.transpose()?.map(|memcg| Lru::new(&self.target, memcg));
        let resident = self.resident()?;
        let settled = self.settled_at.take().is_some_and(|then| resident <= then.scale(SAME_SIZE));
        let effort = match self.plan {
            Plan { continuous: true, .. } if settled => TO_CHECK,
            Plan { continuous: true, .. } => TO_WATCH,
            Plan { evicts: true, .. } => TO_RECLAIM,
            _ => TO_MEASURE,
        };
        let window = self.window.insert(Window::open(&self.target, effort, &mut self.rng)?);
        ensure!(
            window.unseen() < 0.9,
            "its memory is shared with other processes, so none of it can be paged out to sample\n\
             Turn on MGLRU, or stop sharing it (KSM, fork, or a vhost-user back end)."
        );
        self.looks = [1, 2, 4, 8].map(|part| self.plan.window / part).into();
        self.looks.extend((self.plan.window / 16 >= FIRST_LOOK).then_some(FIRST_LOOK));
        (self.looks_taken, self.patience) = (0, Patience::new(self.plan.window));
        self.may_evict = true;
        Ok(self.looks.last().copied().unwrap_or_default())
    }

    fn advance(&mut self) -> Result<Progress> {
        let window = self.window.as_mut().context("no window has begun")?;
        let age = self.looks.pop().context("the window has ended")?;
        self.looks_taken += 1;
        window.count()?;
        if age > self.plan.window {
            window.forget_looks();
        }
        let mut reading = window.reading_at(age);
        if age >= self.plan.window / 8 {
            self.patience.note(age, reading.takeable(age));
        }
        let may_go_on = self.alone && self.plan.continuous && self.may_evict && !self.evicted;
        if self.looks.is_empty() && may_go_on && self.patience.wants_longer(reading.margin) {
            reading.still_returning = true;
            self.looks.push(age + self.plan.window);
        }
        let due = self.looks.last().map(|next| window.began + *next);
        match due {
            Some(_) if self.plan.continuous => window.heal_in_use(KEPT_SPLIT, &mut self.rng),
            Some(_) => {}
            None => window.heal_touched(),
        }
        if self.looks_taken == 1 && (self.plan.evicts || self.plan.continuous) {
            window.probe_whole(PROBED_WHOLE, &mut self.rng)?;
        }
        self.prime_if_promising(&reading)?;
        let resident = reading.footprint.resident;
        if self.looks.is_empty() && reading.takeable(age) <= resident.scale(NEXT_TO_NOTHING) {
            self.settled_at = Some(self.resident()?);
        }
        let again_in = due.map(|due| due.saturating_duration_since(std::time::Instant::now()));
        Ok(Progress { reading: Some(reading), again_in })
    }

    fn evict(&mut self, bytes: Bytes, older_than: Duration) -> Result<Eviction> {
        let eviction =
            self.lru.as_mut().context("no window has begun")?.evict(bytes, older_than)?;
        self.primed_in_vain = false;
        self.evicted |= eviction == Eviction::Tried;
        Ok(eviction)
    }

    fn own_faults(&mut self, exactly: bool) -> u64 {
        if let Some(window) = &mut self.window {
            if exactly && !self.looks.is_empty() {
                let _ = window.count();
            }
            self.faults += std::mem::take(&mut window.faults);
        }
        std::mem::take(&mut self.faults)
    }

    fn rest(&mut self) {
        let Some(mut window) = self.window.take() else { return };
        if std::mem::take(&mut self.evicted) {
            window.heal_touched();
            self.split.absorb(window.still_split());
            self.faults += window.faults;
        } else {
            self.faults += window.put_back();
        }
    }

    fn expect_no_eviction(&mut self) {
        self.may_evict = false;
    }

    fn expect_split(&mut self) -> bool {
        (self.settled_at, self.primed_in_vain) = (None, false);
        false
    }

    fn picks(&self) -> Option<Picks> {
        self.window.as_ref().map(Window::picks)
    }

    fn take_split(&mut self) -> HugePages {
        std::mem::take(&mut self.split)
    }
}

impl Drop for Sample {
    fn drop(&mut self) {
        self.rest();
    }
}
