//! Evictors: each takes a small step's worth of a target's cold memory, and measures nothing.

mod address;
pub mod affinity;
mod balloon;
mod idle;
mod lru;
mod overflow;
mod prime;
mod reclaimer;
mod swap_cache;

use std::cell::RefCell;
use std::rc::Rc;
use std::time::Duration;

use anyhow::Result;

pub use self::address::ByAddress;
pub use self::balloon::OpenPulse;
pub use self::idle::IdlePages;
pub use self::lru::Lru;
pub use self::overflow::OverflowSet;
use self::reclaimer::Reclaimer;
pub use self::swap_cache::SwapCache;
use super::heat::Picks;
use super::model::Step;
use super::survey::Block;
use super::track::mglru::lists::Lists;
use crate::linux::advise::{Advice, advise};
use crate::linux::maps::{Addresses, pieces};
use crate::units::Bytes;

/// A write that makes the kernel reclaim is interrupted after this long.
const WRITE_TIMEOUT: Duration = Duration::from_millis(50);

pub trait Evictor {
    /// After each look. `picks` say where the window has found memory in use, in its `age` so far.
    fn aim(&mut self, _picks: &Picks, _age: Duration) {}

    /// Forgets the last window.
    fn reset(&mut self) {}

    /// Goes on preparing to evict, and evicts no more than about `most` on the way. True once it
    /// is ready.
    fn prime(&mut self, _most: Bytes) -> Result<bool> {
        Ok(true)
    }

    fn evict(&mut self, step: &Step) -> Result<Eviction>;

    /// Ends a window in which it has evicted.
    fn finish(&mut self) -> Result<()> {
        Ok(())
    }
}

pub enum Eviction {
    /// The kernel was asked. Only the target's counters tell how much went.
    Asked,
    /// Chosen pages were paged out, of which up to `hot` may rightly come back at once.
    PagedOut {
        bytes: Bytes,
        hot: Bytes,
    },
    Pretended,
    /// It has nothing left to try until the next look.
    Exhausted,
}

/// Pages out `runs` of a block, so that they wait at the end of the LRU's list once written. A page
/// whose write ends before the rest of its range has been unmapped misses that, so ranges are small.
fn page_out(block: &Block, runs: &[Addresses]) -> Result<()> {
    const AT_ONCE: Bytes = Bytes::kib(64);
    let ranges: Vec<Addresses> = match block.is_huge {
        true => runs.to_vec(),
        false => runs.iter().flat_map(|run| pieces(run, AT_ONCE)).collect(),
    };
    Ok(advise(&block.process, &ranges, Advice::PageOut).map(drop)?)
}

/// Names the MGLRU generations that are old enough, and the kernel takes from those.
pub struct ByGeneration {
    pub lists: Rc<RefCell<Lists>>,
    pub swap_cache: SwapCache,
}

impl Evictor for ByGeneration {
    fn evict(&mut self, step: &Step) -> Result<Eviction> {
        self.lists.borrow_mut().evict(step.bytes, step.older_than, WRITE_TIMEOUT)?;
        Ok(Eviction::Asked)
    }

    /// A page that has been written rejoins the oldest generation. If its own has run empty
    /// meanwhile, that is one which may not be named.
    fn finish(&mut self) -> Result<()> {
        self.swap_cache.drop_all()
    }
}

pub struct DryRun;

impl Evictor for DryRun {
    fn evict(&mut self, _: &Step) -> Result<Eviction> {
        Ok(Eviction::Pretended)
    }
}
