//! The one record of a target's huge pages that were split, and their repair.
//!
//! Collapsing allocates whatever is missing, so nothing is collapsed that was not huge before,
//! unless it has no hole and khugepaged would do the same.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::sync::Arc;
use std::time::Duration;

use super::heat::Picks;
use super::survey::{Block, huge_page_at, huge_size, resident_blocks};
use crate::linux::advise::{Advice, advise, fault_in, is_known};
use crate::linux::maps::{Addresses, eligible_for_huge_pages};
use crate::linux::pagemap::{Entry, Pagemap};
use crate::linux::process::{Pid, Process};
use crate::targets::Target;
use crate::units::page_size;

/// Any huge page that is this far back from swap is in use.
const IN_USE: f64 = 1.0 / 16.0;
/// Still resident after the cold part has gone. It is also khugepaged's default threshold.
const MOSTLY_HOT: f64 = 7.0 / 8.0;
/// For one command. Each split makes the guest fault on what it uses there.
const SPLIT_BATCH: usize = 32;
const COLLAPSE_BATCH: usize = 256;

/// A process, and the address at which a huge page starts.
pub type Place = (Pid, u64);

#[derive(Clone, Copy, PartialEq, Eq)]
enum Intent {
    /// Sampling or eviction may split it, but it should be whole if any of it is in use.
    KeepWhole,
    /// It stays split unless it proves mostly hot.
    FreeColdPart,
}

#[derive(Default)]
pub struct HugePages {
    record: BTreeMap<Place, (Arc<Process>, Intent)>,
    /// What is left of a pass that takes several commands.
    to_split: Option<Vec<Block>>,
    to_collapse: Option<Vec<Place>>,
    /// Where each process may have huge pages. It is looked up once for a prefetch.
    eligible: BTreeMap<Pid, Vec<Addresses>>,
    /// Pages that collapsing has read from swap, for the caller to take.
    pub faults: u64,
}

impl HugePages {
    /// Takes in the record of an earlier executor.
    pub fn remember(&mut self, process: &Arc<Process>, runs: &[Addresses]) {
        let starts = runs.iter().flat_map(|run| run.clone().step_by(huge_size().0 as usize));
        let entry = |start| ((process.pid(), start), (process.clone(), Intent::FreeColdPart));
        self.record.extend(starts.map(entry));
    }

    /// The record, if it is of one process.
    pub fn runs(&self) -> Vec<Addresses> {
        let starts: Vec<u64> = self.record.keys().map(|(_, start)| *start).collect();
        let runs = starts.chunk_by(|a, b| a + huge_size().0 == *b);
        runs.map(|run| run[0]..huge_page_at(run[run.len() - 1]).end).collect()
    }

    pub fn forget_eligibility(&mut self) {
        self.eligible.clear();
    }

    /// Whether a block that has come back from swap, with `in_use` pages in use, is to be collapsed.
    /// One that the kernel swapped out by itself is not yet on the record.
    pub fn should_be_whole(
        &mut self,
        process: &Arc<Process>,
        start: u64,
        in_use: usize,
        entries: &[Entry],
    ) -> bool {
        if entries.is_empty() || (in_use as f64) < entries.len() as f64 * IN_USE {
            return false;
        }
        let mut is_eligible = || {
            let look_up = || eligible_for_huge_pages(process).unwrap_or_default();
            let mut mappings = self.eligible.entry(process.pid()).or_insert_with(look_up).iter();
            mappings.any(|it| it.start <= start && huge_page_at(start).end <= it.end)
        };
        if entries.iter().all(|entry| entry.holds_memory() || entry.is_swapped()) && is_eligible() {
            self.keep_whole(process, start);
        }
        self.record.contains_key(&(process.pid(), start)) && has_no_hole(entries)
    }

    /// Whether any has been left split so that its cold part could go.
    pub fn has_split(&self) -> bool {
        self.record.values().any(|(_, intent)| *intent == Intent::FreeColdPart)
    }

    /// Notes a huge page that is about to be split unasked.
    pub fn keep_whole(&mut self, process: &Arc<Process>, start: u64) {
        self.record.insert((process.pid(), start), (process.clone(), Intent::KeepWhole));
    }

    pub fn keep_all_whole(&mut self, target: &Target) -> io::Result<()> {
        let blocks = resident_blocks(target)?.into_iter().filter(|block| block.is_huge);
        blocks.for_each(|block| self.keep_whole(&block.process, block.addresses.start));
        Ok(())
    }

