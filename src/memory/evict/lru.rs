//! Eviction that leaves the choice of pages to the kernel's LRU.
//!
//! The LRU has no clock. It takes a page whose accessed bit has stayed clear since its last
//! visit, which can be milliseconds ago: when every bit is set it laps the inactive list, and it
//! clears the bits of active pages only just before it judges them. So it is primed: every page is
//! made inactive and its bit cleared, and then left alone for as long as a page must be idle.

use std::time::Duration;

use anyhow::Result;

use super::prime::LruScan;
use super::{Eviction, Evictor, Reclaimer, SwapCache};
use crate::linux::maps::Addresses;
use crate::linux::memcg::Memcg;
use crate::linux::process::Pid;
use crate::memory::heat::Picks;
use crate::memory::model::{Scope, Step};
use crate::memory::survey::{Block, resident_blocks};
use crate::targets::Target;
use crate::units::Bytes;

pub struct Lru {
    target: Target,
    reclaimer: Reclaimer,
    swap_cache: SwapCache,
    /// One that has begun and not ended.
    scan: Option<LruScan>,
    quiet: Vec<(Pid, Addresses)>,
    /// What is still resident of those stretches.
    quiet_blocks: Option<Vec<Block>>,
}

impl Lru {
    pub fn new(target: &Target, memcg: Memcg) -> Self {
        let swap_cache = SwapCache::new(target, Some(memcg.clone()));
        let (target, reclaimer) = (target.clone(), Reclaimer::new(memcg));
        Self { target, reclaimer, swap_cache, scan: None, quiet: Vec::new(), quiet_blocks: None }
    }

    /// The LRU cannot tell seldom used pages from cold ones, so these go by address.
    fn evict_quiet(&mut self, bytes: Bytes) -> Result<Eviction> {
        self.swap_cache.drop_written()?;
        // They count as gone only once they are freed, so more would go than was asked for.
        if self.reclaimer.being_written()? > bytes {
            return Ok(Eviction::Asked);
        }
        let is_quiet = |Block { process, addresses, .. }: &Block| {
            self.quiet.iter().any(|(pid, stretch)| {
                *pid == process.pid()
                    && stretch.start <= addresses.start
                    && addresses.end <= stretch.end
            })
        };
        let blocks = match &mut self.quiet_blocks {
            Some(blocks) => blocks,
            none => {
                none.insert(resident_blocks(&self.target)?.into_iter().filter(is_quiet).collect())
            }
        };
        let mut out = Bytes::ZERO;
        while out < bytes
            && let Some(block) = blocks.pop()
        {
            self.swap_cache.page_out(&block, std::slice::from_ref(&block.addresses))?;
            out += block.resident;
        }
        let is_over = out == Bytes::ZERO && !self.swap_cache.awaits_writes();
        Ok(if is_over { Eviction::Exhausted } else { Eviction::Asked })
    }
}

impl Evictor for Lru {
    fn aim(&mut self, picks: &Picks, age: Duration) {
        let stretches = picks.quiet_stretches(age).map(|run| (&run[0], &run[run.len() - 1]));
        self.quiet =
            stretches.map(|(first, last)| (first.pid, first.address..last.address)).collect();
        self.quiet_blocks = None;
    }

    fn reset(&mut self) {
        self.scan = None;
        self.swap_cache.reset();
    }

    fn prime(&mut self, most: Bytes) -> Result<bool> {
        let memcg = self.reclaimer.memcg.clone();
        let mut scan = self.scan.take().map_or_else(|| LruScan::begin(&self.target, &memcg), Ok)?;
        // A process's accessed bits are all in its own page tables, which beginning has cleared.
        let done = !self.target.uses_kvm()
            || scan.advance(&memcg, most, |it| self.reclaimer.reclaim(it))?;
        self.scan = Some(scan).filter(|_| !done);
        Ok(done)
    }

    fn evict(&mut self, step: &Step) -> Result<Eviction> {
        match step.scope {
            Scope::Quiet => self.evict_quiet(step.bytes),
            // The LRU passes over what is still being written, and would take hot pages instead.
            _ if self.reclaimer.being_written()? > step.bytes => Ok(Eviction::Asked),
            _ => self.reclaimer.reclaim(step.bytes).map(|()| Eviction::Asked),
        }
    }
}
