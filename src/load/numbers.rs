//! The input of the Spark job, and its answer.
//!
//! Random signed 64-bit integers, ten to a line, between commas. The job sorts them as text and
//! keeps the first ten.

use std::io::{self, Write};

use serde::Serialize;

use super::shuffle::scramble;
use crate::units::Bytes;

const PER_LINE: u64 = 10;
const KEPT: usize = 10;
/// Small enough to stay in the cache on its way to the kernel.
const WRITE_AT: usize = 128 << 10;

#[derive(Clone, Copy, Debug)]
pub enum Length {
    Count(u64),
    /// Ends with the line that reaches this size.
    Size(Bytes),
}

#[derive(Debug, Serialize)]
pub struct Written {
    pub count: u64,
    pub size_bytes: Bytes,
    /// The job's answer.
    pub first_ten: Vec<String>,
}

/// The same seed gives the same numbers, and none comes twice.
pub fn write(length: Length, seed: u64, mut out: impl Write) -> io::Result<Written> {
    let (most, largest) = match length {
        Length::Count(count) => (count, Bytes::MAX),
        Length::Size(size) => (u64::MAX, size),
    };
    let start = scramble(seed);
    let mut written = Written { count: 0, size_bytes: Bytes::ZERO, first_ten: Vec::new() };
    let mut pending = Vec::with_capacity(2 * WRITE_AT);
    while written.count < most && written.size_bytes < largest {
        let line_start = pending.len();
        let line = written.count..most.min(written.count + PER_LINE);
        written.count = line.end;
        for index in line {
            let mut digits = itoa::Buffer::new();
            let number = digits.format(scramble(start.wrapping_add(index)) as i64);
            keep_if_early(number, &mut written.first_ten);
            pending.extend_from_slice(number.as_bytes());
            pending.push(b',');
        }
        pending.pop();
        pending.push(b'\n');
        written.size_bytes += Bytes((pending.len() - line_start) as u64);
        if pending.len() >= WRITE_AT {
            out.write_all(&pending)?;
            pending.clear();
        }
    }
    out.write_all(&pending)?;
    out.flush()?;
    Ok(written)
}

fn keep_if_early(number: &str, first: &mut Vec<String>) {
    if first.get(KEPT - 1).is_none_or(|last| number < last.as_str()) {
        first.insert(first.partition_point(|kept| kept.as_str() < number), number.into());
        first.truncate(KEPT);
    }
}
