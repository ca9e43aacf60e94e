//! Looks up open incidents by root or by finding.

use std::collections::BTreeMap;

use smallvec::SmallVec;

/// Maps each key to the sorted positions, in the list of open incidents, of the incidents that have it.
pub(super) struct IncidentIndex<K>(BTreeMap<K, SmallVec<[usize; 2]>>);

impl<K> Default for IncidentIndex<K> {
    fn default() -> Self {
        Self(BTreeMap::new())
    }
}

impl<K: Ord> IncidentIndex<K> {
    /// The positions of the incidents that have `key`, oldest first.
    pub(super) fn of(&self, key: &K) -> &[usize] {
        self.0.get(key).map_or(&[], SmallVec::as_slice)
    }

    /// Notes that the incident at `position` has `key`.
    pub(super) fn add(&mut self, key: K, position: usize) {
        let positions = self.0.entry(key).or_default();
        if let Err(index) = positions.binary_search(&position) {
            positions.insert(index, position);
        }
    }

    /// Notes that the incident at `position` no longer has `key`.
    pub(super) fn remove(&mut self, key: &K, position: usize) {
        if let Some(positions) = self.0.get_mut(key) {
            positions.retain(|known| *known != position);
        }
    }
}
