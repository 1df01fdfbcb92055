//! Brings a target's memory back from swap in bulk.
//!
//! Advice starts many reads at once, but only a fault maps a page, and a guest's own faults are
//! many times slower than ours. So pages are mapped as they arrive. Where they are only a guess, a
//! sample is left unmapped in the swap cache, to show how much of it the guest uses.

mod order;

use std::collections::{BTreeMap, VecDeque};
use std::io;

pub use self::order::Recency;
use self::order::{Order, Source};
use super::huge::{HugePages, Place};
use super::pools::Pool;
use super::survey::{block_of, huge_page_at, huge_size};
use super::swap::Swap;
use crate::linux::advise::{Advice, advise, fault_in};
use crate::linux::maps::page_runs;
use crate::linux::numa::Binding;
use crate::linux::pagemap::{Entry, Pagemap};
use crate::linux::root::Root;
use crate::targets::Target;
use crate::units::{Bytes, Pages, page_size};

/// The guest's own faults wait behind whatever is on its way, so that is only a few batches.
const BATCH: Bytes = Bytes::mib(1);
const BATCHES_IN_FLIGHT: usize = 4;
const SAMPLE_ONE_IN: usize = 32;
const RESTORED_AT_ONCE: Bytes = Bytes::mib(64);

pub struct Prefetch {
    order: Option<Order>,
    /// Pages to map once they have arrived.
    in_flight: VecDeque<(Source, Vec<u64>)>,
    blocks: BTreeMap<Place, Block>,
    /// zram keeps its copy of a page that is advised, but not of one that a fault reads.
    is_in_zram: bool,
    pools: Vec<Pool>,
    /// For the caller to take: the pages that it has mapped, and those of them that were advised.
    pub faults: u64,
    pub advised: u64,
}

/// One huge page's worth of addresses, of which some have been read.
struct Block {
    source: Source,
    guessed: usize,
    /// Those of the guessed pages that are left unmapped.
    sample: Vec<u64>,
}

impl Block {
    fn entries(&self, start: u64) -> io::Result<Vec<Entry>> {
        let entries =
            Pagemap::open(&self.source.process).and_then(|it| it.entries(&huge_page_at(start)));
        unless_gone(&self.source, entries)
    }

    fn unused_sample(&self, entries: &[Entry]) -> Vec<u64> {
        let entry = |page: u64| entries.get(((page - block_of(page)) / page_size().0) as usize);
        let is_out = |page: &u64| entry(*page).is_some_and(|it| self.source.is_out(*it));
        self.sample.iter().copied().filter(is_out).collect()
    }
}

impl Prefetch {
    pub fn new(target: &Target, pools: &[Pool], recency: Recency) -> io::Result<Self> {
        let areas = Swap::read(&Root::host())?.areas;
        Ok(Self {
            order: Some(Order::new(target, recency)?),
            in_flight: VecDeque::new(),
            blocks: BTreeMap::new(),
            is_in_zram: areas.iter().all(|it| it.zram.is_some() || it.used == Bytes::ZERO),
            pools: pools.to_vec(),
            faults: 0,
            advised: 0,
        })
    }

    /// Where that is refused, memory on the wrong node is still better than memory in swap.
    fn bind(&self) -> Option<Binding> {
        self.pools.iter().find_map(|pool| match pool {
            Pool::Nodes(nodes) => Binding::to(nodes).ok(),
            _ => None,
        })
    }

    /// Gives how much it read, which is less than `most` only if no more is out.
    pub fn read(&mut self, most: Bytes, is_guess: bool) -> io::Result<Bytes> {
        let (mut left, _bound) = (most.pages(), self.bind());
        while let Some(order) = self.order.as_mut().filter(|_| left.0 > 0) {
            let Some((source, pages)) = order.take(left.min(BATCH.pages()).0 as usize)? else {
                self.order = None;
                break;
            };
            left -= unless_gone(&source, self.start(&source, &pages, is_guess))?;
            self.wait(BATCHES_IN_FLIGHT - 1)?;
        }
        self.wait(if self.order.is_some() { BATCHES_IN_FLIGHT } else { 0 })?;
        Ok((most.pages() - left).bytes())
    }

