//! The lines about the daemon and the host.

use ratatui::Frame;
use ratatui::layout::Rect;
use ratatui::style::Stylize;
use unicode_width::UnicodeWidthStr;

use super::shorten::truncate;
use super::view::View;
use crate::cli::status::text;
use crate::text::still_printable;

const SPARKLINE: std::ops::RangeInclusive<u16> = 10..=40;

/// What is wrong with the host or the daemon, a line for each.
fn warnings(view: &View) -> Vec<String> {
    let mut lines = Vec::from_iter(view.trouble.clone());
    lines.extend(view.status.host.overfull.iter().map(text::overfull_line));
    let refused = view.status.daemon.config_error.as_ref().and_then(|error| error.lines().next());
    lines.extend(refused.map(|error| format!("the last reload was refused: {error}")));
    lines
}

/// Takes as many rows as it needs, and gives what is left of `area`.
pub fn draw(frame: &mut Frame, area: Rect, view: &View) -> Rect {
    let title = match view.own {
        true => "No daemon is running: only measuring. `overbook run` reclaims.".into(),
        false => still_printable(&text::daemon_line(&view.status)),
    };
    let [memory, saved] = text::host_lines(&view.status);
    let indent = memory.width().max(saved.width()) as u16 + 2;
    let mut lines = vec![title.bold(), memory.into(), saved.into()];
    lines.extend(warnings(view).iter().map(|line| still_printable(line).red()));
    // The first warning takes the place of a blank line, so that the table stays where it is.
    let height = (lines.len().max(4) as u16).min(area.height);
    for (line, row) in lines.into_iter().zip(area.rows()) {
        frame.render_widget(truncate(line, row.width), row);
    }

    let width = area.width.saturating_sub(indent).min(*SPARKLINE.end());
    let series = [(&view.recent.free, view.status.host.memory_bytes.0), (&view.recent.saved, 0)];
    for ((series, top), row) in series.into_iter().zip(area.rows().skip(1)) {
        if SPARKLINE.contains(&width) {
            frame.render_widget(
                series.sparkline(top, width),
                Rect { x: row.x + indent, width, ..row },
            );
        }
    }
    Rect { y: area.y + height, height: area.height - height, ..area }
}
