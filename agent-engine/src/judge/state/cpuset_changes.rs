//! Tracks each container's effective cpuset: whether its last change was legitimate, and who made it.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::bystanders::Selected;
use super::promise_history::PromiseHistory;
use crate::cpuset::CpuSet;
use crate::ids::{CgroupPath, ContainerId, ContainerKey};
use crate::model::{Cause, Source};
use crate::runtimes::{extra_cpus, shared_cpus};
use crate::time::{Duration, Timestamp, after};
use crate::view::{Container, CpusetWrite, Lifecycle, NodeView};

/// A write takes effect before it returns, so a scan can see the change before the probe reports the writer.
const REPORT_LAG: Duration = Duration::from_secs(2);
const WRITERS_KEPT: usize = 4;

/// The cpuset history of each container. Copy-on-write: the judge is cloned at each judgement, and few cpusets change.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(in crate::judge) struct CpusetChanges(Arc<BTreeMap<ContainerId, Arc<CpusetChange>>>);

/// The recent history of one container's cpuset.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub(in crate::judge) struct CpusetChange {
    effective: CpuSet,
    pub changed: Option<Timestamp>,
    /// Whether the current cpuset has been compared with the desired one. That waits for a name and a checkpoint.
    #[serde(rename = "vetted")]
    checked: bool,
    /// When the container got its current cpuset, if that was not a recently desired one.
    #[serde(rename = "tainted")]
    pub wrong_since: Option<Timestamp>,
    /// Whether the present cpuset was already out of date when it was written.
    late: bool,
    /// Who wrote the present cpuset.
    cause: Option<Cause>,
    /// The recent writers since the first wrong value, oldest first.
    writers: Vec<Cause>,
    /// Who last corrected a wrong value. Blamed, as one of two fighting controllers, only if that is undone too.
    mender: Option<Cause>,
    last_wrong: Option<Timestamp>,
    /// Whether the probe may yet name the writer of a wrong cpuset.
    pub awaits_writer: bool,
    /// Every CPU that was in the cpuset at some time during this view.
    pub reach: CpuSet,
    /// The wrong cpusets that the container had during this view and no longer has.
    pub lapses: Vec<Lapse>,
    /// The latest lapse, kept for as long as runs under it can still be reported.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub last_lapse: Option<Lapse>,
    /// The shared CPUs that CRI-O added to the container's promise.
    #[serde(skip_serializing_if = "CpuSet::is_empty")]
    pub shared_cpus: CpuSet,
}

/// A wrong cpuset that was undone before it could be read back.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(in crate::judge) struct Lapse {
    pub cpus: CpuSet,
    pub cause: Option<Cause>,
    /// Whether an earlier judgement reported this cpuset, so that only the runs under it are new.
    pub judged: bool,
}

impl CpusetChanges {
    /// The history of a container in the view last passed to [`Self::advance`].
    pub(crate) fn get(&self, id: &ContainerId) -> Option<&CpusetChange> {
        self.0.get(id).map(Arc::as_ref)
    }

