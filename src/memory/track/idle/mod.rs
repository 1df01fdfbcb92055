//! The `idle` tracker: marks pages in the kernel's idle page bitmap, and reads which are still
//! marked. The target takes no fault for it, and nothing goes to swap.
//!
//! A window marks a sample, which says how much is cold and roughly where. Only priming marks the
//! rest, and only eviction reads it.

mod claim;
mod flags;
pub mod support;

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};

use self::claim::Claim;
use self::flags::Flags;
use super::Tracker;
use super::draw::draw;
use super::estimate::{self, MARGIN_DEVIATIONS, estimate};
use crate::linux::maps::{Addresses, pages_in, span};
use crate::linux::process::Process;
use crate::memory::ages::region::Probed;
use crate::memory::ages::regions::Regions;
use crate::memory::ages::{PageAges, Seen};
use crate::memory::heat::{Pick, Picks};
use crate::memory::model::{Look, Plan, SampleSize};
use crate::memory::reading::{Footprint, Reading};
use crate::memory::survey::{Block, huge_size};
use crate::targets::Target;
use crate::units::{Bytes, Pages, page_size};

/// These give margins of 2 points and of 1, at worst.
const SAMPLED_CONTINUOUSLY: u64 = 4096;
const SAMPLED_ONCE: u64 = 16384;

/// Its clones share one window: the evictor has one, to mark and read whole blocks.
#[derive(Clone)]
pub struct Idle(Rc<RefCell<State>>);

struct State {
    target: Target,
    process: Arc<Process>,
    plan: Plan,
    flags: Flags,
    regions: Regions,
    window: Option<Window>,
}

struct Window {
    claim: Claim,
    footprint: Footprint,
    /// In address order.
    sample: Vec<Watched>,
    idle_by_age: Vec<(Duration, Bytes)>,
}

struct Watched {
    address: u64,
    is_huge: bool,
    used_at: Option<Duration>,
}

impl Idle {
    pub fn new(target: &Target, plan: Plan) -> Result<Self> {
        support::check(target)?;
        let both = target.process().cloned().zip(Regions::new(target));
        let (process, regions) = both.context("it is not one process")?;
        let (target, flags) = (target.clone(), Flags::open(&process, !plan.evicts)?);
        Ok(Self(Rc::new(RefCell::new(State {
            target,
            process,
            plan,
            flags,
            regions,
            window: None,
        }))))
    }

    /// What is in swap grows a round older.
    pub fn begin_round(&self) -> Result<()> {
        self.0.borrow_mut().regions.harvest(|_| Probed::No)
    }

    /// `blocks` are in address order, here and below. The sample keeps its older marks.
    pub fn mark(&self, blocks: &[Block]) -> Result<()> {
        let State { flags, window, .. } = &mut *self.0.borrow_mut();
        let Window { claim, sample, .. } = window.as_ref().context("no window is open")?;
        claim.check()?;
        let is_sampled = |page: &u64| sample.binary_search_by_key(page, |it| it.address).is_ok();
        let pages = blocks.iter().flat_map(units).map(|unit| unit.start);
        Ok(flags.mark(&Vec::from_iter(pages.filter(|page| !is_sampled(page))))?)
    }

    /// Enters the pages of marked blocks in the table of ages, and gives the runs that are idle.
    pub fn harvest(&self, blocks: &[Block]) -> Result<Vec<Addresses>> {
        let State { flags, window, regions, .. } = &mut *self.0.borrow_mut();
        let units: Vec<Addresses> = blocks.iter().flat_map(units).collect();
        let seen = flags.read(&Vec::from_iter(units.iter().map(|unit| unit.start)))?;
        window.as_ref().context("no window is open")?.claim.check()?;
        let found: Vec<(Addresses, Seen)> = units.into_iter().zip(seen).collect();
        let runs = found.chunk_by(|a, b| a.0.end == b.0.start && a.1 == b.1);
        let runs = runs.map(|run| (run[0].0.start..run[run.len() - 1].0.end, run[0].1));
        // What is absent may be in swap, and keeps its age.
        let runs: Vec<_> = runs.filter(|(_, seen)| *seen != Seen::Gone).collect();
        regions.merge(&runs);
        Ok(runs.into_iter().filter(|(_, seen)| *seen == Seen::Idle).map(|(run, _)| run).collect())
    }
}

