//! Finds what has changed between two maps of copy-on-write values, without reading the values.

use std::collections::BTreeMap;
use std::sync::Arc;

/// Makes `copy` equal to `original`, which must be sorted by key. Returns the keys added, removed or changed.
pub fn sync_map<'a, K: Ord + Clone + 'a, V: 'a>(
    copy: &mut BTreeMap<K, Arc<V>>,
    original: impl Iterator<Item = (&'a K, &'a Arc<V>)>,
) -> Vec<K> {
    let mut changes = Vec::new();
    let mut before = copy.iter().peekable();
    for (key, value) in original {
        while let Some((gone, _)) = before.next_if(|(old, _)| *old < key) {
            changes.push((gone.clone(), None));
        }
        // A value that the copy shares cannot have been changed in place.
        if !before.next_if(|(old, _)| *old == key).is_some_and(|(_, old)| Arc::ptr_eq(old, value)) {
            changes.push((key.clone(), Some(value)));
        }
    }
    changes.extend(before.map(|(gone, _)| (gone.clone(), None)));
    for (key, value) in &changes {
        match value {
            Some(value) => copy.insert(key.clone(), Arc::clone(value)),
            None => copy.remove(key),
        };
    }
    changes.into_iter().map(|(key, _)| key).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_came_went_or_changed_is_reported() {
        let (mut original, mut copy) = (BTreeMap::from([2, 3, 4, 5, 7].map(|key| (key, Arc::new(0)))), BTreeMap::new());
        assert_eq!(sync_map(&mut copy, original.iter()), [2, 3, 4, 5, 7]);
        assert!(sync_map(&mut copy, original.iter()).is_empty());

        original.retain(|key, _| ![3, 7].contains(key));
        original.extend([1, 4, 6].map(|key| (key, Arc::new(1))));
        assert_eq!(sync_map(&mut copy, original.iter()), [1, 3, 4, 6, 7]);
        assert_eq!(copy, original);
    }
}
