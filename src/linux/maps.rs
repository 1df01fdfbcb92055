//! A process's mappings.

use std::io;
use std::ops::Range;

use super::process::Process;
use super::swap::Filesystem;
use crate::units::Bytes;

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
    /// A file's path, a label such as `[heap]`, or nothing.
    pub name: String,
}

/// The writable mappings of memory, as opposed to files and devices, of at least `smallest`.
pub fn writable_memory(process: &Process, smallest: Bytes) -> io::Result<Vec<Mapping>> {
    let mapping = |line: &str| {
        let mut fields = line.splitn(6, ' ');
        let (range, permissions) = (fields.next()?, fields.next()?);
        let addresses = parse_addresses(range)?;
        let (inode, name) = (fields.nth(2)?, fields.next().unwrap_or_default().trim_start());
        if !permissions.starts_with("rw") || span(&addresses) < smallest {
            return None;
        }
        let Range { start, end } = addresses;
        let file = process.path(&format!("map_files/{start:x}-{end:x}"));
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
        Some(Mapping { addresses, backing, name: name.to_string() })
    };
    Ok(process.read("maps")?.lines().filter_map(mapping).collect())
}

fn parse_addresses(text: &str) -> Option<Addresses> {
    let (start, end) = text.split_once('-')?;
    Some(u64::from_str_radix(start, 16).ok()?..u64::from_str_radix(end, 16).ok()?)
}

/// Sums one `smaps` field, such as `Referenced`, over the mappings that overlap `within`.
/// Reading `smaps` walks the page tables.
pub fn smaps_total(process: &Process, key: &str, within: &[Mapping]) -> io::Result<Bytes> {
    let mut total = Bytes::ZERO;
    let mut counted = false;
    for line in process.read("smaps")?.lines() {
        if let Some(vma) = line.split(' ').next().and_then(parse_addresses) {
            let next = within.partition_point(|mapping| mapping.addresses.end <= vma.start);
            counted = within.get(next).is_some_and(|mapping| mapping.addresses.start < vma.end);
        } else if counted && let Some(kib) = super::root::field(line, key) {
            total += Bytes::kib(kib);
        }
    }
    Ok(total)
}
