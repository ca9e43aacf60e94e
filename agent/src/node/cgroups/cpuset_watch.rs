//! Detects writes to containers' cpusets with inotify, where the write probe cannot attach. It cannot name the writer.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::io;
use std::path::PathBuf;

use agent_engine::ids::ContainerId;
use futures_util::{FutureExt, StreamExt};
use inotify::{EventMask, EventOwned, WatchDescriptor, WatchMask};

use super::containers::Containers;
use crate::sources::inotify::Events;

pub(crate) struct CpusetWatch {
    events: Events,
    /// Each container's cgroup directory and inotify watch.
    watches: BTreeMap<ContainerId, (PathBuf, WatchDescriptor)>,
    containers: HashMap<WatchDescriptor, ContainerId>,
    written: Vec<ContainerId>,
    /// Events were lost, so any container may have been written.
    overflowed: bool,
    unwatched: BTreeSet<ContainerId>,
}

impl CpusetWatch {
    /// Opens inotify, to detect writes to containers' `cpuset.cpus` while the write probes are down. It watches nothing
    /// until [`Self::follow`] adds a container.
    pub(crate) fn new() -> io::Result<Self> {
        let events = Events::new()?;
        Ok(Self {
            events,
            watches: BTreeMap::default(),
            containers: HashMap::default(),
            written: Vec::default(),
            overflowed: Default::default(),
            unwatched: BTreeSet::default(),
        })
    }

    /// Whether every container has a watch. False when, for example, the node has run out of inotify watches.
    pub(crate) fn is_complete(&self) -> bool {
        self.unwatched.is_empty()
    }

    /// Waits until a watched `cpuset.cpus` is written. Cancel-safe.
    pub(crate) async fn changed(&mut self) {
        if !self.written.is_empty() {
            return;
        }
        match self.events.next().await {
            Some(event) => self.note(event),
            None => std::future::pending().await,
        }
    }

    /// Records which container an inotify event concerns, or that events were lost.
    fn note(&mut self, event: io::Result<EventOwned>) {
        match event {
            Ok(event) if !event.mask.contains(EventMask::Q_OVERFLOW) => {
                self.written.extend(self.containers.get(&event.wd).cloned());
            }
            _ => self.overflowed = true,
        }
    }

    /// Marks stale the containers whose cpusets were written, or all containers if events were lost.
    pub(crate) fn touch_written(&mut self, containers: &mut Containers) {
        while !self.overflowed
            && let Some(Some(event)) = self.events.next().now_or_never()
        {
            self.note(event);
        }
        if std::mem::take(&mut self.overflowed) {
            containers.touch_all();
        }
        for id in self.written.drain(..) {
            containers.touch(&id);
        }
    }

    /// Watches the container's `cpuset.cpus` in the directory `cgroup`, or stops watching for `None`.
    pub(crate) fn follow(&mut self, id: ContainerId, cgroup: Option<PathBuf>) {
        self.unwatched.remove(&id);
        if self.watches.get(&id).map(|(watched, _)| watched) == cgroup.as_ref() {
            return;
        }
        let mut inotify = self.events.watches();
        if let Some((_, watch)) = self.watches.remove(&id) {
            self.containers.remove(&watch);
            // It fails only if the watch has gone with its file.
            let _ = inotify.remove(watch);
        }
        let Some(cgroup) = cgroup else { return };
        let Ok(watch) = inotify.add(cgroup.join("cpuset.cpus"), WatchMask::MODIFY) else {
            self.unwatched.insert(id);
            return;
        };
        self.containers.insert(watch.clone(), id.clone());
        // The cpuset may have been written between the last read and this watch.
        self.written.push(id.clone());
        self.watches.insert(id, (cgroup, watch));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sources::test_tree::Tree;

    #[tokio::test]
    async fn the_watch_moves_with_the_cgroup_that_has_the_cpuset() {
        let tree = Tree::with(&[("scope/cpuset.cpus", ""), ("scope/container/cpuset.cpus", "2")]);
        let (mut watch, id) = (CpusetWatch::new().unwrap(), ContainerId::from("c"));
        for cgroup in ["scope", "scope/container"] {
            watch.follow(id.clone(), Some(tree.root().join(cgroup)));
            watch.changed().await;
            assert_eq!(std::mem::take(&mut watch.written), std::slice::from_ref(&id));
        }
        tree.write("scope/container/cpuset.cpus", "3");
        while watch.written.is_empty() {
            tokio::time::timeout(std::time::Duration::from_mins(1), watch.changed()).await.unwrap();
        }
        watch.follow(id.clone(), Some(tree.root().join("missing")));
        assert!(!watch.is_complete());
        watch.follow(id, None);
        assert!(watch.watches.is_empty() && watch.containers.is_empty() && watch.is_complete());
    }
}
