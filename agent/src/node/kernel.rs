//! The kernel's side of the view: the probes and the cgroups, kept in step with each other.

use std::collections::{BTreeMap, BTreeSet};
use std::os::fd::{AsFd, OwnedFd};

use agent_engine::cpuset::CpuSet;
use agent_engine::ids::ContainerId;
use agent_engine::time::{Duration, Timestamp};
use agent_engine::view::{Lifecycle, NodeView, Source, SourceState};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use super::cgroups::Cgroups;
use super::containers::Containers;
use super::cpuset_watch::CpusetWatch;
use super::health;
use super::pace::Pace;
use super::strays::Strays;
use super::tree::Tree;
use crate::cli::flags::NodeFlags;
use crate::input::InputError;
use crate::metrics::{Metrics, WriteResult, WrittenFile};
use crate::probes::{Event, EventKind, Hierarchy, Owner, ProbeSetup, Probes};
use crate::sources::cgroups::{Cgroupfs, Version};

const PROBE_SOURCES: [Source; 4] =
    [Source::SchedulerProbes, Source::MigrationProbes, Source::WriteProbes, Source::LifecycleProbes];
const TICK: Duration = Duration::from_secs(1);
/// Every container is read again within this many ticks, for changes that come with no write.
const REREAD_TICKS: usize = 30;
const SCAN_PERIOD: Duration = Duration::from_mins(5);
/// The walk's period while events are being lost, or there are none.
const BLIND_SCAN_PERIOD: Duration = Duration::from_secs(2);
const STRAY_SEARCH_PERIOD: Duration = Duration::from_secs(5);

pub struct Kernel {
    pub cgroups: Cgroups,
    probes: Option<Probes>,
    events_ready: Option<AsyncFd<OwnedFd>>,
    cpuset_watch: Option<CpusetWatch>,
    metrics: Metrics,
    tick: Pace,
    scan: Pace,
    stray_search: Pace,
    /// Whether events were lost and no scan has made up for them yet.
    behind: bool,
    strays_unknown: bool,
}

impl Kernel {
    pub fn open(flags: &NodeFlags, view: &mut NodeView, metrics: Metrics, now: Timestamp) -> Result<Self, InputError> {
        let cgroupfs = Cgroupfs::open(&flags.cgroup_root)?;
        cgroupfs.effective(&"/".into())?;
        let hierarchy = match cgroupfs.version() {
            Version::V1 => Hierarchy::V1,
            Version::V2 => Hierarchy::V2,
        };
        // Before the first scan, so that no cgroup is made unseen between the two.
        let probes = Probes::attach(&ProbeSetup {
            sys_root: flags.sys_root.clone(),
            proc_root: flags.proc_root.clone(),
            hierarchy,
            write_probe: flags.write_probe,
        });
        match &probes {
            Ok(probes) => probes.sources().into_iter().for_each(|(source, state)| health::set(view, source, state)),
            Err(error) => {
                tracing::warn!("{error}");
                view.sources.extend(PROBE_SOURCES.map(|source| (source, SourceState::Down(error.to_string().into()))));
            }
        }
        let probes = probes.ok();
        let events_ready = probes.as_ref().and_then(|probes| {
            let descriptor = probes.as_fd().try_clone_to_owned().ok()?;
            // SAFETY: an `OwnedFd` stays open and the same for as long as the `AsyncFd` owns it.
            unsafe { AsyncFd::register_with_interest(descriptor, Interest::READABLE) }.ok()
        });
        let strays = Strays::new(flags.proc_root.clone());
        if view.is_up(Source::LifecycleProbes) && !strays.can_see() {
            let reason = "other processes' namespaces cannot be read, so a task moved out of its container would go \
                unseen; run in the host's PID namespace, with CAP_SYS_PTRACE";
            health::set(view, Source::LifecycleProbes, SourceState::Down(reason.into()));
        }
        let mut kernel = Self {
            cgroups: Cgroups {
                cgroupfs,
                tree: Tree::default(),
                containers: Containers::default(),
                strays,
                mounted_at: None,
            },
            probes,
            events_ready,
            cpuset_watch: if view.is_up(Source::WriteProbes) { None } else { CpusetWatch::new().ok() },
            metrics,
            tick: Pace::default(),
            scan: Pace::default(),
            stray_search: Pace::default(),
            behind: false,
            strays_unknown: true,
        };
        kernel.scan.is_due(SCAN_PERIOD, now);
        kernel.cgroups.scan(None, now)?;
        Ok(kernel)
    }

