//! The kernel's side of the view: the probes and the cgroups, kept in step with each other.

use std::collections::{BTreeMap, BTreeSet};

use agent_engine::cpuset::CpuSet;
use agent_engine::ids::ContainerId;
use agent_engine::stalls::StallSettings;
use agent_engine::text::Text;
use agent_engine::time::{Duration, Timestamp};
use agent_engine::view::{Container, Lifecycle, NodeView, Occupant, Source, SourceState};

use super::account::Reading;
use super::attachment::Attachment;
use super::cgroups::Cgroups;
use super::cgroups::cpuset_watch::CpusetWatch;
use super::cgroups::moved_tasks::MovedTasks;
use super::health;
use super::periodic::Periodic;
use super::stalls::StallWatcher;
use crate::config::NodeFlags;
use crate::metrics::{CgroupWriteResult, Metrics, WrittenFile};
use crate::probes::{Event, EventKind, NoticedWrite, OwnedCpus, ProbeSetup, Probes, TakenStalls};
use crate::sources::cgroups::Cgroupfs;
use cli_common::input::InputError;

const TICK: Duration = Duration::from_secs(1);
/// For changes that raise no event, each container is checked within this many ticks, and each owner in `OWNER_TICKS`.
/// On a quiet node the ticks are 2 s apart.
const FULL_CHECK_TICKS: usize = 30;
const OWNER_TICKS: usize = 3;
const SCAN_PERIOD: Duration = Duration::from_mins(5);
/// The walk's period while events are being lost, or there are none.
const BLIND_SCAN_PERIOD: Duration = Duration::from_secs(2);
const STRAY_SEARCH_PERIOD: Duration = Duration::from_secs(5);
const CANNOT_SEE_TASKS: &str = "other processes' namespaces cannot be read, so a task moved out of its container \
    would go unseen; run in the host's PID namespace, with CAP_SYS_PTRACE";

pub(super) struct KernelState {
    pub cgroups: Cgroups,
    pub stalls: StallWatcher,
    /// Stalls from the probes, kept until their culprits can be named.
    taken_stalls: TakenStalls,
    attachment: Attachment,
    /// An inotify watch of cpusets, the fallback while the write probes are down.
    cpuset_watch: Option<CpusetWatch>,
    metrics: Metrics,
    tick: Periodic,
    scan: Periodic,
    stray_search: Periodic,
    /// Why events were lost, while no scan has made up for them.
    lost_events: Option<Text>,
    strays_unknown: bool,
}

impl KernelState {
    /// Opens the cgroup hierarchy, attaches the probes, and scans for containers.
    pub(super) fn open(
        flags: &NodeFlags,
        view: &mut NodeView,
        metrics: Metrics,
        now: Timestamp,
    ) -> Result<Self, InputError> {
        let (mounted, root) = (Cgroupfs::open(&flags.cgroup_root)?, "/".into());
        mounted.effective(&root)?;
        // Before the first scan, so that no cgroup is made unseen between the two.
        let attachment = Attachment::new(ProbeSetup::for_node(flags, mounted.version()), mounted.dir(&root), now);
        let cgroups = Cgroups::new(mounted, MovedTasks::new(flags.proc_root.clone()));
        let stalls = StallWatcher::new(flags.sys_root.clone());
        let mut kernel = Self {
            cgroups,
            stalls,
            taken_stalls: TakenStalls::default(),
            attachment,
            cpuset_watch: None,
            metrics,
            tick: Periodic::default(),
            scan: Periodic::default(),
            stray_search: Periodic::default(),
            lost_events: None,
            strays_unknown: true,
        };
        kernel.show_sources(view);
        // One that fails stays due, and `observe` gives its error.
        if kernel.cgroups.scan(None, now).is_ok() {
            kernel.scan.is_due(SCAN_PERIOD, now);
        }
        Ok(kernel)
    }

    /// Puts the probes' states in the view, and falls back on inotify while the write probes are down.
    fn show_sources(&mut self, view: &mut NodeView) {
        for (source, mut state) in self.attachment.sources() {
            if source == Source::LifecycleProbes && state == SourceState::Up && !self.cgroups.moved_tasks.can_see() {
                state = SourceState::Down(CANNOT_SEE_TASKS.into());
            }
            health::set(view, source, state);
        }
        view.write_method = self.attachment.probes().and_then(|probes| probes.describe_writes()).map(Text::from);
        if view.is_up(Source::WriteProbes) {
            self.cpuset_watch = None;
        } else if self.cpuset_watch.is_none() {
            let failed = |error: &_| tracing::warn!("every cpuset is read each second, for lack of inotify: {error}");
            self.cpuset_watch = CpusetWatch::new().inspect_err(failed).ok();
            view.containers.iter().for_each(|(id, container)| self.watch_cpuset(id.clone(), Some(container)));
        }
    }

