//! Random orders and skewed choices that need no table, so a workload's own memory stays small.

/// An odd multiplier with well-spread bits: 2^64 over the golden ratio.
pub const SPREAD: u64 = 0x9e37_79b9_7f4a_7c15;

/// A fixed random-looking function of `value`. No two values give the same result.
pub fn scramble(value: u64) -> u64 {
    let value = (value ^ value >> 32).wrapping_add(1).wrapping_mul(SPREAD);
    let value = (value ^ value >> 29).wrapping_mul(SPREAD);
    value ^ value >> 32
}

/// A permutation of `0..len`, chosen by a key.
#[derive(Clone, Copy, Debug)]
pub struct Shuffle {
    len: u64,
    mask: u64,
    shift: u32,
    key: u64,
}

impl Shuffle {
    pub fn new(len: u64, key: u64) -> Self {
        let bits = len.max(2).next_power_of_two().ilog2();
        Self { len, mask: (1 << bits) - 1, shift: bits.div_ceil(2), key: scramble(key) }
    }

    /// `index` must be below `len`.
    pub fn at(&self, mut index: u64) -> u64 {
        // Each step permutes the next power of two, so repeating it leads back below `len`.
        loop {
            for round in 0..3 {
                let keyed = index ^ self.key.rotate_right(21 * round);
                index = keyed.wrapping_mul(SPREAD) & self.mask;
                index ^= index >> self.shift;
            }
            if index < self.len {
                return index;
            }
        }
    }
}

/// Ranks in `0..len`, where rank `r` comes up about `1 / (r + 1)` as often as the first: Zipf's
/// law with an exponent of one, drawn by inverting its continuous form.
#[derive(Clone, Copy, Debug)]
pub struct Zipf {
    len: u64,
    log_span: f64,
}

impl Zipf {
    pub fn new(len: u64) -> Self {
        Self { len, log_span: (2.0 * len as f64 + 1.0).log2() }
    }

    /// The rank for 64 random bits.
    pub fn rank(&self, random: u64) -> u64 {
        let uniform = (random >> 11) as f64 / (1u64 << 53) as f64;
        let rank = ((uniform * self.log_span).exp2() - 1.0) / 2.0;
        (rank as u64).min(self.len.saturating_sub(1))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_shuffle_gives_every_index_once() {
        for len in [1, 2, 3, 511, 512, 513, 10_000] {
            let shuffle = Shuffle::new(len, len);
            let mut seen: Vec<u64> = (0..len).map(|index| shuffle.at(index)).collect();
            assert!(len < 100 || !seen.is_sorted());
            seen.sort_unstable();
            assert!(seen.into_iter().eq(0..len));
        }
    }

    #[test]
    fn each_tenfold_of_ranks_is_drawn_equally_often() {
        let zipf = Zipf::new(100_000);
        let ranks: Vec<u64> = (0..200_000).map(|draw| zipf.rank(scramble(draw))).collect();
        let drawn = |from, to| ranks.iter().filter(|rank| (from..to).contains(*rank)).count();
        let ratio = drawn(100, 1_000) as f64 / drawn(10_000, 100_000) as f64;
        assert!((0.95..1.05).contains(&ratio), "{ratio}");
    }
}
