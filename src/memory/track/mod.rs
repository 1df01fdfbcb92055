//! Trackers: each finds how much of a target was last used how long ago, and evicts the oldest.

mod choose;
pub mod mglru;
mod probe;
mod referenced;
mod sample;

use std::fmt;
use std::time::Duration;

use anyhow::Result;
use serde::{Deserialize, Serialize};

pub use choose::choose;

use super::ages::PageAges;
use super::heat::Picks;
use super::huge::HugePages;
use super::reading::Reading;
use crate::units::Bytes;

pub const SHORTEST_WINDOW: Duration = Duration::from_millis(100);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum TrackerKind {
    /// Have the kernel sort pages into generations by last use; needs Linux 6.12 for guests
    Mglru,
    /// Page out a small random sample, and count what comes back
    Sample,
    /// Page memory out to learn each page's age; needs no cgroup
    Probe,
    /// Read the accessed bits of a plain process; blind to guests
    Referenced,
}

impl fmt::Display for TrackerKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

/// What a tracker is wanted for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Plan {
    /// Memory that is idle for this long is cold.
    pub window: Duration,
    /// Whether memory will be reclaimed, and not only measured.
    pub evicts: bool,
    /// Window follows window, so each must cost the guest little.
    pub continuous: bool,
    /// The tracker that the user asked for; otherwise the best that works.
    pub tracker: Option<TrackerKind>,
}

pub struct Progress {
    /// What is known so far. Until the window has ended, no band is as old as the window.
    pub reading: Option<Reading>,
    /// When to call `advance` again; `None` once the window has ended.
    pub again_in: Option<Duration>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Eviction {
    /// The kernel was asked. Only the target's counters tell how much went.
    Tried,
    /// The tracker cannot yet tell which pages are that old.
    NotFor(Duration),
    /// The tracker has nothing left to try in this window.
    Nothing,
}

/// Never sleeps through a window, so that its caller can reclaim meanwhile. Dropping it puts
/// back whatever watching has disturbed.
pub trait Tracker: Send {
    fn kind(&self) -> TrackerKind;

    /// Starts a window, and gives the time until `advance` is first due.
    fn begin(&mut self) -> Result<Duration>;

    fn advance(&mut self) -> Result<Progress>;

    /// Evicts about `bytes`, a small step, of what has been idle for `older_than`.
    fn evict(&mut self, bytes: Bytes, older_than: Duration) -> Result<Eviction>;

    /// The faults that watching has caused since the last call. They do not count as refaults.
    /// Without `exactly` it may leave out the latest, to save looking.
    fn own_faults(&mut self, _exactly: bool) -> u64 {
        0
    }

    /// Ends the window early if need be, and puts back what it disturbed.
    fn rest(&mut self) {}

    /// Nothing will be evicted in this window, so nothing need be prepared for that.
    fn expect_no_eviction(&mut self) {}

    /// Huge pages are to be split. True if the tracker will see to that in the next window, and
    /// split just those that are mostly cold; false if it cannot tell which those are.
    fn expect_split(&mut self) -> bool {
        false
    }

    /// Where this window found memory in use, if the tracker knows places.
    fn picks(&self) -> Option<Picks> {
        None
    }

    fn page_ages(&self) -> Vec<PageAges> {
        Vec::new()
    }

    /// Huge pages that watching split and that were evicted before they were healed.
    fn take_split(&mut self) -> HugePages {
        HugePages::default()
    }
}
