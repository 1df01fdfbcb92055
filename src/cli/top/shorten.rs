//! Text that is too long for its place, cut so that it shows.

use ratatui::text::{Line, Span};
use unicode_truncate::UnicodeTruncateStr;
use unicode_width::UnicodeWidthStr;

/// Cuts the middle out, since names often differ only at the end.
pub fn shorten(name: &str, room: usize) -> String {
    if name.width() <= room {
        return name.into();
    }
    let (head, _) = name.unicode_truncate((room - room / 2).saturating_sub(1));
    format!("{head}…{}", name.unicode_truncate_start(room / 2).0)
}

/// Cuts the end off.
pub fn truncate(line: impl Into<Line<'static>>, room: u16) -> Line<'static> {
    let mut line: Line<'static> = line.into();
    if line.width() <= usize::from(room) {
        return line;
    }
    let mut left = usize::from(room.saturating_sub(1));
    for span in std::mem::take(&mut line.spans) {
        let (head, width) = span.content.unicode_truncate(left);
        if head.len() < span.content.len() {
            line.spans.push(Span::styled(format!("{head}…"), span.style));
            break;
        }
        left = left.saturating_sub(width);
        line.spans.push(span);
    }
    line
}
