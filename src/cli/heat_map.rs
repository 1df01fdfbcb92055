//! Draws a heat map of a target's memory, a character to a cell.

use crate::memory::heat::Cell;
use crate::targets::Target;
use crate::units::Bytes;

const COLUMNS: usize = 64;
/// With more, a cell would hold too few sampled pages to tell its shade.
pub const CELLS: u64 = 4 * COLUMNS as u64;

pub fn draw(target: &Target, cells: &[Cell]) -> String {
    let width = cells.first().map_or(Bytes::ZERO, |cell| cell.size_bytes);
    let row = |row: &[Cell]| {
        format!("{:>9} │{}│\n", row[0].offset_bytes, row.iter().map(shade).collect::<String>())
    };
    let rows: String = cells.chunks(COLUMNS).map(row).collect();
    let merged = if rows.contains('=') { "   = merged by KSM" } else { "" };
    format!(
        "{target}, {width} to a cell\n{rows}\
         █ over 2/3 hot   ▓ over 1/3   ▒ some   ░ idle{merged}   · in swap   (blank) never touched"
    )
}

fn shade(cell: &Cell) -> char {
    match cell.hot_bytes.share_of(cell.resident_bytes + cell.swapped_bytes) {
        hot if hot > 2.0 / 3.0 => '█',
        hot if hot > 1.0 / 3.0 => '▓',
        _ if cell.shared_bytes > cell.resident_bytes.scale(0.5) => '=',
        hot if hot > 0.0 => '▒',
        _ if cell.swapped_bytes > cell.resident_bytes => '·',
        _ if cell.resident_bytes > Bytes::ZERO => '░',
        _ => ' ',
    }
}
