//! The ages of all of one process's memory.

use std::sync::Arc;

use anyhow::Result;

use super::region::{Probed, Region};
use super::{PageAges, Seen};
use crate::linux::maps::{Addresses, Backing};
use crate::linux::process::Process;
use crate::targets::Target;

pub struct Regions {
    target: Target,
    process: Arc<Process>,
    regions: Vec<Region>,
}

impl Regions {
    /// `None` for a target of several processes.
    pub fn new(target: &Target) -> Option<Self> {
        let process = target.process()?.clone();
        Some(Self { target: target.clone(), process, regions: Vec::new() })
    }

    /// Keeps the ages of the mappings that have not changed.
    pub fn follow_mappings(&mut self) -> Result<()> {
        let mappings = self.target.memory()?.into_iter().flat_map(|space| space.mappings);
        let mut known = std::mem::take(&mut self.regions);
        for mapping in mappings.filter(|mapping| mapping.backing != Backing::Hugetlb) {
            self.regions.push(match known.iter().position(|region| region.mapping == mapping) {
                Some(index) => known.swap_remove(index),
                None => Region::new(mapping)?,
            });
        }
        Ok(())
    }

    /// Ages every page by a round. `probed` is asked about each block.
    pub fn harvest(&mut self, probed: impl Fn(u64) -> Probed) -> Result<()> {
        self.follow_mappings()?;
        Ok(self.regions.iter_mut().try_for_each(|it| it.harvest(&self.process, &probed))?)
    }

    /// The parts of `run`, which lies in one block, that are due a probe in `round`.
    pub fn due(&self, run: &Addresses, round: u64) -> Vec<Addresses> {
        let holds = |region: &&Region| {
            region.mapping.addresses.start <= run.start && run.end <= region.mapping.addresses.end
        };
        self.regions.iter().filter(holds).flat_map(|region| region.due(run, round)).collect()
    }

    /// Takes in what a tracker has seen for itself.
    pub fn merge(&mut self, runs: &[(Addresses, Seen)]) {
        self.regions.iter_mut().for_each(|region| region.merge(runs));
    }

    pub fn ages(&self) -> Vec<PageAges> {
        self.regions.iter().map(Region::ages).collect()
    }
}
