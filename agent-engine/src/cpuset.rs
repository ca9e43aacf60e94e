//! Sets of CPUs, read and written as Linux lists such as `0-1,4`.

use std::fmt;
use std::ops::{BitAnd, BitAndAssign, BitOr, BitOrAssign, BitXor, Sub, SubAssign};
use std::str::FromStr;

use serde::{Deserialize, Deserializer, Serialize, Serializer, de};
use smallvec::SmallVec;

use crate::text::Text;

/// One more than the highest CPU number; no Linux configuration goes further.
pub const CPU_LIMIT: u32 = 8192;
/// The most bytes in a CPU list; more than any list of distinct CPUs below [`CPU_LIMIT`] needs.
const LIST_LIMIT: usize = 64 * 1024;
const WORD: u32 = u64::BITS;

/// A logical CPU's number, below [`CPU_LIMIT`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "u32")]
pub struct Cpu(u32);

impl Cpu {
    pub fn number(self) -> u32 {
        self.0
    }

    pub fn index(self) -> usize {
        self.0 as usize
    }
}

impl TryFrom<u32> for Cpu {
    type Error = CpuListError;

    fn try_from(number: u32) -> Result<Self, CpuListError> {
        if number < CPU_LIMIT { Ok(Self(number)) } else { Err(CpuListError::TooHigh(number.to_string().into())) }
    }
}

impl FromStr for Cpu {
    type Err = CpuListError;

    fn from_str(text: &str) -> Result<Self, CpuListError> {
        if text.is_empty() || !text.bytes().all(|byte| byte.is_ascii_digit()) {
            return Err(CpuListError::NotANumber(Text::excerpt(text)));
        }
        text.parse::<u32>().map_err(|_| CpuListError::TooHigh(Text::excerpt(text)))?.try_into()
    }
}

impl fmt::Display for Cpu {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(out)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum CpuListError {
    #[error("\"{0}\" is not a CPU number; write a list such as 0-1,4")]
    NotANumber(Text),
    #[error("CPU {0} is past the limit of {max}", max = CPU_LIMIT - 1)]
    TooHigh(Text),
    #[error("the CPU range {0}-{1} runs backwards")]
    Backwards(Cpu, Cpu),
    #[error("the CPU list is longer than {LIST_LIMIT} bytes")]
    TooLong,
}

/// A set of CPUs. Use `&a | &b`, `&a & &b`, `&a - &b` and `&a ^ &b` for set algebra.
#[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct CpuSet {
    /// Never ends in a zero word, so that equal sets compare equal. The first 128 CPUs need no allocation.
    words: SmallVec<[u64; 2]>,
}

impl CpuSet {
    pub const fn new() -> Self {
        Self { words: SmallVec::new_const() }
    }

    /// The set of the bits in a kernel `cpumask`.
    pub fn from_words(words: &[u64]) -> Self {
        let bits =
            |(base, &word): (u32, &u64)| (0..WORD).filter(move |bit| word >> bit & 1 != 0).map(move |bit| base + bit);
        let numbers = (0..).step_by(WORD as usize).zip(words).filter(|(_, word)| **word != 0).flat_map(bits);
        numbers.filter_map(|number| Cpu::try_from(number).ok()).collect()
    }

    pub fn insert(&mut self, cpu: Cpu) {
        let word = (cpu.0 / WORD) as usize;
        if self.words.len() <= word {
            self.words.resize(word + 1, 0);
        }
        self.words[word] |= 1 << (cpu.0 % WORD);
    }

    pub fn contains(&self, cpu: Cpu) -> bool {
        self.word((cpu.0 / WORD) as usize) & (1 << (cpu.0 % WORD)) != 0
    }

    pub fn len(&self) -> usize {
        self.words.iter().map(|word| word.count_ones() as usize).sum()
    }

    pub fn is_empty(&self) -> bool {
        self.words.is_empty()
    }

    pub fn is_subset(&self, other: &Self) -> bool {
        self.words.iter().enumerate().all(|(index, word)| word & !other.word(index) == 0)
    }

    pub fn intersects(&self, other: &Self) -> bool {
        self.words.iter().zip(&other.words).any(|(ours, theirs)| ours & theirs != 0)
    }

