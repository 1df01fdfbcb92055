//! Where in a target's memory the hot part lies, as far as a sample shows.

use std::io;

use serde::Serialize;

use super::survey::survey;
use crate::linux::maps::{Addresses, span};
use crate::linux::pagemap::PageState;
use crate::linux::process::Pid;
use crate::target::Target;
use crate::units::Bytes;

/// What a sample found at one place.
#[derive(Clone, Copy, Debug)]
pub struct Pick {
    pub pid: Pid,
    pub address: u64,
    /// Of the pages drawn there.
    pub idle_share: f64,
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
}

/// An equal part of a target's memory, its mappings laid end to end.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
pub struct Cell {
    pub offset_bytes: Bytes,
    pub size_bytes: Bytes,
    pub resident_bytes: Bytes,
    pub swapped_bytes: Bytes,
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
            }
            run.start = piece.end;
        }
    })?;
    Ok(cells)
}
