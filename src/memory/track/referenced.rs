//! The `referenced` tracker: clears a process's accessed bits, and counts those set again.
//!
//! A guest's accesses set bits in KVM's page tables instead, so this is refused for VMs.

use std::time::Duration;

use anyhow::{Context, Result, ensure};

use super::{Eviction, Plan, Progress, Tracker, TrackerKind};
use crate::linux::maps::smaps_totals;
use crate::linux::root::write_once;
use crate::memory::lru::Lru;
use crate::memory::obstacle;
use crate::memory::reading::Reading;
use crate::memory::survey::footprint;
use crate::target::Target;
use crate::units::Bytes;

pub struct Referenced {
    target: Target,
    plan: Plan,
    lru: Option<Lru>,
}

impl Referenced {
    pub fn new(target: &Target, plan: Plan) -> Result<Self> {
        ensure!(
            target.vm().is_none(),
            "the referenced tracker cannot see what a guest uses, and would call all of it cold\n\
             Leave out --tracker."
        );
        if plan.evicts {
            obstacle::check_paging(target)?;
        }
        Ok(Self { target: target.clone(), plan, lru: None })
    }
}

impl Tracker for Referenced {
    fn kind(&self) -> TrackerKind {
        TrackerKind::Referenced
    }

    fn begin(&mut self) -> Result<Duration> {
        obstacle::check_state(&self.target)?;
        let memcg = self.plan.evicts.then(|| obstacle::reclaimable_memcg(&self.target));
        self.lru = memcg.transpose()?.map(|memcg| Lru::new(&self.target, memcg));
        for process in self.target.processes()? {
            let cleared = process.confirmed(Ok(process.path("clear_refs")));
            match cleared.and_then(|file| write_once(&file, "1")) {
                Err(_) if process.is_gone() => {}
                cleared => cleared?,
            }
        }
        self.lru.iter_mut().try_for_each(|lru| lru.prime(true))?;
        Ok(self.plan.window)
    }

    fn advance(&mut self) -> Result<Progress> {
        let mut hot = Bytes::ZERO;
        for space in self.target.memory()? {
            match smaps_totals(&space.process, ["Referenced"], &space.mappings) {
                Err(_) if space.process.is_gone() => {}
                referenced => hot += referenced?[0],
            }
        }
        let footprint = footprint(&self.target)?;
        // A huge page has one accessed bit, and counts as wholly hot however little of it is.
        let margin = hot.min(footprint.huge);
        let idle = [(self.plan.window, footprint.resident - hot)];
        Ok(Progress { reading: Some(Reading::from_idle(footprint, &idle, margin)), again_in: None })
    }

    fn evict(&mut self, bytes: Bytes, older_than: Duration) -> Result<Eviction> {
        self.lru.as_mut().context("no window has begun")?.evict(bytes, older_than)
    }
}
