//! A target's working set, as `wss` and `status` show it. The field names are a promise.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::reading::{AgeRange, Reading};
use super::track::TrackerKind;
use crate::linux::process::Pid;
use crate::target::Target;
use crate::units::Bytes;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct WorkingSet {
    /// Someone else's text: escape it before it reaches a terminal.
    pub name: String,
    /// A cgroup has none.
    pub pid: Option<Pid>,
    /// `None` until one has been found that works.
    pub tracker: Option<TrackerKind>,
    pub size_bytes: Bytes,
    pub resident_bytes: Bytes,
    pub swapped_bytes: Bytes,
    pub huge_bytes: Bytes,
    pub hot_bytes: Bytes,
    pub cold_bytes: Bytes,
    pub margin_bytes: Bytes,
    pub window_seconds: f64,
    pub ages: Vec<AgeRange>,
}

impl WorkingSet {
    pub fn new(
        target: &Target,
        tracker: Option<TrackerKind>,
        reading: &Reading,
        window: Duration,
    ) -> Self {
        Self {
            name: target.name.text().into(),
            pid: target.pid(),
            tracker,
            size_bytes: reading.footprint.size,
            resident_bytes: reading.footprint.resident,
            swapped_bytes: reading.footprint.swapped,
            huge_bytes: reading.footprint.huge,
            hot_bytes: reading.younger_than(window),
            cold_bytes: reading.older_than(window),
            margin_bytes: reading.margin,
            window_seconds: window.as_secs_f64(),
            ages: reading.age_ranges(),
        }
    }
}
