//! Eviction by address, for a target whose cgroup cannot be reclaimed as a whole.
//!
//! It pages out whole blocks, those with the coldest neighbours first, but for the pages that have
//! lately proved hot. Other hot pages come back, which is how `probe` learns of them.
//!
//! A clean page of a file does not wait in the swap cache. It comes back from disk, and brings its
//! neighbours with it, so those go only where the sample has found nothing in use.

use std::time::Duration;

use anyhow::Result;

use super::{Eviction, Evictor, SwapCache};
use crate::linux::ksm;
use crate::linux::maps::{Addresses, drop_unmapped, span};
use crate::linux::pagemap::{Entry, PageState, Pagemap};
use crate::linux::root::Root;
use crate::memory::heat::Picks;
use crate::memory::model::{Scope, Step};
use crate::memory::survey::{Block, resident_blocks};
use crate::memory::track::probe::Probe;
use crate::targets::Target;
use crate::units::{Bytes, page_size};

/// The picks on each side of a block that rank it, and that foretell how much of it is hot.
const NEAR_PICKS: usize = 4;
const FAR_PICKS: usize = 32;
/// Even where no pick is hot, a few pages may be.
const MIN_HOT_SHARE: f64 = 1.0 / 256.0;

pub struct ByAddress {
    target: Target,
    probe: Probe,
    swap_cache: SwapCache,
    picks: Picks,
    /// Advice skips merged pages, which must not count as written.
    has_merged: bool,
    /// The blocks still to try, the coldest last.
    queue: Option<Vec<Block>>,
}

impl ByAddress {
    pub fn new(target: &Target, probe: Probe, swap_cache: SwapCache) -> Self {
        Self {
            target: target.clone(),
            probe,
            swap_cache,
            picks: Picks::default(),
            has_merged: false,
            queue: None,
        }
    }

    fn idle_around(&self, block: &Block, neighbours: usize) -> Option<f64> {
        self.picks.idle_around(block.process.pid(), &block.addresses, neighbours)
    }

    fn plan(&self, scope: Scope) -> Result<Vec<Block>> {
        let idle = |block: &Block| self.idle_around(block, NEAR_PICKS).unwrap_or(1.0);
        let worth_it = |block: &Block| match block.is_huge {
            true => {
                let closest = self.idle_around(block, 0).or(self.idle_around(block, 1));
                closest.is_none_or(|idle| idle >= 0.5) && idle(block) > 0.0
            }
            false if block.private_file.is_some() => idle(block) > 0.0,
            false => idle(block) > 0.0 || scope == Scope::Everywhere,
        };
        let mut queue = resident_blocks(&self.target)?;
        queue.retain(|block| !self.probe.awaits_harvest(block.addresses.start) && worth_it(block));
        queue.sort_by_cached_key(|block| idle(block).to_bits());
        Ok(queue)
    }

    /// Pages out what is due in one block, and gives its size.
    fn page_out(&mut self, block: &Block) -> Result<Bytes> {
        let (mut due, pagemap) = (Vec::new(), Pagemap::open(&block.process)?);
        pagemap.scan(&block.addresses, |run, state| {
            if state != PageState::Swapped {
                due.extend(self.probe.due(&run));
            }
        })?;
        let is_quiet = self.idle_around(block, NEAR_PICKS) == Some(1.0);
        if block.private_file.is_some() && !is_quiet {
            due = pages_that(&pagemap, &due, |entry| !entry.is_file())?;
        }
        if block.private_file.is_none() && self.has_merged {
            due = pages_that(&pagemap, &due, Entry::is_exclusive)?;
        }
        let bytes: Bytes = due.iter().map(span).sum();
        if block.is_huge {
            // Paging out only part of it would split it.
            if bytes < span(&block.addresses) {
                return Ok(Bytes::ZERO);
            }
            due = vec![block.addresses.clone()];
        }
        self.swap_cache.page_out(block, &due)?;
        if let Some(mapping) = block.private_file.as_ref().filter(|_| is_quiet) {
            // Advice on part of a large folio only unmaps it. A balloon may have cut the mapping.
            let _ = drop_unmapped(&block.process, mapping, &block.addresses);
        }
        self.probe.note_probed(block.addresses.start);
        Ok(bytes)
    }
}

/// The parts of `runs` whose pages are `wanted`.
fn pages_that(
    pagemap: &Pagemap,
    runs: &[Addresses],
    wanted: fn(Entry) -> bool,
) -> Result<Vec<Addresses>> {
    let mut found = Vec::new();
    for run in runs {
        let mut start = run.start;
        for alike in pagemap.entries(run)?.chunk_by(|a, b| wanted(*a) == wanted(*b)) {
            let end = start + alike.len() as u64 * page_size().0;
            found.extend(wanted(alike[0]).then_some(start..end));
            start = end;
        }
    }
    Ok(found)
}

impl Evictor for ByAddress {
    fn aim(&mut self, picks: &Picks, _: Duration) {
        (self.picks, self.queue) = (picks.clone(), None);
    }

    /// Not before, since hot pages come back from the swap cache.
    fn finish(&mut self) -> Result<()> {
        self.swap_cache.drop_all()
    }

    fn evict(&mut self, step: &Step) -> Result<Eviction> {
        self.has_merged = ksm::saved(&Root::host()) > Bytes::ZERO;
        let mut queue = self.queue.take().map_or_else(|| self.plan(step.scope), Ok)?;
        let (mut bytes, mut hot) = (Bytes::ZERO, Bytes::ZERO);
        while bytes < step.bytes
            && let Some(block) = queue.pop()
        {
            let out = self.page_out(&block)?;
            // Twice the estimate, since it rests on few picks.
            let hot_share = 2.0 * (1.0 - self.idle_around(&block, FAR_PICKS).unwrap_or(1.0));
            (bytes, hot) = (bytes + out, hot + out.scale(hot_share.clamp(MIN_HOT_SHARE, 1.0)));
        }
        self.queue = Some(queue);
        Ok(if bytes == Bytes::ZERO {
            Eviction::Exhausted
        } else {
            Eviction::PagedOut { bytes, hot }
        })
    }
}
