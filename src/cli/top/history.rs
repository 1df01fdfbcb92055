//! The recent past of each figure, as sparklines.

use std::collections::{HashMap, VecDeque};

use crate::daemon::status::Status;

/// More than a sparkline shows on the widest terminal.
const KEPT: usize = 120;
const LEVELS: [char; 8] = ['▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'];

#[derive(Default)]
pub struct Series(VecDeque<f64>);

impl Series {
    fn push(&mut self, value: f64) {
        if self.0.len() == KEPT {
            self.0.pop_front();
        }
        self.0.push_back(value);
    }

    /// From zero to `top`, or to the peak if that is higher. The newest is on the right.
    pub fn sparkline(&self, top: f64, width: usize) -> String {
        let shown = self.0.iter().skip(self.0.len().saturating_sub(width));
        let top = shown.clone().fold(top.max(1.0), |top, value| top.max(*value));
        let level = |value: &f64| LEVELS[((value / top * 7.0).round() as usize).min(7)];
        format!("{:>width$}", shown.map(level).collect::<String>())
    }
}

#[derive(Default)]
pub struct TargetHistory {
    pub resident: Series,
    pub hot: Series,
    pub saved: Series,
    pub refaults: Series,
}

#[derive(Default)]
pub struct History {
    pub free: Series,
    pub saved: Series,
    pub targets: HashMap<String, TargetHistory>,
}

impl History {
    /// A target that has gone is forgotten.
    pub fn add(&mut self, status: &Status) {
        self.free.push(status.host.free_bytes.0 as f64);
        self.saved.push(status.host.saved_bytes.0 as f64);
        let mut before = std::mem::take(&mut self.targets);
        for it in &status.targets {
            let mut past = before.remove(&it.target).unwrap_or_default();
            past.resident.push(it.memory.resident_bytes.0 as f64);
            past.hot.push(it.memory.hot_bytes.0 as f64);
            past.saved.push(it.saved_bytes.0 as f64);
            past.refaults.push(it.refaults_per_minute.unwrap_or(0.0));
            self.targets.insert(it.target.clone(), past);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sparkline_shows_the_newest_values_against_the_top() {
        let series = Series([9.0, 0.0, 3.0, 7.0].into());
        assert_eq!(series.sparkline(7.0, 3), "▁▄█");
        assert_eq!(series.sparkline(63.0, 6), "  ▂▁▁▂");
    }
}
