//! Notices writes to containers' cpusets where the write probe cannot attach. It cannot name the writer.

use std::collections::{BTreeMap, HashMap};
use std::io;
use std::path::PathBuf;

use agent_engine::ids::ContainerId;
use futures_util::{FutureExt, StreamExt};
use inotify::{EventOwned, EventStream, Inotify, WatchDescriptor, WatchMask};

use super::containers::Containers;

pub struct CpusetWatch {
    events: EventStream<Vec<u8>>,
    /// Each with its cgroup's directory.
    watches: BTreeMap<ContainerId, (PathBuf, WatchDescriptor)>,
    containers: HashMap<WatchDescriptor, ContainerId>,
    written: Vec<ContainerId>,
}

impl CpusetWatch {
    pub fn new() -> io::Result<Self> {
        let events = Inotify::init()?.into_event_stream(vec![0; 4096])?;
        Ok(Self { events, watches: BTreeMap::new(), containers: HashMap::new(), written: Vec::new() })
    }

    /// Returns after a write. Safe to cancel.
    pub async fn changed(&mut self) {
        if !self.written.is_empty() {
            return;
        }
        match self.events.next().await {
            Some(Ok(event)) => self.note(&event),
            _ => std::future::pending().await,
        }
    }

    fn note(&mut self, event: &EventOwned) {
        self.written.extend(self.containers.get(&event.wd).cloned());
    }

    pub fn touch_written(&mut self, containers: &mut Containers) {
        while let Some(Some(Ok(event))) = self.events.next().now_or_never() {
            self.note(&event);
        }
        for id in self.written.drain(..) {
            containers.touch(&id);
        }
    }

    /// Watches the container's cpuset in this cgroup, or no longer. One that cannot be watched is left to the scan.
    pub fn follow(&mut self, id: ContainerId, cgroup: Option<PathBuf>) {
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
        let Ok(watch) = inotify.add(cgroup.join("cpuset.cpus"), WatchMask::MODIFY) else { return };
        self.containers.insert(watch.clone(), id.clone());
        // It may have been written since it was read.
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
        watch.follow(id, None);
        assert!(watch.watches.is_empty() && watch.containers.is_empty());
    }
}
