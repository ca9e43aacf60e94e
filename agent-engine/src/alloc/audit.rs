//! Predicts each admission that appears in kubelet's checkpoint, and says whether kubelet agreed.

use std::collections::BTreeMap;

use super::allocator::{Allocator, Draft, reserved_cpus};
use super::eligibility::{Placement, pod_set_size};
use super::policy::Rules;
use crate::cpuset::CpuSet;
use crate::ids::{ContainerName, PodUid};
use crate::kubelet::config::{CpuPolicy, KubeletConfig};
use crate::model::{Assignments, Mode};
use crate::pod::Pod;
use crate::time::{Duration, Timestamp, between};
use crate::view::NodeView;

/// How long to wait for a pod to come from the API server, or for the rest of its entries.
const TIMEOUT: Duration = Duration::from_mins(1);

type Entries = BTreeMap<ContainerName, CpuSet>;

/// How one pod's admission compared with its prediction.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Agreement {
    Agreed,
    Disagreed {
        pod: PodUid,
        /// What was predicted and what kubelet did, for the log.
        detail: String,
    },
    /// No fair prediction can be made, for this reason.
    NotComparable(&'static str),
}

#[derive(Debug, Default)]
pub struct Audit {
    /// The latest checkpoint that was not half written.
    previous: Option<Assignments>,
    waiting: BTreeMap<PodUid, Admission>,
}

#[derive(Debug)]
struct Admission {
    seen: Timestamp,
    entries: Entries,
    /// Each shared pool from which kubelet may have admitted the pod.
    candidate_pools: Vec<CpuSet>,
    /// Whether other pods came or went at the same time, in an order that is not known.
    order_is_unknown: bool,
}

impl Audit {
    /// Compares new admissions with their predictions. Call with each view: if nothing changed, it costs one
    /// comparison.
    pub fn advance(&mut self, view: &NodeView) -> Vec<Agreement> {
        if view.mode == Mode::Manage || view.policy != Some(CpuPolicy::Static) || view.has_other_allocator() {
            *self = Self::default();
            return Vec::new();
        }
        match &view.assignments {
            None => self.previous = None,
            Some(now) if self.previous.as_ref() == Some(now) || self.is_half_written(now, view) => {}
            Some(now) => {
                if let Some(before) = self.previous.replace(now.clone()) {
                    self.note_admissions(&before, now, view.activity.from);
                }
            }
        }
        let mut results = Vec::new();
        self.waiting.retain(|uid, admission| {
            let overdue = between(admission.seen, view.activity.from) > TIMEOUT;
            let result = match (view.pods.get(uid), &view.kubelet) {
                (Some(pod), Some(config)) => {
                    admission.compare(uid, pod, view, config).ok_or("only part of the pod was seen")
                }
                (None, _) => Err("the pod's spec is not known"),
                (_, None) => Err("kubelet's configuration is not known"),
            };
            let result = result.map_or_else(|why| overdue.then_some(Agreement::NotComparable(why)), Some);
            result.map(|agreement| results.push(agreement)).is_none()
        });
        results
    }

    /// Whether the checkpoint is mid-update. Kubelet writes the shared pool and the entries separately, so CPUs are
    /// briefly in neither or in both.
    fn is_half_written(&self, now: &Assignments, view: &NodeView) -> bool {
        let assigned = now.assigned();
        let listed = &assigned | &now.shared;
        let lost =
            self.previous.as_ref().map(|before| &(&before.assigned() | &before.shared) - &listed).unwrap_or_default();
        let lost_assignable_cpus = || {
            let reserved =
                view.kubelet.as_ref().map(|config| reserved_cpus(&view.topology, config)).unwrap_or_default();
            lost.intersects(&(&view.topology.online() - &reserved))
        };
        assigned.intersects(&now.shared) || (!lost.is_empty() && lost_assignable_cpus())
    }

