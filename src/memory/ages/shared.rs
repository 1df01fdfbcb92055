//! Page ages for other threads to read, while the tracker goes on merging into them.

use std::ops::RangeInclusive;
use std::sync::Arc;

use super::{State, Table};
use crate::linux::maps::Addresses;
use crate::units::page_size;

/// The ages of one mapping's pages.
#[derive(Clone, Debug)]
pub struct PageAges {
    /// The address of the table's page 0.
    pub origin: u64,
    pub table: Arc<Table>,
}

impl PageAges {
    fn address(&self, page: u64) -> u64 {
        self.origin + page * page_size().0
    }

    fn all(&self) -> Addresses {
        self.origin..self.address(self.table.all().end)
    }

    pub fn covers(&self, addresses: &Addresses) -> bool {
        self.origin <= addresses.start && addresses.end <= self.all().end
    }

    /// In ascending order.
    pub fn runs(
        &self,
        within: &Addresses,
        states: RangeInclusive<State>,
    ) -> impl Iterator<Item = Addresses> + use<'_> {
        let page = |address: u64| address.saturating_sub(self.origin) / page_size().0;
        let runs = self.table.ranges(page(within.start)..page(within.end), states);
        runs.map(|run| self.address(run.start)..self.address(run.end))
    }
}

/// The pages in swap, the most recently used first, with an empty run after each age. The oldest
/// are left out: they go last anyway.
pub fn recently_used(regions: &[PageAges]) -> impl Iterator<Item = Addresses> {
    (1..State::OLDEST).map(State::idle).flat_map(move |age| {
        let runs = regions.iter().flat_map(move |region| region.runs(&region.all(), age..=age));
        runs.chain(std::iter::once(0..0))
    })
}
