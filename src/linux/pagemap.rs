//! Which of a process's pages are in memory, in swap, or part of a huge page.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use super::frames::{self, read_words};
use super::maps::{self, Addresses, Backing, LONGEST_WALK, Mapping, pages_in, pieces, span};
use super::pagemap_scan::{self, IS_HUGE, IS_PRESENT, IS_SWAPPED, IS_ZERO_PAGE, Query};
use super::process::{Exited, Process};
use crate::units::{Bytes, Pages, block_of, huge_size, page_size};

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
        self.is_present() && (self.is_exclusive() || self.is_file())
    }

    /// Page cache, or shared memory.
    pub fn is_file(self) -> bool {
        self.0 & 1 << 61 != 0
    }

    /// Without `CAP_SYS_ADMIN` there is none.
    pub fn present_frame(self) -> Option<u64> {
        Some(self.frame()).filter(|frame| self.is_present() && *frame != 0)
    }

    fn frame(self) -> u64 {
        self.0 & ((1 << 55) - 1)
    }
}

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

    /// Of `pages`, which are in ascending order.
    pub fn entries_of(&self, pages: &[u64]) -> io::Result<Vec<Entry>> {
        let (page, mut entries) = (page_size().0, Vec::with_capacity(pages.len()));
        for block in pages.chunk_by(|a, b| block_of(*a) == block_of(*b)) {
            let all = self.entries(&(block[0]..block[block.len() - 1] + page))?;
            entries.extend(block.iter().map(|address| all[((address - block[0]) / page) as usize]));
        }
        Ok(entries)
    }

    /// What is in memory, and mapped elsewhere too.
    pub fn shared(&self, addresses: &Addresses) -> io::Result<Bytes> {
        let mut shared = 0;
        for piece in pieces(addresses, LONGEST_WALK) {
            // The scan leaves out the page of zeros, which an entry does not give away.
            let mut pages = Vec::new();
            self.scan(&piece, |run, state| {
                pages.extend(pages_in(&run).take_while(|_| state == PageState::Present))
            })?;
            let entries = self.entries_of(&pages)?;
            shared += entries.iter().filter(|it| it.is_present() && !it.is_exclusive()).count();
        }
        Ok(Pages(shared as u64).bytes())
    }

    /// A use that hits in the TLB sets no accessed bit, and clearing the bits flushes nothing. This
    /// does, from Linux 6.7, if the guest has any of `pages` mapped. They lose their bits in KVM.
    pub fn flush_guest_tlb(&self, pages: impl IntoIterator<Item = u64>) {
        let invalidate = |page| pagemap_scan::invalidate(&self.0, &(page..page + page_size().0));
        let _ = pages.into_iter().try_for_each(invalidate);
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

    /// Whether this kernel has `PAGEMAP_SCAN` (Linux 6.7), which is three times as fast, and can
    /// flush a guest's TLB.
    pub fn has_scan_ioctl() -> bool {
        let own = File::open("/proc/self/pagemap").map(Self);
        own.and_then(|it| it.scan_by_ioctl(&(0..page_size().0), &mut |_, _| {})).is_ok()
    }

    fn scan_by_ioctl(
        &self,
        addresses: &Addresses,
        visit: &mut impl FnMut(Addresses, PageState),
    ) -> io::Result<()> {
        let any_of = IS_PRESENT | IS_SWAPPED;
        let query = Query { any_of, none_of: IS_ZERO_PAGE, report: any_of | IS_HUGE };
        pagemap_scan::scan(&self.0, addresses, query, |run, categories| {
            let state = match categories {
                _ if categories & IS_SWAPPED != 0 => PageState::Swapped,
                _ if categories & IS_HUGE != 0 => PageState::Huge,
                _ => PageState::Present,
            };
            visit(run, state);
        })
    }

    fn scan_by_reading(
        &self,
        addresses: &Addresses,
        visit: &mut impl FnMut(Addresses, PageState),
    ) -> io::Result<()> {
        let frame_flags = File::open(frames::FILE).ok();
        for block in pieces(addresses, huge_size()) {
            let (entries, mut start) = (self.entries(&block)?, block.start);
            let is_whole = block.end - start == huge_size().0;
            if is_whole && frame_flags.as_ref().is_some_and(|it| is_huge(&entries, it)) {
                visit(block, PageState::Huge);
                continue;
            }
            let state = |entry: &Entry| match entry {
                entry if entry.is_present() => Some(PageState::Present),
                entry => entry.is_swapped().then_some(PageState::Swapped),
            };
            for run in entries.chunk_by(|a, b| state(a) == state(b)) {
                let end = start + run.len() as u64 * page_size().0;
                state(&run[0]).into_iter().for_each(|state| visit(start..end, state));
                start = end;
            }
        }
        Ok(())
    }
}

