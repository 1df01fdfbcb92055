//! A process's mappings.

use std::io;
use std::ops::Range;

use super::process::Process;
use super::swap::Filesystem;
use crate::units::{Bytes, page_size};

/// Virtual addresses in another process.
pub type Addresses = Range<u64>;

pub fn span(addresses: &Addresses) -> Bytes {
    Bytes(addresses.end) - Bytes(addresses.start)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Backing {
    /// Private memory, which includes what was written to a private mapping of a file.
    Anonymous,
    /// memfd, tmpfs or System V memory.
    Shared,
    Hugetlb,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Mapping {
    pub addresses: Addresses,
    pub backing: Backing,
    /// Where it starts in its file.
    pub offset: u64,
    /// A file's path, a label such as `[heap]`, or nothing.
    pub name: String,
}

/// The writable mappings of memory, as opposed to files and devices, of at least `smallest`.
pub fn writable_memory(process: &Process, smallest: Bytes) -> io::Result<Vec<Mapping>> {
    let mapping = |line: &str| {
        let mut fields = line.splitn(6, ' ');
        let (range, permissions) = (fields.next()?, fields.next()?);
        let addresses = parse_addresses(range)?;
        let offset = u64::from_str_radix(fields.next()?, 16).ok()?;
        let (inode, name) = (fields.nth(1)?, fields.next().unwrap_or_default().trim_start());
        if !permissions.starts_with("rw") || span(&addresses) < smallest {
            return None;
        }
        let file = process.path(&file_link(&addresses));
        let backing = match (inode, permissions.ends_with('s')) {
            ("0", false) => Backing::Anonymous,
            (_, shared) => match Filesystem::holding(&file) {
                Ok(Filesystem::Hugetlbfs) => Backing::Hugetlb,
                _ if !shared => Backing::Anonymous,
                // Device nodes live on a tmpfs too.
                Ok(Filesystem::Tmpfs) if file.is_file() => Backing::Shared,
                _ => return None,
            },
        };
        Some(Mapping { addresses, backing, offset, name: name.to_string() })
    };
    Ok(process.read("maps")?.lines().filter_map(mapping).collect())
}

fn file_link(Range { start, end }: &Addresses) -> String {
    format!("map_files/{start:x}-{end:x}")
}

/// The parts of a shared mapping that hold data, in memory or in swap. Reading any other part
/// would allocate it.
pub fn written_parts(process: &Process, mapping: &Mapping) -> io::Result<Vec<Addresses>> {
    use rustix::fs::{SeekFrom, seek};
    let file = process.file(&file_link(&mapping.addresses))?;
    let end = mapping.offset + span(&mapping.addresses).0;
    let address = |offset: u64| mapping.addresses.start + (offset.min(end) - mapping.offset);
    let (mut parts, mut from) = (Vec::new(), mapping.offset);
    while let Some(data) = seek(&file, SeekFrom::Data(from)).ok().filter(|data| *data < end) {
        from = seek(&file, SeekFrom::Hole(data))?.next_multiple_of(page_size().0);
        parts.push(address(data)..address(from));
    }
    Ok(parts)
}

fn parse_addresses(text: &str) -> Option<Addresses> {
    let (start, end) = text.split_once('-')?;
    Some(u64::from_str_radix(start, 16).ok()?..u64::from_str_radix(end, 16).ok()?)
}

/// Sums `smaps` fields, such as `Referenced`, over the mappings that overlap `within`.
/// Reading `smaps` walks the page tables.
pub fn smaps_totals<const N: usize>(
    process: &Process,
    keys: [&str; N],
    within: &[Mapping],
) -> io::Result<[Bytes; N]> {
    let mut totals = [Bytes::ZERO; N];
    let mut counted = false;
    for line in process.read("smaps")?.lines() {
        if let Some(vma) = line.split(' ').next().and_then(parse_addresses) {
            let next = within.partition_point(|mapping| mapping.addresses.end <= vma.start);
            counted = within.get(next).is_some_and(|mapping| mapping.addresses.start < vma.end);
        } else if counted {
            for (total, key) in totals.iter_mut().zip(keys) {
                *total += Bytes::kib(super::root::field(line, key).unwrap_or(0));
            }
        }
    }
    Ok(totals)
}
