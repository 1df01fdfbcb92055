//! The idle page bitmap: a flag for each page frame, which any use of the page clears.
//!
//! Setting or reading a flag collects the page's accessed bits, KVM's too. That is a reverse-map
//! walk for each page, which holds KVM's MMU lock for that page alone. Migration carries the flag
//! along, and a newly allocated page has none, so a page is always asked for by its present frame.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use super::frames::{FrameFlags, PER_WORD, read_words, sorted, spans};
use super::root::Root;

pub const BITMAP: &str = "/sys/kernel/mm/page_idle/bitmap";

/// What it has asked of the kernel.
#[derive(Clone, Copy, Debug, Default)]
pub struct Cost {
    pub pages: u64,
    pub calls: u64,
}

pub struct PageIdle {
    bitmap: File,
    /// A folio of several pages has one flag, on its first, even where it is mapped page by page.
    frame_flags: FrameFlags,
    pub cost: Cost,
}

impl PageIdle {
    pub fn open(root: &Root) -> io::Result<Self> {
        let bitmap = File::options().read(true).write(true).open(root.path(BITMAP))?;
        Ok(Self { bitmap, frame_flags: FrameFlags::open(root)?, cost: Cost::default() })
    }

    pub fn take_cost(&mut self) -> Cost {
        self.cost.calls += std::mem::take(&mut self.frame_flags.calls);
        std::mem::take(&mut self.cost)
    }

    pub fn mark(&mut self, frames: &[u64]) -> io::Result<()> {
        let heads = sorted(&self.frame_flags.heads(frames)?);
        self.cost.pages += heads.len() as u64;
        for span in spans(&heads) {
            let first = span[0] / PER_WORD;
            let mut words = vec![0u64; length(span)];
            for frame in span {
                words[(frame / PER_WORD - first) as usize] |= 1 << (frame % PER_WORD);
            }
            let raw: Vec<u8> = words.into_iter().flat_map(u64::to_ne_bytes).collect();
            self.cost.calls += 1;
            self.bitmap.write_all_at(&raw, first * 8)?;
        }
        Ok(())
    }

    /// For each of `frames`, whether it was marked and has not been used since.
    pub fn are_idle(&mut self, frames: &[u64]) -> io::Result<Vec<bool>> {
        let heads = self.frame_flags.heads(frames)?;
        let (asked, mut idle) = (sorted(&heads), Vec::new());
        self.cost.pages += asked.len() as u64;
        for span in spans(&asked) {
            let first = span[0] / PER_WORD;
            self.cost.calls += 1;
            let words = read_words(&self.bitmap, first, length(span) as u64)?;
            idle.extend(span.iter().copied().filter(|frame| {
                words[(frame / PER_WORD - first) as usize] >> (frame % PER_WORD) & 1 == 1
            }));
        }
        Ok(heads.iter().map(|head| idle.binary_search(head).is_ok()).collect())
    }
}

/// In words of the bitmap.
fn length(span: &[u64]) -> usize {
    (span[span.len() - 1] / PER_WORD - span[0] / PER_WORD + 1) as usize
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::linux::frames;

    /// Plain files stand in for the kernel's. Frames 512 to 1023 are one folio.
    fn stand_in() -> (tempfile::TempDir, PageIdle) {
        let dir = tempfile::tempdir().unwrap();
        let root = Root::at(dir.path());
        let flags =
            (0..2048).map(|it| if (513..1024).contains(&it) { frames::COMPOUND_TAIL } else { 0 });
        for (path, raw) in
            [(BITMAP, vec![]), (frames::FILE, flags.flat_map(u64::to_ne_bytes).collect())]
        {
            std::fs::create_dir_all(root.path(path).parent().unwrap()).unwrap();
            std::fs::write(root.path(path), raw).unwrap();
        }
        (dir, PageIdle::open(&root).unwrap())
    }

    #[test]
    fn a_page_of_a_large_folio_goes_by_the_flag_of_its_head() {
        let (_dir, mut bitmap) = stand_in();
        bitmap.mark(&[1500, 901, 7]).unwrap();
        let idle = bitmap.are_idle(&[1500, 1024, 1023, 512, 511, 8, 7, 9999]).unwrap();
        assert_eq!(idle, [true, false, true, true, false, false, true, false]);
    }
}