    /// The size of the intersection, without building it.
    pub(crate) fn count_common(&self, other: &Self) -> usize {
        self.words.iter().zip(&other.words).map(|(ours, theirs)| (ours & theirs).count_ones() as usize).sum()
    }

    /// The CPUs in ascending order.
    pub fn iter(&self) -> impl Iterator<Item = Cpu> + '_ {
        (0u32..).zip(&self.words).flat_map(|(index, &word)| {
            let nonzero = |bits: u64| (bits != 0).then_some(bits);
            std::iter::successors(nonzero(word), move |bits| nonzero(bits & (bits - 1)))
                .map(move |bits| Cpu(index * WORD + bits.trailing_zeros()))
        })
    }

    pub fn first(&self) -> Option<Cpu> {
        self.iter().next()
    }

    /// The set as a bitmap, lowest CPUs first, with no trailing zero words.
    pub fn words(&self) -> &[u64] {
        &self.words
    }

    /// The bitmap's word at `index`, or zero past the end.
    fn word(&self, index: usize) -> u64 {
        self.words.get(index).copied().unwrap_or(0)
    }

    /// Drops trailing zero words.
    fn trim(&mut self) {
        while self.words.last() == Some(&0) {
            self.words.pop();
        }
    }

    /// Applies a bitwise `operation` with `other`, in place.
    fn combine(&mut self, other: &Self, operation: impl Fn(u64, u64) -> u64) {
        self.words.resize(self.words.len().max(other.words.len()), 0);
        for (index, word) in self.words.iter_mut().enumerate() {
            *word = operation(*word, other.word(index));
        }
        self.trim();
    }

    /// The result of a bitwise `operation` with `other`, as a new set.
    fn combined(&self, other: &Self, operation: impl Fn(u64, u64) -> u64) -> Self {
        let word = |index| operation(self.word(index), other.word(index));
        // Find the length first: most results are empty, and then allocate nothing however high the CPU numbers are.
        let last = (0..self.words.len().max(other.words.len())).rfind(|&index| word(index) != 0);
        Self { words: (0..last.map_or(0, |last| last + 1)).map(word).collect() }
    }

    /// Inserts `first..=last` a word at a time, so that a list of many wide ranges still parses quickly.
    fn insert_range(&mut self, first: Cpu, last: Cpu) {
        self.insert(last);
        for index in first.0 / WORD..=last.0 / WORD {
            let low = first.0.saturating_sub(index * WORD);
            let high = (last.0 - index * WORD).min(WORD - 1);
            self.words[index as usize] |= (u64::MAX << low) & (u64::MAX >> (WORD - 1 - high));
        }
    }
}

impl BitOr for &CpuSet {
    type Output = CpuSet;
    fn bitor(self, other: Self) -> CpuSet {
        self.combined(other, |ours, theirs| ours | theirs)
    }
}

impl BitAnd for &CpuSet {
    type Output = CpuSet;
    fn bitand(self, other: Self) -> CpuSet {
        self.combined(other, |ours, theirs| ours & theirs)
    }
}

impl BitXor for &CpuSet {
    type Output = CpuSet;
    fn bitxor(self, other: Self) -> CpuSet {
        self.combined(other, |ours, theirs| ours ^ theirs)
    }
}

impl Sub for &CpuSet {
    type Output = CpuSet;
    fn sub(self, other: Self) -> CpuSet {
        self.combined(other, |ours, theirs| ours & !theirs)
    }
}

impl BitOrAssign<&Self> for CpuSet {
    fn bitor_assign(&mut self, other: &Self) {
        self.combine(other, |ours, theirs| ours | theirs);
    }
}

impl BitAndAssign<&Self> for CpuSet {
    fn bitand_assign(&mut self, other: &Self) {
        self.combine(other, |ours, theirs| ours & theirs);
    }
}

impl SubAssign<&Self> for CpuSet {
    fn sub_assign(&mut self, other: &Self) {
        self.combine(other, |ours, theirs| ours & !theirs);
    }
}

impl From<Cpu> for CpuSet {
    fn from(cpu: Cpu) -> Self {
        std::iter::once(cpu).collect()
    }
}

impl FromIterator<Cpu> for CpuSet {
    fn from_iter<I: IntoIterator<Item = Cpu>>(cpus: I) -> Self {
        let mut set = Self::new();
        cpus.into_iter().for_each(|cpu| set.insert(cpu));
        set
    }
}

