//! One target in full: what is being done to it, the ages of its memory, and its history.

use std::time::Duration;

use anyhow::Result;
use ratatui::Frame;
use ratatui::layout::Constraint::{Fill, Length};
use ratatui::layout::{Layout, Rect};
use ratatui::style::{Color, Stylize};
use ratatui::symbols::Marker;
use ratatui::text::{Line, Text};
use ratatui::widgets::{
    Axis, Bar, BarChart, Block, Borders, Chart, Dataset, GraphType, Paragraph, Wrap,
};

use super::recorded::{Recorded, STEP};
use super::series::{KEPT, Series};
use super::shorten::{shorten, truncate};
use super::view::{Mode, View};
use crate::cli::history::{describe, show_time};
use crate::cli::status::text;
use crate::cli::wss::age_label;
use crate::daemon::history::Figures;
use crate::daemon::status::TargetStatus;
use crate::text::still_printable;
use crate::units::{Bytes, show_duration};

const FACT_ROWS: u16 = 3;
const FIGURE_ROWS: u16 = 10;
pub const LEAST_ROWS: u16 = 1 + FACT_ROWS + FIGURE_ROWS;
const AGE_BANDS: usize = 6;
const LABEL: u16 = 28;
/// With less room than this below the figures, it all goes to the events.
const ROWS_FOR_CHART: u16 = 16;

type Figure = fn(&Figures) -> Option<Bytes>;
const RESIDENT: Figure = |it| Some(it.resident_bytes);
const PEAK_HOT: Figure = |it| it.peak_hot_bytes;
const SAVED: Figure = |it| Some(it.saved_bytes);

pub fn draw(
    frame: &mut Frame,
    area: Rect,
    view: &View,
    it: &TargetStatus,
    recorded: Option<&Result<Recorded>>,
) {
    let block = Block::new().borders(Borders::TOP).title(title(it, area.width));
    let inner = block.inner(area);
    frame.render_widget(block, area);

    // A fix is often longer than a line.
    let wraps = view.mode == Mode::OneTarget && it.fix.is_some();
    let facts = match wraps {
        true => Paragraph::new(facts(it)).wrap(Wrap { trim: true }),
        false => Paragraph::new(truncated(facts(it), inner.width)),
    };
    let fact_rows = if wraps { 2 * FACT_ROWS } else { FACT_ROWS };
    let [top, middle, rest] =
        Layout::vertical([Length(fact_rows), Length(FIGURE_ROWS), Fill(1)]).areas(inner);
    frame.render_widget(facts, top);
    let [left, right] = Layout::horizontal([Fill(1); 2]).spacing(2).areas(middle);
    ages(frame, left, it);
    trends(frame, right, view, it, recorded.and_then(|it| it.as_ref().ok()));

    match recorded {
        Some(Ok(recorded)) => {
            let has_chart = rest.height >= ROWS_FOR_CHART && !recorded.steps.is_empty();
            let chart_rows = if has_chart { rest.height * 3 / 5 } else { 0 };
            let [above, below] = Layout::vertical([Length(chart_rows), Fill(1)]).areas(rest);
            chart(frame, above, recorded, it.memory.size_bytes);
            frame.render_widget(truncated(events(recorded, below.height), below.width), below);
        }
        Some(Err(error)) => {
            frame.render_widget(truncated(error.to_string(), rest.width).dim(), rest)
        }
        None => {}
    }
}

fn truncated(text: impl Into<Text<'static>>, width: u16) -> Text<'static> {
    text.into().into_iter().map(|line| truncate(line, width)).collect()
}

fn title(it: &TargetStatus, width: u16) -> Line<'static> {
    let pid = it.memory.pid.map_or(String::new(), |pid| format!("pid {pid}, "));
    let cpus = it.packing.iter().map(|p| format!(", CPUs {}: {}", text::cpus(it), p.reason));
    let facts = format!("  {pid}tracker {}{} ", text::tracker(it), cpus.collect::<String>());
    let name = shorten(&it.target, usize::from(width) * 3 / 5);
    truncate(Line::from(vec![name.bold(), facts.into()]), width)
}

fn facts(it: &TargetStatus) -> Vec<Line<'static>> {
    let earlier = it.last_action.as_ref().filter(|last| last.reason != it.decision.reason);
    let note = it.fix.as_ref().map(|fix| fix.replace('\n', " ")).or(earlier.map(text::past_step));
    vec![
        still_printable(&text::step(&it.decision)).into(),
        still_printable(&note.unwrap_or_default()).dim().into(),
        format!("wakes: {}", text::wakes(it)).into(),
    ]
}

