//! The figures of each update since `top` began, for sparklines.

use std::collections::{HashMap, VecDeque};

use ratatui::style::Color;
use ratatui::symbols::bar;
use ratatui::widgets::{RenderDirection, Sparkline};

use crate::daemon::status::Status;

/// No sparkline is wider.
pub const KEPT: u16 = 120;

/// Newest first. `None` is not known.
#[derive(Default)]
pub struct Series(pub VecDeque<Option<u64>>);

impl Series {
    fn push(&mut self, value: impl Into<Option<u64>>) {
        self.0.truncate(usize::from(KEPT) - 1);
        self.0.push_front(value.into());
    }

    /// From zero to `top`, or to the peak if that is higher. The newest is on the right.
    pub fn sparkline(&self, top: u64, width: u16) -> Sparkline<'static> {
        let shown = self.0.iter().copied().take(width.into());
        Sparkline::default()
            .max(shown.clone().flatten().fold(top.max(1), u64::max))
            .data(shown)
            .direction(RenderDirection::RightToLeft)
            // So that zero differs from not known.
            .bar_set(bar::Set { empty: bar::ONE_EIGHTH, ..bar::NINE_LEVELS })
            .style(Color::Cyan)
    }
}

#[derive(Default)]
pub struct TargetSeries {
    pub resident: Series,
    pub hot: Series,
    pub saved: Series,
    pub refaults: Series,
}

#[derive(Default)]
pub struct Recent {
    pub free: Series,
    pub saved: Series,
    pub targets: HashMap<String, TargetSeries>,
}

impl Recent {
    /// A target that has gone is forgotten.
    pub fn add(&mut self, status: &Status) {
        self.free.push(status.host.free_bytes.0);
        self.saved.push(status.host.saved_bytes.0);
        let mut before = std::mem::take(&mut self.targets);
        for it in &status.targets {
            let mut past = before.remove(&it.target).unwrap_or_default();
            past.resident.push(it.in_ram().0);
            past.hot.push(it.measured.then_some(it.memory.hot_bytes.0));
            past.saved.push(it.saved_bytes.0);
            past.refaults.push(it.refaults_per_minute.map(|rate| rate as u64));
            self.targets.insert(it.target.clone(), past);
        }
    }
}