    /// Queues the pods that are new in the checkpoint for comparison, and updates those already queued.
    fn note_admissions(&mut self, before: &Assignments, now: &Assignments, seen: Timestamp) {
        let pool_changes = &before.shared ^ &now.shared;
        let arrived: Vec<&PodUid> = now.containers.keys().filter(|uid| !before.containers.contains_key(*uid)).collect();
        let departed = before.containers.keys().any(|uid| !now.containers.contains_key(uid));
        for (uid, admission) in &mut self.waiting {
            let entries = entries_of(now, uid);
            if entries.len() > admission.entries.len() {
                admission.order_is_unknown |= !pool_changes.is_subset(&cpus_of(now, uid));
                admission.entries = entries;
            }
        }
        let newly_taken: CpuSet = arrived.iter().map(|uid| cpus_of(now, uid)).collect::<Vec<_>>().iter().collect();
        for &uid in &arrived {
            let own = cpus_of(now, uid);
            // The pod was admitted first or last of the new pods, and before or after the departed pods were removed.
            let (first, last) = (&now.shared | &newly_taken, &now.shared | &own);
            let mut candidate_pools = vec![&before.shared | &own, &(&before.shared - &newly_taken) | &own, first, last];
            candidate_pools.sort_unstable();
            candidate_pools.dedup();
            let order_is_unknown = departed || candidate_pools.len() > 1;
            self.waiting.insert(
                uid.clone(),
                Admission { seen, entries: entries_of(now, uid), candidate_pools, order_is_unknown },
            );
        }
    }
}

impl Admission {
    /// Compares kubelet's choice with the prediction. `None` while some of the pod's entries are yet to be written.
    fn compare(&self, uid: &PodUid, pod: &Pod, view: &NodeView, config: &KubeletConfig) -> Option<Agreement> {
        let not_comparable = |why| Some(Agreement::NotComparable(why));
        let Ok(mut allocator) = Allocator::new(&view.topology, config) else {
            return not_comparable("kubelet's configuration is not one that the engine knows");
        };
        if !allocator.hint_provider_caveats(pod).is_empty() {
            return not_comparable("devices or the memory manager had a say");
        }
        if allocator.chooser.machine.has_uneven_cores() {
            return not_comparable("cores have different numbers of threads");
        }
        if self.candidate_pools.iter().any(|start| !start.is_subset(&allocator.chooser.machine.online)) {
            return not_comparable("a CPU has gone offline since kubelet started");
        }
        if pod.metadata.generation > Some(1) && self.sizes_differ(pod, &allocator) {
            return not_comparable("the pod was resized since");
        }
        let versions =
            if config.version.is_some() { vec![allocator.chooser.rules] } else { vec![Rules::V1_38, Rules::V1_36] };
        let (mut predicted, mut exact) = (String::new(), true);
        for (rules, start) in
            versions.into_iter().flat_map(|rules| self.candidate_pools.iter().map(move |start| (rules, start)))
        {
            allocator.chooser.rules = rules;
            let mut draft = Draft::new(&allocator, start.clone());
            match draft.admit(pod) {
                Ok(holding) => {
                    let entries: Entries = holding.entries().map(|(name, cpus)| (name.clone(), cpus.clone())).collect();
                    if entries == self.entries {
                        return Some(Agreement::Agreed);
                    }
                    if entries.keys().any(|name| !self.entries.contains_key(name)) {
                        return None;
                    }
                    predicted = format_entries(&entries);
                }
                // Kubelet leaves the earlier containers' entries of a pod that it rejects halfway.
                Err(_) if self.entries.len() < expected_entries(pod, &allocator) => return None,
                Err(refusal) => predicted = format!("a rejection ({refusal})"),
            }
            exact &= draft.caveats.is_empty();
        }
        match (self.order_is_unknown, exact) {
            (true, _) => not_comparable("other pods came or went at the same time"),
            (_, false) => not_comparable("kubelet's choice depends on its patch level"),
            _ => {
                let detail = format!("predicted {predicted}; kubelet chose {}", format_entries(&self.entries));
                Some(Agreement::Disagreed { pod: uid.clone(), detail })
            }
        }
    }

    /// Whether the pod's spec now asks for other CPU counts than its checkpoint entries have.
    fn sizes_differ(&self, pod: &Pod, allocator: &Allocator) -> bool {
        let rule = allocator.rule(pod);
        let wanted = |name| rule.placement(pod.container(name), None).count();
        match pod_set_size(pod, &allocator.config) {
            Some(size) => size != self.entries.values().collect::<CpuSet>().len(),
            None => self.entries.iter().any(|(name, cpus)| wanted(name) != cpus.len()),
        }
    }
}

/// The number of checkpoint entries that the pod has once fully admitted.
fn expected_entries(pod: &Pod, allocator: &Allocator) -> usize {
    let rule = allocator.rule(pod);
    pod.containers().filter(|&container| rule.placement(Some(container), None) != Placement::Shared).count()
}

/// One pod's checkpoint entries.
fn entries_of(assignments: &Assignments, uid: &PodUid) -> Entries {
    let entries = assignments.containers.get(uid).into_iter().flatten();
    entries.map(|(name, entry)| (name.clone(), entry.cpus.clone())).collect()
}

