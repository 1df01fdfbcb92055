//! Frees what eviction by address leaves in the swap cache, for a target with its own cgroup.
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
use crate::linux::maps::{Addresses, Backing, page_runs, pages_in, share_backed_by, span};
use crate::linux::memcg::Memcg;
use crate::linux::meminfo::MemInfo;
use crate::linux::pagemap::Pagemap;
use crate::linux::process::Process;
use crate::linux::root::Root;
use crate::memory::obstacle;
use crate::memory::survey::{Block, has_merged};
use crate::targets::Target;
use crate::units::{Bytes, Pages, page_size};

/// How long the end of a window may spend on it. What is left goes when the kernel needs the room.
const TIMEOUT: Duration = Duration::from_secs(5);

pub struct SwapCache {
    target: Target,
    reclaimer: Option<Reclaimer>,
    /// Block by block, the oldest first.
    written: VecDeque<Written>,
    /// What waited in the cgroup's swap cache before the window's first write.
    before: Option<Bytes>,
    /// In this window.
    paged_out: Bytes,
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
            before: None,
            paged_out: Bytes::ZERO,
        }
    }

    pub fn page_out(&mut self, block: &Block, runs: &[Addresses]) -> Result<()> {
        if let Some(reclaimer) = self.reclaimer.as_ref().filter(|_| !runs.is_empty()) {
            if self.before.is_none() {
                self.before = Some(reclaimer.memcg.fresh_stat()?.swap_cache());
            }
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
        self.paged_out += runs.iter().map(span).sum();
        page_out(block, runs)
    }

    /// Frees what has been written so far.
    pub fn drop_written(&mut self) -> Result<()> {
        self.drop_until(None)
    }

    /// Waits for the last writes, and frees the rest.
    pub fn drop_all(&mut self) -> Result<()> {
        let dropped = self.drop_until(Some(Instant::now() + TIMEOUT));
        self.written.clear();
        (self.before, self.paged_out) = (None, Bytes::ZERO);
        self.reclaimer.iter_mut().for_each(Reclaimer::reset);
        dropped
    }

    fn drop_until(&mut self, deadline: Option<Instant>) -> Result<()> {
        let Some(memcg) = self.reclaimer.as_ref().map(|it| it.memcg.clone()) else { return Ok(()) };
        if keeps_swap_slots(&memcg)? && !has_shared_memory(&self.target)? {
            let missing = self.drop_by_address(deadline)?;
            self.drop_moved(&memcg, &missing, deadline)?;
            // At the end the LRU gets whatever else waits, such as a sample. The last fiftieth is
            // not worth the pages in use that it takes on the way.
            if deadline.is_none() || memcg.fresh_stat()?.swap_cache() < self.paged_out.scale(0.02) {
                return Ok(());
            }
            tracing::debug!("{}: the LRU is asked for the rest of the swap cache", self.target);
        }
        self.written.clear();
        let is_own = self.target.own_memcg().is_ok_and(|own| own == memcg);
        if !is_own || has_merged(&self.target)? || obstacle::check_lru(&memcg).is_err() {
            return Ok(());
        }
        self.reclaimer.iter_mut().try_for_each(|it| it.drop_written(deadline))
    }

    /// Gives the pages that are still out, but no longer in their frames.
    fn drop_by_address(&mut self, deadline: Option<Instant>) -> Result<Vec<Written>> {
        let (mut flags, mut missing) = (FrameFlags::open(&Root::host())?, Vec::new());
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
            let first = pages[0].0;
            let entries = Pagemap::open(process)?
                .entries(&(first..pages[pages.len() - 1].0 + page_size().0))?;
            let (mut waiting, mut gone) = (Vec::new(), Vec::new());
            for (page, flags) in pages.iter().zip(found) {
                match entries[((page.0 - first) / page_size().0) as usize].is_swapped() {
                    true if flags & (SWAP_CACHE | MAPPED) == SWAP_CACHE => waiting.push(*page),
                    true => gone.push(*page),
                    false => {}
                }
            }
            page_out_again(process, &waiting)?;
            missing.push(Written { process: process.clone(), pages: gone });
            self.written.pop_front();
        }
        Ok(missing)
    }

    /// Either the kernel has dropped them, and would have to read them, or compaction has moved
    /// them. Only the size of the swap cache tells which.
    fn drop_moved(
        &self,
        memcg: &Memcg,
        missing: &[Written],
        deadline: Option<Instant>,
    ) -> Result<()> {
        if size(missing) == Bytes::ZERO {
            return Ok(());
        }
        let unexplained = memcg.fresh_stat()?.swap_cache()
            - self.before.unwrap_or_default()
            - size(&self.written);
        if unexplained <= size(missing).scale(0.5) {
            return Ok(());
        }
        tracing::debug!("{}: {} has moved in the swap cache", self.target, size(missing));
        let has_time = |_: &&Written| deadline.is_none_or(|it| Instant::now() < it);
        missing
            .iter()
            .take_while(has_time)
            .try_for_each(|it| page_out_again(&it.process, &it.pages))
    }
}

fn size<'a>(blocks: impl IntoIterator<Item = &'a Written>) -> Bytes {
    Pages(blocks.into_iter().map(|it| it.pages.len() as u64).sum()).bytes()
}

fn page_out_again(process: &Process, pages: &[(u64, u64)]) -> Result<()> {
    let addresses: Vec<u64> = pages.iter().map(|(address, _)| *address).collect();
    fault_in(process, addresses.iter().copied())?;
    Ok(advise(process, &page_runs(&addresses), Advice::PageOut).map(drop)?)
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