    /// Updates the `selected` containers' histories from a view. Writers of wrong cpusets are remembered for `memory`.
    pub(crate) fn advance(
        &mut self,
        view: &NodeView,
        selected: &Selected,
        history: &PromiseHistory,
        memory: Duration,
        now: Timestamp,
    ) {
        if !self.0.keys().eq(view.containers.keys()) {
            let cpuset_changes = Arc::make_mut(&mut self.0);
            cpuset_changes.retain(|id, _| view.containers.contains_key(id));
            for (id, container) in &view.containers {
                cpuset_changes.entry(id.clone()).or_insert_with(|| CpusetChange::new(container).into());
            }
        }
        let mut writes = BTreeMap::<&str, Vec<&CpusetWrite>>::new();
        for write in &view.activity.writes {
            writes.entry(write.cgroup.raw()).or_default().push(write);
        }
        let own_writes = |container: &Container| writes.get(container.cgroup.raw()).map_or(&[][..], Vec::as_slice);
        let is_outdated = |container: &Container, change: &CpusetChange| {
            !own_writes(container).is_empty()
                || !change.is_up_to_date(container, now)
                || shared_cpus(view, container, &change.shared_cpus) != change.shared_cpus
        };
        for &(id, container) in selected {
            if !self.get(id).is_some_and(|change| is_outdated(container, change)) {
                continue;
            }
            let Some(change) = Arc::make_mut(&mut self.0).get_mut(id).map(Arc::make_mut) else { continue };
            let own = own_writes(container);
            let above = || {
                let latest = |path| writes.get(path)?.last().copied();
                ancestors(&container.cgroup).filter_map(latest).max_by_key(|write| write.at)
            };
            change.record_change(container, own, now);
            let shared = shared_cpus(view, container, &change.shared_cpus);
            if shared != change.shared_cpus {
                (change.shared_cpus, change.checked) = (shared, false);
            }
            let just_changed = change.has_just_changed(now);
            if change.cause.is_none() && just_changed {
                change.cause =
                    above().filter(|_| container.lifecycle == Lifecycle::Running).map(|write| write.writer.clone());
            }
            if container.lifecycle == Lifecycle::Running
                && view.assignments.is_some()
                && let Some(key) = container.key()
            {
                change.check_against_desired(&key, container, own, history, now);
            }
            if let Some(lapse) = change.lapses.last() {
                change.last_lapse = Some(lapse.clone());
            }
            change.last_lapse.take_if(|_| !just_changed);
            // When the agent enforces, systemd (PID 1) corrects cpusets on its behalf.
            change.mender.take_if(|mender| view.enforcer.is_some() && mender.pid.0 == 1);
            change.awaits_writer = just_changed
                && change.wrong_since.is_some()
                && change.cause.is_none()
                && view.is_up(Source::WriteProbes);
            if change.last_wrong.is_some_and(|at| after(at, memory) < now) {
                (change.last_wrong, change.mender, change.writers) = (None, None, Vec::new());
            }
        }
    }
}

/// The paths of the cgroups above `path`, from the root down.
fn ancestors(path: &CgroupPath) -> impl Iterator<Item = &str> {
    let path = path.raw();
    path.match_indices('/').map(|(end, _)| &path[..end.max(1)])
}

impl CpusetChange {
    /// Starts the history of a container's cpuset.
    fn new(container: &Container) -> Self {
        // For a container older than the agent, nothing is known of how it got its cpuset.
        Self { effective: container.effective.clone(), checked: container.created.is_none(), ..Self::default() }
    }

    /// Whether this entry needs no update, provided that the view has no write to the container's cpuset.
    pub(super) fn is_up_to_date(&self, container: &Container, now: Timestamp) -> bool {
        let is_steady = self.effective == container.effective && self.reach == self.effective;
        let is_clean = self.wrong_since.is_none()
            && self.last_wrong.is_none()
            && self.lapses.is_empty()
            && self.last_lapse.is_none();
        let awaits_check = !self.checked && container.subject().is_some();
        is_steady && is_clean && !awaits_check && !self.has_just_changed(now)
    }

    /// Whether the cpuset changed so recently that the probe may not have reported the write yet.
    fn has_just_changed(&self, now: Timestamp) -> bool {
        self.changed.is_some_and(|at| after(at, REPORT_LAG) > now)
    }

    /// The writers to name in a finding about this cpuset: `first`, or else the writer of the current value, and then
    /// the other recent ones.
    pub(crate) fn causes(&self, first: Option<&Cause>) -> Vec<Cause> {
        let first = first.or(self.cause.as_ref());
        let others =
            self.writers.iter().rev().filter(|writer| first.is_some_and(|first| !first.is_same_writer(writer)));
        first.into_iter().chain(others).cloned().collect()
    }

