//! The keys and their values. A value follows from its key and the seed, so every one is checked.

use crate::load::shuffle::{Shuffle, Zipf, scramble};

/// Each value is one template, XORed word by word with a tag made from its key. That is as cheap
/// as a copy, and no word of one value fits another.
pub struct Values {
    /// Random, then zero for the part that should compress.
    template: Vec<u8>,
    seed: u64,
}

impl Values {
    pub fn new(size: usize, compressible: f64, seed: u64) -> Self {
        let mut template = vec![0; size];
        let random_len = (size as f64 * (1.0 - compressible)) as usize;
        fastrand::Rng::with_seed(seed).fill(&mut template[..random_len]);
        Self { template, seed: scramble(seed) }
    }

    pub fn size(&self) -> usize {
        self.template.len()
    }

    pub fn append(&self, key: u64, out: &mut Vec<u8>) {
        let tag = scramble(key ^ self.seed);
        let start = out.len();
        out.extend_from_slice(&self.template);
        let (words, rest) = out[start..].as_chunks_mut();
        for word in words {
            *word = (u64::from_le_bytes(*word) ^ tag).to_le_bytes();
        }
        for (byte, tag) in rest.iter_mut().zip(tag.to_le_bytes()) {
            *byte ^= tag;
        }
    }
}

/// How reads are spread over the hot keys.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum Access {
    /// Each key is as likely as any other
    #[default]
    Uniform,
    /// A few keys often, most of them rarely
    #[value(alias = "skewed")]
    Zipf,
    /// One after another, round and round
    Ordered,
}

/// The keys that are read: evenly spaced runs of neighbours. Neighbours were stored together, so
/// they share the server's pages.
#[derive(Clone, Copy, Debug)]
pub struct HotKeys {
    keys: u64,
    len: u64,
    run_length: u64,
    access: Access,
    zipf: Zipf,
    order: Shuffle,
    seed: u64,
}

impl HotKeys {
    pub fn new(keys: u64, share: f64, run_length: u64, access: Access, seed: u64) -> Self {
        let len = ((keys as f64 * share).round() as u64).clamp(1, keys);
        let (zipf, order) = (Zipf::new(len), Shuffle::new(len, seed));
        Self { keys, len, run_length, access, zipf, order, seed: scramble(seed) }
    }

    pub fn count(&self) -> u64 {
        self.len
    }

    /// Which of the keys the read with this serial number asks for.
    pub fn pick(&self, read: u64) -> u64 {
        let random = scramble(read ^ self.seed);
        let index = match self.access {
            Access::Uniform => random % self.len,
            Access::Zipf => self.order.at(self.zipf.rank(random)),
            Access::Ordered => read % self.len,
        };
        let in_run = index % self.run_length;
        share_of(self.keys, index - in_run, self.len) + in_run
    }
}

/// `whole * part / parts`, without overflow.
pub fn share_of(whole: u64, part: u64, parts: u64) -> u64 {
    (u128::from(whole) * u128::from(part) / u128::from(parts)) as u64
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn a_fifth_of_the_keys_lie_in_evenly_spaced_runs() {
        for access in [Access::Uniform, Access::Zipf, Access::Ordered] {
            let hot = HotKeys::new(1000, 0.2, 10, access, 1);
            let read: BTreeSet<u64> = (0..50_000).map(|read| hot.pick(read)).collect();
            assert!(read.into_iter().eq((0..1000).filter(|key| key % 50 < 10)), "{access:?}");
        }
    }

    #[test]
    fn hot_keys_are_distinct_and_in_range_whatever_the_sizes() {
        for (keys, share, run) in [(1, 0.0, 5), (7, 1.0, 3), (1001, 0.99, 64), (10, 0.5, 1000)] {
            let hot = HotKeys::new(keys, share, run, Access::Ordered, 1);
            let read: BTreeSet<u64> = (0..hot.count()).map(|read| hot.pick(read)).collect();
            assert_eq!(read.len() as u64, hot.count());
            assert!(read.iter().all(|key| *key < keys));
        }
    }

    #[test]
    fn the_compressible_share_of_a_value_repeats() {
        for (compressible, distinct_words) in [(0.0, 250), (0.6, 101), (1.0, 1)] {
            let mut value = Vec::new();
            Values::new(2000, compressible, 1).append(5, &mut value);
            assert_eq!(value.chunks(8).collect::<BTreeSet<_>>().len(), distinct_words);
        }
    }
}
