//! Looks after one target's memory: its tracker, its counters and its huge pages. The one-shot
//! commands, the demo and the daemon all act through it.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use super::ages::PageAges;
use super::gauge::{self, Counters};
use super::heat::{self, Cell};
use super::huge::{HugePages, IN_USE, MOSTLY_HOT};
use super::obstacle;
use super::reading::Reading;
use super::track::{self, Eviction, Plan, Tracker, TrackerKind};
use crate::linux::memcg::Memcg;
use crate::linux::process::Exited;
use crate::linux::signals::Stop;
use crate::target::Target;
use crate::units::{Bytes, Pages};

const GROWTH_POLL: Duration = Duration::from_millis(250);
const LONGEST_GROWTH_WAIT: Duration = Duration::from_secs(10);

/// Growth within one window that is worth measuring afresh for.
fn much_growth(held: Bytes) -> Bytes {
    held.scale(1.0 / 8.0) + Bytes::mib(16)
}

/// What a target has been through since it was first watched.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Strain {
    /// Pages that came back from swap, the tracker's own apart.
    pub refaults: u64,
    /// Time spent waiting for memory; zero where the kernel does not report it.
    pub stalled: Duration,
}

pub struct Steward {
    pub(super) target: Target,
    pub(super) plan: Plan,
    pub(super) stop: Stop,
    pub(super) memcg: Option<Memcg>,
    tracker: Box<dyn Tracker>,
    counters: Counters,
    strain: Strain,
    reading: Option<Reading>,
    next_look: Option<Instant>,
    held_at_begin: Bytes,
    swapped_at_begin: Bytes,
    evicted_since_begin: Bytes,
    /// Split on purpose, to free their cold parts.
    split: HugePages,
    /// Whether splitting was asked for, and those that proved hot have yet to be collapsed.
    splitting: bool,
    /// Huge when eviction began, and meant to stay so if they are in use.
    whole: Option<HugePages>,
}

impl Steward {
    pub fn new(target: &Target, plan: Plan, stop: &Stop) -> Result<Self> {
        let tracker = track::choose(target, plan)?;
        // What `probe` evicts stays charged until the kernel drops it, so a cgroup shows nothing.
        let memcg = target.own_memcg().ok().filter(|_| tracker.kind() != TrackerKind::Probe);
        Ok(Self {
            counters: gauge::counters(target, memcg.as_ref())?,
            target: target.clone(),
            plan,
            stop: stop.clone(),
            memcg,
            tracker,
            strain: Strain::default(),
            reading: None,
            next_look: None,
            held_at_begin: Bytes::ZERO,
            swapped_at_begin: Bytes::ZERO,
            evicted_since_begin: Bytes::ZERO,
            split: HugePages::default(),
            splitting: false,
            whole: None,
        })
    }

    pub fn tracker(&self) -> TrackerKind {
        self.tracker.kind()
    }

    /// Watches for one whole window.
    pub fn measure(&mut self) -> Result<Reading> {
        self.begin()?;
        while let Some(due) = self.next_look {
            self.stop.sleep(due.saturating_duration_since(Instant::now()))?;
            self.look()?;
        }
        self.reading.clone().context("the tracker gave no reading")
    }

    pub fn begin(&mut self) -> Result<()> {
        self.rest();
        self.swapped_at_begin =
            self.reading().map_or(self.swapped_at_begin, |r| r.footprint.swapped);
        self.reading = None;
        self.held_at_begin = self.counters()?.held;
        self.evicted_since_begin = Bytes::ZERO;
        let first_look = self.tracker.begin()?;
        self.next_look = Some(Instant::now() + first_look);
        Ok(())
    }

    /// When `look` is due; `None` outside a window.
    pub fn next_look(&self) -> Option<Instant> {
        self.next_look
    }

    /// As when a VM boots. A window that began before says little about what is there now.
    pub fn has_outgrown_window(&mut self) -> Result<bool> {
        let grown = self.held_at_begin + much_growth(self.held_at_begin) + self.swapped_at_begin;
        Ok(self.counters()?.held > grown)
    }

    /// Waits a little while the target grows so fast that it would outgrow another window.
    pub fn wait_out_growth(&mut self) -> Result<()> {
        self.rest();
        let (began, mut held) = (Instant::now(), self.counters()?.held);
        while began.elapsed() < LONGEST_GROWTH_WAIT {
            self.stop.sleep(GROWTH_POLL)?;
            let before = std::mem::replace(&mut held, self.counters()?.held);
            let windows = GROWTH_POLL.div_duration_f64(self.plan.window);
            if held - before <= much_growth(before).scale(windows) {
                break;
            }
        }
        Ok(())
    }

    pub fn look(&mut self) -> Result<()> {
        self.next_look = None;
        obstacle::check_state(&self.target)?;
        let progress = self.tracker.advance()?;
        self.reading = progress.reading.or(self.reading.take());
        self.next_look = progress.again_in.map(|delay| Instant::now() + delay);
        self.counters().map(drop)
    }

    /// Holds until the next window begins.
    pub fn expect_no_eviction(&mut self) {
        self.tracker.expect_no_eviction();
    }

