//! What each page holds. It follows from the page's place and the seed, so any page can be checked.
//!
//! A 64-byte line is three random words and five copies of the page's tag, which compresses to
//! about half. The first word of every fourth line is a link: the offset of the next one in a cycle
//! through the page's group. The last word also counts the writes to the page.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crate::load::shuffle::SPREAD;

/// The guest's page, whatever the host's is.
pub const PAGE: u64 = 4096;
pub const HUGE_PAGE: u64 = 2 << 20;
pub const GROUP: u64 = 64 * PAGE;
pub const LINK_STRIDE: u64 = 256;
pub const LINKS_IN_GROUP: u64 = GROUP / LINK_STRIDE;

/// Links step by `n * LINK_FACTOR + LINK_STEP`. A factor of 4k + 1 and an odd step reach them all.
pub const LINK_FACTOR: u64 = 421;
pub const LINK_STEP: u64 = 297 * LINK_STRIDE;

const WORDS: usize = PAGE as usize / 8;
pub const WRITE_COUNT_AT: u64 = PAGE - 8;

/// The page at `offset` in RAM, as it is before any write.
fn expected(offset: u64, seed: u64) -> [u64; WORDS] {
    let tag = (offset ^ seed).wrapping_mul(SPREAD);
    let mut words = [tag; WORDS];
    let mut random = tag;
    for line in words.chunks_exact_mut(8) {
        for word in &mut line[..3] {
            random = random.wrapping_add(1).wrapping_mul(SPREAD);
            *word = random;
        }
    }
    for at in (0..PAGE).step_by(LINK_STRIDE as usize) {
        let next = ((offset + at) * LINK_FACTOR + LINK_STEP) % GROUP;
        words[at as usize / 8] = offset - offset % GROUP + next;
    }
    words
}

fn page(ram: &[AtomicU64], offset: u64) -> &[AtomicU64] {
    &ram[(offset / 8) as usize..][..WORDS]
}

pub fn fill(ram: &[AtomicU64], offset: u64, seed: u64) {
    for (word, value) in page(ram, offset).iter().zip(expected(offset, seed)) {
        word.store(value, Relaxed);
    }
}

/// How often the page has been written to, or `None` if the rest of it is wrong.
pub fn writes_if_intact(ram: &[AtomicU64], offset: u64, seed: u64) -> Option<u64> {
    let (found, expected) = (page(ram, offset), expected(offset, seed));
    let last = WORDS - 1;
    let intact =
        found[..last].iter().zip(&expected).all(|(word, value)| word.load(Relaxed) == *value);
    intact.then(|| found[last].load(Relaxed).wrapping_sub(expected[last]))
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    #[test]
    fn the_links_of_a_group_form_one_cycle() {
        let start = 3 * GROUP;
        let follow = |at: &u64| Some(expected(at - at % PAGE, 7)[(at % PAGE / 8) as usize]);
        let path: Vec<u64> = std::iter::successors(Some(start), follow).take(1025).collect();
        assert_eq!(path[1024], start);
        assert_eq!(path.iter().collect::<HashSet<_>>().len(), 1024);
        assert!(path.iter().all(|at| (start..start + GROUP).contains(at)));
    }

    #[test]
    fn a_flipped_bit_shows_in_any_word() {
        let ram: Vec<AtomicU64> = (0..WORDS).map(|_| AtomicU64::new(0)).collect();
        fill(&ram, 0, 7);
        for word in &ram {
            assert_eq!(writes_if_intact(&ram, 0, 7), Some(0));
            word.fetch_xor(1 << 40, Relaxed);
            assert_ne!(writes_if_intact(&ram, 0, 7), Some(0));
            word.fetch_xor(1 << 40, Relaxed);
        }
    }
}
