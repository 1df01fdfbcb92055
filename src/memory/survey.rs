//! One pass over a target's page tables.

use std::io;

use super::reading::Footprint;
use crate::linux::maps::{self, Addresses, Backing, span};
use crate::linux::pagemap::{PageState, Pagemap};
use crate::linux::process::Exited;
use crate::target::{AddressSpace, Target};

/// Visits each run of pages, with its address space, and adds them up.
pub fn survey(
    target: &Target,
    mut visit: impl FnMut(&AddressSpace, Addresses, PageState),
) -> io::Result<Footprint> {
    let mut footprint = Footprint::default();
    for space in &target.memory()? {
        let surveyed = survey_space(space, &mut footprint, &mut visit);
        // A cgroup outlives any one of its processes.
        match (space.process.is_gone(), target.process()) {
            (true, Some(_)) => return Err(Exited.into()),
            (true, None) => {}
            (false, _) => surveyed?,
        }
    }
    Ok(footprint)
}

pub fn footprint(target: &Target) -> io::Result<Footprint> {
    survey(target, |_, _, _| {})
}

fn survey_space(
    space: &AddressSpace,
    footprint: &mut Footprint,
    visit: &mut impl FnMut(&AddressSpace, Addresses, PageState),
) -> io::Result<()> {
    let pagemap = Pagemap::open(&space.process)?;
    let mut shared = Vec::new();
    for mapping in space.mappings.iter().filter(|mapping| mapping.backing != Backing::Hugetlb) {
        footprint.size += span(&mapping.addresses);
        shared.extend((mapping.backing == Backing::Shared).then(|| mapping.clone()));
        pagemap.scan(&mapping.addresses, |run, state| {
            match state {
                PageState::Swapped => footprint.swapped += span(&run),
                PageState::Present => footprint.resident += span(&run),
                PageState::Huge => {
                    footprint.resident += span(&run);
                    footprint.huge += span(&run);
                }
            }
            visit(space, run, state);
        })?;
    }
    if !shared.is_empty() {
        footprint.shared = true;
        let [swapped] = maps::smaps_totals(&space.process, ["Swap"], &shared)?;
        footprint.swapped += swapped;
    }
    Ok(())
}
