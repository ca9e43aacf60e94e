//! Notices writes to containers' cpusets where the write probe cannot attach. It cannot name the writer.

use std::collections::{BTreeMap, HashMap};
use std::io;

use agent_engine::ids::ContainerId;
use agent_engine::view::Lifecycle;
use futures_util::{FutureExt, StreamExt};
use inotify::{EventOwned, EventStream, Inotify, WatchDescriptor, WatchMask};

use super::cgroups::Cgroups;

pub struct CpusetWatch {
    events: EventStream<Vec<u8>>,
    /// `None` where the watch could not be added, which leaves that container to the scan.
    watches: BTreeMap<ContainerId, Option<WatchDescriptor>>,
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
        match self.events.next().await {
            Some(Ok(event)) => self.note(&event),
            _ => std::future::pending().await,
        }
    }

    fn note(&mut self, event: &EventOwned) {
        self.written.extend(self.containers.get(&event.wd).cloned());
    }

    /// Touches the containers that were written, and watches those that are new.
    pub fn apply(&mut self, cgroups: &mut Cgroups) {
        while let Some(Some(Ok(event))) = self.events.next().now_or_never() {
            self.note(&event);
        }
        let mut inotify = self.events.watches();
        self.watches.retain(|id, watch| {
            let stays =
                cgroups.containers.get(id).is_some_and(|tracked| tracked.container.lifecycle != Lifecycle::Exited);
            if let Some(watch) = watch.take_if(|_| !stays) {
                self.containers.remove(&watch);
                // It fails only if the watch has gone with its file.
                let _ = inotify.remove(watch);
            }
            stays
        });
        for (id, tracked) in
            cgroups.containers.iter().filter(|(_, tracked)| tracked.container.lifecycle != Lifecycle::Exited)
        {
            if !self.watches.contains_key(id) {
                let watch = inotify
                    .add(cgroups.cgroupfs.dir(&tracked.container.cgroup).join("cpuset.cpus"), WatchMask::MODIFY)
                    .ok();
                self.containers.extend(watch.clone().map(|watch| (watch, id.clone())));
                self.watches.insert(id.clone(), watch);
                self.written.push(id.clone());
            }
        }
        for id in self.written.drain(..) {
            cgroups.containers.touch(&id);
        }
    }
}
