//! Frees what eviction leaves in the swap cache, for a target with its own cgroup.
//!
//! Advice only reaches pages that are mapped. So an anonymous page that has been written is mapped
//! again, which reads nothing, and paged out once more: it is clean, and is freed at once. That
//! takes no other page, as the cgroup's LRU can. Shared memory turns dirty when it is mapped, and
//! so does any page once swap is half full. There the LRU is asked, unless pages are merged.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;

use super::{Reclaimer, page_out};
use crate::linux::advise::{Advice, advise, fault_in};
use crate::linux::frames::{FrameFlags, MAPPED, SWAP_CACHE, WRITEBACK};
use crate::linux::maps::{Addresses, Backing, page_runs, pages_in, share_backed_by};
use crate::linux::memcg::Memcg;
use crate::linux::meminfo::MemInfo;
use crate::linux::pagemap::Pagemap;
use crate::linux::process::Process;
use crate::linux::root::Root;
use crate::memory::obstacle;
use crate::memory::survey::{Block, has_merged};
use crate::targets::Target;
use crate::units::{Bytes, page_size};

/// How long the end of a window may spend on it. What is left goes when the kernel needs the room.
const TIMEOUT: Duration = Duration::from_secs(5);

pub struct SwapCache {
    target: Target,
    reclaimer: Option<Reclaimer>,
    /// Block by block, the oldest first.
    written: VecDeque<Written>,
}

struct Written {
    process: Arc<Process>,
    /// The address and the frame of each anonymous page.
    pages: Vec<(u64, u64)>,
}

impl SwapCache {
    pub fn new(target: &Target, own: Option<Memcg>) -> Self {
        Self {
            target: target.clone(),
            reclaimer: own.map(Reclaimer::new),
            written: VecDeque::new(),
        }
    }

    pub fn page_out(&mut self, block: &Block, runs: &[Addresses]) -> Result<()> {
        if self.reclaimer.is_some() && !runs.is_empty() {
            let entries = Pagemap::open(&block.process)?.entries(&block.addresses)?;
            let with_frame = |address: u64| {
                let entry = entries
                    .get((address.checked_sub(block.addresses.start)? / page_size().0) as usize)?;
                Some((address, entry.present_frame().filter(|_| !entry.is_file())?))
            };
            let mut pages: Vec<_> = runs.iter().flat_map(pages_in).filter_map(with_frame).collect();
            pages.sort_unstable();
            self.written.extend(
                (!pages.is_empty()).then(|| Written { process: block.process.clone(), pages }),
            );
        }
        page_out(block, runs)
    }

    /// Frees what has been written so far.
    pub fn drop_written(&mut self) -> Result<()> {
        self.drop_until(None)
    }

    /// Waits for the last writes, and frees the rest.
    pub fn drop_all(&mut self) -> Result<()> {
        let dropped = self.drop_until(Some(Instant::now() + TIMEOUT));
        self.reset();
        dropped
    }

    /// Whether it has more to free by address.
    pub fn awaits_writes(&self) -> bool {
        !self.written.is_empty()
    }

    /// Leaves what waits to the kernel.
    pub fn reset(&mut self) {
        self.written.clear();
        self.reclaimer.iter_mut().for_each(Reclaimer::reset);
    }

    fn drop_until(&mut self, deadline: Option<Instant>) -> Result<()> {
        let Some(memcg) = self.reclaimer.as_ref().map(|it| it.memcg.clone()) else { return Ok(()) };
        if keeps_swap_slots(&memcg)? && !has_shared_memory(&self.target)? {
            self.drop_by_address(deadline)?;
            // At the end the LRU gets the few that compaction has moved meanwhile.
            if deadline.is_none() {
                return Ok(());
            }
        }
        self.written.clear();
        let is_own = self.target.own_memcg().is_ok_and(|own| own == memcg);
        if !is_own || has_merged(&self.target)? || obstacle::check_lru(&memcg).is_err() {
            return Ok(());
        }
        self.reclaimer.iter_mut().try_for_each(|it| it.drop_written(deadline))
    }

    fn drop_by_address(&mut self, deadline: Option<Instant>) -> Result<()> {
        let mut flags = FrameFlags::open(&Root::host())?;
        while let Some(Written { process, pages }) = self.written.front()
            && deadline.is_none_or(|it| Instant::now() < it)
        {
            let found = flags.of(&Vec::from_iter(pages.iter().map(|(_, frame)| *frame)))?;
            if found.iter().any(|it| it & WRITEBACK != 0 && it & SWAP_CACHE != 0) {
                if deadline.is_none() {
                    break;
                }
                std::thread::sleep(Duration::from_millis(2));
                continue;
            }
            // The others are in use again, or the kernel has dropped them and would have to read them.
            let first = pages[0].0;
            let entries = Pagemap::open(process)?
                .entries(&(first..pages[pages.len() - 1].0 + page_size().0))?;
            let is_waiting = |((address, _), flags): &(&(u64, u64), u64)| {
                flags & (SWAP_CACHE | MAPPED) == SWAP_CACHE
                    && entries[((address - first) / page_size().0) as usize].is_swapped()
            };
            let waiting: Vec<u64> =
                pages.iter().zip(found).filter(is_waiting).map(|(page, _)| page.0).collect();
            fault_in(process, waiting.iter().copied())?;
            advise(process, &page_runs(&waiting), Advice::PageOut)?;
            self.written.pop_front();
        }
        Ok(())
    }
}

/// Once swap, or a cgroup's share of it, is half full, a page that is mapped gives up its slot.
fn keeps_swap_slots(memcg: &Memcg) -> Result<bool> {
    let host = MemInfo::read(&Root::host())?;
    let is_roomy = |free: Bytes, size: Bytes| free > size.scale(0.5);
    Ok(is_roomy(host.swap_free, host.swap_total)
        && memcg.swap_headroom().is_none_or(|it| is_roomy(it.free, it.limit)))
}

fn has_shared_memory(target: &Target) -> Result<bool> {
    Ok(target.memory()?.iter().any(|it| share_backed_by(&it.mappings, Backing::Shared) > 0.5))
}