    /// Splits a batch of those that `picks` do not show to be mostly hot. True once all are.
    pub fn split(&mut self, target: &Target, picks: &Picks) -> io::Result<bool> {
        const NEIGHBOURS: usize = 16;
        let worth_it = |block: &Block| {
            let idle = picks.idle_around(block.process.pid(), &block.addresses, NEIGHBOURS);
            block.is_huge && idle.is_none_or(|idle| idle >= 1.0 - MOSTLY_HOT)
        };
        let mut left = match self.to_split.take() {
            Some(left) => left,
            None => resident_blocks(target)?.into_iter().filter(worth_it).collect(),
        };
        for Block { process, addresses, .. } in left.drain(left.len().saturating_sub(SPLIT_BATCH)..)
        {
            let first_page = addresses.start..addresses.start + page_size().0;
            // Each part inherits the huge page's accessed bit, for which khugepaged would collapse
            // them again. The second range clears those.
            advise(&process, &[first_page, addresses.clone()], Advice::Cold)?;
            self.record.insert((process.pid(), addresses.start), (process, Intent::FreeColdPart));
        }
        self.to_split = Some(left).filter(|left| !left.is_empty());
        Ok(self.to_split.is_none())
    }

    /// Collapses a batch of those that have stayed in memory. True once all are.
    pub fn collapse_hot(&mut self) -> bool {
        let mut left =
            self.to_collapse.take().unwrap_or_else(|| self.resident(MOSTLY_HOT, |_| true));
        self.collapse(&left.split_off(left.len().saturating_sub(COLLAPSE_BATCH)));
        self.to_collapse = Some(left).filter(|left| !left.is_empty());
        self.to_collapse.is_none()
    }

    /// Collapses those that were split unasked and are in use.
    pub fn repair(&mut self) {
        (self.to_split, self.to_collapse) = (None, None);
        self.record.retain(|_, (process, _)| !process.has_exited());
        self.collapse(&self.resident(IN_USE, |intent| intent == Intent::KeepWhole));
    }

    /// Forgets those of which a balloon has taken any part, so that nothing fills it again.
    pub fn forget_holes(&mut self) {
        let whole: BTreeSet<Place> = self.resident(0.0, |_| true).into_iter().collect();
        self.record.retain(|place, _| whole.contains(place));
    }

    /// Those that have stayed out for a whole window were cold, and are not brought back whole
    /// for the sake of a few pages.
    pub fn accept_evicted(&mut self) {
        self.record.values_mut().for_each(|(_, intent)| *intent = Intent::FreeColdPart);
    }

    /// Those of which at least `share` is in memory, and no part has been given back to the host,
    /// as by a balloon.
    fn resident(&self, share: f64, wanted: impl Fn(Intent) -> bool) -> Vec<Place> {
        let mut pagemaps = BTreeMap::new();
        let mut is_resident = |(pid, start): Place, process: &Process| {
            let pagemap = pagemaps.entry(pid).or_insert_with(|| Pagemap::open(process).ok());
            let entries = pagemap.as_ref()?.entries(&huge_page_at(start)).ok()?;
            let present = entries.iter().filter(|entry| entry.holds_memory()).count();
            Some(has_no_hole(&entries) && present as f64 >= entries.len() as f64 * share)
        };
        let found = self.record.iter().filter(|(place, (process, intent))| {
            wanted(*intent) && is_resident(**place, process) == Some(true)
        });
        found.map(|(place, _)| *place).collect()
    }

    /// Makes a huge page at each of `places`, as far as the kernel will, and forgets them.
    pub fn collapse(&mut self, places: &[Place]) {
        // A page that is still being written to swap, or that the guest is faulting on, is refused.
        const TRIES: u32 = 7;
        let known = places.iter().filter_map(|place| Some((self.record.remove(place)?.0, place.1)));
        let mut left: Vec<(Arc<Process>, u64)> = known.collect();
        for (process, start) in &left {
            let entries = Pagemap::open(process).and_then(|map| map.entries(&huge_page_at(*start)));
            let missing = entries.iter().flatten().filter(|entry| !entry.is_present()).count();
            self.faults += missing as u64;
            // Linux 6.12 refuses a range of which every page is in swap.
            if entries.is_ok_and(|entries| !entries.into_iter().any(Entry::is_present)) {
                let _ = fault_in(process, [*start]);
            }
        }
        for attempt in (0..TRIES).take_while(|_| is_known(Advice::Collapse)) {
            left.retain(|(process, start)| {
                matches!(advise(process, &[huge_page_at(*start)], Advice::Collapse), Ok(1))
            });
            if left.is_empty() {
                return;
            }
            std::thread::sleep(Duration::from_millis(4 << attempt));
        }
        tracing::debug!("{} huge pages are left to khugepaged", left.len());
    }
}

fn has_no_hole(entries: &[Entry]) -> bool {
    entries.iter().all(|entry| entry.is_present() || entry.is_swapped())
}
