//! What `top` shows: the host, a row for each target, and the chosen target in full.

use std::cmp::Reverse;
use std::time::Duration;

use anyhow::Result;
use crossterm::style::{Color, StyledContent, Stylize};
use unicode_width::UnicodeWidthStr;

use super::history::{History, Series};
use super::screen::{Line, pad, shorten};
use crate::cli::status as text;
use crate::cli::table::bar;
use crate::cli::wss::age_label;
use crate::daemon::status::{State, Status, TargetStatus};
use crate::units::{Bytes, show_duration};

const HEAD_ROWS: usize = 5;
const DETAIL_ROWS: usize = 11;
/// With less room than this for targets, the details are left out.
const LEAST_TARGET_ROWS: usize = 3;
const AGE_ROWS: usize = 6;
const SPARKLINE: usize = 10;

type Key = fn(&TargetStatus) -> u64;
/// Largest first, and then by name.
const SORTS: [(&str, Key); 5] = [
    ("name", |_| 0),
    ("saved", |it| it.saved_bytes.0),
    ("hot", |it| it.memory.hot_bytes.0),
    ("cold", |it| it.memory.cold_bytes.0),
    ("refaults", |it| it.refaults_per_minute.unwrap_or(0.0) as u64),
];

struct Column {
    title: &'static str,
    /// It is left out of a terminal that is narrower.
    needs: usize,
    to_the_right: bool,
    cell: fn(&TargetStatus) -> String,
}

const fn figure(title: &'static str, needs: usize, cell: fn(&TargetStatus) -> String) -> Column {
    Column { title, needs, to_the_right: true, cell }
}

const COLUMNS: [Column; 8] = [
    figure("SIZE", 70, |it| it.memory.size_bytes.to_string()),
    figure("HOT", 0, |it| text::measured(it, it.memory.hot_bytes)),
    figure("COLD", 60, |it| text::measured(it, it.memory.cold_bytes)),
    figure("SAVED", 0, |it| it.saved_bytes.to_string()),
    figure("REFAULTS/MIN", 100, text::refaults),
    Column { title: "TRACKER", needs: 116, to_the_right: false, cell: text::tracker },
    Column { title: "CPUS", needs: 116, to_the_right: false, cell: text::cpus },
    Column { title: "STATE", needs: 0, to_the_right: false, cell: state },
];

fn state(it: &TargetStatus) -> String {
    it.state.to_string().replace('_', " ")
}

fn plain(text: impl Into<String>) -> StyledContent<String> {
    text.into().stylize()
}

pub struct View {
    status: Status,
    /// There is no daemon, and `top` measures for itself.
    own: bool,
    interval: Duration,
    /// Why the status could not be renewed.
    trouble: Option<String>,
    history: History,
    sort: usize,
    chosen: usize,
}

impl View {
    pub fn new(status: Status, own: bool, interval: Duration) -> Self {
        let mut history = History::default();
        history.add(&status);
        Self { status, own, interval, trouble: None, history, sort: 0, chosen: 0 }
    }

    pub fn update(&mut self, status: Result<Status>) {
        self.trouble = status.as_ref().err().map(|e| e.to_string().replace('\n', ". "));
        if let Ok(status) = status {
            self.history.add(&status);
            self.arrange(status);
        }
    }

    pub fn step(&mut self, rows: isize) {
        let last = self.status.targets.len().saturating_sub(1);
        self.chosen = self.chosen.saturating_add_signed(rows).min(last);
    }

    pub fn sort_by_next(&mut self) {
        self.sort = (self.sort + 1) % SORTS.len();
        self.arrange(self.status.clone());
    }

    /// The choice follows its target.
    fn arrange(&mut self, mut status: Status) {
        let key = SORTS[self.sort].1;
        status.targets.sort_by_cached_key(|it| (Reverse(key(it)), it.target.clone()));
        let chosen = self.status.targets.get(self.chosen).map(|it| &it.target);
        let moved_to = status.targets.iter().position(|it| Some(&it.target) == chosen);
        (self.chosen, self.status) = (moved_to.unwrap_or(self.chosen), status);
        self.step(0);
    }