    fn start(&mut self, source: &Source, planned: &[u64], is_guess: bool) -> io::Result<Pages> {
        let (pagemap, mut pages) = (Pagemap::open(&source.process)?, Vec::new());
        for run in page_runs(planned) {
            pages.extend(source.out_in(&pagemap, &run)?.into_iter().map(|(page, _)| page));
        }
        // The order may name a page twice.
        let same_process =
            self.in_flight.iter().filter(|it| it.0.process.pid() == source.process.pid());
        pages.retain(|page| same_process.clone().all(|it| it.1.binary_search(page).is_err()));
        let (mut sampled, mut to_map) = (Vec::new(), Vec::new());
        for &page in &pages {
            let new = || Block { source: source.clone(), guessed: 0, sample: Vec::new() };
            let block =
                self.blocks.entry((source.process.pid(), block_of(page))).or_insert_with(new);
            block.guessed += usize::from(is_guess);
            if is_guess && fastrand::usize(..SAMPLE_ONE_IN) == 0 {
                block.sample.push(page);
                sampled.push(page);
            } else {
                to_map.push(page);
            }
        }
        advise(
            &source.process,
            &page_runs(if self.is_in_zram { &sampled } else { &pages }),
            Advice::WillNeed,
        )?;
        self.in_flight.push_back((source.clone(), to_map));
        Ok(Pages(pages.len() as u64))
    }

    /// Until no more than `most` batches are on their way.
    fn wait(&mut self, most: usize) -> io::Result<()> {
        let arrived: Vec<_> =
            self.in_flight.drain(..self.in_flight.len().saturating_sub(most)).collect();
        arrived.iter().try_for_each(|(source, pages)| self.map(source, pages, !self.is_in_zram))
    }

    fn map(&mut self, source: &Source, pages: &[u64], were_advised: bool) -> io::Result<()> {
        self.faults += pages.len() as u64;
        self.advised += if were_advised { pages.len() as u64 } else { 0 };
        unless_gone(source, fault_in(&source.process, pages.iter().copied()))
    }

    /// Reads no more. Gives about how much the target has used of what was guessed.
    pub fn end(&mut self) -> io::Result<Bytes> {
        let _bound = self.bind();
        self.order = None;
        self.wait(0)?;
        let (mut guessed, mut sampled, mut unused) = (0, 0, 0);
        for ((_, start), block) in self.blocks.iter().filter(|(_, block)| block.guessed > 0) {
            unused += block.unused_sample(&block.entries(*start)?).len();
            (guessed, sampled) = (guessed + block.guessed, sampled + block.sample.len());
        }
        Ok(Pages((guessed * (sampled - unused) / sampled.max(1)) as u64).bytes())
    }

    /// Maps some more of the sample, and collapses the huge pages that are in use. Gives what that
    /// had to read besides, which is at most `room`, or `None` once all is done.
    pub fn restore(&mut self, huge: &mut HugePages, room: Bytes) -> io::Result<Option<Bytes>> {
        if self.blocks.is_empty() {
            return Ok(None);
        }
        let (mut left, mut to_collapse, _bound) = (room, Vec::new(), self.bind());
        for _ in 0..(RESTORED_AT_ONCE.0 / huge_size().0).max(1) {
            let Some((place @ (_, start), block)) = self.blocks.pop_first() else { break };
            let unused = block.unused_sample(&block.entries(start)?);
            self.map(&block.source, &unused, true)?;

            let entries = block.entries(start)?;
            let present = entries.iter().filter(|entry| entry.is_present()).count();
            let in_use = present.saturating_sub(block.guessed)
                + (block.sample.len() - unused.len()) * SAMPLE_ONE_IN;
            let unread = Pages((entries.len() - present) as u64).bytes();
            if unread <= left
                && huge.should_be_whole(&block.source.process, start, in_use, &entries)
            {
                left -= unread;
                to_collapse.push(place);
            } else {
                // Mapping marked them as used, and the LRU would take the guest's hot pages first.
                // Each range costs a TLB flush, so this is not done page by page.
                let advised = advise(&block.source.process, &[huge_page_at(start)], Advice::Cold);
                unless_gone(&block.source, advised)?;
            }
        }
        huge.collapse(&to_collapse);
        Ok(Some(room - left))
    }
}

/// A cgroup outlives any one of its processes. A target that was only that one is seen to have
/// exited when its counters are read.
fn unless_gone<T: Default>(source: &Source, result: io::Result<T>) -> io::Result<T> {
    result.or_else(|error| if source.process.is_gone() { Ok(T::default()) } else { Err(error) })
}