/// The parts of a block that have a flag each.
fn units(block: &Block) -> impl Iterator<Item = Addresses> + use<> {
    let size = if block.is_huge { span(&block.addresses) } else { page_size() };
    let starts = pages_in(&block.addresses).step_by(size.pages().0 as usize);
    starts.map(move |start| start..start + size.0)
}

impl Window {
    fn reading_at(&mut self, look: &Look) -> Reading {
        let Footprint { resident, huge, .. } = self.footprint;
        let of_class = |is_huge: bool, bytes: Bytes, unit: Bytes| {
            let class = self.sample.iter().filter(|it| it.is_huge == is_huge);
            let seen = |it: &Watched| estimate::Seen::Counted {
                pages: 1,
                idle: it.used_at.is_none().into(),
            };
            let seen: Vec<_> = class.map(seen).collect();
            // A sample of every page leaves no doubt.
            let unsampled = 1.0 - unit.scale(seen.len() as f64).share_of(bytes).min(1.0);
            let found = estimate(&seen);
            (bytes.scale(found.idle), bytes.0 as f64 * (found.variance * unsampled).sqrt())
        };
        let (in_base, base_deviation) = of_class(false, resident - huge, page_size());
        let (in_huge, huge_deviation) = of_class(true, huge, huge_size());
        // Past the window's usual end, what was idle at its early looks is out of date.
        self.idle_by_age.retain(|_| look.age <= look.window);
        self.idle_by_age.push((look.age, in_base + in_huge));
        let margin = Bytes((MARGIN_DEVIATIONS * base_deviation.hypot(huge_deviation)) as u64);
        Reading::from_idle(self.footprint, &self.idle_by_age, margin.min(resident))
            .with_used_huge(huge - in_huge)
    }
}

impl Tracker for Idle {
    fn open(&mut self, at_open: Footprint) -> Result<()> {
        let state = &mut *self.0.borrow_mut();
        state.window = None;
        let claim = Claim::take(claim::DIR.as_ref(), state.process.pid(), state.plan)?;
        let count = if state.plan.is_continuous { SAMPLED_CONTINUOUSLY } else { SAMPLED_ONCE };
        let size = SampleSize { pages: Pages(count), huge_pages: count };
        let (clusters, footprint) =
            draw(&state.target, at_open.resident, size, &mut fastrand::Rng::new())?;
        let watch = |it: super::draw::Cluster| {
            let address = it.huge_page.or(it.pages.first().copied())?;
            Some(Watched { address, is_huge: it.huge_page.is_some(), used_at: None })
        };
        let sample: Vec<Watched> = clusters.into_iter().filter_map(watch).collect();
        state.flags.mark(&Vec::from_iter(sample.iter().map(|it| it.address)))?;
        state.window = Some(Window { claim, footprint, sample, idle_by_age: Vec::new() });
        Ok(())
    }

    fn look(
        &mut self,
        look: &Look,
        _: Footprint,
        sampled: Option<Reading>,
    ) -> Result<Option<Reading>> {
        let State { flags, window, .. } = &mut *self.0.borrow_mut();
        let window = window.as_mut().context("no window is open")?;
        let unused = window.sample.iter_mut().filter(|it| it.used_at.is_none());
        let unused: Vec<&mut Watched> = unused.collect();
        let seen = flags.read(&Vec::from_iter(unused.iter().map(|it| it.address)))?;
        window.claim.check()?;
        for (watched, seen) in unused.into_iter().zip(seen) {
            watched.used_at = (seen == Seen::Used).then_some(look.age);
        }
        // Only a sample that splits huge pages shows what they hide.
        let reading = window.reading_at(look);
        Ok(Some(sampled.filter(|it| it.stranded > it.margin).unwrap_or(reading)))
    }

    fn close(&mut self) {
        let state = &mut *self.0.borrow_mut();
        if let Some((window, cost)) = state.window.take().map(|it| (it, state.flags.take_cost())) {
            let (target, resident) = (&state.target, window.footprint.resident);
            tracing::debug!(
                "{target}: visited {} pages in {} calls, of {resident}",
                cost.pages,
                cost.calls
            );
        }
    }

    fn picks(&self) -> Picks {
        let state = self.0.borrow();
        let pick = |it: &Watched| Pick {
            pid: state.process.pid(),
            address: it.address,
            idle_share: f64::from(it.used_at.is_none()),
            used_at: it.used_at,
        };
        Picks::new(state.window.iter().flat_map(|it| &it.sample).map(pick).collect())
    }

    fn page_ages(&self) -> Vec<PageAges> {
        self.0.borrow().regions.ages()
    }
}