    /// Returns when a cgroup was made, removed, joined or written. Safe to cancel.
    pub async fn changed(&mut self) {
        let event = async {
            self.events_ready.as_ref()?.readable().await.ok()?.clear_ready();
            Some(())
        };
        let write = async {
            self.cpuset_watch.as_mut()?.changed().await;
            Some(())
        };
        tokio::select! {
            Some(()) = event => {}
            Some(()) = write => {}
            else => std::future::pending().await,
        }
    }

    /// Takes what the probes have seen.
    pub fn observe(&mut self, view: &mut NodeView, now: Timestamp) -> Result<(), InputError> {
        // Counters first: then the events that follow name every cgroup in them.
        let collected = self.probes.as_mut().map(Probes::collect).unwrap_or_default();
        let events = self.probes.as_mut().map(Probes::events).unwrap_or_default();
        self.count(&events);
        self.cgroups.apply(events, &mut view.activity, now);
        if self.behind {
            view.activity.gap = Some("the probes' ring buffer overflowed, so some cgroup events were lost".into());
        }
        self.cgroups.attribute(collected, &mut view.activity);

        let period = if self.behind || !view.is_up(Source::LifecycleProbes) { BLIND_SCAN_PERIOD } else { SCAN_PERIOD };
        if self.scan.is_due(period, now) {
            self.cgroups.scan(Some(now), now)?;
            if std::mem::take(&mut self.behind) {
                self.cgroups.containers.touch_all();
                self.strays_unknown = true;
            }
        }
        if let Some(watch) = &mut self.cpuset_watch {
            watch.touch_written(&mut self.cgroups.containers);
        }
        Ok(())
    }

    fn count(&mut self, events: &[Event]) {
        for event in events {
            match &event.kind {
                EventKind::Write { file, result, .. } => {
                    let result = if result.is_ok() { WriteResult::Ok } else { WriteResult::Error };
                    self.metrics.count_write(WrittenFile::named(file.raw()), result);
                }
                EventKind::Lost => self.behind = true,
                _ => {}
            }
        }
        if let Some(probes) = &self.probes {
            self.metrics.set_probe_drops(probes.drops());
        }
    }

    /// Reads the containers that were touched, and on each tick the owners and a share of the others.
    pub fn read(&mut self, owners: &BTreeMap<ContainerId, Owner>, now: Timestamp) -> Result<(), InputError> {
        let Cgroups { cgroupfs, tree, containers, strays, .. } = &mut self.cgroups;
        let mut suspects = BTreeSet::new();
        if self.tick.is_due(TICK, now) {
            tree.sweep(now);
            containers.touch_some(REREAD_TICKS);
            // No event tells that a container has exited while its cgroup stays, so these are looked at afresh.
            let promised = owners.values().map(|owner| &owner.cpus).collect();
            suspects.extend(containers.those_on(&promised).chain(owners.keys()).cloned());
            for id in &suspects {
                containers.touch_if_changed(id, cgroupfs);
            }
        }
        for id in containers.read(cgroupfs, tree, |id| strays.has(id), now)?.union(&suspects) {
            strays.keep_anchored(id, containers, cgroupfs);
        }
        if (self.strays_unknown || !strays.is_empty()) && self.stray_search.is_due(STRAY_SEARCH_PERIOD, now) {
            self.strays_unknown = false;
            strays.search(containers, cgroupfs);
        }
        Ok(())
    }

    /// Gives the view the containers as they are now, and follows up on those that differ.
    pub fn show_containers(&mut self, view: &mut NodeView) {
        let Cgroups { cgroupfs, containers, strays, .. } = &mut self.cgroups;
        for id in containers.copy_to(&mut view.containers) {
            let container = view.containers.get(&id);
            if container.is_none() {
                strays.forget(&id);
            }
            if let Some(watch) = &mut self.cpuset_watch {
                let alive = container.filter(|container| container.lifecycle != Lifecycle::Exited);
                watch.follow(id, alive.map(|container| cgroupfs.dir(&container.cgroup)));
            }
        }
    }

    /// Tells the probes whose each CPU and each moved thread is.
    pub fn publish(&mut self, owners: &BTreeMap<ContainerId, Owner>) {
        let threads = self.cgroups.strays.threads(&mut self.cgroups.containers);
        if let Some(probes) = &mut self.probes {
            let promised: CpuSet = owners.values().map(|owner| &owner.cpus).collect();
            probes.publish(&owners.values().cloned().collect::<Vec<_>>(), &promised);
            probes.follow(&threads);
        }
    }
}
