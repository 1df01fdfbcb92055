//! Which memory is hot, and the order in which it is visited.
//!
//! RAM is cut into stops: pages, or groups of pages under grouped access. The layout puts all
//! stops in a ring, and the hot set is a window on that ring. Drift slides the window.

use std::ops::Range;
use std::time::Duration;

use super::content::{GROUP, HUGE_PAGE, PAGE};
use super::spec::{Access, GuestSpec, Layout};
use crate::load::shuffle::{Shuffle, Zipf, scramble};
use crate::units::Bytes;

#[derive(Clone, Copy, Debug)]
pub struct HotSet {
    layout: Layout,
    access: Access,
    drift: Option<Duration>,
    seed: u64,
    stop_size: u64,
    huge_pages: u64,
    len: u64,
    /// Where the window started at the time `since`.
    start: u64,
    since: Duration,
}

impl HotSet {
    pub fn new(spec: &GuestSpec) -> Self {
        let stop_size = if spec.access == Access::Grouped { GROUP } else { PAGE };
        Self {
            layout: spec.layout,
            access: spec.access,
            drift: spec.drift,
            seed: scramble(spec.seed),
            stop_size,
            huge_pages: spec.filled().0 / HUGE_PAGE,
            len: spec.hot.of(spec.filled()).0.div_ceil(stop_size),
            start: 0,
            since: Duration::ZERO,
        }
    }

    pub fn size(&self) -> Bytes {
        Bytes(self.len * self.stop_size)
    }

    /// The smaller of the old and new sets is part of the larger.
    pub fn resize(&mut self, size: Bytes, now: Duration) {
        (self.start, self.since) = (self.start_at(now), now);
        self.len = size.0.div_ceil(self.stop_size);
    }

    fn start_at(&self, now: Duration) -> u64 {
        let elapsed = now.saturating_sub(self.since);
        let turns = self.drift.map_or(0.0, |drift| elapsed.div_duration_f64(drift));
        self.start + (turns * self.len as f64) as u64
    }

    /// The offset in RAM of a place on the ring.
    fn offset(&self, place: u64) -> u64 {
        let in_huge_page = HUGE_PAGE / self.stop_size;
        match self.layout {
            Layout::Contiguous => place % (self.huge_pages * in_huge_page) * self.stop_size,
            Layout::Scattered => {
                let (lap, huge_page) = (place / self.huge_pages, place % self.huge_pages);
                let order = Shuffle::new(in_huge_page, self.seed ^ huge_page);
                huge_page * HUGE_PAGE + order.at(lap & (in_huge_page - 1)) * self.stop_size
            }
        }
    }

    /// The offsets of the visits with these serial numbers. The set must not be empty.
    pub fn route(self, visits: Range<u64>, now: Duration) -> impl Iterator<Item = u64> {
        let (order, zipf) = (Shuffle::new(self.len, self.seed), Zipf::new(self.len));
        let start = self.start_at(now);
        let lap_start = start - start % self.len;
        visits.map(move |visit| {
            let rank = match self.access {
                Access::Skewed => zipf.rank(scramble(visit ^ self.seed)),
                Access::Random => scramble(visit ^ self.seed) % self.len,
                Access::Uniform | Access::Grouped => visit % self.len,
            };
            // A rank keeps its stop until the window leaves that stop behind.
            let place = lap_start + order.at(rank);
            self.offset(if place < start { place + self.len } else { place })
        })
    }

    /// The numbers of the hot pages, as ascending ranges.
    pub fn pages(&self, now: Duration) -> Vec<Range<u64>> {
        let start = self.start_at(now);
        let mut firsts: Vec<u64> =
            (start..start + self.len).map(|at| self.offset(at) / PAGE).collect();
        firsts.sort_unstable();
        let pages_in_stop = self.stop_size / PAGE;
        let runs = firsts.chunk_by(|a, b| a + pages_in_stop == *b);
        runs.map(|run| run[0]..run[0] + run.len() as u64 * pages_in_stop).collect()
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;
    use crate::units::Amount;

    fn drifting(layout: Layout) -> HotSet {
        let (memory, drift) = (Bytes::mib(22), Some(Duration::from_secs(10)));
        HotSet::new(&GuestSpec {
            memory,
            hot: Amount::Share(0.2),
            layout,
            drift,
            ..Default::default()
        })
    }

    fn pages(hot: &HotSet, second: u64) -> BTreeSet<u64> {
        hot.pages(Duration::from_secs(second)).into_iter().flatten().collect()
    }

    #[test]
    fn a_cycle_visits_each_hot_page_once() {
        for layout in [Layout::Scattered, Layout::Contiguous] {
            for second in [0, 7, 48, 1000] {
                let hot = drifting(layout);
                let route = hot.route(5..5 + hot.len, Duration::from_secs(second));
                let visited: BTreeSet<u64> = route.map(|offset| offset / PAGE).collect();
                assert_eq!(visited.len() as u64, hot.len);
                assert_eq!(visited, pages(&hot, second));
            }
        }
    }

    #[test]
    fn a_scattered_set_is_in_every_huge_page() {
        let hot = pages(&drifting(Layout::Scattered), 3);
        assert_eq!(hot.iter().map(|page| page / 512).collect::<BTreeSet<_>>().len(), 11);
    }

    #[test]
    fn drift_replaces_the_set_gradually() {
        let hot = drifting(Layout::Scattered);
        let kept = |second| pages(&hot, 0).intersection(&pages(&hot, second)).count() as u64;
        assert_eq!(kept(5), hot.len.div_ceil(2));
        assert_eq!(kept(10), 0);
    }

    #[test]
    fn growing_keeps_what_was_hot() {
        let mut hot = drifting(Layout::Scattered);
        let before = pages(&hot, 4);
        hot.resize(Bytes::mib(12), Duration::from_secs(4));
        assert!(pages(&hot, 4).is_superset(&before));
        assert_eq!(pages(&hot, 4).len(), 12 * 256);
    }
}
