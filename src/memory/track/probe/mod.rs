//! The `probe` tracker: pages memory out, and learns each page's age from whether it comes back.
//!
//! It needs no cgroup, because paging out is also how it evicts. A sample runs first in each
//! window and says how much is cold and roughly where. Only then are whole blocks probed, those
//! with the coldest neighbours first, leaving out pages that have lately proved hot.

mod cost;
mod ram;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use self::cost::Cost;
use self::ram::{Probed, Region, block_of, by_block};
use super::sample::Sample;
use super::{Eviction, Plan, Progress, Tracker, TrackerKind};
use crate::linux::advise::{Advice, advise};
use crate::linux::maps::{Addresses, Backing, span};
use crate::linux::pagemap::{PageState, Pagemap};
use crate::linux::process::Process;
use crate::linux::signals::Stop;
use crate::memory::ages::PageAges;
use crate::memory::heat::Picks;
use crate::memory::huge::{MOSTLY_HOT, collapse, huge_page_at};
use crate::memory::reading::Reading;
use crate::memory::survey::survey;
use crate::target::Target;
use crate::units::{Bytes, page_size};

/// The picks on each side of a block that count as its neighbours.
const NEIGHBOURS: usize = 4;

pub struct Probe {
    target: Target,
    process: Arc<Process>,
    plan: Plan,
    sample: Sample,
    regions: Vec<Region>,
    /// Harvests so far.
    round: u64,
    /// The blocks still to probe in this window, the coldest last.
    queue: Option<Vec<u64>>,
    /// Blocks that are probed and not yet harvested: when, and in which round.
    probed: BTreeMap<u64, (Instant, u64)>,
    /// Blocks that were huge pages before they were probed: whole, or split on purpose.
    whole: BTreeSet<u64>,
    split: BTreeSet<u64>,
    /// For the next window, and for the current one.
    may_split_next: bool,
    may_split: bool,
    cost: Cost,
}

impl Probe {
    pub fn new(target: &Target, plan: Plan) -> Result<Self> {
        let process = target.process().context(
            "the probe tracker follows one process\nName it as pid:N, or leave out --tracker.",
        )?;
        Ok(Self {
            target: target.clone(),
            process: process.clone(),
            plan,
            sample: Sample::beside_another(target, plan)?,
            regions: Vec::new(),
            round: 0,
            queue: None,
            probed: BTreeMap::new(),
            whole: BTreeSet::new(),
            split: BTreeSet::new(),
            may_split_next: false,
            may_split: false,
            cost: Cost::new(process.clone(), plan.window),
        })
    }

    /// Keeps the ages of the mappings that have not changed.
    fn follow_mappings(&mut self) -> Result<()> {
        let mut known = std::mem::take(&mut self.regions);
        let mappings = self.target.memory()?.into_iter().flat_map(|space| space.mappings);
        for mapping in mappings.filter(|mapping| mapping.backing != Backing::Hugetlb) {
            self.regions.push(match known.iter().position(|region| region.mapping == mapping) {
                Some(index) => known.swap_remove(index),
                None => Region::new(mapping)?,
            });
        }
        Ok(())
    }

    /// The resident blocks that are worth probing, the coldest last.
    fn plan_queue(&self) -> Result<Vec<u64>> {
        let (picks, mut blocks) = (self.sample.picks().unwrap_or_default(), BTreeMap::new());
        survey(&self.target, |_, run, state| {
            if state != PageState::Swapped {
                blocks.extend(
                    by_block(run).map(|part| (block_of(part.start), state == PageState::Huge)),
                );
            }
        })?;
        let mut queue = Vec::new();
        for (block, huge) in
            blocks.into_iter().filter(|(block, _)| !self.probed.contains_key(block))
        {
            let around = |neighbours| {
                picks.idle_around(self.process.pid(), &huge_page_at(block), neighbours)
            };
            let idle = around(NEIGHBOURS).unwrap_or(1.0);
            let worth_it = match huge {
                true if self.may_split => idle >= 0.5,
                true => around(0).or(around(1)).is_none_or(|idle| idle >= 0.5) && idle > 0.0,
                false => idle > 0.0 || !self.plan.continuous,
            };
            queue.extend(worth_it.then_some((idle, block)));
        }
        queue.sort_by(|a, b| a.0.total_cmp(&b.0));
        Ok(queue.into_iter().map(|(_, block)| block).collect())
    }

    /// Pages out what is due in one block, and gives its size.
    fn probe(&mut self, block: u64) -> Result<Bytes> {
        let pagemap = Pagemap::open(&self.process)?;
        let (mut due, mut huge): (Vec<Addresses>, _) = (Vec::new(), false);
        for region in self.regions.iter().filter(|region| !region.block(block).is_empty()) {
            pagemap.scan(&region.block(block), |run, state| {
                huge |= state == PageState::Huge;
                if state != PageState::Swapped {
                    due.extend(region.due(&run, self.round));
                }
            })?;
        }
        let bytes: Bytes = due.iter().map(span).sum();
        match (huge, self.may_split) {
            // Paging out only part of it would split it.
            (true, false) if bytes < span(&huge_page_at(block)) => return Ok(Bytes::ZERO),
            (true, false) => {
                due = vec![huge_page_at(block)];
                self.whole.insert(block);
            }
            (true, true) if bytes > Bytes::ZERO => {
                // Unsplit, the first fault would map all of it again.
                advise(
                    &self.process,
                    std::slice::from_ref(&(block..block + page_size().0)),
                    Advice::Cold,
                )?;
                self.split.insert(block);
            }
            _ => {}
        }
        advise(&self.process, &due, Advice::PageOut)?;
        self.probed.insert(block, (Instant::now(), self.round));
        Ok(bytes)
    }

