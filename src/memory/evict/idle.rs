//! Eviction of exactly the pages that are still marked as idle.

use anyhow::Result;

use super::{Eviction, Evictor, SwapCache};
use crate::linux::maps::{Addresses, drop_unmapped, span};
use crate::linux::pagemap::{PageState, Pagemap};
use crate::memory::model::Step;
use crate::memory::survey::{Block, resident_blocks};
use crate::memory::track::Tracker;
use crate::memory::track::idle::Idle;
use crate::targets::Target;
use crate::units::Bytes;

/// A block is left out if this many picks on each side of it are all in use.
const NEIGHBOURS: usize = 16;
/// The most flags that one command sets or reads, so that it is short.
const MOST_FLAGS: u64 = 8192;

pub struct IdlePages {
    target: Target,
    idle: Idle,
    swap_cache: SwapCache,
    /// Both in address order.
    to_mark: Option<Vec<Block>>,
    marked: Vec<Block>,
}

impl IdlePages {
    pub fn new(target: &Target, idle: Idle, swap_cache: SwapCache) -> Self {
        Self { target: target.clone(), idle, swap_cache, to_mark: None, marked: Vec::new() }
    }

    fn plan(&self) -> Result<Vec<Block>> {
        self.idle.begin_round()?;
        let (picks, mut blocks) = (self.idle.picks(), resident_blocks(&self.target)?);
        blocks.retain(|it| {
            picks.idle_around(it.process.pid(), &it.addresses, NEIGHBOURS) != Some(0.0)
        });
        Ok(blocks)
    }
}

fn flags_in(block: &Block) -> u64 {
    if block.is_huge { 1 } else { block.resident.pages().0 }
}

impl Evictor for IdlePages {
    fn reset(&mut self) {
        (self.to_mark, self.marked) = (None, Vec::new());
    }

    fn finish(&mut self) -> Result<()> {
        self.swap_cache.drop_all()
    }

    fn prime(&mut self, _: Bytes) -> Result<bool> {
        let mut left = self.to_mark.take().map_or_else(|| self.plan(), Ok)?;
        let (mut count, mut flags) = (0, 0);
        while count < left.len() && flags < MOST_FLAGS {
            (count, flags) = (count + 1, flags + flags_in(&left[count]));
        }
        self.idle.mark(&left[..count])?;
        self.marked.extend(left.drain(..count));
        Ok(self.to_mark.insert(left).is_empty())
    }

    fn evict(&mut self, step: &Step) -> Result<Eviction> {
        let (mut bytes, mut flags) = (Bytes::ZERO, 0);
        while bytes < step.bytes
            && flags < MOST_FLAGS
            && let Some(mut block) = self.marked.pop()
        {
            // If it has been split since it was marked, each of its pages has a flag of its own.
            if block.is_huge {
                let mut is_huge = false;
                Pagemap::open(&block.process)?
                    .scan(&block.addresses, |_, it| is_huge = it == PageState::Huge)?;
                block.is_huge = is_huge;
            }
            flags += flags_in(&block);
            let idle: Vec<Addresses> = self.idle.harvest(std::slice::from_ref(&block))?;
            self.swap_cache.page_out(&block, &idle)?;
            let out: Bytes = idle.iter().map(span).sum();
            if let Some(mapping) = block.private_file.as_ref().filter(|_| out >= block.resident) {
                // Advice on part of a large folio only unmaps it.
                let _ = drop_unmapped(&block.process, mapping, &block.addresses);
            }
            bytes += out;
        }
        self.swap_cache.drop_written()?;
        Ok(if flags == 0 {
            Eviction::Exhausted
        } else {
            Eviction::PagedOut { bytes, hot: Bytes::ZERO }
        })
    }
}
