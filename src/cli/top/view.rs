//! What `top` knows and what the user has chosen, and the keys that change that.

use std::time::Duration;

use anyhow::Result;
use crossterm::event::{KeyCode, KeyEvent, KeyModifiers};

use super::series::Recent;
use crate::cli::status::text::state;
use crate::daemon::status::{Status, TargetStatus};

pub struct Sort {
    pub name: &'static str,
    /// The title of its column.
    pub column: &'static str,
    /// Largest first, and then by name.
    key: fn(&TargetStatus) -> u64,
}

static SORTS: [Sort; 7] = [
    Sort { name: "name", column: "TARGET", key: |_| 0 },
    Sort { name: "saved", column: "SAVED", key: |it| it.saved_bytes.0 },
    Sort { name: "hot", column: "HOT", key: |it| it.memory.hot_bytes.0 },
    Sort { name: "cold", column: "COLD", key: |it| it.memory.cold_bytes.0 },
    Sort {
        name: "refaults",
        column: "REFAULTS/MIN",
        key: |it| it.refaults_per_minute.unwrap_or(0.0) as u64,
    },
    Sort { name: "wakes", column: "WAKES", key: |it| it.wakes },
    Sort { name: "size", column: "SIZE", key: |it| it.memory.size_bytes.0 },
];

#[derive(Clone, Copy, PartialEq)]
pub enum Mode {
    List,
    /// Letters go to the filter.
    Typing,
    /// The chosen target has the table's room too.
    OneTarget,
}

pub struct View {
    pub status: Status,
    /// There is no daemon, and `top` measures for itself.
    pub own: bool,
    pub interval: Duration,
    /// Why the status could not be renewed.
    pub trouble: Option<String>,
    pub recent: Recent,
    pub mode: Mode,
    pub filter: String,
    pub is_reversed: bool,
    sort: usize,
    /// The targets that pass the filter, in order, as indices into the status.
    rows: Vec<usize>,
    /// An index into `rows`.
    pub row: usize,
}

impl View {
    pub fn new(status: Status, own: bool, interval: Duration) -> Self {
        let mut view = Self {
            status,
            own,
            interval,
            trouble: None,
            recent: Recent::default(),
            mode: Mode::List,
            filter: String::new(),
            is_reversed: false,
            sort: 0,
            rows: Vec::new(),
            row: 0,
        };
        view.recent.add(&view.status);
        view.rearrange(|_| {});
        view
    }

    pub fn update(&mut self, status: Result<Status>) {
        self.trouble = status.as_ref().err().map(|e| e.to_string().replace('\n', ". "));
        if let Ok(status) = status {
            self.recent.add(&status);
            self.rearrange(|view| view.status = status);
        }
    }

    pub fn rows(&self) -> impl ExactSizeIterator<Item = &TargetStatus> + Clone {
        self.rows.iter().map(|index| &self.status.targets[*index])
    }

    pub fn chosen(&self) -> Option<&TargetStatus> {
        self.rows().nth(self.row)
    }

    pub fn sort(&self) -> &'static Sort {
        &SORTS[self.sort]
    }

    /// Returns false to quit.
    pub fn press(&mut self, key: KeyEvent) -> bool {
        let with_control = key.modifiers.contains(KeyModifiers::CONTROL);
        match (self.mode, key.code) {
            (_, KeyCode::Char('c')) if with_control => return false,
            (Mode::Typing, KeyCode::Char('u')) if with_control => {
                self.rearrange(|it| it.filter.clear())
            }
            (Mode::Typing, KeyCode::Char(_)) if with_control => {}
            (Mode::Typing, KeyCode::Char(c)) => self.rearrange(|it| it.filter.push(c)),
            (Mode::Typing, KeyCode::Backspace) => self.rearrange(|it| _ = it.filter.pop()),
            (Mode::Typing, KeyCode::Enter) | (Mode::OneTarget, KeyCode::Enter | KeyCode::Esc) => {
                self.mode = Mode::List
            }
            (mode, KeyCode::Esc) if mode == Mode::Typing || !self.filter.is_empty() => {
                self.mode = Mode::List;
                self.rearrange(|it| it.filter.clear());
            }
            (_, KeyCode::Char('q' | 'Q') | KeyCode::Esc) => return false,
            (_, KeyCode::Enter) if !self.rows.is_empty() => self.mode = Mode::OneTarget,
            (_, KeyCode::Char('/')) => self.mode = Mode::Typing,
            (_, KeyCode::Char('s')) => self.rearrange(|it| it.sort = (it.sort + 1) % SORTS.len()),
            (_, KeyCode::Char('r')) => self.rearrange(|it| it.is_reversed ^= true),
            (_, KeyCode::Up | KeyCode::Char('k')) => self.step(-1),
            (_, KeyCode::Down | KeyCode::Char('j')) => self.step(1),
            (_, KeyCode::PageUp) => self.step(-10),
            (_, KeyCode::PageDown) => self.step(10),
            (_, KeyCode::Home) => self.step(isize::MIN),
            (_, KeyCode::End) => self.step(isize::MAX),
            _ => {}
        }
        true
    }

    fn step(&mut self, rows: isize) {
        self.row = self.row.saturating_add_signed(rows).min(self.rows.len().saturating_sub(1));
    }

    /// The choice follows its target through `change`.
    fn rearrange(&mut self, change: impl FnOnce(&mut Self)) {
        let chosen = self.chosen().map(|it| it.target.clone());
        change(self);
        let (targets, key, filter) =
            (&self.status.targets, self.sort().key, self.filter.to_lowercase());
        let passes = |it: &TargetStatus| {
            it.target.to_lowercase().contains(&filter) || state(it).starts_with(&filter)
        };
        self.rows = (0..targets.len()).filter(|index| passes(&targets[*index])).collect();
        self.rows.sort_by_key(|index| (u64::MAX - key(&targets[*index]), &targets[*index].target));
        if self.is_reversed {
            self.rows.reverse();
        }
        let moved_to = self.rows().position(|it| Some(&it.target) == chosen.as_ref());
        // Another target must not take its place unnoticed.
        if moved_to.is_none() && self.mode == Mode::OneTarget {
            self.mode = Mode::List;
        }
        self.row = moved_to.unwrap_or(self.row);
        self.step(0);
    }
}