    /// Starts or stops the inotify watch on a container's cpuset, if inotify is in use.
    fn watch_cpuset(&mut self, id: ContainerId, container: Option<&Container>) {
        if let Some(watch) = &mut self.cpuset_watch {
            let alive = container.filter(|container| container.lifecycle != Lifecycle::Exited);
            watch.follow(id, alive.map(|container| self.cgroups.cgroupfs.dir(&container.cgroup)));
        }
    }

    /// Waits until a cgroup is made, removed, joined or written. Safe to cancel.
    pub(super) async fn changed(&mut self) {
        let write = async {
            self.cpuset_watch.as_mut()?.changed().await;
            Some(())
        };
        tokio::select! {
            () = self.attachment.changed() => {}
            Some(()) = write => {}
        }
    }

    /// Reads the owners' threads. After a failure there are none, and the view has a gap.
    pub(super) fn read_threads(&mut self, view: &mut NodeView, now: Timestamp) -> Reading {
        let read = self.attachment.probes().map(Probes::read_threads).transpose();
        let read = read
            .inspect_err(|error| view.activity.gap = Some(format!("cannot read the owners' threads: {error}").into()));
        Reading { at: now, threads: read.ok().flatten().unwrap_or_default() }
    }

    /// Applies the probes' counters and events to the cgroups and the view, and walks the hierarchy when that is due.
    pub(super) fn observe(&mut self, view: &mut NodeView, now: Timestamp) -> Result<(), InputError> {
        // Events last: then they name every cgroup in the counters and the writes.
        let taken = self.attachment.probes().map(|probes| {
            let (mut collected, (stalls, named)) = (probes.collect(), probes.take_stalls());
            if let Err(error) = named {
                collected.gap.get_or_insert_with(|| format!("cannot read who sent IPIs and work: {error}").into());
            }
            self.taken_stalls = stalls;
            let taken = (collected, probes.noticed_writes(), probes.events());
            self.metrics.set_probe_drops(probes.drops());
            taken
        });
        let (collected, noticed, events) = taken.unwrap_or_default();
        self.count(&events, &noticed.writes);
        if noticed.some_lost {
            self.lost_events = Some("fanotify lost some writes to cgroups".into());
        }
        if let Err(error) = self.cgroups.apply(events, noticed.writes, &mut view.activity, now) {
            self.lost_events = Some(format!("a new cgroup could not be found: {error}").into());
        }
        view.activity.gap = self.lost_events.clone().or(view.activity.gap.take());
        self.cgroups.attribute(collected, &mut view.activity);
        if let Some(watch) = &mut self.cpuset_watch {
            watch.touch_written(&mut self.cgroups.containers);
        }

        let is_blind = self.lost_events.is_some() || !view.is_up(Source::LifecycleProbes);
        if self.scan.is_due(if is_blind { BLIND_SCAN_PERIOD } else { SCAN_PERIOD }, now) {
            self.cgroups.scan(Some(now), now).inspect_err(|_| self.scan.make_due())?;
            if self.lost_events.take().is_some() {
                self.cgroups.containers.touch_all();
                self.strays_unknown = true;
            }
        }
        Ok(())
    }

    /// Counts cgroup writes in the metrics, and notes whether events were lost.
    fn count(&mut self, events: &[Event], noticed: &[NoticedWrite]) {
        for event in events {
            match &event.kind {
                EventKind::Write { file, result, .. } => {
                    let result = if result.is_ok() { CgroupWriteResult::Ok } else { CgroupWriteResult::Error };
                    self.metrics.count_write(WrittenFile::named(file.raw()), result);
                }
                EventKind::Lost => {
                    self.lost_events =
                        Some("the probes' ring buffer overflowed, so some cgroup events were lost".into());
                }
                _ => {}
            }
        }
        for write in noticed {
            self.metrics.count_write(WrittenFile::named(write.file.raw()), CgroupWriteResult::Ok);
        }
    }

