//! Readings over time, in a fixed amount of memory however long the watch.

use std::time::Duration;

use serde::Serialize;

use crate::memory::projection::Projection;
use crate::units::Bytes;

/// About as many as a plot can show.
pub const MAX_POINTS: usize = 256;

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
pub struct Point {
    /// Since the watch began.
    pub seconds: f64,
    pub resident_bytes: Bytes,
    pub hot_bytes: Bytes,
    pub would_save_bytes: Bytes,
}

/// Of each stretch of time it keeps the reading with the largest working set, so no peak is lost.
/// The stretches double whenever it is full.
#[derive(Clone, Debug)]
pub struct Series {
    stretch: Duration,
    points: Vec<Point>,
}

impl Series {
    pub fn new(window: Duration) -> Self {
        Self { stretch: window / 2, points: Vec::new() }
    }

    pub fn add(&mut self, now: Duration, projection: &Projection) {
        while self.points.len() >= MAX_POINTS {
            self.stretch *= 2;
            self.merge(0);
        }
        self.points.push(Point {
            seconds: now.as_millis() as f64 / 1000.0,
            resident_bytes: projection.resident,
            hot_bytes: projection.hot,
            would_save_bytes: projection.saving,
        });
        self.merge(self.points.len().saturating_sub(2));
    }

    /// Leaves one point in each stretch, from the point at `first` on.
    fn merge(&mut self, first: usize) {
        let stretch_of = |point: &Point| (point.seconds / self.stretch.as_secs_f64()) as u64;
        let rest = self.points.split_off(first);
        let stretches = rest.chunk_by(|a, b| stretch_of(a) == stretch_of(b));
        self.points.extend(stretches.filter_map(peak));
    }

    pub fn points(&self) -> &[Point] {
        &self.points
    }
}

/// The first with the largest working set.
pub fn peak(points: &[Point]) -> Option<Point> {
    points.iter().rev().max_by_key(|point| point.hot_bytes).copied()
}
