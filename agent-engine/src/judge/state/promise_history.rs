//! How the promises changed recently: which CPUs are changing hands, and which cpusets were recently desired.
//!
//! Kubelet changes its checkpoint first and the cgroups up to a reconcile period later, so a difference between the two
//! cannot be judged without this history.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::bystanders::Selected;
use crate::cpuset::CpuSet;
use crate::ids::{ContainerId, ContainerKey, ContainerName, PodUid};
use crate::model::{Assignment, Assignments};
use crate::time::{Duration, Timestamp, after};
use crate::view::{Lifecycle, NodeView};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub(in crate::judge) struct PromiseHistory {
    settle: Duration,
    /// The last assignments that could be trusted.
    known: Option<Arc<Assignments>>,
    changed: Timestamp,
    /// Whether `known` was first read in this judgement, so that nothing is known of what came before.
    fresh: bool,
    online: CpuSet,
    handovers: Vec<Handover>,
    past: Vec<PastDue>,
    promises: BTreeMap<ContainerKey, KnownPromise>,
    remembered: BTreeMap<ContainerKey, RememberedBaseline>,
    /// The moves seen in this judgement.
    pub moves: Vec<Move>,
}

/// A baseline from an earlier run of the agent, with the container that had it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RememberedBaseline {
    pub container: ContainerId,
    pub cpus: CpuSet,
}

/// CPUs that changed hands. Their settle window runs from `at`.
#[derive(Clone, Debug, Serialize, Deserialize)]
struct Handover {
    party: Party,
    cpus: CpuSet,
    at: Timestamp,
}

/// Whose desired cpuset a change concerns.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
enum Party {
    Container(ContainerKey),
    /// The first start of a container with a promise. It restarts the settle window and changes no desired cpuset.
    Starter(ContainerKey),
    SharedPool,
    /// CPUs that came online, or any CPU when there is no history.
    Everyone,
}

/// A cpuset that was the desired one for `party` up to `until`.
#[derive(Clone, Debug, Serialize, Deserialize)]
struct PastDue {
    party: Party,
    cpus: CpuSet,
    until: Timestamp,
}

/// A container's promise and baseline. Kept while the container runs, even if its checkpoint entry goes, since kubelet
/// drops every entry when it loses its checkpoint.
#[derive(Clone, Debug, Serialize, Deserialize)]
struct KnownPromise {
    cpus: CpuSet,
    baseline: CpuSet,
    /// The container instance last seen running with this promise.
    holder: Option<ContainerId>,
}

/// A running container was given other CPUs, and not by growing or shrinking.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(in crate::judge) struct Move {
    pub key: ContainerKey,
    pub from: CpuSet,
}

impl PromiseHistory {
    /// Adds the baselines from an earlier run of the agent.
    pub(crate) fn remember(&mut self, baselines: impl IntoIterator<Item = (ContainerKey, RememberedBaseline)>) {
        self.remembered.extend(baselines);
    }

    /// The last assignments that could be trusted.
    pub(crate) fn known(&self) -> Option<&Assignments> {
        self.known.as_deref()
    }

    /// When the assignments last changed, or else were last written.
    pub(crate) fn changed(&self) -> Timestamp {
        self.changed
    }

    /// Whether the assignments were first read in this judgement, so that there is no history.
    pub(crate) fn is_fresh(&self) -> bool {
        self.fresh
    }

    /// The container's baseline: its promise at admission, which every resize must keep.
    pub(crate) fn baseline(&self, key: &ContainerKey) -> Option<&CpuSet> {
        self.promises.get(key).map(|promise| &promise.baseline)
    }

    /// Whether any container of the pod has a promise, or had one and still runs.
    pub(super) fn has_promise_in(&self, pod: &PodUid) -> bool {
        let first = ContainerKey { pod: pod.clone(), container: ContainerName::default() };
        self.promises.range(first..).next().is_some_and(|(key, _)| key.pod == *pod)
            || self.known().is_some_and(|known| known.containers.contains_key(pod))
    }

