//! Aligned columns for a terminal.

use std::fmt;

use unicode_width::UnicodeWidthStr;

use crate::units::Bytes;

#[derive(Clone, Copy)]
pub enum Align {
    Left,
    Right,
}

pub struct Table {
    aligns: Vec<Align>,
    rows: Vec<Vec<String>>,
}

impl Table {
    pub fn new(columns: &[(&str, Align)]) -> Self {
        Self {
            aligns: columns.iter().map(|(_, align)| *align).collect(),
            rows: vec![columns.iter().map(|(title, _)| title.to_string()).collect()],
        }
    }

    pub fn row(&mut self, cells: impl IntoIterator<Item = String>) {
        self.rows.push(cells.into_iter().collect());
    }
}

impl fmt::Display for Table {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let widest = |column: usize| {
            let cells = self.rows.iter().filter_map(|row| row.get(column));
            cells.map(|cell| cell.width()).max().unwrap_or(0)
        };
        let widths: Vec<usize> = (0..self.aligns.len()).map(widest).collect();
        let render = |row: &Vec<String>| {
            let mut line = String::new();
            for ((cell, width), align) in row.iter().zip(&widths).zip(&self.aligns) {
                let padding = " ".repeat(width - cell.width());
                line += &match align {
                    Align::Left => format!("{cell}{padding}  "),
                    Align::Right => format!("{padding}{cell}  "),
                };
            }
            line.trim_end().to_string()
        };
        f.write_str(&self.rows.iter().map(render).collect::<Vec<_>>().join("\n"))
    }
}

/// `width` cells that stand for `whole`, with each part drawn in its own character.
pub fn bar(parts: &[(Bytes, char)], whole: Bytes, width: usize) -> String {
    let (mut cells, mut so_far) = (Vec::new(), Bytes::ZERO);
    for &(bytes, fill) in parts {
        so_far += bytes;
        cells.resize((so_far.share_of(whole).min(1.0) * width as f64).round() as usize, fill);
    }
    cells.resize(width, ' ');
    cells.into_iter().collect()
}
