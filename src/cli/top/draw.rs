//! Shares the screen out among the header, the table, the pane and the keys.

use anyhow::Result;
use ratatui::Frame;
use ratatui::layout::Constraint::{Fill, Length};
use ratatui::layout::Layout;
use ratatui::style::Stylize;
use ratatui::text::Line;

use super::recorded::Recorded;
use super::shorten::truncate;
use super::view::{Mode, View};
use super::{header, pane, table};
use crate::text::still_printable;

/// With less room than this for the table, the pane is left out.
const LEAST_TABLE_ROWS: u16 = 4;

/// `recorded` is the chosen target's.
pub fn draw(frame: &mut Frame, view: &View, recorded: Option<&Result<Recorded>>) {
    let [above, keys] = Layout::vertical([Fill(1), Length(1)]).areas(frame.area());
    frame.render_widget(truncate(footer(view), keys.width), keys);
    let room = header::draw(frame, above, view);
    let needed = u16::try_from(view.rows().len() + 2).unwrap_or(u16::MAX);
    let table_rows = match view.mode {
        Mode::OneTarget => 0,
        _ if room.height < pane::LEAST_ROWS + LEAST_TABLE_ROWS => room.height,
        _ => needed.min(room.height - pane::LEAST_ROWS),
    };
    let [list, rest] = Layout::vertical([Length(table_rows), Fill(1)]).areas(room);
    table::draw(frame, list, view);
    if let Some(chosen) = view.chosen() {
        pane::draw(frame, rest, view, chosen, recorded);
    }
}

fn footer(view: &View) -> Line<'static> {
    let (count, filter) = (view.rows().len(), still_printable(&view.filter));
    let place = format!("{} of {count}", count.min(view.row + 1));
    let sort = format!("s sort (by {})", view.sort().name);
    let (filter, keys) = match view.mode {
        Mode::Typing => (format!("/{filter}█  "), "Enter keep  Esc clear".into()),
        Mode::OneTarget => (String::new(), "↑↓ choose  Esc back  q quit".into()),
        Mode::List if filter.is_empty() => {
            (filter, format!("↑↓ Enter open  {sort}  r reverse  / filter  q quit"))
        }
        Mode::List => (format!("/{filter}  "), format!("↑↓ Enter open  {sort}  Esc clear  q quit")),
    };
    Line::from(vec![filter.bold(), format!("{place}  {keys}").dim()])
}