    /// The writers to blame for the current cpuset. Empty if it was right when written and has only gone stale since.
    pub(crate) fn blame(&self) -> Vec<Cause> {
        if self.wrong_since.is_some() || self.late { self.causes(None) } else { Vec::new() }
    }

    /// How long to delay a finding about this cpuset, so that its only Event and alert can name the writer.
    pub(crate) fn min_duration(&self) -> Duration {
        if self.awaits_writer { REPORT_LAG } else { Duration::ZERO }
    }

    /// Records any change of the effective cpuset in this view, and who wrote it.
    fn record_change(&mut self, container: &Container, writes: &[&CpusetWrite], now: Timestamp) {
        let applied = || writes.iter().filter_map(|write| write.applied.as_ref());
        self.reach = applied().chain([&self.effective, &container.effective]).collect();
        self.lapses.clear();
        let changed = self.effective != container.effective || applied().any(|cpus| *cpus != container.effective);
        if changed {
            if self.wrong_since.take().is_some() {
                let reported = writes.iter().find(|write| write.applied.as_ref() == Some(&self.effective));
                let cause = self.cause.clone().or_else(|| Some(reported?.writer.clone()));
                self.lapses.push(Lapse { cpus: self.effective.clone(), cause, judged: !self.awaits_writer });
            }
            (self.changed, self.checked, self.cause) = (Some(now), false, None);
            self.effective.clone_from(&container.effective);
        }
        // Of several writes of the same value, such as systemd's at each reload, the first is the cause.
        let gave_present =
            |write: &&&CpusetWrite| write.applied.as_ref().is_none_or(|cpus| *cpus == container.effective);
        if self.cause.is_none() {
            self.cause = writes.iter().rev().take_while(gave_present).last().map(|write| write.writer.clone());
        }
    }

    /// Checks the cpuset and this view's writes against the recently desired cpusets, recording who wrote wrong ones.
    fn check_against_desired(
        &mut self,
        key: &ContainerKey,
        container: &Container,
        writes: &[&CpusetWrite],
        history: &PromiseHistory,
        now: Timestamp,
    ) {
        let extra = history.known().map_or_else(CpuSet::new, |known| extra_cpus(known, container, &self.shared_cpus));
        let mut may_lag = extra.clone();
        if let Some(known) = history.known().filter(|known| known.shares_pool(key)) {
            may_lag = &may_lag | &(&history.settling(None, None, now) - known.due(key));
        }
        // A sandbox with several containers has the union of their cpusets, which no one container's history shows.
        let was_desired =
            |cpus: &CpuSet| container.stands_for_several() || history.was_desired(key, &(cpus - &may_lag), now);
        if !std::mem::replace(&mut self.checked, true) {
            self.wrong_since = (!was_desired(&container.effective)).then_some(now);
            let own = &container.effective - &extra;
            self.late = history.known().is_some_and(|known| {
                let is_any_part = known.pool_is_loose && known.get(key).is_none();
                if is_any_part { !own.is_subset(&known.shared) } else { *known.due(key) != own }
            });
        }
        for write in writes.iter().filter(|write| container.started.is_none_or(|started| write.at > started)) {
            let Some(cpus) = write.applied.as_ref().filter(|cpus| !was_desired(cpus)) else {
                self.mender = self.last_wrong.map(|_| write.writer.clone());
                continue;
            };
            self.last_wrong = Some(now);
            if *cpus != container.effective && !self.lapses.iter().any(|lapse| !lapse.judged && lapse.cpus == *cpus) {
                self.lapses.push(Lapse { cpus: cpus.clone(), cause: Some(write.writer.clone()), judged: false });
            }
            for writer in self.mender.take().into_iter().chain([write.writer.clone()]) {
                self.writers.retain(|known| !known.is_same_writer(&writer));
                self.writers.push(writer);
            }
            self.writers.drain(..self.writers.len().saturating_sub(WRITERS_KEPT));
        }
        if self.wrong_since.is_some() {
            self.last_wrong = Some(now);
        }
    }
}
