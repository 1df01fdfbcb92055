//! Where in a target's memory the hot part lies, as far as a sample shows.

use std::io;
use std::time::Duration;

use serde::Serialize;

use super::survey::{has_merged, survey};
use crate::linux::maps::{Addresses, span};
use crate::linux::pagemap::{PageState, Pagemap};
use crate::linux::process::{Pid, Process};
use crate::targets::Target;
use crate::units::{Bytes, Pages};

/// What a sample found at one place.
#[derive(Clone, Copy, Debug)]
pub struct Pick {
    pub pid: Pid,
    pub address: u64,
    /// Of the pages drawn there.
    pub idle_share: f64,
    /// How far into the window any of them was first seen in use.
    pub used_at: Option<Duration>,
}

/// Picks in order of process, then address.
#[derive(Clone, Debug, Default)]
pub struct Picks(Vec<Pick>);

impl Picks {
    pub fn new(mut picks: Vec<Pick>) -> Self {
        picks.sort_by_key(|pick| (pick.pid, pick.address));
        Self(picks)
    }

    /// The idle share of the picks in `within` and the `neighbours` nearest on each side.
    pub fn idle_around(&self, pid: Pid, within: &Addresses, neighbours: usize) -> Option<f64> {
        let position =
            |address| self.0.partition_point(|pick| (pick.pid, pick.address) < (pid, address));
        let (from, to) = (position(within.start), position(within.end));
        let near = &self.0[from.saturating_sub(neighbours)..self.0.len().min(to + neighbours)];
        let sum: f64 = near.iter().map(|pick| pick.idle_share).sum();
        (!near.is_empty()).then(|| sum / near.len() as f64)
    }

    /// The long runs of picks that were unused halfway through `watched`, and still are. Those on
    /// either side of a slow sweep do not count: it eats into one, and may start again in the other.
    pub fn quiet_stretches(&self, watched: Duration) -> impl Iterator<Item = &[Pick]> {
        /// If a tenth of memory is hot and scattered, 0.1% of runs are this long by chance.
        const SHORTEST: usize = 64;
        /// The hot part next to it may reach a little further than its picks show.
        const EDGE: usize = 4;
        let unused = move |pick: &Pick| pick.used_at.is_none_or(|at| at > watched / 2);
        let is_sweep = move |outwards: &mut dyn Iterator<Item = &Pick>| {
            outwards.take_while(|it| it.used_at.is_some()).filter(|it| unused(it)).count() > EDGE
        };
        let runs = self.0.chunk_by(move |a, b| a.pid == b.pid && unused(a) && unused(b));
        let mut end = 0;
        runs.filter_map(move |run| {
            end += run.len();
            let (below, above) = (&self.0[..end - run.len()], &self.0[end..]);
            let inner = (run.len() >= SHORTEST).then(|| &run[EDGE..run.len() - EDGE])?;
            let is_quiet = inner.iter().all(|pick| pick.used_at.is_none())
                && !is_sweep(&mut below.iter().rev())
                && !is_sweep(&mut above.iter());
            is_quiet.then_some(inner)
        })
    }
}

/// An equal part of a target's memory, its mappings laid end to end.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
pub struct Cell {
    pub offset_bytes: Bytes,
    pub size_bytes: Bytes,
    pub resident_bytes: Bytes,
    pub swapped_bytes: Bytes,
    pub shared_bytes: Bytes,
    pub hot_bytes: Bytes,
}

pub fn map(target: &Target, picks: &Picks, most_cells: u64) -> io::Result<Vec<Cell>> {
    let (mut starts, mut size) = (std::collections::BTreeMap::new(), Bytes::ZERO);
    for space in target.memory()? {
        for mapping in &space.mappings {
            starts.insert((space.process.pid(), mapping.addresses.start), size.0);
            size += span(&mapping.addresses);
        }
    }
    let width = size.0.div_ceil(most_cells).next_multiple_of(crate::units::page_size().0).max(1);
    let cell = |offset| Cell {
        offset_bytes: Bytes(offset),
        size_bytes: Bytes(width.min(size.0 - offset)),
        ..Cell::default()
    };
    let mut cells: Vec<Cell> = (0..size.0).step_by(width as usize).map(cell).collect();
    let has_merged = has_merged(target)?;
    survey(target, |space, mut run, state| {
        let pid = space.process.pid();
        let Some((&(_, start), &offset)) = starts.range((pid, 0)..=(pid, run.start)).next_back()
        else {
            return;
        };
        while run.start < run.end {
            let position = offset + run.start - start;
            let Some(cell) = cells.get_mut((position / width) as usize) else { return };
            let first = run.start.saturating_sub(position % width);
            let piece = run.start..run.end.min(first + width);
            if state == PageState::Swapped {
                cell.swapped_bytes += span(&piece);
            } else {
                let around =
                    |neighbours| picks.idle_around(pid, &(first..first + width), neighbours);
                cell.resident_bytes += span(&piece);
                cell.hot_bytes += span(&piece).scale(1.0 - around(0).or(around(1)).unwrap_or(0.0));
                cell.shared_bytes +=
                    if has_merged { merged_in(&space.process, &piece) } else { Bytes::ZERO };
            }
            run.start = piece.end;
        }
    })?;
    // A sample counts merged pages as in use.
    cells.iter_mut().for_each(|cell| cell.hot_bytes -= cell.shared_bytes);
    Ok(cells)
}

fn merged_in(process: &Process, run: &Addresses) -> Bytes {
    let entries = Pagemap::open(process).and_then(|it| it.entries(run)).unwrap_or_default();
    Pages(entries.iter().filter(|it| it.is_present() && !it.holds_memory()).count() as u64).bytes()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Of 1,000 picks after 8 s, given the second at which each is first used.
    fn quiet(used_at: impl Fn(u64) -> Option<u64>) -> Vec<(u64, usize)> {
        let pick = |address| {
            let used_at = used_at(address).filter(|at| *at <= 8).map(Duration::from_secs);
            Pick { pid: Pid(1), address, idle_share: 0.0, used_at }
        };
        let picks = Picks::new((0..1000).map(pick).collect());
        picks.quiet_stretches(Duration::from_secs(8)).map(|it| (it[0].address, it.len())).collect()
    }

    #[test]
    fn a_stretch_is_quiet_only_if_nothing_is_eating_into_it() {
        assert_eq!(quiet(|pick| (pick < 500).then_some(1 + pick % 20)), [(488, 508)]);
        assert_eq!(quiet(|pick| (pick < 500).then_some(pick / 20)), []);
        assert_eq!(quiet(|pick| (pick % 10 == 0).then_some(1)), []);
    }

    #[test]
    fn what_a_sweep_passed_just_before_the_window_is_not_quiet() {
        let upwards = |pick: u64| Some(pick.checked_sub(100)? / 20);
        assert_eq!(quiet(upwards), []);
        assert_eq!(quiet(|pick| upwards(999 - pick)), []);
        assert_eq!(quiet(|pick| upwards(pick).filter(|at| *at <= 4)), [(4, 92), (204, 792)]);
    }
}
