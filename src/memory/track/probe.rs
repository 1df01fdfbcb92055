//! The `probe` tracker: learns each page's age from whether it comes back once it is paged out.
//!
//! It needs no cgroup. The sample says how much is cold, and eviction by address does the probing.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use super::Tracker;
use crate::linux::maps::Addresses;
use crate::memory::ages::PageAges;
use crate::memory::ages::region::Probed;
use crate::memory::ages::regions::Regions;
use crate::memory::model::Look;
use crate::memory::reading::{Footprint, Reading};
use crate::memory::survey::block_of;
use crate::targets::Target;

/// Its clones share one table: the evictor has one, to leave out pages that have proved hot.
#[derive(Clone)]
pub struct Probe(Rc<RefCell<Table>>);

struct Table {
    target: Target,
    regions: Regions,
    /// Harvests so far.
    round: u64,
    /// Blocks that are probed and not yet harvested: when, and in which round.
    probed: BTreeMap<u64, (Instant, u64)>,
}

impl Probe {
    pub fn new(target: &Target) -> Result<Self> {
        let regions = Regions::new(target).context(
            "the probe tracker follows one process\nName it as pid:N, or leave out --tracker.",
        )?;
        let (target, probed) = (target.clone(), BTreeMap::new());
        Ok(Self(Rc::new(RefCell::new(Table { target, regions, round: 0, probed }))))
    }

    /// The parts of `run`, which lies in one block, that have not lately proved hot.
    pub fn due(&self, run: &Addresses) -> Vec<Addresses> {
        let table = self.0.borrow();
        table.regions.due(run, table.round)
    }

    pub fn awaits_harvest(&self, address: u64) -> bool {
        self.0.borrow().probed.contains_key(&block_of(address))
    }

    pub fn note_probed(&self, address: u64) {
        let table = &mut *self.0.borrow_mut();
        table.probed.insert(block_of(address), (Instant::now(), table.round));
    }
}

impl Table {
    /// Learns from the blocks whose hot pages have had a whole `window` to come back.
    fn harvest(&mut self, window: Duration) -> Result<()> {
        let now = Instant::now();
        let probed = |block| match self.probed.get(&block) {
            None => Probed::No,
            Some(&(when, round)) if when + window <= now => Probed::InRound(round),
            Some(_) => Probed::TooRecently,
        };
        self.regions.harvest(probed)?;
        self.probed.retain(|_, (when, _)| *when + window > now);
        self.round += 1;
        tracing::debug!("{}: harvest {}", self.target, self.round);
        Ok(())
    }
}

impl Tracker for Probe {
    fn open(&mut self, _: Footprint) -> Result<()> {
        self.0.borrow_mut().regions.follow_mappings()
    }

    fn look(
        &mut self,
        look: &Look,
        _: Footprint,
        sampled: Option<Reading>,
    ) -> Result<Option<Reading>> {
        if look.harvest && look.age >= look.window {
            self.0.borrow_mut().harvest(look.window)?;
        }
        Ok(sampled)
    }

    fn page_ages(&self) -> Vec<PageAges> {
        self.0.borrow().regions.ages()
    }
}