    fn harvest(&mut self) -> Result<()> {
        self.follow_mappings()?;
        let ripe = Instant::now().checked_sub(self.plan.window);
        let is_ripe = |when: Instant| ripe.is_some_and(|ripe| when <= ripe);
        let probed = |block| match self.probed.get(&block) {
            None => Probed::No,
            Some(&(when, round)) if is_ripe(when) => Probed::InRound(round),
            Some(_) => Probed::TooRecently,
        };
        for region in &mut self.regions {
            region.harvest(&self.process, probed)?;
        }
        self.probed.retain(|_, (when, _)| !is_ripe(*when));
        self.round += 1;
        tracing::debug!("{}: harvest {}", self.target, self.round);

        let hot =
            self.regions.iter().filter(|_| !self.split.is_empty()).flat_map(Region::mostly_hot);
        let hot: Vec<u64> = hot.filter(|block| self.split.contains(block)).collect();
        self.rebuild(&hot);
        Ok(())
    }

    /// A huge page that was paged out whole is rebuilt as soon as any of it is used.
    fn rebuild_those_in_use(&mut self) -> Result<()> {
        let pagemap = Pagemap::open(&self.process)?;
        let in_use = |block: &u64| {
            let entries = pagemap.entries(&huge_page_at(*block)).unwrap_or_default();
            entries.iter().any(|entry| entry.holds_memory())
        };
        let recent = self.whole.iter().copied().filter(|block| self.probed.contains_key(block));
        let in_use: Vec<u64> = recent.filter(in_use).collect();
        self.rebuild(&in_use);
        // From here on it is like any other: rebuilt if it turns mostly hot.
        let settled = self.whole.iter().filter(|block| !self.probed.contains_key(block));
        self.split.extend(settled);
        self.whole.retain(|block| !self.split.contains(block));
        Ok(())
    }

    fn rebuild(&mut self, blocks: &[u64]) {
        for &block in blocks {
            self.whole.remove(&block);
            self.split.remove(&block);
            let holding = self.regions.iter_mut().filter(|region| !region.block(block).is_empty());
            holding.for_each(|region| region.mark_used(block));
        }
        collapse(&self.process, blocks);
    }
}

impl Tracker for Probe {
    fn kind(&self) -> TrackerKind {
        TrackerKind::Probe
    }

    fn begin(&mut self) -> Result<Duration> {
        self.queue = None;
        self.may_split = std::mem::take(&mut self.may_split_next);
        self.follow_mappings()?;
        self.sample.begin()
    }

    fn advance(&mut self) -> Result<Progress> {
        let mut progress = self.sample.advance()?;
        self.rebuild_those_in_use()?;
        if progress.again_in.is_none() && self.plan.evicts {
            self.harvest()?;
            self.queue = None;
        }
        if self.may_split {
            let unstranded =
                |reading| Reading { stranded: Bytes::ZERO, mixed_huge: Bytes::ZERO, ..reading };
            progress.reading = progress.reading.map(unstranded);
        }
        Ok(progress)
    }

    fn evict(&mut self, bytes: Bytes, _: Duration) -> Result<Eviction> {
        if let Some(wait) = self.cost.overspent().filter(|_| self.plan.continuous) {
            return Ok(Eviction::NotFor(wait));
        }
        if self.queue.is_none() {
            self.queue = Some(self.plan_queue()?);
        }
        self.sample.note_eviction();
        // Smaller steps under a budget, since a step's faults are known only after it.
        let bytes = if self.plan.continuous { bytes.min(Bytes::mib(2)) } else { bytes };
        let mut put_out = Bytes::ZERO;
        self.cost.before_probing();
        while put_out < bytes
            && let Some(block) = self.queue.as_mut().and_then(Vec::pop)
        {
            put_out += self.probe(block)?;
        }
        self.cost.after_probing(put_out);
        Ok(if put_out == Bytes::ZERO { Eviction::Nothing } else { Eviction::Tried })
    }

    fn own_faults(&mut self, exactly: bool) -> u64 {
        self.sample.own_faults(exactly) + self.cost.take_faults()
    }

    fn rest(&mut self) {
        self.sample.rest();
        let mut left_split = self.sample.take_split();
        left_split.mend(MOSTLY_HOT, &Stop::default());
        let left_split = left_split.into_starts();
        match self.may_split {
            true => self.split.extend(left_split),
            false => self.whole.extend(left_split),
        }
        let _ = self.rebuild_those_in_use();
        if !self.plan.continuous && !self.probed.is_empty() {
            let _ = self.harvest();
        }
    }

    fn expect_split(&mut self) -> bool {
        self.sample.expect_split();
        self.may_split_next = true;
        true
    }

    fn picks(&self) -> Option<Picks> {
        self.sample.picks()
    }

    fn page_ages(&self) -> Vec<PageAges> {
        self.regions.iter().map(Region::ages).collect()
    }
}