    /// Ends the window, and heals what it and any eviction have split unasked.
    pub fn rest(&mut self) {
        self.next_look = None;
        self.tracker.rest();
        let mut broken = self.tracker.take_split();
        broken.absorb(self.whole.take().unwrap_or_default());
        broken.mend(if self.splitting { MOSTLY_HOT } else { IN_USE }, &Stop::default());
        self.split.absorb(broken);
    }

    /// The latest reading, less what has been evicted since, by us or by the kernel.
    pub fn reading(&self) -> Option<Reading> {
        let gone = self.evicted_since_begin.max(self.held_at_begin - self.counters.held);
        self.reading.as_ref().map(|reading| reading.after_evicting(gone))
    }

    pub fn strain(&self) -> Strain {
        self.strain
    }

    /// Reads the counters, and brings the strain up to date.
    pub fn counters(&mut self) -> Result<Counters> {
        let now = gauge::counters(&self.target, self.memcg.as_ref());
        if self.target.process().is_some_and(|process| process.is_gone()) {
            return Err(Exited.into());
        }
        if now.is_err() && self.memcg.as_ref().is_some_and(|own| !own.cgroup().dir().exists()) {
            anyhow::bail!("its cgroup has been removed\nTry again once it is in another.");
        }
        let now = now?;
        let stalled = now.stalled_since(&self.counters) > Duration::ZERO;
        let faulted = now.refaults_since(&self.counters, 0) > 0;
        let own_faults = self.tracker.own_faults(stalled || faulted);
        self.strain.refaults += now.refaults_since(&self.counters, own_faults);
        self.evicted_since_begin -= Pages(own_faults).bytes();
        if own_faults == 0 {
            self.strain.stalled += now.stalled_since(&self.counters);
        }
        self.counters = now;
        Ok(now)
    }

    /// What the admin has protected from reclaim.
    pub fn protected(&self) -> Bytes {
        if let Some(own) = &self.memcg {
            return own.protected();
        }
        // Of a shared cgroup's protection, the part that its other members do not fill.
        let shared = self.target.memcg().ok().flatten().filter(|memcg| !memcg.cgroup().is_top());
        shared.map_or(Bytes::ZERO, |memcg| {
            memcg.protected() - (memcg.stat().unwrap_or_default().anon - self.counters.held)
        })
    }

    /// What the counters would show with `ram` resident: a cgroup holds the VMM's memory too.
    pub(super) fn held_with(&self, ram: Bytes) -> Bytes {
        let resident =
            self.reading.as_ref().filter(|_| ram > Bytes::ZERO).map(|r| r.footprint.resident);
        ram + resident.map_or(Bytes::ZERO, |resident| self.held_at_begin - resident)
    }

    /// Whether evicting only pages memory out, for the kernel to drop when it needs the room.
    pub(super) fn probes(&self) -> bool {
        self.tracker() == TrackerKind::Probe
    }

    /// What has been evicted and still waits in the swap cache, going by the host's ratio.
    pub fn relief(&self) -> Bytes {
        let swapped = self.reading().map(|reading| reading.footprint.swapped);
        let swapped = swapped.unwrap_or(self.swapped_at_begin);
        let share = self.probes().then(gauge::cached_share).and_then(Result::ok);
        swapped.scale(share.unwrap_or(0.0))
    }

    pub fn page_ages(&self) -> Vec<PageAges> {
        self.tracker.page_ages()
    }

    /// Where the last window found memory in use.
    pub fn heat_map(&mut self, cells: u64) -> Result<Vec<Cell>> {
        let picks = self.tracker.picks().with_context(|| {
            format!(
                "the {} tracker knows how much is hot, not where\nLeave out --tracker.",
                self.tracker()
            )
        })?;
        self.rest();
        Ok(heat::map(&self.target, &picks, cells)?)
    }

    /// One small step. Gives how much left the target, too.
    pub(super) fn evict(
        &mut self,
        bytes: Bytes,
        older_than: Duration,
    ) -> Result<(Eviction, Bytes)> {
        let has_huge = self.reading.as_ref().is_some_and(|r| r.footprint.huge > Bytes::ZERO);
        if has_huge && !self.probes() && self.whole.is_none() {
            self.whole = Some(HugePages::of(&self.target)?);
        }
        let before = self.counters.held;
        let eviction = self.tracker.evict(bytes, older_than)?;
        let gone = before - self.counters()?.held;
        self.evicted_since_begin += gone;
        Ok((eviction, gone))
    }

    /// Splits the target's huge pages. What is cold in them shows in the next window.
    pub fn split_huge(&mut self) -> Result<()> {
        obstacle::check_state(&self.target)?;
        self.rest();
        self.reading = None;
        if self.tracker.expect_split() {
            return Ok(());
        }
        self.splitting = true;
        let huge = HugePages::of(&self.target)?;
        let split = huge.split(&self.stop);
        self.split.absorb(huge);
        split
    }

    pub fn has_split(&self) -> bool {
        !self.split.is_empty()
    }

    /// Collapses the split huge pages that have stayed in memory while the cold ones went.
    pub fn collapse_hot(&mut self) {
        self.rest();
        self.split.mend(MOSTLY_HOT, &self.stop);
        self.splitting = false;
    }
}

impl Drop for Steward {
    fn drop(&mut self) {
        self.rest();
    }
}
