//! Frees standby memory: pages that have been written to swap, and wait unmapped in the swap cache.
//!
//! Advice only reaches pages that are mapped. So an anonymous page is mapped again, which reads
//! nothing, and paged out once more: it is clean, and is freed at once. That takes no other page,
//! as the cgroup's LRU can. Shared memory turns dirty when it is mapped, and so does any page once
//! swap is half full. There the LRU is asked, unless pages are merged.

use std::collections::VecDeque;
use std::io;
use std::time::{Duration, Instant};

use anyhow::Result;

use crate::linux::advise::{Advice, advise, fault_in};
use crate::linux::cpu_time::own_reads;
use crate::linux::frames::{FrameFlags, WRITEBACK};
use crate::linux::maps::page_runs;
use crate::linux::memcg::Memcg;
use crate::linux::pagemap::Pagemap;
use crate::linux::process::Process;
use crate::linux::root::Root;
use crate::memory::lists::Reclaimer;
use crate::memory::obstacle;
use crate::memory::survey::has_merged;
use crate::memory::swap::Swap;
use crate::targets::Target;
use crate::units::{Bytes, page_size};

/// For the last writes to end. What is left goes when the kernel needs the room.
const TIMEOUT: Duration = Duration::from_secs(2);
/// A read is timed this often at most, and the quickest of this many counts: the others may have
/// waited behind our own writes.
const TIME_EVERY: Duration = Duration::from_secs(1);
const TIMINGS_KEPT: usize = 16;

pub struct Standby {
    target: Target,
    reclaimer: Option<Reclaimer>,
    /// zram and zswap free a page as they store it, so there is no standby on those.
    pub is_on_disk: bool,
    keeps_slots: bool,
    pub is_mostly_shared: bool,
    timings: VecDeque<Duration>,
    timed: Option<Instant>,
    /// For the caller to take: mapped memory that the LRU has run on into.
    pub overshoot: Bytes,
}

impl Standby {
    pub fn new(target: &Target, own: Option<Memcg>) -> Self {
        Self {
            target: target.clone(),
            reclaimer: own.map(Reclaimer::new),
            is_on_disk: true,
            keeps_slots: true,
            is_mostly_shared: false,
            timings: VecDeque::new(),
            timed: None,
            overshoot: Bytes::ZERO,
        }
    }

    /// Once swap, or a cgroup's share of it, is half full, a page that is mapped gives up its slot.
    pub fn follow_swap(&mut self, swap: &Swap, memcg: Option<&Memcg>) {
        let is_roomy = |free: Bytes, size: Bytes| free > size.scale(0.5);
        self.is_on_disk = swap.has_standby();
        self.keeps_slots = is_roomy(swap.memory.swap_free, swap.memory.swap_total)
            && memcg.and_then(Memcg::swap_headroom).is_none_or(|it| is_roomy(it.free, it.limit));
    }

    pub fn frees_by_address(&self) -> bool {
        !self.is_on_disk || (self.keeps_slots && !self.is_mostly_shared)
    }

    pub fn read_time(&self) -> Option<Duration> {
        self.timings.iter().copied().min().filter(|_| self.timings.len() >= TIMINGS_KEPT / 2)
    }

    pub fn free(&mut self, process: &Process, pagemap: &Pagemap, pages: &[u64]) -> io::Result<()> {
        /// Between looks at whether mapping them has begun to read from the disk.
        const AT_ONCE: usize = 32;
        if self.is_on_disk {
            let (before, mut mapped) = (own_reads().blocks, 0);
            // If the kernel has needed the room, it has freed them all, since they wait together.
            let has_read_much = |mapped| {
                Bytes((own_reads().blocks - before) * 512).pages().0 > 8 + mapped as u64 / 4
            };
            while mapped < pages.len() && !has_read_much(mapped) {
                let next = pages.len().min(mapped + mapped.clamp(1, AT_ONCE));
                fault_in(
                    process,
                    pages[std::mem::replace(&mut mapped, next)..next].iter().copied(),
                )?;
            }
            page_out_once_written(process, pagemap, &pages[..mapped])?;
        }
        if self.timed.is_none_or(|it| it.elapsed() >= TIME_EVERY) {
            self.time_read(process, pages[pages.len() / 2])?;
        }
        Ok(())
    }

    /// Only a cgroup counts standby memory. Without one, a page shows it by coming back unread.
    pub fn has(&self, process: &Process, page: u64) -> io::Result<bool> {
        if self.reclaimer.is_some() {
            return Ok(false);
        }
        Ok(!TrialRead::of(process, page)?.was_major)
    }

    fn time_read(&mut self, process: &Process, page: u64) -> io::Result<()> {
        self.timed = Some(Instant::now());
        let read = TrialRead::of(process, page)?;
        // A page of zeros is not read from anywhere.
        if if self.is_on_disk { read.was_from_disk } else { read.was_major } {
            self.timings.push_back(read.took);
            self.timings.drain(..self.timings.len().saturating_sub(TIMINGS_KEPT));
        }
        Ok(())
    }

    /// True once no more goes. It would take what is `watched` too, so there must be much more.
    pub fn free_any(&mut self, watched: Bytes) -> Result<bool> {
        let is_all_left = !self.frees_by_address();
        let Some(reclaimer) = &mut self.reclaimer else { return Ok(true) };
        if !reclaimer.has_standby(is_all_left, watched)?
            || !self.target.own_memcg().is_ok_and(|own| own == reclaimer.memcg)
            || has_merged(&self.target)?
            || obstacle::check_lru(&reclaimer.memcg).is_err()
        {
            return Ok(true);
        }
        let (is_done, overshoot) = reclaimer.free_standby()?;
        self.overshoot += overshoot;
        Ok(is_done)
    }
}

/// What it took to map one page, which is then paged out again.
struct TrialRead {
    took: Duration,
    was_major: bool,
    was_from_disk: bool,
}

impl TrialRead {
    fn of(process: &Process, page: u64) -> io::Result<Self> {
        let (before, began) = (own_reads(), Instant::now());
        fault_in(process, [page])?;
        let (took, after) = (began.elapsed(), own_reads());
        advise(process, &page_runs(&[page]), Advice::PageOut)?;
        let (was_major, was_from_disk) =
            (after.faults > before.faults, after.blocks > before.blocks);
        Ok(Self { took, was_major, was_from_disk })
    }
}

/// Advice leaves a page mapped while it is being written.
fn page_out_once_written(process: &Process, pagemap: &Pagemap, pages: &[u64]) -> io::Result<()> {
    advise(process, &page_runs(pages), Advice::PageOut)?;
    let (first, size, began) = (pages[0], page_size().0, Instant::now());
    let entries = pagemap.entries(&(first..pages[pages.len() - 1] + size))?;
    let with_frame =
        |page: &u64| Some((*page, entries[((page - first) / size) as usize].present_frame()?));
    let (left, frames): (Vec<u64>, Vec<u64>) = pages.iter().filter_map(with_frame).unzip();
    if left.is_empty() {
        return Ok(());
    }
    let mut flags = FrameFlags::open(&Root::host())?;
    while flags.of(&frames)?.iter().any(|it| it & WRITEBACK != 0) && began.elapsed() < TIMEOUT {
        std::thread::sleep(Duration::from_millis(1));
    }
    advise(process, &page_runs(&left), Advice::PageOut).map(drop)
}