    /// Updates the history from a view, and drops the changes whose settle window has ended.
    pub(crate) fn advance(&mut self, view: &NodeView, selected: &Selected, settle: Duration, now: Timestamp) {
        self.settle = settle;
        self.moves.clear();
        // Runs in this view can date from its start, and are judged by the windows that were open then.
        let horizon = view.activity.from.min(now);
        self.handovers.retain(|handover| after(handover.at, settle) > horizon);
        self.past.retain(|due| after(due.until, settle) > horizon);

        let online = view.topology.online();
        if !self.online.is_empty() {
            self.hand_over(Party::Everyone, &online - &self.online, now);
        }
        self.online = online;

        self.fresh = self.known.is_none() && view.assignments.is_some();
        let Some(current) = &view.assignments else { return };
        let pods: BTreeSet<_> = current.containers.keys().chain(self.promises.keys().map(|key| &key.pod)).collect();
        let running: BTreeMap<ContainerKey, &ContainerId> = (selected.iter().copied())
            .filter(|(_, container)| container.lifecycle == Lifecycle::Running && container.subject().is_some())
            .filter(|(_, container)| pods.contains(&container.pod))
            .filter_map(|(id, container)| Some((container.key()?, id)))
            .collect();
        let known = match self.known.take() {
            Some(known) if *known == *current => known,
            Some(previous) => {
                let ran_before = |key: &ContainerKey| {
                    let started = running.get(key).map(|&id| view.containers[id].started);
                    started.is_some_and(|started| started.is_none_or(|at| at < view.activity.from))
                };
                self.record_differences(&previous, current, ran_before, now);
                Arc::new(current.clone())
            }
            None => {
                self.changed = current.modified.min(now);
                self.hand_over(Party::Everyone, self.online.clone(), self.changed);
                Arc::new(current.clone())
            }
        };
        self.known = Some(known);
        for (key, entry) in current.iter() {
            let holder = running.get(&key).copied();
            self.update_promise(key, entry, holder, view, now);
        }
        self.promises.retain(|key, _| current.get(key).is_some() || running.contains_key(key));
        self.remembered.clear();
    }

    /// Opens a settle window for `cpus`, which are changing hands at the time `at`.
    fn hand_over(&mut self, party: Party, cpus: CpuSet, at: Timestamp) {
        if !cpus.is_empty() {
            self.handovers.push(Handover { party, cpus, at });
        }
    }

    /// Records that the desired cpuset of `party` is no longer `from`, and opens a settle window for `handed_over`.
    fn record_change(&mut self, party: Party, from: &CpuSet, handed_over: CpuSet, now: Timestamp) {
        self.changed = now;
        self.past.push(PastDue { party: party.clone(), cpus: from.clone(), until: now });
        self.hand_over(party, handed_over, now);
    }

    /// Records every difference between two sets of assignments. `ran_before`: the container started before this view.
    fn record_differences(
        &mut self,
        previous: &Assignments,
        current: &Assignments,
        ran_before: impl Fn(&ContainerKey) -> bool,
        now: Timestamp,
    ) {
        if previous.shared != current.shared {
            self.record_change(Party::SharedPool, &previous.shared, &previous.shared ^ &current.shared, now);
        }
        for (key, entry) in previous.iter().filter(|(key, _)| current.get(key).is_none()) {
            self.record_change(Party::Container(key), &entry.cpus, entry.cpus.clone(), now);
        }
        for (key, entry) in current.iter() {
            if previous.get(&key).is_none() && !ran_before(&key) {
                // The container had not started, so the shared pool was never its desired cpuset.
                self.changed = now;
                self.hand_over(Party::Container(key), entry.cpus.clone(), now);
            } else if *previous.due(&key) != entry.cpus {
                let (before, last) = (previous.due(&key), self.promises.get(&key));
                let moved = last.map_or_else(CpuSet::new, |promise| &promise.cpus ^ &entry.cpus);
                self.record_change(Party::Container(key), before, &(before ^ &entry.cpus) | &moved, now);
            }
        }
    }

