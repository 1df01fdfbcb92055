//! Trackers: each finds how much of a target was last used how long ago, and takes nothing.

mod draw;
mod estimate;
pub mod idle;
pub mod mglru;
pub mod probe;
pub mod referenced;
pub mod sample;
pub mod self_test;

use std::time::Duration;

use anyhow::Result;

use super::ages::PageAges;
use super::heat::Picks;
use super::model::Look;
use super::reading::{Footprint, Reading};

/// A window's [`sample::Sample`] runs beside the tracker, which may rely on it or refine it.
pub trait Tracker {
    /// Begins a window.
    fn open(&mut self, _at_open: Footprint) -> Result<()> {
        Ok(())
    }

    /// Has nothing new to say if it goes by accessed bits and may not harvest them.
    fn look(
        &mut self,
        look: &Look,
        at_open: Footprint,
        sampled: Option<Reading>,
    ) -> Result<Option<Reading>>;

    /// Ends the window.
    fn close(&mut self) {}

    /// Where it has found memory in use, if it knows that without the window's sample.
    fn picks(&self) -> Picks {
        Picks::default()
    }

    /// How long it should rest, for the work that it has done since it was last asked.
    fn take_rest(&mut self) -> Duration {
        Duration::ZERO
    }

    /// Empty unless it knows each page's age.
    fn page_ages(&self) -> Vec<PageAges> {
        Vec::new()
    }
}

/// The `sample` tracker adds nothing to the sample.
pub struct SampleOnly;

impl Tracker for SampleOnly {
    fn look(
        &mut self,
        _: &Look,
        _: Footprint,
        sampled: Option<Reading>,
    ) -> Result<Option<Reading>> {
        Ok(sampled)
    }
}
