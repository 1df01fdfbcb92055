//! Brings a target's swapped memory back.

use std::io;
use std::sync::Arc;

use anyhow::Result;

use super::pools::Pool;
use super::survey::{footprint, survey};
use crate::linux::advise::{Advice, advise, fault_in};
use crate::linux::maps::{self, Addresses, Backing, span};
use crate::linux::pagemap::{PageState, Pagemap};
use crate::linux::process::Process;
use crate::linux::signals::Stop;
use crate::target::{AddressSpace, Target};
use crate::units::{Amount, Bytes, Pages, page_size};

/// Free memory is looked at again after each batch of this size.
const BATCH: Bytes = Bytes::mib(8);

pub struct Request {
    pub keep_free: Amount,
    pub at_most: Bytes,
    /// What to bring back before the rest, in this order.
    pub first: Vec<Addresses>,
}

#[derive(Debug)]
pub struct Warmed {
    pub warmed: Bytes,
    pub still_swapped: Bytes,
    /// The pool that would have run short.
    pub stopped_by: Option<Pool>,
}

pub fn warm(target: &Target, request: &Request, stop: &Stop) -> Result<Warmed> {
    let pools = Pool::of(target)?;
    let (mut warmed, mut stopped_by) = (Bytes::ZERO, None);
    for batch in batches(target, &request.first)? {
        stop.check()?;
        let mut pages = match batch.absent_pages() {
            Err(_) if target.process().is_none() && batch.process.is_gone() => continue,
            pages => pages?,
        };
        pages.truncate((request.at_most - warmed).pages().0.min(pages.len() as u64) as usize);
        let needed = Pages(pages.len() as u64).bytes();
        let would_run_short = |pool: &&Pool| {
            pool.level()
                .is_ok_and(|level| level.free < request.keep_free.of(level.capacity) + needed)
        };
        if let Some(pool) = pools.iter().find(would_run_short).filter(|_| !pages.is_empty()) {
            stopped_by = Some(pool.clone());
            break;
        }
        // The advice starts all the reads at once, but only a fault maps a page.
        let runs = pages.chunk_by(|a, b| a + page_size().0 == *b);
        let runs: Vec<_> = runs.map(|run| run[0]..run[run.len() - 1] + page_size().0).collect();
        advise(&batch.process, &runs, Advice::WillNeed)?;
        fault_in(&batch.process, pages)?;
        // That marked them as used, and the LRU would now take the guest's hot pages before them.
        advise(&batch.process, &runs, Advice::Cold)?;
        warmed += needed;
        if request.at_most - warmed < page_size() {
            break;
        }
    }
    Ok(Warmed { warmed, still_swapped: footprint(target)?.swapped, stopped_by })
}

struct Batch {
    process: Arc<Process>,
    runs: Vec<Addresses>,
    size: Bytes,
    /// In shared memory a swapped page is merely absent, so these runs hold no holes.
    shared: bool,
}

impl Batch {
    fn absent_pages(&self) -> io::Result<Vec<u64>> {
        let (pagemap, mut absent) = (Pagemap::open(&self.process)?, Vec::new());
        for run in &self.runs {
            let pages = run.clone().step_by(page_size().0 as usize).zip(pagemap.entries(run)?);
            let out = pages.filter(|(_, e)| e.is_swapped() || (self.shared && !e.is_present()));
            absent.extend(out.map(|(address, _)| address));
        }
        Ok(absent)
    }
}

#[derive(Default)]
struct Batches(Vec<Batch>);

impl Batches {
    fn add(&mut self, process: &Arc<Process>, run: Addresses, shared: bool) {
        for start in run.clone().step_by(BATCH.0 as usize) {
            let part = start..run.end.min(start + BATCH.0);
            let size = span(&part);
            match self.0.last_mut().filter(|last| Arc::ptr_eq(&last.process, process)) {
                Some(last) if last.shared == shared && last.size + size <= BATCH => {
                    last.size += size;
                    match last.runs.last_mut() {
                        Some(run) if !shared && run.end == part.start => run.end = part.end,
                        _ => last.runs.push(part),
                    }
                }
                _ => {
                    self.0.push(Batch { process: process.clone(), runs: vec![part], size, shared })
                }
            }
        }
    }
}

fn batches(target: &Target, first: &[Addresses]) -> Result<Vec<Batch>> {
    let (spaces, mut batches) = (target.memory()?, Batches::default());
    for run in first {
        for AddressSpace { process, mappings } in &spaces {
            let holds = |within: &Addresses| within.start <= run.start && run.end <= within.end;
            if let Some(mapping) = mappings.iter().find(|mapping| holds(&mapping.addresses)) {
                batches.add(process, run.clone(), mapping.backing == Backing::Shared);
            }
        }
    }
    let mut last_end = 0;
    survey(target, |space, run, state| {
        if state == PageState::Swapped {
            // Joined across small gaps, which keeps the list short for a large guest.
            let near = (last_end..last_end + BATCH.0).contains(&run.start);
            batches.add(&space.process, if near { last_end } else { run.start }..run.end, false);
            last_end = run.end;
        }
    })?;
    for AddressSpace { process, mappings } in &spaces {
        for mapping in mappings.iter().filter(|mapping| mapping.backing == Backing::Shared) {
            for part in maps::written_parts(process, mapping)? {
                batches.add(process, part, true);
            }
        }
    }
    Ok(batches.0)
}
