//! Eviction of exactly the pages that are still marked as idle.
//!
//! A page that the kernel moves keeps its mark, but under MGLRU loses KVM's accessed bit. It looks
//! idle until its next use, so a block in which pages have moved waits for that.

use std::collections::VecDeque;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::time::{Duration, Instant};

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
/// For pages in use to show it after a move. Where pages never stop moving, waiting has to end.
const WAIT: Duration = Duration::from_secs(1);
const MOST_WAITS: u32 = 4;

pub struct IdlePages {
    target: Target,
    idle: Idle,
    swap_cache: SwapCache,
    /// In address order.
    to_mark: Option<Vec<Block>>,
    /// Taken from the back. Those that wait are at the front.
    marked: VecDeque<Marked>,
}

struct Marked {
    block: Block,
    /// A hash of the frames that its pages were in.
    frames: u64,
    waits: u32,
    ready_at: Instant,
}

impl Marked {
    fn new(block: Block) -> Result<Self> {
        Ok(Self { frames: frames_of(&block)?, block, waits: 0, ready_at: Instant::now() })
    }

    /// Begins a wait if any of its pages has moved.
    fn must_wait(&mut self) -> Result<bool> {
        let frames = frames_of(&self.block)?;
        let must_wait = frames != self.frames && self.waits < MOST_WAITS;
        if must_wait {
            (self.frames, self.waits, self.ready_at) =
                (frames, self.waits + 1, Instant::now() + WAIT);
        }
        Ok(must_wait)
    }
}

fn frames_of(block: &Block) -> Result<u64> {
    let mut hasher = DefaultHasher::new();
    let entries = Pagemap::open(&block.process)?.entries(&block.addresses)?;
    entries.into_iter().for_each(|entry| entry.present_frame().hash(&mut hasher));
    Ok(hasher.finish())
}

impl IdlePages {
    pub fn new(target: &Target, idle: Idle, swap_cache: SwapCache) -> Self {
        Self { target: target.clone(), idle, swap_cache, to_mark: None, marked: VecDeque::new() }
    }

    fn plan(&self) -> Result<Vec<Block>> {
        self.idle.begin_round()?;
        let (picks, mut blocks) = (self.idle.picks(), resident_blocks(&self.target)?);
        blocks.retain(|it| {
            picks.idle_around(it.process.pid(), &it.addresses, NEIGHBOURS) != Some(0.0)
        });
        Ok(blocks)
    }

    /// `None` if the block has to wait.
    fn idle_in(&self, marked: &mut Marked) -> Result<Option<Vec<Addresses>>> {
        if marked.must_wait()? {
            return Ok(None);
        }
        // If it has been split since it was marked, each of its pages has a flag of its own.
        let block = &mut marked.block;
        if block.is_huge {
            let mut is_huge = false;
            Pagemap::open(&block.process)?
                .scan(&block.addresses, |_, it| is_huge = it == PageState::Huge)?;
            block.is_huge = is_huge;
        }
        let idle = self.idle.harvest(std::slice::from_ref(block))?;
        Ok((!marked.must_wait()?).then_some(idle))
    }
}

fn flags_in(block: &Block) -> u64 {
    if block.is_huge { 1 } else { block.resident.pages().0 }
}

impl Evictor for IdlePages {
    fn reset(&mut self) {
        (self.to_mark, self.marked) = (None, VecDeque::new());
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
        for block in left.drain(..count) {
            self.marked.push_back(Marked::new(block)?);
        }
        Ok(self.to_mark.insert(left).is_empty())
    }

    fn evict(&mut self, step: &Step) -> Result<Eviction> {
        let (mut bytes, mut flags) = (Bytes::ZERO, 0);
        while bytes < step.bytes
            && flags < MOST_FLAGS
            && self.marked.back().is_some_and(|it| it.ready_at <= Instant::now())
            && let Some(mut marked) = self.marked.pop_back()
        {
            let idle = self.idle_in(&mut marked)?;
            flags += flags_in(&marked.block);
            let Some(idle) = idle else {
                self.marked.push_front(marked);
                continue;
            };
            let block = marked.block;
            self.swap_cache.page_out(&block, &idle)?;
            let out: Bytes = idle.iter().map(span).sum();
            if let Some(mapping) = block.private_file.as_ref().filter(|_| out >= block.resident) {
                // Advice on part of a large folio only unmaps it.
                let _ = drop_unmapped(&block.process, mapping, &block.addresses);
            }
            bytes += out;
        }
        self.swap_cache.drop_written()?;
        Ok(match () {
            _ if flags > 0 => Eviction::PagedOut { bytes, hot: Bytes::ZERO },
            _ if self.marked.is_empty() => Eviction::Exhausted,
            _ => Eviction::Asked,
        })
    }
}
