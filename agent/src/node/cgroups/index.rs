//! Every cgroup by its ID, because the probes count by ID.

use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};

use agent_engine::cgroup_path::{CgroupKind, classify, is_pod_of_unknown_layout, is_qos_slice};
use agent_engine::ids::{CgroupId, CgroupPath, ContainerId};
use agent_engine::time::{Duration, Timestamp, after};

/// An exiting task keeps its cgroup after `rmdir`, so the probes can name one that is gone.
const TOMBSTONE_LIFE: Duration = Duration::from_secs(30);
const TOMBSTONE_LIMIT: usize = 8192;

#[derive(Debug)]
pub(crate) struct Cgroup {
    pub path: CgroupPath,
    pub kind: CgroupKind,
}

#[derive(Default)]
pub(crate) struct CgroupIndex {
    by_id: HashMap<CgroupId, Cgroup>,
    /// The cgroups that still exist, sorted by path so that a cgroup's descendants are adjacent.
    live: BTreeMap<CgroupPath, CgroupId>,
    tombstones: VecDeque<(Timestamp, CgroupId)>,
    /// Every `QoS` slice that has been seen.
    pub qos_slices: BTreeSet<CgroupPath>,
    /// The live cgroups that look like pods' and cannot be classified.
    pub unknown_pods: BTreeSet<CgroupPath>,
}

impl CgroupIndex {
    /// The cgroup with this ID, even if it was removed a short while ago.
    pub(crate) fn get(&self, id: CgroupId) -> Option<&Cgroup> {
        self.by_id.get(&id)
    }

    /// The path of the cgroup with this ID, or the text `(a cgroup that is gone)` if the ID is not known.
    pub(crate) fn path(&self, id: CgroupId) -> CgroupPath {
        self.get(id).map_or_else(|| "(a cgroup that is gone)".into(), |cgroup| cgroup.path.clone())
    }

    /// The IDs of the cgroups that still exist.
    pub(crate) fn live(&self) -> impl Iterator<Item = CgroupId> {
        self.live.values().copied()
    }

    /// Whether the cgroup still exists.
    pub(crate) fn is_live(&self, id: CgroupId) -> bool {
        self.get(id).is_some_and(|cgroup| self.live.get(&cgroup.path) == Some(&id))
    }

    /// The container that the cgroup is, or lies in.
    pub(crate) fn container(&self, id: CgroupId) -> Option<&ContainerId> {
        match &self.get(id)?.kind {
            CgroupKind::Container { id, .. } => Some(id),
            CgroupKind::Host | CgroupKind::Pod(_) | CgroupKind::Helper(_) => None,
        }
    }

    /// The live descendants of `path`.
    pub(crate) fn below(&self, path: &CgroupPath) -> impl Iterator<Item = (CgroupId, &Cgroup)> {
        let prefix = format!("{}/", path.raw().trim_end_matches('/'));
        let from: CgroupPath = prefix.as_str().into();
        let inside = self.live.range(from..).take_while(move |(path, _)| path.raw().starts_with(&prefix));
        inside.filter_map(|(_, &id)| Some((id, self.get(id)?)))
    }

    /// Adds a cgroup, and returns it unless it was already known.
    pub(crate) fn insert(&mut self, id: CgroupId, path: CgroupPath, now: Timestamp) -> Option<&Cgroup> {
        if self.by_id.contains_key(&id) {
            return None;
        }
        if is_qos_slice(&path) {
            self.qos_slices.insert(path.clone());
        }
        self.unknown_pods.extend(is_pod_of_unknown_layout(&path).then(|| path.clone()));
        if let Some(replaced) = self.live.insert(path.clone(), id) {
            self.add_tombstone(replaced, now);
        }
        Some(self.by_id.entry(id).or_insert(Cgroup { kind: classify(&path), path }))
    }

    /// Marks a cgroup as removed, and returns it if it was live.
    pub(crate) fn remove(&mut self, id: CgroupId, now: Timestamp) -> Option<&Cgroup> {
        if !self.is_live(id) {
            return None;
        }
        let path = &self.by_id.get(&id)?.path;
        self.live.remove(path);
        self.unknown_pods.remove(path);
        self.add_tombstone(id, now);
        self.get(id)
    }

    /// Keeps a removed cgroup's entry for `TOMBSTONE_LIFE`.
    fn add_tombstone(&mut self, id: CgroupId, now: Timestamp) {
        self.tombstones.push_back((now, id));
        self.sweep(now);
    }

    /// Drops the tombstones that have expired or exceed `TOMBSTONE_LIMIT`.
    pub(crate) fn sweep(&mut self, now: Timestamp) {
        while let Some(&(removed, id)) = self.tombstones.front()
            && (self.tombstones.len() > TOMBSTONE_LIMIT || after(removed, TOMBSTONE_LIFE) < now)
        {
            self.tombstones.pop_front();
            self.by_id.remove(&id);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const START: Timestamp = Timestamp::UNIX_EPOCH;

    #[test]
    fn below_stops_at_names_that_merely_start_the_same() {
        let mut tree = CgroupIndex::default();
        for (id, path) in (1..).zip(["/a", "/a.slice", "/a/b", "/a/b/c", "/ab"]) {
            tree.insert(CgroupId(id), path.into(), START);
        }
        assert_eq!(tree.below(&"/a".into()).map(|(id, _)| id.0).collect::<Vec<_>>(), [3, 4]);
    }

    #[test]
    fn a_removed_cgroup_keeps_its_name_for_a_while_and_churn_stays_bounded() {
        let mut tree = CgroupIndex::default();
        for id in (0..20_000).map(CgroupId) {
            tree.insert(id, "/job".into(), START);
            tree.remove(id, START);
        }
        assert_eq!((tree.path(CgroupId(19_999)).raw(), tree.by_id.len()), ("/job", TOMBSTONE_LIMIT));
        tree.sweep(after(START, 2 * TOMBSTONE_LIFE));
        assert!(tree.by_id.is_empty());
    }
}
