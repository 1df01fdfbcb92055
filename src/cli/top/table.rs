//! A row for each target, with as many columns as the terminal has room for.

use ratatui::Frame;
use ratatui::layout::Constraint::{Fill, Length};
use ratatui::layout::HorizontalAlignment::{self, Left, Right};
use ratatui::layout::Rect;
use ratatui::style::Style;
use ratatui::text::Line;
use ratatui::widgets::{Row, Table, TableState};
use unicode_width::UnicodeWidthStr;

use super::shorten::{shorten, truncate};
use super::view::View;
use crate::cli::status::text;
use crate::daemon::status::{State, TargetStatus};
use crate::text::still_printable;

const GAP: u16 = 2;
const SPARKLINE: u16 = 10;
const LEAST_NAME: u16 = 12;
const LEAST_REASON: u16 = 20;
/// So that a column keeps its width as its figures change.
const LEAST_FIGURE: usize = 8;

type Cell = fn(&TargetStatus) -> String;

/// Each with the least width of a terminal that shows it. The one that is sorted by always shows.
const COLUMNS: [(&str, u16, HorizontalAlignment, Cell); 9] = [
    ("SIZE", 70, Right, |it| it.memory.size_bytes.to_string()),
    ("HOT", 0, Right, text::hot),
    ("COLD", 60, Right, text::cold),
    ("SAVED", 0, Right, |it| it.saved_bytes.to_string()),
    ("REFAULTS/MIN", 100, Right, text::refaults),
    ("WAKES", 132, Right, |it| it.wakes.to_string()),
    ("TRACKER", 116, Left, text::tracker),
    ("CPUS", 116, Left, text::cpus),
    ("STATE", 0, Left, text::state),
];

pub fn draw(frame: &mut Frame, area: Rect, view: &View) {
    if view.rows().len() == 0 {
        let none = match view.status.targets.is_empty() {
            true => "No VM has been found yet.",
            false => "No name or state matches the filter.",
        };
        return frame.render_widget(Line::from(none), area);
    }
    let sorted = view.sort().column;
    let title = |title: &str| match (title == sorted, view.is_reversed != (title == "TARGET")) {
        (false, _) => title.to_string(),
        (true, rises) => format!("{title}{}", if rises { '▲' } else { '▼' }),
    };
    let widest = |cell: &dyn Fn(&TargetStatus) -> usize, least: usize| {
        view.rows().map(cell).fold(least, usize::max).min(area.width.into()) as u16
    };
    let columns =
        COLUMNS.iter().filter(|(name, needs, ..)| area.width >= *needs || *name == sorted);
    let columns: Vec<_> = columns
        .map(|(name, _, align, cell)| {
            (
                title(name),
                widest(&|it| cell(it).width(), LEAST_FIGURE.max(title(name).width())),
                *align,
                cell,
            )
        })
        .collect();
    let figures = columns.iter().fold(0u16, |sum, (_, width, ..)| sum.saturating_add(width + GAP));
    let room = area.width.saturating_sub(figures);
    let names = widest(&|it| it.target.width(), title("TARGET").width());
    let names = names.min(room.saturating_sub(SPARKLINE + GAP).max(LEAST_NAME));
    let spare = room.saturating_sub(names);
    let extras = [("RESIDENT", SPARKLINE + GAP), ("WHY", SPARKLINE + LEAST_REASON + 2 * GAP)];
    let extras = extras.iter().filter(|(_, needs)| spare >= *needs).map(|(title, _)| *title);

    let widths = [names].into_iter().chain(columns.iter().map(|(_, width, ..)| *width)).map(Length);
    let widths =
        widths.chain([Length(SPARKLINE), Fill(1)].into_iter().take(extras.clone().count()));
    let titles =
        columns.iter().map(|(title, _, align, _)| Line::from(title.clone()).alignment(*align));
    let titles =
        [title("TARGET").into()].into_iter().chain(titles).chain(extras.clone().map(Line::from));
    let row = |it: &TargetStatus| {
        let figures =
            columns.iter().map(|(.., align, cell)| Line::from(cell(it)).alignment(*align));
        let why = still_printable(&it.decision.reason);
        let ends = [Line::default(), truncate(why, spare.saturating_sub(SPARKLINE + 2 * GAP))];
        let cells =
            [shorten(&it.target, names.into()).into()].into_iter().chain(figures).chain(ends);
        Row::new(cells).style(style(it.state))
    };

    // The choice stays in the middle, and only the rows in sight are made.
    let height = usize::from(area.height.saturating_sub(1));
    let first = view.row.saturating_sub(height / 2).min(view.rows().len().saturating_sub(height));
    let shown = view.rows().skip(first).take(height);
    let table = Table::new(shown.clone().map(row), widths)
        .header(Row::new(titles).style(Style::new().bold().underlined()))
        .column_spacing(GAP)
        .row_highlight_style(Style::new().reversed());
    let mut chosen = TableState::new().with_selected(view.row.saturating_sub(first));
    frame.render_stateful_widget(table, area, &mut chosen);

    for (it, row) in shown.zip(area.rows().skip(1)).filter(|_| spare >= SPARKLINE + GAP) {
        if let Some(recent) = view.recent.targets.get(&it.target) {
            let sparkline = recent.resident.sparkline(it.memory.size_bytes.0, SPARKLINE);
            let cell = Rect { x: row.x + names + figures + GAP, width: SPARKLINE, ..row };
            frame.render_widget(sparkline.style(Style::new().cyan().not_reversed()), cell);
        }
    }
}

fn style(state: State) -> Style {
    match state {
        State::Reclaiming => Style::new().green(),
        State::Waking => Style::new().cyan(),
        State::BackingOff => Style::new().yellow(),
        State::Blocked | State::Overflowing => Style::new().red(),
        state if !state.may_page_out() => Style::new().dim(),
        _ => Style::new(),
    }
}
