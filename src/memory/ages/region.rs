//! The ages of one mapping's pages.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use super::{Generations, PageAges, Seen, State};
use crate::linux::maps::{self, Addresses, Backing, Mapping, span};
use crate::linux::pagemap::{PageState, Pagemap};
use crate::linux::process::Process;
use crate::memory::survey::{block_of, by_block, huge_size};
use crate::units::page_size;

/// A page that proved hot in `streak` probes running is probed again once in 2^(streak - 1)
/// rounds. The block's number spreads those rounds out.
fn is_due(state: State, round: u64, block: u64) -> bool {
    match state.streak() {
        0 => true,
        streak => (round + block / huge_size().0).is_multiple_of(1 << (streak - 1)),
    }
}

pub struct Region {
    pub mapping: Mapping,
    /// The address of the table's page 0: the huge-page boundary at or below the mapping.
    origin: u64,
    table: Generations,
}

impl Region {
    pub fn new(mapping: Mapping) -> io::Result<Self> {
        let origin = block_of(mapping.addresses.start);
        let table = Generations::new(span(&(origin..mapping.addresses.end)).pages())?;
        Ok(Self { mapping, origin, table })
    }

    pub fn ages(&self) -> PageAges {
        PageAges { origin: self.origin, table: self.table.shared() }
    }

    fn pages(&self, addresses: &Addresses) -> Range<u64> {
        let page = |address: u64| (address - self.origin) / page_size().0;
        page(addresses.start)..page(addresses.end)
    }

    /// Takes in those of `runs` that begin in this mapping.
    pub fn merge(&mut self, runs: &[(Addresses, Seen)]) {
        let own = runs.iter().filter(|(run, _)| self.mapping.addresses.contains(&run.start));
        let own: Vec<_> = own.map(|(run, seen)| (self.pages(run), *seen)).collect();
        self.table.merge(own);
    }

    /// The parts of `within`, all in one block, that are due a probe in `round`.
    pub fn due(&self, within: &Addresses, round: u64) -> Vec<Addresses> {
        let (block, ages) = (block_of(within.start), self.ages());
        let states = [State::UNSEEN].into_iter().chain(State::known());
        let due = states.filter(|state| is_due(*state, round, block));
        due.flat_map(|state| ages.runs(within, state..=state)).collect()
    }

    /// Ages every page by a round: what is out of memory was idle, and what was put out and is
    /// back was used. Nothing is learned of the rest.
    pub fn harvest(
        &mut self,
        process: &Arc<Process>,
        probed: impl Fn(u64) -> Probed,
    ) -> io::Result<()> {
        /// Bounds the memory that a harvest takes.
        const BLOCKS_AT_ONCE: u64 = 256;
        let pagemap = Pagemap::open(process)?;
        let written = match self.mapping.backing {
            Backing::Shared => maps::written_parts(process, &self.mapping)?,
            _ => Vec::new(),
        };
        let Range { start: first, end } = self.mapping.addresses;
        let stride = BLOCKS_AT_ONCE * huge_size().0;
        for start in (self.origin..end).step_by(stride as usize) {
            let part = start.max(first)..end.min(start + stride);
            let (mut found, mut next) = (Vec::new(), part.start);
            pagemap.scan(&part, |run, state| {
                absent(next..run.start, &written, &mut found);
                next = run.end;
                found
                    .push((run, if state == PageState::Swapped { Seen::Idle } else { Seen::Used }));
            })?;
            absent(next..part.end, &written, &mut found);

            let mut learned = Vec::new();
            let pieces =
                found.into_iter().flat_map(|(run, seen)| by_block(run).map(move |p| (p, seen)));
            for (piece, seen) in pieces {
                let pages = self.pages(&piece);
                match (probed(block_of(piece.start)), seen) {
                    (Probed::TooRecently, _) => {}
                    (Probed::AboutTo, Seen::Idle) => {}
                    (Probed::No | Probed::AboutTo, Seen::Used) => {
                        learned
                            .extend(self.table.ranges(pages, State::IDLE).map(|run| (run, seen)));
                    }
                    (Probed::InRound(round), Seen::Used) => {
                        learned.extend(
                            self.due(&piece, round).iter().map(|run| (self.pages(run), seen)),
                        );
                    }
                    _ => learned.push((pages, seen)),
                }
            }
            self.table.merge(learned);
        }
        Ok(())
    }
}

/// Whether a block's resident pages have been put out since it was last harvested.
#[derive(Clone, Copy)]
pub enum Probed {
    No,
    /// No round has passed: only note what has come back, before it goes out again.
    AboutTo,
    InRound(u64),
    /// Its hot pages may not all be back yet.
    TooRecently,
}

/// Shared memory that is in swap shows only as absent from the page tables.
fn absent(gap: Addresses, written: &[Addresses], found: &mut Vec<(Addresses, Seen)>) {
    let mut next = gap.start;
    let from = written.partition_point(|part| part.end <= gap.start);
    for part in written[from..].iter().take_while(|part| part.start < gap.end) {
        let held = part.start.max(next)..part.end.min(gap.end);
        found.extend([(next..held.start, Seen::Gone), (held.clone(), Seen::Idle)]);
        next = held.end;
    }
    found.push((next..gap.end, Seen::Gone));
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_proof_of_use_halves_how_often_a_page_is_probed() {
        let probes = |state| (0..128).filter(|round| is_due(state, *round, 7 << 30)).count();
        let states =
            [State::UNSEEN, State::used(1), State::used(2), State::used(3), State::used(7)];
        assert_eq!(states.map(probes), [128, 128, 64, 32, 2]);
    }
}