    pub fn lines(&self, width: usize, height: usize) -> Vec<Line> {
        let room = height.saturating_sub(HEAD_ROWS + 1);
        let chosen = self.status.targets.get(self.chosen);
        let chosen = chosen.filter(|_| room >= DETAIL_ROWS + LEAST_TARGET_ROWS);
        let rows = if chosen.is_some() { room - DETAIL_ROWS } else { room };
        let mut lines = self.head(width);
        lines.extend(self.table(width, rows));
        lines.extend(chosen.into_iter().flat_map(|it| self.details(it, width)));
        lines.resize(height.saturating_sub(1), Line::new());
        lines.push(self.footer());
        lines
    }

    fn head(&self, width: usize) -> Vec<Line> {
        let title = match self.own {
            true => "No daemon is running: only measuring. `overbook run` reclaims.".into(),
            false => text::daemon_line(&self.status),
        };
        let [memory, saved] = text::host_lines(&self.status);
        let column = memory.width().max(saved.width()) + 2;
        let drawn = |line: String, series: &Series, top: f64| match width.saturating_sub(column) {
            room if room < SPARKLINE => vec![plain(line)],
            room => {
                vec![plain(pad(&line, column, false)), series.sparkline(top, room.min(40)).cyan()]
            }
        };
        let refused =
            self.status.daemon.config_error.as_ref().and_then(|error| error.lines().next());
        let refused = refused.map(|error| format!("the last reload was refused: {error}"));
        vec![
            vec![title.bold()],
            drawn(memory, &self.history.free, self.status.host.memory_bytes.0 as f64),
            drawn(saved, &self.history.saved, 0.0),
            self.trouble.clone().or(refused).map(Stylize::red).into_iter().collect(),
        ]
    }

    fn table(&self, width: usize, rows: usize) -> Vec<Line> {
        let targets = &self.status.targets;
        if targets.is_empty() {
            return vec![vec![plain("No VM has been found yet.")]];
        }
        let columns: Vec<(&Column, usize)> = (COLUMNS.iter())
            .filter(|column| width >= column.needs)
            .map(|column| {
                let cells = targets.iter().map(|it| (column.cell)(it).width());
                (column, cells.chain([column.title.len(), 8]).max().unwrap_or(0))
            })
            .collect();
        let fixed = columns.iter().map(|(_, room)| room + 2).sum::<usize>() + SPARKLINE + 2;
        let longest = targets.iter().map(|it| it.target.width()).max().unwrap_or(0);
        let names = longest.min(width.saturating_sub(fixed).max(12)).max("TARGET".len());
        let has_reasons = width >= names + fixed + 20;
        let row = |name: &str, cell: &dyn Fn(&Column) -> String, spark: &str, reason: &str| {
            let cells = columns.iter().map(|(it, room)| pad(&cell(it), *room, it.to_the_right));
            let name = pad(&shorten(name, names), names, false);
            let ends =
                [spark, reason].map(String::from).into_iter().take(1 + usize::from(has_reasons));
            pad(
                &[name].into_iter().chain(cells).chain(ends).collect::<Vec<_>>().join("  "),
                width,
                false,
            )
        };

        let titles = row("TARGET", &|it| it.title.into(), &pad("RESIDENT", SPARKLINE, true), "WHY");
        let mut lines = vec![vec![titles.bold().underlined()]];
        let first = self.chosen.saturating_sub(rows / 2).min(targets.len().saturating_sub(rows));
        for (index, it) in targets.iter().enumerate().skip(first).take(rows) {
            let past = self.history.targets.get(&it.target);
            let spark =
                past.map(|past| past.resident.sparkline(it.memory.size_bytes.0 as f64, SPARKLINE));
            let drawn =
                row(&it.target, &|c| (c.cell)(it), &spark.unwrap_or_default(), &it.decision.reason);
            let drawn = match it.state {
                State::Reclaiming => drawn.green(),
                State::BackingOff => drawn.yellow(),
                State::Blocked => drawn.red(),
                state if !state.may_page_out() => drawn.dim(),
                _ => plain(drawn),
            };
            lines.push(vec![if index == self.chosen { drawn.reverse() } else { drawn }]);
        }
        lines
    }

