//! The states of 512 pages, bit-sliced: plane `n` holds bit `n` of every page's code.
//!
//! | code | state |
//! | --- | --- |
//! | 0 | never seen |
//! | 1 to 7 | in use, seven times running down to once |
//! | 8 to 15 | idle, for one round up to eight |
//!
//! So the top plane says "idle", and a higher code is always colder. Every loop here is over whole
//! words, with no branch, and compiles to vector instructions.

use std::array;
use std::ops::{Range, RangeInclusive};

pub const PAGES: u64 = 512;
pub const PLANES: usize = 4;
pub const WORDS: usize = PAGES as usize / 64;

/// One bit for each page of a block.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Mask(pub [u64; WORDS]);

impl Mask {
    pub fn of(pages: Range<u64>) -> Self {
        let mut mask = Self::default();
        mask.insert(pages);
        mask
    }

    /// `pages` must be within the block, and not empty.
    #[inline]
    pub fn insert(&mut self, pages: Range<u64>) {
        if pages == (0..PAGES) {
            self.0 = [!0; WORDS];
            return;
        }
        let (first, last) = (pages.start as usize, pages.end as usize - 1);
        let mut bits = !0 << (first % 64);
        for word in &mut self.0[first / 64..last / 64] {
            *word |= std::mem::replace(&mut bits, !0);
        }
        self.0[last / 64] |= bits & (!0 >> (63 - last % 64));
    }

    pub fn and(self, other: Self) -> Self {
        Self(array::from_fn(|word| self.0[word] & other.0[word]))
    }

    pub fn count(self) -> u64 {
        self.0.iter().map(|word| u64::from(word.count_ones())).sum()
    }

    /// The runs of set bits, in order. One that crosses a word comes in pieces.
    pub fn pieces(self) -> impl Iterator<Item = Range<u64>> {
        (0..).step_by(64).zip(self.0).flat_map(|(first, mut bits)| {
            std::iter::from_fn(move || {
                let start = (bits != 0).then(|| bits.trailing_zeros())?;
                let end = start + (bits >> start).trailing_ones();
                bits &= u64::MAX.unbounded_shl(end);
                Some(first + u64::from(start)..first + u64::from(end))
            })
        })
    }
}

/// What one round found. A page is in at most one of the masks.
#[derive(Clone, Copy, Default)]
pub struct Harvest {
    pub used: Mask,
    pub idle: Mask,
    pub gone: Mask,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Block(pub [[u64; WORDS]; PLANES]);

impl Block {
    #[inline]
    pub fn is_unseen(&self) -> bool {
        self.0.as_flattened().iter().fold(0, |any, word| any | word) == 0
    }

    #[inline]
    pub fn merge(&mut self, harvest: &Harvest) {
        for word in 0..WORDS {
            let [b0, b1, b2, was_idle] = [0, 1, 2, 3].map(|plane| self.0[plane][word]);
            let (used, idle) = (harvest.used.0[word], harvest.idle.0[word]);
            let kept = !(used | idle | harvest.gone.0[word]);

            // Counts up to 7 and stays there. A page that was not idle starts at 0.
            let older =
                [!b0 | b1 & b2, (b1 ^ b0) | b1 & b2, b2 | b1 & b0].map(|bit| bit & was_idle);
            // Counts down to 1 and stays there. An idle page starts at 7, where 0 also wraps to.
            let hotter = [!b0 | !(b1 | b2), !(b1 | b0) | b1 & b0, b2 ^ !(b1 | b0)];

            for (plane, bit) in [b0, b1, b2].into_iter().enumerate() {
                self.0[plane][word] =
                    kept & bit | idle & older[plane] | used & (hotter[plane] | was_idle);
            }
            self.0[3][word] = kept & was_idle | idle;
        }
    }

    /// The pages whose code is one of `codes`.
    #[inline]
    pub fn select(&self, codes: &RangeInclusive<u8>) -> Mask {
        let spread = |code: u8, plane: usize| 0u64.wrapping_sub(u64::from(code >> plane & 1));
        Mask(array::from_fn(|word| {
            // Two comparisons, from the lowest bit up: a higher bit that differs overrules.
            let (mut not_below, mut not_above) = (!0, !0);
            for (plane, bits) in self.0.iter().map(|plane| plane[word]).enumerate() {
                let (low, high) = (spread(*codes.start(), plane), spread(*codes.end(), plane));
                not_below = bits & !low | not_below & (bits | !low);
                not_above = !bits & high | not_above & (!bits | high);
            }
            not_below & not_above
        }))
    }
}