    /// Rereads the cgroups of the containers that an event touched and, once a second, of those that are out of place
    /// and a share of the others. When due, it also retries failed probes and searches for tasks that were moved out of
    /// their containers.
    pub(super) fn read(
        &mut self,
        view: &mut NodeView,
        owners: &BTreeMap<ContainerId, OwnedCpus>,
        now: Timestamp,
    ) -> Result<(), InputError> {
        let mut suspects = BTreeSet::new();
        if self.tick.is_due(TICK, now) {
            self.maintain_probes(view, now);
            let sees_writes =
                view.is_up(Source::WriteProbes) || self.cpuset_watch.as_ref().is_some_and(CpusetWatch::is_complete);
            let Cgroups { cgroupfs, tree, containers, .. } = &mut self.cgroups;
            tree.sweep(now);
            let sees_every_event = sees_writes && view.is_up(Source::LifecycleProbes);
            // No event shows that a container has exited while its cgroup stays, so these are looked at afresh.
            suspects = containers.suspects(owners, if sees_every_event { OWNER_TICKS } else { 1 });
            if sees_writes {
                suspects.extend(containers.next_scan_batch(FULL_CHECK_TICKS));
            } else {
                containers.next_scan_batch(1).iter().for_each(|id| containers.touch(id));
            }
            for id in &suspects {
                containers.touch_if_changed(id, cgroupfs);
            }
        }
        let Cgroups { cgroupfs, tree, containers, moved_tasks, .. } = &mut self.cgroups;
        for id in containers.read(cgroupfs, tree, |id| moved_tasks.has(id), now)?.union(&suspects) {
            moved_tasks.keep_anchored(id, containers, cgroupfs);
        }
        if view.is_up(Source::LifecycleProbes) && !moved_tasks.can_see() {
            health::set(view, Source::LifecycleProbes, SourceState::Down(CANNOT_SEE_TASKS.into()));
        }
        if (self.strays_unknown || !moved_tasks.is_empty()) && self.stray_search.is_due(STRAY_SEARCH_PERIOD, now) {
            moved_tasks.search(containers, cgroupfs).inspect_err(|_| self.stray_search.make_due())?;
            self.strays_unknown = false;
        }
        Ok(())
    }

    /// Retries failed probes and updates their sources. If that changes what is seen, has every container reread.
    fn maintain_probes(&mut self, view: &mut NodeView, now: Timestamp) {
        if !self.attachment.maintain(now) {
            return;
        }
        let saw_cgroups = view.is_up(Source::LifecycleProbes);
        let before = (view.sources.clone(), view.write_method.clone(), self.cpuset_watch.is_some());
        self.show_sources(view);
        if before != (view.sources.clone(), view.write_method.clone(), self.cpuset_watch.is_some()) {
            self.cgroups.containers.touch_all();
        }
        if !saw_cgroups && view.is_up(Source::LifecycleProbes) {
            self.lost_events = Some("the probes have only just attached".into());
            view.activity.gap.clone_from(&self.lost_events);
        }
    }

    /// Copies the containers into the view, and updates the watches and moved tasks of those that changed.
    pub(super) fn show_containers(&mut self, view: &mut NodeView) {
        for id in self.cgroups.containers.copy_to(&mut view.containers) {
            let container = view.containers.get(&id);
            if container.is_none() {
                self.cgroups.moved_tasks.forget(&id);
            }
            self.watch_cpuset(id, container.map(AsRef::as_ref));
        }
        view.unverifiable.extend(self.cgroups.unverifiable());
        view.unknown_pod_cgroup = self.cgroups.unknown_pod();
    }

    /// Puts the latest stalls in the view, with their culprits named. `owners` are those that were last published.
    pub(super) fn show_stalls(&mut self, view: &mut NodeView, owners: &BTreeMap<ContainerId, OwnedCpus>) {
        self.stalls.show(view, &std::mem::take(&mut self.taken_stalls), &self.cgroups, owners);
    }

    /// Gives the probes the online CPUs, the owner of each CPU and each moved thread, and the settings for stalls.
    pub(super) fn publish(
        &mut self,
        view: &mut NodeView,
        owners: &BTreeMap<ContainerId, OwnedCpus>,
        settings: &StallSettings,
        now: Timestamp,
    ) {
        let (threads, listed) = self.cgroups.moved_tasks.threads(&mut self.cgroups.containers);
        if let Err(error) = listed {
            view.activity.gap = Some(format!("a moved task cannot be followed: {error}").into());
        }
        if let Some(probes) = self.attachment.probes() {
            if view.is_up(Source::Topology) {
                let online = view.topology.online();
                probes.set_online(&online);
                // Until now, the thread that took a CPU down seemed to be running there.
                view.activity.runs.retain(|run| online.contains(run.cpu) || run.occupant != Occupant::KernelThread);
            }
            let promised: CpuSet = owners.values().map(|owner| &owner.cpus).collect();
            self.stalls.plan(view, probes, &self.cgroups, owners, settings, now);
            probes.publish(&owners.values().cloned().collect::<Vec<_>>(), &promised);
            probes.follow(&threads);
        }
    }
}
