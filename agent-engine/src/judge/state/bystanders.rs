//! Lets a judgement skip the containers that no rule concerns, which on most nodes are nearly all.
//!
//! A *bystander* is in a pod with no promise, could not qualify for one, and has a settled cpuset that is off every
//! promised CPU. It stays one until it, its pod, the promises or kubelet's configuration change, or its cpuset is written.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::cpuset_changes::CpusetChanges;
use super::promise_history::PromiseHistory;
use crate::alloc::eligibility::{looks_pinned, qos_class};
use crate::cpuset::CpuSet;
use crate::ids::{CgroupPath, ContainerId, PodUid};
use crate::judge::context::RuleContext;
use crate::kubelet::config::KubeletConfig;
use crate::model::Assignments;
use crate::pod::{Pod, QosClass};
use crate::sealed::checksum;
use crate::view::{Container, NodeView, sync_map};

/// The containers that a judgement looks at, in the order of their IDs.
pub(in crate::judge) type Selected<'a> = [(&'a ContainerId, &'a Arc<Container>)];

/// A cache, which changes no judgement. A clone or a snapshot starts without it, and so looks at every container.
#[derive(Debug, Default)]
pub(in crate::judge) struct Bystanders {
    containers: BTreeMap<ContainerId, Bystander>,
    /// The pods and kubelet's configuration as of the last judgement.
    pods: BTreeMap<PodUid, Arc<Pod>>,
    config: Option<KubeletConfig>,
}

/// What shows whether a bystander has changed, without a read of the container, which would miss the CPU's cache.
#[derive(Debug)]
struct Bystander {
    /// Containers are copy-on-write, so one that is shared with this cannot be changed in place.
    container: Arc<Container>,
    pod: PodUid,
    cgroup_hash: u32,
}

impl Clone for Bystanders {
    fn clone(&self) -> Self {
        Self::default()
    }
}

impl Bystanders {
    /// Selects the containers to judge: all but the bystanders that nothing has touched. Call it before `history` advances.
    pub(crate) fn select<'a>(
        &mut self,
        view: &'a NodeView,
        history: &PromiseHistory,
    ) -> Vec<(&'a ContainerId, &'a Arc<Container>)> {
        if self.config != view.kubelet || history.known() != view.assignments.as_ref() {
            self.config.clone_from(&view.kubelet);
            self.containers.clear();
        }
        let changed_pods = BTreeSet::from_iter(sync_map(&mut self.pods, view.pods.iter()));
        let written: BTreeSet<_> = view.activity.writes.iter().map(|write| hash(&write.cgroup)).collect();
        let (mut present, mut selected) = (view.containers.iter().peekable(), Vec::new());
        self.containers.retain(|id, known| {
            selected.extend(std::iter::from_fn(|| present.next_if(|(other, _)| *other < id)));
            let is_touched = changed_pods.contains(&known.pod) || written.contains(&known.cgroup_hash);
            !is_touched && present.next_if(|(other, now)| *other == id && Arc::ptr_eq(now, &known.container)).is_some()
        });
        selected.extend(present);
        selected
    }

    #[cfg(test)]
    pub(crate) fn count(&self) -> usize {
        self.containers.len()
    }

    /// Remembers which of the containers that were just judged are bystanders.
    pub(crate) fn remember(&mut self, judged: &Selected, context: &RuleContext, cpuset_changes: &CpusetChanges) {
        let promised = context.history.known().map_or_else(CpuSet::new, Assignments::assigned);
        let has_settled_apart = |id, container: &Container| {
            let is_apart = container.subject().is_none() || !container.effective.intersects(&promised);
            is_apart && cpuset_changes.get(id).is_some_and(|change| change.is_up_to_date(container, context.now))
        };
        for &(id, container) in judged {
            if !context.history.has_promise_in(&container.pod)
                && container.stands_for.is_empty()
                && has_settled_apart(id, container)
                && cannot_qualify(container, context)
            {
                let (pod, cgroup_hash) = (container.pod.clone(), hash(&container.cgroup));
                self.containers.insert(id.clone(), Bystander { container: Arc::clone(container), pod, cgroup_hash });
            }
        }
    }
}

/// Whether the container's pod alone shows that it neither qualifies for exclusive CPUs nor looks as if it did.
fn cannot_qualify(container: &Container, context: &RuleContext) -> bool {
    let Some(subject) = container.subject() else { return true };
    context.view.pods.get(&container.pod).is_some_and(|pod| {
        qos_class(pod) != QosClass::Guaranteed && looks_pinned(pod, &subject.container, &context.config).is_none()
    })
}

/// Hashes a cgroup's path. A collision only has one more container judged.
fn hash(cgroup: &CgroupPath) -> u32 {
    checksum(cgroup.raw().as_bytes())
}