/// All the CPUs assigned to one pod, its pod set included.
fn cpus_of(assignments: &Assignments, uid: &PodUid) -> CpuSet {
    entries_of(assignments, uid).values().chain(assignments.pod_sets.get(uid)).collect()
}

/// Formats entries as `name=cpus` words, for the log.
fn format_entries(entries: &Entries) -> String {
    let each: Vec<String> = entries.iter().map(|(name, cpus)| format!("{name}={cpus}")).collect();
    if each.is_empty() { "no exclusive CPUs".to_owned() } else { each.join(" ") }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;
    use crate::alloc::testing::{config, cpus, guaranteed, machine};
    use crate::kubelet::config::{MemoryPolicy, TopologyPolicy};
    use crate::model::Assignment;

    /// A view with pods `a`, `b` and `two`, and a checkpoint written as `SHARED POD/CONTAINER=CPUS ...`.
    fn view(checkpoint: &str) -> NodeView {
        let mut words = checkpoint.split(' ');
        let mut assignments = Assignments { shared: cpus(words.next().unwrap()), ..Assignments::default() };
        for (key, set) in words.map(|word| word.split_once('=').unwrap()) {
            let (pod, container) = key.split_once('/').unwrap();
            let entry = Assignment { cpus: cpus(set), baseline: None };
            assignments.containers.entry(pod.into()).or_default().insert(container.into(), entry);
        }
        let pods = [("a", "c=2"), ("b", "c=2"), ("two", "c=2 d=2")];
        NodeView {
            topology: machine(1, 2, 2, 2),
            kubelet: Some(config("0", &[], TopologyPolicy::BestEffort)),
            policy: Some(CpuPolicy::Static),
            assignments: Some(assignments),
            pods: pods.map(|(name, containers)| (name.into(), Arc::new(guaranteed(containers)))).into(),
            ..NodeView::default()
        }
    }

    /// Audits the views, and returns a letter for each result: `a` agreed, `d` disagreed, `n` not comparable.
    fn letters(views: impl IntoIterator<Item = NodeView>) -> String {
        let mut audit = Audit::default();
        let letter = |agreement| match agreement {
            Agreement::Agreed => 'a',
            Agreement::Disagreed { .. } => 'd',
            Agreement::NotComparable(_) => 'n',
        };
        views.into_iter().flat_map(|view| audit.advance(&view)).map(letter).collect()
    }

    #[test]
    fn each_admission_is_counted_once() {
        for (checkpoints, expected) in [
            (&["0-7", "0-1,4-7 a/c=2-3", "0-1,4-7 a/c=2-3"][..], "a"),
            (&["0-7", "0-3,6-7 a/c=4-5"], "d"),
            (&["0-3,6-7 a/c=4-5"], ""),
            (&["0-7", "0-1,4-7", "0-1,4-7 a/c=2-3"], "a"),
            (&["0-7", "0-1,4-7 two/c=2-3", "0-1,6-7 two/c=2-3", "0-1,6-7 two/c=2-3 two/d=4-5"], "a"),
            (&["0-7", "0-1,6-7 a/c=4-5 b/c=2-3"], "aa"),
            (&["0-1,4-7 a/c=2-3", "0-3,6-7 b/c=4-5"], "a"),
            (&["0-1,4-7 a/c=2-3", "0-5 b/c=6-7"], "n"),
        ] {
            assert_eq!(letters(checkpoints.iter().map(|text| view(text))), expected, "{checkpoints:?}");
        }
    }

    #[test]
    fn a_pod_is_waited_for_but_not_for_ever() {
        let admitted = view("0-1,4-7 a/c=2-3");
        let mut unknown = NodeView { pods: BTreeMap::new(), ..admitted.clone() };
        assert_eq!(letters([view("0-7"), unknown.clone(), admitted]), "a");
        let early = unknown.clone();
        unknown.activity.from = crate::time::after(unknown.activity.from, 2 * TIMEOUT);
        assert_eq!(letters([view("0-7"), early, unknown]), "n");
    }

    #[test]
    fn the_memory_manager_makes_a_prediction_unfair() {
        let mut admitted = view("0-3,6-7 a/c=4-5");
        admitted.kubelet.as_mut().unwrap().memory_policy = MemoryPolicy::Static;
        assert_eq!(letters([view("0-7"), admitted]), "n");
    }
}