/// Collects the union.
impl<'a> FromIterator<&'a Self> for CpuSet {
    fn from_iter<I: IntoIterator<Item = &'a Self>>(sets: I) -> Self {
        let mut union = Self::new();
        sets.into_iter().for_each(|set| union |= set);
        union
    }
}

impl FromStr for CpuSet {
    type Err = CpuListError;

    fn from_str(text: &str) -> Result<Self, CpuListError> {
        if text.len() > LIST_LIMIT {
            return Err(CpuListError::TooLong);
        }
        let mut set = Self::new();
        if text.trim().is_empty() {
            return Ok(set);
        }
        for range in text.split(',') {
            let (first, last) = range.split_once('-').unwrap_or((range, range));
            let (first, last) = (first.trim().parse()?, last.trim().parse()?);
            if first > last {
                return Err(CpuListError::Backwards(first, last));
            }
            set.insert_range(first, last);
        }
        Ok(set)
    }
}

impl fmt::Display for CpuSet {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut ranges = Vec::new();
        let mut cpus = self.iter().peekable();
        while let Some(first) = cpus.next() {
            let mut last = first;
            while let Some(next) = cpus.next_if(|next| next.0 == last.0 + 1) {
                last = next;
            }
            ranges.push(if first == last { first.to_string() } else { format!("{first}-{last}") });
        }
        out.pad(&ranges.join(","))
    }
}

impl fmt::Debug for CpuSet {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "[{self}]")
    }
}

impl Serialize for CpuSet {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for CpuSet {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct List;
        impl de::Visitor<'_> for List {
            type Value = CpuSet;

            fn expecting(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
                out.write_str("a CPU list such as \"0-1,4\"")
            }

            fn visit_str<E: de::Error>(self, list: &str) -> Result<CpuSet, E> {
                list.parse().map_err(E::custom)
            }

            // YAML reads an unquoted single CPU as a number.
            fn visit_u64<E: de::Error>(self, cpu: u64) -> Result<CpuSet, E> {
                self.visit_str(&cpu.to_string())
            }
        }
        deserializer.deserialize_any(List)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use proptest::prelude::*;

    use super::*;

    #[test]
    fn lists_come_out_canonical() {
        for (written, canonical) in
            [("", ""), ("\n", ""), ("3,2,1\n", "1-3"), (" 4 , 0-1", "0-1,4"), ("60-130,64", "60-130"), ("8191", "8191")]
        {
            assert_eq!(written.parse::<CpuSet>().unwrap().to_string(), canonical);
        }
    }

    #[test]
    fn bad_lists_are_refused_with_the_cause() {
        for (written, cause) in [
            ("0-4000000000", "past the limit"),
            ("0-99999999999999999999", "past the limit"),
            ("8192", "past the limit"),
            ("3-1", "backwards"),
            ("1,,2", "not a CPU number"),
            ("-1", "not a CPU number"),
            ("+1", "not a CPU number"),
            (&"1,".repeat(LIST_LIMIT), "longer than"),
        ] {
            let error = written.parse::<CpuSet>().unwrap_err().to_string();
            assert!(error.contains(cause), "{error}");
        }
    }

    proptest! {
        #[test]
        fn algebra_matches_an_ordered_set(
            left in prop::collection::btree_set(0..200u32, 0..150),
            right in prop::collection::btree_set(0..300u32, 0..150),
        ) {
            let set = |numbers: &BTreeSet<u32>| numbers.iter().map(|&number| Cpu(number)).collect::<CpuSet>();
            let (ours, theirs) = (set(&left), set(&right));
            prop_assert_eq!(&ours | &theirs, set(&(&left | &right)));
            prop_assert_eq!(&ours & &theirs, set(&(&left & &right)));
            prop_assert_eq!(&ours - &theirs, set(&(&left - &right)));
            prop_assert_eq!(&ours ^ &theirs, set(&(&left ^ &right)));
            prop_assert_eq!(ours.is_subset(&theirs), left.is_subset(&right));
            prop_assert_eq!(ours.count_common(&theirs), (&left & &right).len());
            prop_assert_eq!(ours.to_string().parse::<CpuSet>().unwrap(), ours);
        }
    }
}
