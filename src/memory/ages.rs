//! Page ages for other threads to read, while the tracker goes on merging into them.

use std::sync::Arc;

use super::generations::{State, Table};
use crate::linux::maps::Addresses;
use crate::units::page_size;

/// The ages of one mapping's pages.
#[derive(Clone, Debug)]
pub struct PageAges {
    /// The address of the table's page 0.
    pub origin: u64,
    pub table: Arc<Table>,
}

/// The pages in swap, the most recently used first. The oldest are left out: they go last anyway.
pub fn recently_used(regions: &[PageAges]) -> impl Iterator<Item = Addresses> {
    let of_age = move |age| {
        regions.iter().flat_map(move |PageAges { origin, table }| {
            let address = move |page: u64| origin + page * page_size().0;
            let runs = table.ranges(table.all(), State::idle(age)..=State::idle(age));
            runs.map(move |run| address(run.start)..address(run.end))
        })
    };
    (1..State::OLDEST).flat_map(of_age)
}