/// What `mappings` have in memory and in swap. Of a large process, shared memory that is in RAM
/// but not mapped here counts as swapped.
pub fn held(process: &Process, mappings: &[Mapping]) -> io::Result<[Bytes; 2]> {
    if maps::has_few_page_tables(process)? {
        let keys = ["Rss", "Private_Hugetlb", "Shared_Hugetlb", "Swap"];
        let [resident, private, shared, swapped] = maps::smaps_totals(process, keys, mappings)?;
        return Ok([resident + private + shared, swapped]);
    }
    let (pagemap, mut held) = (Pagemap::open(process)?, [Bytes::ZERO; 2]);
    for mapping in mappings {
        let before = held[0];
        pagemap.scan(&mapping.addresses, |run, state| {
            held[usize::from(state == PageState::Swapped)] += span(&run)
        })?;
        if mapping.backing == Backing::Shared {
            let written: Bytes = maps::written_parts(process, mapping)?.iter().map(span).sum();
            held[1] += written - (held[0] - before);
        }
    }
    Ok(held)
}

/// Says which memory cgroup a page is charged to.
pub struct PageCharges(File);

impl PageCharges {
    pub fn open() -> io::Result<Self> {
        File::open("/proc/kpagecgroup").map(Self)
    }

    /// The inode of that cgroup's directory.
    pub fn cgroup_inode(&self, page: Entry) -> Option<u64> {
        read_words(&self.0, page.present_frame()?, 1).ok()?.pop().filter(|inode| *inode != 0)
    }
}

/// `pagemap` has no flag for it: a huge page is consecutive frames, the first marked as one.
fn is_huge(entries: &[Entry], frame_flags: &File) -> bool {
    const TRANSPARENT_HUGE: u64 = 1 << 22;
    const ZERO_PAGE: u64 = 1 << 24;
    let first = entries[0].frame();
    entries.iter().zip(first..).all(|(entry, frame)| entry.is_present() && entry.frame() == frame)
        && read_words(frame_flags, first, 1)
            .is_ok_and(|flags| flags[0] & (TRANSPARENT_HUGE | ZERO_PAGE) == TRANSPARENT_HUGE)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::linux::process::Pid;

    #[test]
    fn no_walk_goes_on_past_the_end_of_a_piece() {
        let memory = crate::linux::mapping::Mapping::base_pages(LONGEST_WALK.scale(3.0)).unwrap();
        let (start, page) = (memory.address(), page_size().0);
        let end_of_piece = (start + page).next_multiple_of(LONGEST_WALK.0);
        let expected = [end_of_piece - page..end_of_piece, end_of_piece..end_of_piece + page];
        for run in &expected {
            let word = &memory.words()[(run.start - start) as usize / 8];
            word.store(1, std::sync::atomic::Ordering::Relaxed);
        }
        let (pagemap, mut runs) =
            (Pagemap::open(&Process::open(Pid::own()).unwrap()).unwrap(), Vec::new());
        pagemap.scan(&(start..start + memory.size().0), |run, _| runs.push(run)).unwrap();
        assert_eq!(runs, expected);
    }

    #[test]
    fn a_process_with_many_page_tables_is_counted_as_one_with_few() {
        use crate::linux::mapping::Mapping as Memory;
        let touch = |memory: &Memory, stride: Bytes| {
            let words = memory.words().iter().step_by(stride.0 as usize / 8);
            words.for_each(|it| it.store(1, std::sync::atomic::Ordering::Relaxed));
        };
        let (own, small) =
            (Process::open(Pid::own()).unwrap(), Memory::base_pages(Bytes::mib(8)).unwrap());
        touch(&small, page_size().scale(2.0));
        let mut mappings = maps::writable_memory(&own, Bytes::ZERO).unwrap();
        mappings.retain(|it| it.addresses.start == small.address());
        let filled = || held(&own, &mappings).unwrap().into_iter().sum::<Bytes>();
        assert_eq!(filled(), Bytes::mib(4));

        // A table is a whole page on most machines, and a small part of one on POWER.
        let (stride, mut sparse) = (page_size().scale(page_size().0 as f64 / 8.0), Vec::new());
        while maps::has_few_page_tables(&own).unwrap() {
            assert!(sparse.len() < 64, "4,096 page tables still count as few");
            let more = Memory::base_pages(stride.scale(64.0)).unwrap();
            touch(&more, stride);
            sparse.push(more);
        }
        assert_eq!(filled(), Bytes::mib(4));
    }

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