    fn details(&self, it: &TargetStatus, width: usize) -> Vec<Line> {
        let pid = it.memory.pid.map_or(String::new(), |pid| format!("pid {pid}, "));
        let facts = format!("  {pid}tracker {}", text::tracker(it));
        let cpus = it.packing.iter().map(|p| format!(", CPUs {}: {}", text::cpus(it), p.reason));
        let earlier = it.last_action.as_ref().filter(|last| last.reason != it.decision.reason);
        let note =
            it.fix.as_ref().map(|fix| fix.replace('\n', " ")).or(earlier.map(text::past_step));
        let mut lines = vec![
            Line::new(),
            vec![it.target.clone().bold(), plain(facts + &cpus.collect::<String>())],
            vec![plain(text::step(&it.decision))],
            vec![note.unwrap_or_default().dim()],
        ];
        let half = width / 2;
        let (ages, trends) = (ages(it, half.saturating_sub(2)), self.trends(it, width - half));
        for row in 0..=AGE_ROWS {
            let mut line = ages.get(row).cloned().unwrap_or_default();
            let used: usize = line.iter().map(|span| span.content().width()).sum();
            line.push(plain(" ".repeat(half.saturating_sub(used))));
            line.extend(trends.get(row).cloned().unwrap_or_default());
            lines.push(line);
        }
        lines
    }

    fn trends(&self, it: &TargetStatus, width: usize) -> Vec<Line> {
        let Some(past) = self.history.targets.get(&it.target) else { return Vec::new() };
        let (size, budget) = (it.memory.size_bytes.0, it.refault_budget_per_minute.unwrap_or(0));
        let room = width.saturating_sub(26).min(60);
        let trend = |(name, now, series, top): (&str, String, &Series, u64)| {
            vec![plain(format!("{name:12} {now:>12} ")), series.sparkline(top as f64, room).cyan()]
        };
        let trends = [
            ("resident", it.memory.resident_bytes.to_string(), &past.resident, size),
            ("hot", text::measured(it, it.memory.hot_bytes), &past.hot, size),
            ("saved", it.saved_bytes.to_string(), &past.saved, size),
            ("refaults/min", text::refaults(it), &past.refaults, budget),
        ];
        let span = format!("LAST {}", show_duration(self.interval * room as u32));
        let title = vec![format!("{:>25} {span:>room$}", "NOW").bold()];
        [title].into_iter().chain(trends.map(trend)).collect()
    }

    fn footer(&self) -> Line {
        let count = self.status.targets.len();
        let (at, sort) = (count.min(self.chosen + 1), SORTS[self.sort].0);
        vec![format!("{at} of {count}   ↑↓ choose   s sort (by {sort})   q quit").dim()]
    }
}

/// The age histogram, with the youngest bands merged where there are too many.
fn ages(it: &TargetStatus, width: usize) -> Vec<Line> {
    let memory = &it.memory;
    let whole = memory.resident_bytes + memory.swapped_bytes;
    let draw = |label: String, bytes: Bytes, colour| {
        let drawn = bar(&[(bytes, '█')], whole, width.saturating_sub(28));
        vec![plain(format!("{label:18} {bytes:>8} ")), drawn.with(colour)]
    };
    let mut lines = vec![vec![String::from("LAST USED").bold()]];
    let (youngest, older) = memory.ages.split_at(memory.ages.len().saturating_sub(AGE_ROWS - 2));
    for bands in [youngest].into_iter().filter(|bands| !bands.is_empty()).chain(older.chunks(1)) {
        let mut band = bands[0];
        band.to_seconds = bands[bands.len() - 1].to_seconds;
        let colour =
            if band.from_seconds < memory.window_seconds { Color::Red } else { Color::Blue };
        lines.push(draw(age_label(&band), bands.iter().map(|band| band.bytes).sum(), colour));
    }
    if !it.measured {
        lines.push(vec![String::from("not measured").dim()]);
    }
    lines.push(draw("in swap".into(), memory.swapped_bytes, Color::Green));
    lines
}
