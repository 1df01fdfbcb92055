//! The whole terminal, drawn line by line and given back as it was.

use std::io::{self, Write};

use crossterm::cursor::{Hide, MoveTo, Show};
use crossterm::style::{Print, StyledContent};
use crossterm::terminal::{self, Clear, ClearType, EnterAlternateScreen, LeaveAlternateScreen};
use crossterm::{execute, queue};
use unicode_width::{UnicodeWidthChar, UnicodeWidthStr};

use crate::cli::output;

pub type Line = Vec<StyledContent<String>>;

pub struct Screen {
    /// With the size that it was drawn at.
    shown: ((u16, u16), Vec<Line>),
}

impl Screen {
    pub fn take() -> io::Result<Self> {
        terminal::enable_raw_mode()?;
        let screen = Self { shown: Default::default() };
        output::mute_logging(true);
        execute!(io::stdout(), EnterAlternateScreen, Hide)?;
        Ok(screen)
    }

    /// Sends only the lines that have changed. Whatever does not fit is cut off.
    pub fn draw(&mut self, lines: impl FnOnce(usize, usize) -> Vec<Line>) -> io::Result<()> {
        let size = terminal::size()?;
        let mut lines = lines(size.0.into(), size.1.into());
        lines.resize(size.1.into(), Line::new());
        let mut codes = Vec::new();
        for (row, line) in (0..).zip(&lines) {
            if self.shown.0 == size && self.shown.1.get(usize::from(row)) == Some(line) {
                continue;
            }
            queue!(codes, MoveTo(0, row), Clear(ClearType::CurrentLine))?;
            let mut room = usize::from(size.0);
            for span in line {
                let text = clip(span.content(), room);
                room = room.saturating_sub(text.width());
                queue!(codes, Print(span.style().apply(text)))?;
            }
        }
        self.shown = (size, lines);
        let mut stdout = io::stdout();
        stdout.write_all(&codes).and_then(|()| stdout.flush())
    }
}

impl Drop for Screen {
    fn drop(&mut self) {
        let _ = execute!(io::stdout(), Show, LeaveAlternateScreen);
        let _ = terminal::disable_raw_mode();
        output::mute_logging(false);
    }
}

fn fitting(chars: impl Iterator<Item = char>, room: usize) -> impl Iterator<Item = char> {
    chars.scan(room, |room, c| {
        *room = room.checked_sub(c.width().unwrap_or(0))?;
        Some(c)
    })
}

fn clip(text: &str, room: usize) -> String {
    match room {
        _ if text.width() <= room => text.into(),
        0 => String::new(),
        _ => fitting(text.chars(), room - 1).chain(['…']).collect(),
    }
}

/// Cuts the middle out, since names often differ only at the end.
pub fn shorten(name: &str, room: usize) -> String {
    if name.width() <= room {
        return name.into();
    }
    let tail: Vec<char> = fitting(name.chars().rev(), room / 2).collect();
    clip(name, room - room / 2).chars().chain(tail.into_iter().rev()).collect()
}

pub fn pad(text: &str, room: usize, to_the_right: bool) -> String {
    let padding = " ".repeat(room.saturating_sub(text.width()));
    if to_the_right { padding + text } else { format!("{text}{padding}") }
}
