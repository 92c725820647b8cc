//! A set of sinks, as a bitmap.

use smallvec::SmallVec;

const BITS: usize = u64::BITS as usize;

/// Each sink is its index in the router, or its slot in a summary row. Every event in memory has several of these sets,
/// so the first 128 sinks are stored inline: allocating the sets slows delivery.
///
/// The last word is never zero, so equal sets have equal words.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct SinkSet(SmallVec<[u64; 2]>);

impl SinkSet {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn contains(&self, sink: usize) -> bool {
        self.0.get(sink / BITS).is_some_and(|word| word >> (sink % BITS) & 1 == 1)
    }

    /// Returns the sinks in ascending order.
    pub fn iter(&self) -> impl Iterator<Item = usize> {
        self.0.iter().enumerate().flat_map(|(at, &word)| {
            let without_lowest = |word: &u64| Some(word & word.wrapping_sub(1));
            let remainders = std::iter::successors(Some(word), without_lowest).take_while(|word| *word != 0);
            remainders.map(move |word| at * BITS + word.trailing_zeros() as usize)
        })
    }

    pub fn is_superset(&self, other: &Self) -> bool {
        self.0.len() >= other.0.len() && self.0.iter().zip(&other.0).all(|(own, other)| own & other == *other)
    }

    pub fn is_disjoint(&self, other: &Self) -> bool {
        self.0.iter().zip(&other.0).all(|(own, other)| own & other == 0)
    }

    pub fn insert(&mut self, sink: usize) {
        self.grow(sink / BITS + 1);
        self.0[sink / BITS] |= 1 << (sink % BITS);
    }

    pub fn remove(&mut self, sink: usize) {
        if let Some(word) = self.0.get_mut(sink / BITS) {
            *word &= !(1 << (sink % BITS));
            self.trim();
        }
    }

    pub fn insert_all(&mut self, other: &Self) {
        self.grow(other.0.len());
        for (own, other) in self.0.iter_mut().zip(&other.0) {
            *own |= other;
        }
    }

    pub fn remove_all(&mut self, other: &Self) {
        for (own, other) in self.0.iter_mut().zip(&other.0) {
            *own &= !other;
        }
        self.trim();
    }

    fn grow(&mut self, words: usize) {
        while self.0.len() < words {
            self.0.push(0);
        }
    }

    fn trim(&mut self) {
        while self.0.last() == Some(&0) {
            self.0.pop();
        }
    }
}

impl FromIterator<usize> for SinkSet {
    fn from_iter<I: IntoIterator<Item = usize>>(sinks: I) -> Self {
        let mut set = Self::default();
        for sink in sinks {
            set.insert(sink);
        }
        set
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn it_agrees_with_a_tree_set() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..2000 {
            let mut draw = || BTreeSet::from_iter((0..random.u8(..5)).map(|_| random.usize(..8) * 43));
            let [left, right] = [draw(), draw()];
            let [mut own, other] = [&left, &right].map(|set| SinkSet::from_iter(set.iter().copied()));
            assert_eq!(own.is_superset(&other), left.is_superset(&right));
            assert_eq!(own.is_disjoint(&other), left.is_disjoint(&right));
            own.insert_all(&other);
            assert!(own.iter().eq(&left | &right));
            own.remove_all(&other);
            assert_eq!(own, SinkSet::from_iter(&left - &right));
            for sink in left {
                own.remove(sink);
            }
            assert!(own.is_empty());
        }
    }
}
