//! Whether a window has been long enough to tell cold memory from memory that is seldom used.
//!
//! Under skewed access much of the hot set looks idle for a whole window, and the LRU would take it
//! along with the cold. The sample shows that beforehand: its pages keep coming back.

use std::time::Duration;

use crate::units::Bytes;

/// A window is drawn out to no more than this many times its length.
const MOST_WINDOWS: u32 = 16;
/// Of the margin: about five pages of a sample, so that the odd stray one draws nothing out.
const STILL_RETURNING: f64 = 1.0 / 6.0;

pub struct Patience {
    window: Duration,
    /// What could have been taken at each look so far.
    idle_by_age: Vec<(Duration, Bytes)>,
}

impl Patience {
    pub fn new(window: Duration) -> Self {
        Self { window, idle_by_age: Vec::new() }
    }

    pub fn note(&mut self, age: Duration, idle: Bytes) {
        self.idle_by_age.push((age, idle));
    }

    /// Whether there is memory worth waiting for, and some of it came back in the second half of
    /// the time watched.
    pub fn wants_longer(&self, margin: Bytes) -> bool {
        let Some(&(age, idle)) = self.idle_by_age.last() else { return false };
        let halfway = self.idle_by_age.iter().rfind(|(then, _)| *then <= age / 2);
        age < self.window * MOST_WINDOWS
            && idle > margin.scale(2.0)
            && halfway.is_some_and(|(_, then)| *then - idle > margin.scale(STILL_RETURNING))
    }

    /// What will be idle at `end`, if memory goes on coming back as it did since the last look.
    pub fn idle_at(&self, end: Duration) -> Bytes {
        let [.., (then, idle_then), (age, idle)] = self.idle_by_age[..] else { return Bytes::ZERO };
        idle - (idle_then - idle).scale(end.saturating_sub(age).div_duration_f64(age - then))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const WINDOW: Duration = Duration::from_secs(1);

    /// For how many windows a target is watched, given the MiB that stay idle for a time.
    fn windows_watched(idle: impl Fn(f64) -> f64) -> u32 {
        let mut patience = Patience::new(WINDOW);
        let mut look = |windows: f64| {
            patience.note(WINDOW.mul_f64(windows), Bytes::mib(1).scale(idle(windows)));
            patience.wants_longer(Bytes::mib(30))
        };
        look(0.5);
        (1..).find(|windows| !look(f64::from(*windows))).unwrap()
    }

    #[test]
    fn a_window_lasts_until_little_comes_back() {
        assert_eq!(windows_watched(|_| 800.0), 1);
        assert_eq!(windows_watched(|time| 800.0 - time), 1);
        assert_eq!(windows_watched(|time| 800.0 + 200.0 * (-time).exp()), 8);
    }

    #[test]
    fn a_slow_lap_of_all_memory_is_watched_until_nothing_is_idle() {
        assert_eq!(windows_watched(|time| (1000.0 - 250.0 * time).max(0.0)), 4);
    }

    #[test]
    fn patience_has_an_end() {
        assert_eq!(windows_watched(|time| 1000.0 - 20.0 * time), MOST_WINDOWS);
    }
}
