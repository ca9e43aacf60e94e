//! Finds the open incidents that have a root or a finding, each by its place in the order of opening.

use std::collections::BTreeMap;

use smallvec::SmallVec;

/// The places, in order, that have each key.
pub(super) struct Places<K>(BTreeMap<K, SmallVec<[usize; 2]>>);

impl<K> Default for Places<K> {
    fn default() -> Self {
        Self(BTreeMap::new())
    }
}

impl<K: Ord> Places<K> {
    pub(super) fn of(&self, key: &K) -> &[usize] {
        self.0.get(key).map_or(&[], SmallVec::as_slice)
    }

    pub(super) fn add(&mut self, key: K, place: usize) {
        let places = self.0.entry(key).or_default();
        if let Err(index) = places.binary_search(&place) {
            places.insert(index, place);
        }
    }

    pub(super) fn remove(&mut self, key: &K, place: usize) {
        if let Some(places) = self.0.get_mut(key) {
            places.retain(|known| *known != place);
        }
    }
}
