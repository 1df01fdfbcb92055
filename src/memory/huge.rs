//! Splitting huge pages, and collapsing again those that were split.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::sync::Arc;
use std::time::Duration;

use super::survey::survey;
use crate::linux::advise::{Advice, advise, is_known};
use crate::linux::maps::Addresses;
use crate::linux::meminfo::huge_page_size;
use crate::linux::pagemap::{PageState, Pagemap};
use crate::linux::process::{Pid, Process};
use crate::linux::signals::Stop;
use crate::target::Target;
use crate::units::{Bytes, page_size};

/// Still resident after the cold part has gone. It is also khugepaged's default threshold.
pub const MOSTLY_HOT: f64 = 7.0 / 8.0;

/// Any huge page that is this far back from swap is in use.
pub const IN_USE: f64 = 1.0 / 16.0;

pub fn huge_size() -> Bytes {
    huge_page_size().unwrap_or(Bytes::mib(2))
}

pub fn huge_page_at(start: u64) -> Addresses {
    start..start + huge_size().0
}

/// Places that have held a huge page. Nothing else is ever collapsed, since collapsing
/// allocates whatever is missing.
#[derive(Default)]
pub struct HugePages(BTreeMap<Pid, (Arc<Process>, BTreeSet<u64>)>);

impl HugePages {
    /// The target's huge pages, as they are now.
    pub fn of(target: &Target) -> io::Result<Self> {
        let mut found = Self::default();
        survey(target, |space, run, state| {
            if state == PageState::Huge {
                run.step_by(huge_size().0 as usize).for_each(|at| found.add(&space.process, at));
            }
        })?;
        Ok(found)
    }

    pub fn add(&mut self, process: &Arc<Process>, start: u64) {
        let held = self.0.entry(process.pid()).or_insert_with(|| (process.clone(), [].into()));
        if held.0.started() != process.started() {
            *held = (process.clone(), [].into());
        }
        held.1.insert(start);
    }

    pub fn absorb(&mut self, other: Self) {
        for (process, starts) in other.0.into_values() {
            starts.into_iter().for_each(|start| self.add(&process, start));
        }
    }

    pub fn into_starts(self) -> impl Iterator<Item = u64> {
        self.0.into_values().flat_map(|(_, starts)| starts)
    }

    pub fn is_empty(&self) -> bool {
        self.0.values().all(|(_, starts)| starts.is_empty())
    }

    /// Splits them in small batches, since each split makes the guest fault on what it uses there.
    pub fn split(&self, stop: &Stop) -> anyhow::Result<()> {
        const BATCH: usize = 32;
        const PAUSE: Duration = Duration::from_millis(10);
        for (process, starts) in self.0.values() {
            let parts: Vec<Addresses> = starts.iter().map(|&at| at..at + page_size().0).collect();
            for batch in parts.chunks(BATCH) {
                advise(process, batch, Advice::Cold)?;
                stop.sleep(PAUSE)?;
            }
        }
        Ok(())
    }

    pub fn collapse(self) {
        for (process, starts) in self.0.into_values() {
            collapse(&process, &Vec::from_iter(starts));
        }
    }

    /// Collapses, and forgets, each of which at least the share `present` is in memory.
    pub fn mend(&mut self, present: f64, stop: &Stop) {
        self.0.retain(|_, (process, starts)| {
            let Ok(pagemap) = Pagemap::open(process) else { return false };
            let wanted = |&start: &u64| {
                !stop.requested() && present_share(&pagemap, start).is_some_and(|s| s >= present)
            };
            let mendable: Vec<u64> = starts.iter().copied().filter(wanted).collect();
            starts.retain(|start| mendable.binary_search(start).is_err());
            for batch in mendable.chunks(256).take_while(|_| !stop.requested()) {
                collapse(process, batch);
            }
            !starts.is_empty()
        });
    }
}

/// `None` if part of it has been given back to the host, as a balloon does.
fn present_share(pagemap: &Pagemap, start: u64) -> Option<f64> {
    let entries = pagemap.entries(&huge_page_at(start)).ok()?;
    let present = entries.iter().filter(|entry| entry.holds_memory()).count();
    let whole = entries.iter().all(|entry| entry.is_present() || entry.is_swapped());
    whole.then(|| present as f64 / entries.len() as f64)
}

/// Makes a huge page at each of `starts`, as far as the kernel will.
pub fn collapse(process: &Process, starts: &[u64]) {
    // A page that is still being written to swap, or that the guest is faulting on, is refused.
    const TRIES: u32 = 7;
    let mut left = starts.to_vec();
    for attempt in (0..TRIES).take_while(|_| is_known(Advice::Collapse)) {
        left.retain(|&start| {
            matches!(advise(process, &[huge_page_at(start)], Advice::Collapse), Ok(1))
        });
        if left.is_empty() {
            return;
        }
        std::thread::sleep(Duration::from_millis(4 << attempt));
    }
    tracing::debug!("{} huge pages of pid {} are left to khugepaged", left.len(), process.pid());
}
