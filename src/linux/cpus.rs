//! CPU numbers and sets of them, in the kernel's two notations.

use std::fmt;
use std::ops::{BitAnd, BitOrAssign, Sub};
use std::str::FromStr;

use serde::{Deserialize, Serialize};

/// Eight times the largest `NR_CPUS`. It bounds what a damaged file can make us allocate.
const CPU_LIMIT: u32 = 1 << 16;

/// A logical CPU: one hardware thread.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
#[serde(transparent)]
pub struct Cpu(pub u32);

/// A set of CPUs. It prints, parses and serialises as a kernel list, such as `0-3,8`.
#[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct CpuSet {
    /// Never ends in a zero, so that equal sets have equal words.
    words: Vec<u64>,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0:?} is not a set of CPUs")]
pub struct BadCpuSet(String);

impl BadCpuSet {
    fn new(text: &str) -> Self {
        Self(text.chars().take(40).collect())
    }
}

impl CpuSet {
    fn from_words(mut words: Vec<u64>) -> Self {
        while words.last() == Some(&0) {
            words.pop();
        }
        Self { words }
    }

    /// Reads a hex mask in comma-separated 32-bit words, the highest first.
    pub fn from_mask(text: &str) -> Result<Self, BadCpuSet> {
        let mut set = Self::default();
        for (word, base) in text.trim().rsplit(',').zip((0..).step_by(32)) {
            let bits = u32::from_str_radix(word, 16).ok().filter(|_| base < CPU_LIMIT);
            let bits = bits.ok_or_else(|| BadCpuSet::new(text))?;
            set.extend(set_bits(bits.into()).map(|bit| Cpu(base + bit)));
        }
        Ok(set)
    }

    pub fn insert(&mut self, Cpu(cpu): Cpu) {
        let word = cpu as usize / 64;
        if word >= self.words.len() {
            self.words.resize(word + 1, 0);
        }
        self.words[word] |= 1 << (cpu % 64);
    }

    pub fn contains(&self, Cpu(cpu): Cpu) -> bool {
        self.word(cpu as usize / 64) & (1 << (cpu % 64)) != 0
    }

    pub fn len(&self) -> usize {
        self.words.iter().map(|word| word.count_ones() as usize).sum()
    }

    pub fn is_empty(&self) -> bool {
        self.words.is_empty()
    }

    pub fn first(&self) -> Option<Cpu> {
        self.iter().next()
    }

    pub fn iter(&self) -> impl Iterator<Item = Cpu> + '_ {
        let words = self.words.iter().zip((0..).step_by(64));
        words.flat_map(|(&word, base)| set_bits(word).map(move |bit| Cpu(base + bit)))
    }

    pub fn is_subset(&self, other: &Self) -> bool {
        self.words.iter().enumerate().all(|(index, word)| word & !other.word(index) == 0)
    }

    pub fn overlaps(&self, other: &Self) -> bool {
        self.words.iter().zip(&other.words).any(|(ours, theirs)| ours & theirs != 0)
    }

    fn word(&self, index: usize) -> u64 {
        self.words.get(index).copied().unwrap_or(0)
    }
}

fn set_bits(mut word: u64) -> impl Iterator<Item = u32> {
    std::iter::from_fn(move || {
        let bit = (word != 0).then(|| word.trailing_zeros())?;
        word &= word - 1;
        Some(bit)
    })
}

impl BitAnd for &CpuSet {
    type Output = CpuSet;

    fn bitand(self, other: Self) -> CpuSet {
        CpuSet::from_words(self.words.iter().zip(&other.words).map(|(a, b)| a & b).collect())
    }
}

impl Sub for &CpuSet {
    type Output = CpuSet;

    fn sub(self, other: Self) -> CpuSet {
        let words = self.words.iter().enumerate();
        CpuSet::from_words(words.map(|(index, word)| word & !other.word(index)).collect())
    }
}

impl BitOrAssign<&CpuSet> for CpuSet {
    fn bitor_assign(&mut self, other: &CpuSet) {
        self.words.resize(self.words.len().max(other.words.len()), 0);
        for (ours, theirs) in self.words.iter_mut().zip(&other.words) {
            *ours |= theirs;
        }
    }
}

impl Extend<Cpu> for CpuSet {
    fn extend<I: IntoIterator<Item = Cpu>>(&mut self, cpus: I) {
        cpus.into_iter().for_each(|cpu| self.insert(cpu));
    }
}

impl FromIterator<Cpu> for CpuSet {
    fn from_iter<I: IntoIterator<Item = Cpu>>(cpus: I) -> Self {
        let mut set = Self::default();
        set.extend(cpus);
        set
    }
}

/// The union.
impl<'a> FromIterator<&'a CpuSet> for CpuSet {
    fn from_iter<I: IntoIterator<Item = &'a CpuSet>>(sets: I) -> Self {
        let mut union = Self::default();
        sets.into_iter().for_each(|set| union |= set);
        union
    }
}

impl FromStr for CpuSet {
    type Err = BadCpuSet;

    fn from_str(text: &str) -> Result<Self, BadCpuSet> {
        let number = |digits: &str| digits.trim().parse().ok().filter(|cpu| *cpu < CPU_LIMIT);
        let mut set = Self::default();
        for range in text.trim().split(',').filter(|range| !range.is_empty()) {
            let (first, last) = range.split_once('-').unwrap_or((range, range));
            match (number(first), number(last)) {
                (Some(first), Some(last)) if first <= last => set.extend((first..=last).map(Cpu)),
                _ => return Err(BadCpuSet::new(text)),
            }
        }
        Ok(set)
    }
}

impl fmt::Display for CpuSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let cpus: Vec<u32> = self.iter().map(|Cpu(cpu)| cpu).collect();
        let ranges = cpus.chunk_by(|a, b| a + 1 == *b).map(|run| match run {
            [first, .., last] => format!("{first}-{last}"),
            _ => run[0].to_string(),
        });
        f.pad(&ranges.collect::<Vec<_>>().join(","))
    }
}

impl fmt::Debug for CpuSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{{{self}}}")
    }
}

impl From<CpuSet> for String {
    fn from(set: CpuSet) -> Self {
        set.to_string()
    }
}

impl TryFrom<String> for CpuSet {
    type Error = BadCpuSet;

    fn try_from(text: String) -> Result<Self, BadCpuSet> {
        text.parse()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn set(text: &str) -> CpuSet {
        text.parse().unwrap()
    }

    #[test]
    fn lists_and_masks_agree() {
        assert_eq!(CpuSet::from_mask("0000,00000001,80000003"), Ok(set("0-1,31-32")));
        assert_eq!(CpuSet::from_mask("00000000,00000000"), Ok(set("")));
        assert_eq!(set("8,0-3,64,63").to_string(), "0-3,8,63-64");
    }

    #[test]
    fn sets_of_different_lengths_compare_by_content() {
        assert_eq!(&set("1,700") & &set("1,699"), set("1"));
        assert_eq!(&set("1,700") - &set("700"), set("1"));
        assert!(set("1").is_subset(&set("1,700")));
        assert!(!set("1,700").is_subset(&set("1")));
    }

    #[test]
    fn damaged_sets_are_refused() {
        for text in ["3-1", "a", "1-", "-1", "0-4000000000"] {
            assert!(text.parse::<CpuSet>().is_err(), "{text}");
        }
        assert!(CpuSet::from_mask("").is_err());
        assert!(CpuSet::from_mask(&"f,".repeat(9000)).is_err());
    }
}
