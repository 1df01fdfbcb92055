//! The order in which pages come back: the most recently used first, and then as they lie in swap.

use std::collections::VecDeque;
use std::io;
use std::ops::RangeInclusive;
use std::sync::Arc;

use crate::linux::maps::{self, Addresses, Backing, pages_in, pieces};
use crate::linux::pagemap::{Entry, Pagemap};
use crate::linux::process::Process;
use crate::memory::ages::{PageAges, State};
use crate::targets::{AddressSpace, Target};
use crate::units::Bytes;

/// Pages are sorted this much at a time, which bounds the memory that it takes.
const SORTED_AT_ONCE: Bytes = Bytes::gib(1);
const READ_AT_ONCE: Bytes = Bytes::mib(8);

/// What is known of when pages were last used.
pub enum Recency<'a> {
    Ages(&'a [PageAges]),
    /// Runs of one age each, the youngest first. Whatever is still out then follows.
    Runs(&'a [Vec<Addresses>]),
}

/// Where some pages are.
#[derive(Clone)]
pub struct Source {
    pub process: Arc<Process>,
    /// In shared memory a swapped page is merely absent, so only runs with no holes are looked at.
    pub shared: bool,
}

impl Source {
    pub fn is_out(&self, entry: Entry) -> bool {
        entry.is_swapped() || (self.shared && !entry.is_present())
    }

    /// Each page of `run` that is out, with its entry.
    pub fn out_in(&self, pagemap: &Pagemap, run: &Addresses) -> io::Result<Vec<(u64, Entry)>> {
        let pages = pages_in(run).zip(pagemap.entries(run)?);
        Ok(pages.filter(|(_, entry)| self.is_out(*entry)).collect())
    }
}

/// Pages that are sorted together.
struct Part {
    source: Source,
    runs: Vec<Addresses>,
    /// Only those in these states.
    aged: Option<(PageAges, RangeInclusive<State>)>,
}

pub struct Order {
    parts: VecDeque<Part>,
    /// What is left of the part in hand, the last first.
    sorted: Option<(Source, Vec<u64>)>,
}

impl Order {
    pub fn new(target: &Target, recency: Recency) -> io::Result<Self> {
        let (mut first, mut by_age) = (Vec::new(), Vec::new());
        for AddressSpace { process, mappings } in target.memory()? {
            for mapping in mappings {
                let (within, shared) = (&mapping.addresses, mapping.backing == Backing::Shared);
                let source = Source { process: process.clone(), shared };
                let data = match mapping.backing {
                    Backing::Shared => maps::written_parts(&process, &mapping)?,
                    Backing::Anonymous | Backing::PrivateFile => vec![within.clone()],
                    Backing::Hugetlb | Backing::SharedFile => continue,
                };
                let mut ages = None;
                match recency {
                    Recency::Ages(all) => ages = all.iter().find(|it| it.covers(within)),
                    Recency::Runs(groups) => {
                        for (rank, runs) in groups.iter().enumerate() {
                            let held = runs.iter().filter(|run| is_in_one_of(run, &data));
                            first.extend(parts(&source, held, None).map(|part| (rank, part)));
                        }
                    }
                }
                // What has left since ages were last taken is the youngest of all.
                let idle = (1..=State::OLDEST).map(|age| State::idle(age)..=State::idle(age));
                let groups = [State::UNSEEN..=*State::IN_USE.end()].into_iter().chain(idle);
                for (rank, states) in groups.enumerate().filter(|it| it.0 == 0 || ages.is_some()) {
                    let aged = ages.map(|ages| (ages.clone(), states));
                    by_age.extend(parts(&source, data.iter(), aged).map(|part| (rank, part)));
                }
            }
        }
        first.sort_by_key(|(rank, _)| *rank);
        by_age.sort_by_key(|(rank, _)| *rank);
        let parts = first.into_iter().chain(by_age).map(|(_, part)| part).collect();
        Ok(Self { parts, sorted: None })
    }

    /// Up to `count` more pages that were out a moment ago, in address order.
    pub fn take(&mut self, count: usize) -> io::Result<Option<(Source, Vec<u64>)>> {
        loop {
            if let Some((source, pages)) = self.sorted.as_mut().filter(|it| !it.1.is_empty()) {
                let mut taken = pages.split_off(pages.len().saturating_sub(count));
                // A huge page that was split lies in swap backwards. The block layer joins reads
                // that are issued together, whatever their order.
                taken.sort_unstable();
                return Ok(Some((source.clone(), taken)));
            }
            let Some(part) = self.parts.pop_front() else { return Ok(None) };
            self.sorted = match part.sorted() {
                Err(_) if part.source.process.is_gone() => None,
                pages => Some((part.source, pages?)),
            };
        }
    }
}

impl Part {
    fn sorted(&self) -> io::Result<Vec<u64>> {
        let (pagemap, mut pages) = (Pagemap::open(&self.source.process)?, Vec::new());
        for piece in self.runs.iter().flat_map(|run| pieces(run, READ_AT_ONCE)) {
            let chosen: Vec<Addresses> = match &self.aged {
                Some((ages, states)) => ages.runs(&piece, states.clone()).collect(),
                None => vec![piece.clone()],
            };
            if !chosen.is_empty() {
                let out = self.source.out_in(&pagemap, &piece)?.into_iter();
                let out = out.filter(|(page, _)| is_in_one_of(&(*page..page + 1), &chosen));
                pages.extend(out.map(|(page, entry)| (entry.swap_slot(), page)));
            }
        }
        pages.sort_unstable();
        Ok(pages.into_iter().rev().map(|(_, page)| page).collect())
    }
}

fn is_in_one_of(run: &Addresses, ascending: &[Addresses]) -> bool {
    let next = ascending.get(ascending.partition_point(|it| it.end <= run.start));
    next.is_some_and(|it| it.start <= run.start && run.end <= it.end)
}

fn parts<'a>(
    source: &Source,
    runs: impl Iterator<Item = &'a Addresses>,
    aged: Option<(PageAges, RangeInclusive<State>)>,
) -> impl Iterator<Item = Part> {
    let (mut all, mut size): (Vec<Vec<Addresses>>, _) = (Vec::new(), Bytes::MAX);
    for piece in runs.flat_map(|run| pieces(run, SORTED_AT_ONCE)) {
        size += maps::span(&piece);
        match all.last_mut().filter(|_| size <= SORTED_AT_ONCE) {
            Some(last) => last.push(piece),
            None => {
                size = maps::span(&piece);
                all.push(vec![piece]);
            }
        }
    }
    all.into_iter().map(move |runs| Part { source: source.clone(), runs, aged: aged.clone() })
}
