//! Which of a process's pages are in memory, in swap, or part of a huge page.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;

use super::maps::Addresses;
use super::meminfo::huge_page_size;
use super::process::{Exited, Process};
use crate::units::page_size;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PageState {
    /// Mapped as base pages.
    Present,
    /// Mapped as transparent huge pages.
    Huge,
    /// In swap or the swap cache. Shared memory never shows as this: it is merely absent.
    Swapped,
}

/// One page's word in `pagemap`.
#[derive(Clone, Copy, Debug)]
pub struct Entry(u64);

impl Entry {
    pub fn is_present(self) -> bool {
        self.0 & 1 << 63 != 0
    }

    pub fn is_swapped(self) -> bool {
        self.0 & 1 << 62 != 0
    }

    /// Mapped here and nowhere else. Advice skips the others.
    pub fn is_exclusive(self) -> bool {
        self.0 & 1 << 56 != 0
    }

    /// Present with memory of its own. From Linux 6.12, splitting a huge page puts the shared
    /// zero page in place of each part that holds only zeros.
    pub fn holds_memory(self) -> bool {
        let shared_memory = self.0 & 1 << 61 != 0;
        self.is_present() && (self.is_exclusive() || shared_memory)
    }

    fn frame(self) -> u64 {
        self.0 & ((1 << 55) - 1)
    }
}

#[repr(C)]
#[derive(Default)]
struct ScanRequest {
    size: u64,
    flags: u64,
    start: u64,
    end: u64,
    walk_end: u64,
    vec: u64,
    vec_len: u64,
    max_pages: u64,
    category_inverted: u64,
    category_mask: u64,
    category_anyof_mask: u64,
    return_mask: u64,
}

#[repr(C)]
#[derive(Clone, Copy, Default)]
struct ScanRegion {
    start: u64,
    end: u64,
    categories: u64,
}

const IS_PRESENT: u64 = 1 << 3;
const IS_SWAPPED: u64 = 1 << 4;
const IS_ZERO_PAGE: u64 = 1 << 5;
const IS_HUGE: u64 = 1 << 6;

/// Bound to the address space that the process had when it was opened.
pub struct Pagemap(File);

impl Pagemap {
    pub fn open(process: &Process) -> io::Result<Self> {
        process.file("pagemap").map(Self)
    }

    pub fn entry(&self, address: u64) -> io::Result<Entry> {
        Ok(self.entries(&(address..address + page_size().0))?[0])
    }

    pub fn entries(&self, addresses: &Addresses) -> io::Result<Vec<Entry>> {
        let page = page_size().0;
        let mut raw = vec![0; ((addresses.end - addresses.start) / page * 8) as usize];
        match self.0.read_exact_at(&mut raw, addresses.start / page * 8) {
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => Err(Exited.into()),
            read => read,
        }?;
        Ok(raw.as_chunks().0.iter().map(|word| Entry(u64::from_ne_bytes(*word))).collect())
    }

    /// Visits, in address order, each run of pages that is in memory or in swap.
    pub fn scan(
        &self,
        addresses: &Addresses,
        mut visit: impl FnMut(Addresses, PageState),
    ) -> io::Result<()> {
        match self.scan_by_ioctl(addresses, &mut visit) {
            Err(error) if error.raw_os_error() == Some(libc::ENOTTY) => {
                self.scan_by_reading(addresses, &mut visit)
            }
            scanned => scanned,
        }
    }

    /// Whether this kernel has `PAGEMAP_SCAN` (Linux 6.7), which is three times as fast.
    pub fn has_fast_scan(&self) -> bool {
        self.scan_by_ioctl(&(0..page_size().0), &mut |_, _| {}).is_ok()
    }