    /// Updates the baseline of one promise, and detects when the promise moves.
    fn update_promise(
        &mut self,
        key: ContainerKey,
        entry: &Assignment,
        holder: Option<&ContainerId>,
        view: &NodeView,
        now: Timestamp,
    ) {
        let mut promise = self.promises.remove(&key).unwrap_or_else(|| {
            // After a reboot the same pod can legitimately have been assigned other CPUs.
            let still_applies =
                |old: &RememberedBaseline| Some(&old.container) == holder || old.cpus.is_subset(&entry.cpus);
            let remembered = self.remembered.remove(&key).filter(still_applies);
            let baseline = remembered.map_or_else(|| entry.cpus.clone(), |old| old.cpus);
            KnownPromise { cpus: entry.cpus.clone(), baseline, holder: None }
        });
        if promise.cpus != entry.cpus {
            let same_run = holder.is_some() && promise.holder.as_ref() == holder;
            let resized = promise.cpus.is_subset(&entry.cpus) || entry.cpus.is_subset(&promise.cpus);
            if same_run && !resized {
                self.moves.push(Move { key: key.clone(), from: promise.cpus.clone() });
            }
            // A move is a new admission, which starts a new baseline.
            if !resized || (!same_run && !promise.baseline.is_subset(&entry.cpus)) {
                promise.baseline = entry.cpus.clone();
            }
            promise.cpus = entry.cpus.clone();
        }
        // A restarted workload has no threads on the CPUs that it lost.
        let restarted = holder.is_some() && promise.holder.is_some() && promise.holder.as_ref() != holder;
        if restarted && !promise.baseline.is_subset(&entry.cpus) {
            promise.baseline = entry.cpus.clone();
        }
        if let Some(stored) = &entry.baseline {
            promise.baseline.clone_from(stored);
        }
        if let Some(id) = holder.filter(|&id| promise.holder.as_ref() != Some(id)) {
            // Whatever delayed the first start, such as the runtime being down, delayed kubelet's reconcile too.
            if promise.holder.is_none() && view.containers[id].created.is_some() {
                self.hand_over(Party::Starter(key.clone()), entry.cpus.clone(), now);
            }
            promise.holder = Some(id.clone());
        }
        self.promises.insert(key, promise);
    }

    /// The CPUs on which a container's cpuset may still lag at the time `at`.
    ///
    /// An owner is excused only by changes to its own promise. A container that was given a wrong cpuset at
    /// `wrong_since` is excused only by later changes.
    pub(crate) fn settling(
        &self,
        owner: Option<&ContainerKey>,
        wrong_since: Option<Timestamp>,
        at: Timestamp,
    ) -> CpuSet {
        let concerns = |party: &Party| match (party, owner) {
            (Party::Everyone, _) | (_, None) => true,
            (Party::Container(key) | Party::Starter(key), Some(owner)) => key == owner,
            (Party::SharedPool, Some(_)) => false,
        };
        (self.handovers.iter())
            .filter(|handover| {
                after(handover.at, self.settle) > at && wrong_since.is_none_or(|since| handover.at > since)
            })
            .filter(|handover| concerns(&handover.party))
            .map(|handover| &handover.cpus)
            .collect()
    }

    /// Whether `value` was the container's desired cpuset at any time within the settle window.
    ///
    /// Kubelet reads a cpuset and only then calls the runtime, so it can legitimately write any of those.
    pub(crate) fn was_desired(&self, key: &ContainerKey, value: &CpuSet, now: Timestamp) -> bool {
        let Some(known) = &self.known else { return true };
        let is_owner = known.get(key).is_some();
        let is_recent = |at: Timestamp| after(at, self.settle) > now;
        let applies = |party: &Party| match party {
            Party::Container(party) => party == key,
            Party::SharedPool => !is_owner,
            Party::Starter(_) | Party::Everyone => false,
        };
        let past = self.past.iter().filter(|due| is_recent(due.until) && applies(&due.party)).map(|due| &due.cpus);
        std::iter::once(known.due(key)).chain(past).any(|due| {
            let difference = &if known.pool_is_loose && !is_owner { value - due } else { due ^ value } & &self.online;
            // The shared pool can have passed through checkpoints that came and went unread. Each of those differs from
            // one that was read by whole promises.
            let explained: CpuSet = (self.handovers.iter())
                .filter(|handover| !is_owner && matches!(handover.party, Party::Container(_)))
                .filter(|handover| is_recent(handover.at) && handover.cpus.is_subset(&difference))
                .map(|handover| &handover.cpus)
                .collect();
            difference == explained
        })
    }
}
