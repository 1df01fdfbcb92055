//! Brings a target's swapped memory back.

use std::sync::Arc;

use anyhow::Result;

use super::pools::Pool;
use super::survey::{footprint, survey};
use crate::linux::advise::{Advice, advise, fault_in};
use crate::linux::maps::{self, Addresses, Backing};
use crate::linux::pagemap::{PageState, Pagemap};
use crate::linux::process::Process;
use crate::linux::signals::Stop;
use crate::target::Target;
use crate::units::{Amount, Bytes, Pages, page_size};

/// Free memory is looked at again after each stretch of this size.
const STRETCH: Bytes = Bytes::mib(8);

#[derive(Debug)]
pub struct Warmed {
    pub warmed: Bytes,
    pub still_swapped: Bytes,
    /// The pool that would have run short.
    pub stopped_by: Option<Pool>,
}

pub fn warm(target: &Target, keep_free: Amount, stop: &Stop) -> Result<Warmed> {
    let pools = Pool::of(target)?;
    let (mut warmed, mut stopped_by) = (Bytes::ZERO, None);
    for (process, stretch) in stretches_with_swap(target)? {
        stop.check()?;
        let pages = match absent_pages(&process, &stretch) {
            Err(_) if target.process().is_none() && process.is_gone() => continue,
            pages => pages?,
        };
        let needed = Pages(pages.len() as u64).bytes();
        let would_run_short = |pool: &&Pool| {
            pool.level().is_ok_and(|level| level.free < keep_free.of(level.capacity) + needed)
        };
        if let Some(pool) = pools.iter().find(would_run_short).filter(|_| !pages.is_empty()) {
            stopped_by = Some(pool.clone());
            break;
        }
        // The advice starts all the reads at once, but only a fault maps a page.
        advise(&process, &[stretch.addresses], Advice::WillNeed)?;
        fault_in(&process, pages)?;
        warmed += needed;
    }
    Ok(Warmed { warmed, still_swapped: footprint(target)?.swapped, stopped_by })
}

struct Stretch {
    addresses: Addresses,
    /// In shared memory a swapped page is merely absent, so the stretch holds no holes.
    shared: bool,
}

fn stretches_with_swap(target: &Target) -> Result<Vec<(Arc<Process>, Stretch)>> {
    let mut found: Vec<(Arc<Process>, Stretch)> = Vec::new();
    let mut add = |process: &Arc<Process>, run: Addresses, shared: bool| {
        for start in run.clone().step_by(STRETCH.0 as usize) {
            let end = run.end.min(start + STRETCH.0);
            match found.last_mut() {
                Some((owner, last))
                    if !shared
                        && Arc::ptr_eq(owner, process)
                        && end - last.addresses.start <= STRETCH.0 =>
                {
                    last.addresses.end = end;
                }
                _ => found.push((process.clone(), Stretch { addresses: start..end, shared })),
            }
        }
    };
    survey(target, |space, run, state| {
        if state == PageState::Swapped {
            add(&space.process, run, false);
        }
    })?;
    for space in target.memory()? {
        for mapping in space.mappings.iter().filter(|mapping| mapping.backing == Backing::Shared) {
            for part in maps::written_parts(&space.process, mapping)? {
                add(&space.process, part, true);
            }
        }
    }
    Ok(found)
}

fn absent_pages(process: &Process, stretch: &Stretch) -> std::io::Result<Vec<u64>> {
    let entries = Pagemap::open(process)?.entries(&stretch.addresses)?;
    let pages = stretch.addresses.clone().step_by(page_size().0 as usize).zip(entries);
    let absent = pages.filter(|(_, e)| e.is_swapped() || (stretch.shared && !e.is_present()));
    Ok(absent.map(|(address, _)| address).collect())
}