/// The youngest bands are merged where there are too many.
fn ages(frame: &mut Frame, area: Rect, it: &TargetStatus) {
    let memory = &it.memory;
    let bar = |label: String, bytes: Bytes, colour: Color| {
        Bar::with_label(format!("{label:19} {bytes:>8}"), bytes.0 >> 10)
            .text_value("")
            .style(colour)
    };
    let (youngest, older) = memory.ages.split_at(memory.ages.len().saturating_sub(AGE_BANDS - 1));
    let mut bars = Vec::new();
    for bands in [youngest].into_iter().filter(|bands| !bands.is_empty()).chain(older.chunks(1)) {
        let mut band = bands[0];
        band.to_seconds = bands[bands.len() - 1].to_seconds;
        let colour =
            if band.from_seconds < memory.window_seconds { Color::Red } else { Color::Blue };
        bars.push(bar(age_label(&band), bands.iter().map(|band| band.bytes).sum(), colour));
    }
    if !it.measured {
        bars.push(bar("not measured".into(), memory.resident_bytes, Color::DarkGray));
    }
    bars.push(bar("in swap".into(), memory.swapped_bytes, Color::Green));
    let whole = memory.resident_bytes + memory.swapped_bytes;
    let chart = BarChart::horizontal(bars).bar_gap(0).max((whole.0 >> 10).max(1));
    // The widget does not cut its labels off.
    if area.width >= LABEL {
        frame.render_widget(chart.block(Block::new().title("LAST USED".bold())), area);
    }
}

fn trends(
    frame: &mut Frame,
    area: Rect,
    view: &View,
    it: &TargetStatus,
    recorded: Option<&Recorded>,
) {
    let Some(recent) = view.recent.targets.get(&it.target) else { return };
    let (width, mut rows) = (area.width.saturating_sub(LABEL).min(KEPT), area.rows());
    let mut section = |title: &str, span: Duration, lines: &[(&str, String, &Series, u64)]| {
        let span = format!("LAST {}", show_duration(span));
        let title = format!("{title:>27} {span:>0$}", width.into());
        rows.next().into_iter().for_each(|row| frame.render_widget(title.as_str().bold(), row));
        for ((name, figure, series, top), row) in lines.iter().zip(&mut rows) {
            frame.render_widget(Line::from(format!("{name:12} {figure:>14}")), row);
            let cells = Rect { x: row.x + LABEL, width, ..row };
            frame.render_widget(series.sparkline(*top, width), cells);
        }
    };
    let (size, budget) = (it.memory.size_bytes.0, it.refault_budget_per_minute.unwrap_or(0));
    let now = [
        ("resident", it.in_ram().to_string(), &recent.resident, size),
        ("hot", text::hot(it), &recent.hot, size),
        ("saved", it.saved_bytes.to_string(), &recent.saved, size),
        ("refaults/min", text::refaults(it), &recent.refaults, budget),
    ];
    section("NOW", view.interval * width.into(), &now);
    if let Some(recorded) = recorded.filter(|it| !it.steps.is_empty()) {
        let peaks = |hours, figure| recorded.peaks(hours, width.max(1), figure);
        let [hot, saved] = [PEAK_HOT, SAVED].map(|figure| peaks(recorded.hours, figure));
        // The history is sampled, and can be minutes behind.
        let peak = |series: &Series, recent: &Series| {
            let all = series.0.iter().chain(&recent.0).flatten();
            all.max().map_or("-".into(), |peak| Bytes(*peak).to_string())
        };
        let hour = peaks(1, RESIDENT);
        let line = ("resident", peak(&hour, &recent.resident), &hour, size);
        section("PEAK", Duration::from_secs(3600), &[line]);
        let lines = [
            ("hot", peak(&hot, &recent.hot), &hot, size),
            ("saved", peak(&saved, &recent.saved), &saved, size),
        ];
        section("PEAK", Duration::from_secs(recorded.hours as u64 * 3600), &lines);
    }
}

fn chart(frame: &mut Frame, area: Rect, recorded: &Recorded, size: Bytes) {
    let lines = [
        ("resident", RESIDENT, Color::Blue),
        ("peak hot", PEAK_HOT, Color::Red),
        ("saved", SAVED, Color::Green),
    ];
    let from = recorded.until - recorded.hours * 3600;
    let points = lines.map(|(_, figure, _)| {
        let point = |(time, it): &(i64, Figures)| Some((*time as f64, figure(it)?.0 as f64));
        recorded.steps.iter().filter_map(point).collect::<Vec<_>>()
    });
    let datasets = lines.iter().zip(&points).flat_map(|((.., colour), points)| {
        // No line is drawn across a time without samples. One step may miss its sample by a moment.
        points.chunk_by(|a, b| b.0 - a.0 <= 2.0 * STEP as f64).map(|points| {
            Dataset::default()
                .data(points)
                .graph_type(GraphType::Line)
                .marker(Marker::Braille)
                .style(*colour)
        })
    });
    let top = recorded.steps.iter().map(|(_, it)| it.size_bytes).fold(size, Bytes::max);
    let times =
        [from, from.midpoint(recorded.until), recorded.until].map(|it| show_time(it, "%H:%M"));
    let legend = lines.map(|(name, _, colour)| format!("  ━ {name}").fg(colour));
    let chart = Chart::new(datasets.collect())
        .block(Block::new().title(Line::from_iter(["HISTORY".bold()].into_iter().chain(legend))))
        .x_axis(Axis::default().bounds([from as f64, recorded.until as f64]).labels(times))
        .y_axis(Axis::default().bounds([0.0, top.0 as f64]).labels(["0".into(), top.to_string()]));
    frame.render_widget(chart, area);
}

/// Newest first.
fn events(recorded: &Recorded, rows: u16) -> Text<'static> {
    let events = recorded.events.iter().rev().take(rows.into()).map(|event| {
        Line::from(vec![show_time(event.time, "%H:%M:%S  ").dim(), describe(event).into()])
    });
    [Line::from("EVENTS".bold())].into_iter().filter(|_| rows > 1).chain(events).collect()
}