    fn scan_by_ioctl(
        &self,
        addresses: &Addresses,
        visit: &mut impl FnMut(Addresses, PageState),
    ) -> io::Result<()> {
        let opcode = rustix::ioctl::opcode::read_write::<ScanRequest>(b'f', 16);
        let mut regions = vec![ScanRegion::default(); 512];
        let mut start = addresses.start;
        while start < addresses.end {
            let mut request = ScanRequest {
                size: size_of::<ScanRequest>() as u64,
                start,
                end: addresses.end,
                vec: regions.as_mut_ptr() as u64,
                vec_len: regions.len() as u64,
                category_inverted: IS_ZERO_PAGE,
                category_mask: IS_ZERO_PAGE,
                category_anyof_mask: IS_PRESENT | IS_SWAPPED,
                return_mask: IS_PRESENT | IS_SWAPPED | IS_HUGE,
                ..ScanRequest::default()
            };
            // SAFETY: `request` has the kernel's layout, and names a live buffer with its length.
            let count = unsafe { libc::ioctl(self.0.as_raw_fd(), opcode as _, &raw mut request) };
            let count = usize::try_from(count).map_err(|_| io::Error::last_os_error())?;
            for region in regions.iter().take(count) {
                let state = match region.categories {
                    categories if categories & IS_SWAPPED != 0 => PageState::Swapped,
                    categories if categories & IS_HUGE != 0 => PageState::Huge,
                    _ => PageState::Present,
                };
                visit(region.start..region.end, state);
                start = region.end;
            }
            if count < regions.len() {
                break;
            }
        }
        Ok(())
    }

    fn scan_by_reading(
        &self,
        addresses: &Addresses,
        visit: &mut impl FnMut(Addresses, PageState),
    ) -> io::Result<()> {
        let page = page_size().0;
        let block = huge_page_size().map_or(512 * page, |size| size.0);
        let frame_flags = File::open("/proc/kpageflags").ok();
        let mut start = addresses.start;
        while start < addresses.end {
            let end = addresses.end.min((start / block + 1) * block);
            let entries = self.entries(&(start..end))?;
            if end - start == block && frame_flags.as_ref().is_some_and(|f| is_huge(&entries, f)) {
                visit(start..end, PageState::Huge);
            } else {
                let state = |entry: &Entry| match entry {
                    entry if entry.is_present() => Some(PageState::Present),
                    entry => entry.is_swapped().then_some(PageState::Swapped),
                };
                for run in entries.chunk_by(|a, b| state(a) == state(b)) {
                    let run_end = start + run.len() as u64 * page;
                    if let Some(state) = state(&run[0]) {
                        visit(start..run_end, state);
                    }
                    start = run_end;
                }
            }
            start = end;
        }
        Ok(())
    }
}

/// `pagemap` has no flag for it: a huge page is consecutive frames, the first marked as one.
fn is_huge(entries: &[Entry], frame_flags: &File) -> bool {
    const TRANSPARENT_HUGE: u64 = 1 << 22;
    const ZERO_PAGE: u64 = 1 << 24;
    let first = entries[0].frame();
    let mut flags = [0; 8];
    entries.iter().zip(first..).all(|(entry, frame)| entry.is_present() && entry.frame() == frame)
        && frame_flags.read_exact_at(&mut flags, first * 8).is_ok()
        && u64::from_ne_bytes(flags) & (TRANSPARENT_HUGE | ZERO_PAGE) == TRANSPARENT_HUGE
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::linux::process::Pid;

    #[test]
    fn both_ways_to_scan_find_exactly_the_touched_pages() {
        let page = page_size().0 as usize;
        // Large enough for the allocator to map it afresh, with more runs than one ioctl returns.
        let mut memory = vec![0u8; 16384 * page];
        let skip = memory.as_ptr().align_offset(page) + page;
        let base = memory[skip..].as_ptr() as u64;
        // SAFETY: the range lies inside `memory`, and this advice changes no contents.
        unsafe { libc::madvise(base as _, 16000 * page, libc::MADV_NOHUGEPAGE) };
        let touched = (4096..8192).step_by(2);
        touched.clone().for_each(|index| memory[skip + index * page] = 1);
        std::hint::black_box(&memory);

        let address = |index: usize| base + (index * page) as u64;
        let expected: Vec<Addresses> = touched.map(|i| address(i)..address(i + 1)).collect();
        let pagemap = Pagemap::open(&Process::open(Pid::own()).unwrap()).unwrap();
        let (mut best, mut read) = (Vec::new(), Vec::new());
        let within = address(4096)..address(12000);
        pagemap.scan(&within, |run, _| best.push(run)).unwrap();
        pagemap.scan_by_reading(&within, &mut |run, _| read.push(run)).unwrap();
        assert_eq!(best, expected);
        assert_eq!(read, expected);
    }
}
