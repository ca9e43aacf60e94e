//! What `simulate` and `plan` report about one request.

use std::collections::BTreeMap;

use serde::Serialize;

use super::allocator::Holding;
use super::eligibility::Resource;
use super::node::{Decision, Node};
use super::outcome::Outcome;
use super::refusal::{Caveat, Reason};
use super::tenants::PodState;
use crate::cpuset::{Cpu, CpuSet};
use crate::ids::{ContainerName, PodUid};
use crate::pod::{ContainerRole, Pod};
use crate::quantity::Quantity;
use crate::text::Text;
use crate::view::Quietness;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, strum::Display)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Action {
    Admit,
    Resize,
    Remove,
    Ungate,
}

/// The reported result of one admission, resize, removal or gate removal.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Step {
    pub action: Action,
    pub pod: Text,
    pub outcome: Outcome,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reason: Option<Reason>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub message: Option<String>,
    /// The pod's promises afterwards.
    pub cpus: BTreeMap<ContainerName, CpuSet>,
    pub baselines: BTreeMap<ContainerName, CpuSet>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pod_set: Option<CpuSet>,
    /// What the pod's exclusive containers leave of its set.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pod_shared: Option<CpuSet>,
    pub shared: CpuSet,
    pub requests: BTreeMap<ContainerName, Requests>,
    pub restarts: Vec<ContainerName>,
    pub exact: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub inexact_reason: Option<String>,
    /// The waiting resizes that this step let through, in order.
    pub retried: Vec<Retried>,
    /// The waiting resizes that were tried, and are now deferred or infeasible instead.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub refused: Vec<Retried>,
    /// Pods of lower priority whose removal would let a refused resize through.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub would_fit_without: Vec<Text>,
    /// Whether `would_fit_without` is known to be the smallest such set.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub fewest: Option<bool>,
    /// The noise observed on the pod's CPUs.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub quietness: BTreeMap<Cpu, Quietness>,
}

/// One container's CPU request at each stage of a resize.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct Requests {
    pub desired: Quantity,
    pub allocated: Quantity,
    /// The number of the container's exclusive CPUs, or `allocated` if it has none.
    pub actual: Quantity,
}

/// The result of retrying a pending resize.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Retried {
    pub pod: Text,
    pub outcome: Outcome,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reason: Option<Reason>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub message: Option<String>,
    pub cpus: BTreeMap<ContainerName, CpuSet>,
    pub restarts: Vec<ContainerName>,
}

const LACKS_CPUS: [Reason; 3] = [Reason::NotEnoughCpus, Reason::TopologyAffinity, Reason::SmtAlignment];
pub const UNEVEN_CORES: &str = "cores have different numbers of threads, which kubelet miscounts, so it can hand out other \
                                CPUs, even a reserved or an assigned one";

/// Turns decisions into steps.
pub(crate) struct Reporter<'a> {
    /// The node after the decisions.
    pub node: &'a Node,
    pub quietness: &'a BTreeMap<Cpu, Quietness>,
    pub name_of: &'a dyn Fn(&PodUid) -> Text,
    /// Whether kubelet is predicted, and not `manage`.
    pub is_kubelet: bool,
}

impl Reporter<'_> {
    /// Builds the report for one decision, and for the retries (`attempts`) that followed it.
    pub(crate) fn step(
        &self,
        action: Action,
        uid: &PodUid,
        decision: Decision,
        attempts: Vec<(PodUid, Decision)>,
    ) -> Step {
        let tenant = self.node.tenants.get(uid);
        let holding = tenant.map(|tenant| tenant.holding.clone()).unwrap_or_default();
        let mut caveats = decision.caveats.clone();
        caveats.extend(attempts.iter().flat_map(|(_, retry)| &retry.caveats));
        let chose_cpus = matches!(action, Action::Admit | Action::Resize)
            && (!holding.cpus().is_empty()
                || decision.refusal.as_ref().is_some_and(|refusal| LACKS_CPUS.contains(&refusal.reason)));
        let miscounts = self.is_kubelet
            && (chose_cpus || !attempts.is_empty())
            && self.node.allocator.chooser.machine.has_uneven_cores();
        let reasons: Vec<_> =
            caveats.iter().map(Caveat::to_string).chain(miscounts.then(|| UNEVEN_CORES.into())).collect();
        let inexact_reason = (!reasons.is_empty()).then(|| reasons.join("; "));
        let Retried { pod, outcome, reason, message, cpus, restarts } = self.summary(uid, decision);
        let lacks_room = reason.is_some_and(|reason| reason == Reason::NodeFull || LACKS_CPUS.contains(&reason));
        let victims = lacks_room.then(|| self.node.victims(uid)).flatten();
        let summaries = attempts.into_iter().map(|(uid, decision)| self.summary(&uid, decision));
        let (retried, refused) = summaries.partition(|retry| retry.outcome == Outcome::Applied);
        Step {
            action,
            pod,
            outcome,
            reason,
            message,
            cpus,
            baselines: holding.containers.iter().map(|(name, grant)| (name.clone(), grant.baseline.clone())).collect(),
            pod_set: holding.pod_set.as_ref().map(|grant| grant.cpus.clone()),
            pod_shared: tenant.and_then(PodState::pod_shared),
            shared: self.node.shared().clone(),
            requests: tenant.map(PodState::requests).unwrap_or_default(),
            restarts,
            exact: inexact_reason.is_none(),
            inexact_reason,
            retried,
            refused,
            would_fit_without: victims.iter().flat_map(|victims| &victims.pods).map(self.name_of).collect(),
            fewest: victims.map(|victims| victims.smallest),
            quietness: holding.cpus().iter().filter_map(|cpu| Some((cpu, *self.quietness.get(&cpu)?))).collect(),
        }
    }

    /// One decision's outcome, with the pod's name and resulting promises.
    fn summary(&self, uid: &PodUid, decision: Decision) -> Retried {
        let (reason, message) = decision.refusal.map(|refusal| (refusal.reason, refusal.message)).unzip();
        let cpus = self.node.holding(uid).map(Holding::promises).unwrap_or_default();
        Retried {
            pod: (self.name_of)(uid),
            outcome: decision.outcome,
            reason,
            message,
            cpus,
            restarts: decision.restarts,
        }
    }
}

impl Holding {
    /// Each container's exclusive CPUs.
    pub(crate) fn promises(&self) -> BTreeMap<ContainerName, CpuSet> {
        self.containers.iter().map(|(name, grant)| (name.clone(), grant.cpus.clone())).collect()
    }
}

impl Node {
    /// Each container's CPUs once the pod's init containers have finished; `None` names the pod's shared pool.
    pub fn owners(&self, pod: &PodUid) -> Vec<(Option<&ContainerName>, CpuSet)> {
        let Some(tenant) = self.tenants.get(pod) else { return Vec::new() };
        let exclusive = tenant.long_running_promises().map(|(name, cpus)| (Some(name), cpus.clone()));
        exclusive.chain(tenant.pod_shared().map(|pool| (None, pool))).collect()
    }
}

impl PodState {
    /// The exclusive CPUs of each container that runs for the pod's whole life.
    fn long_running_promises(&self) -> impl Iterator<Item = (&ContainerName, &CpuSet)> {
        let lasting = self.allocated.containers().filter(|(role, _)| *role != ContainerRole::Init);
        lasting.filter_map(|(_, spec)| Some((&spec.name, &self.holding.containers.get(&spec.name)?.cpus)))
    }

    /// The pod's shared pool: its pod set minus its long-running containers' exclusive CPUs.
    fn pod_shared(&self) -> Option<CpuSet> {
        Some(&self.holding.pod_set.as_ref()?.cpus - &self.long_running_promises().map(|(_, cpus)| cpus).collect())
    }

    /// Each container's desired, allocated and actual CPU request.
    fn requests(&self) -> BTreeMap<ContainerName, Requests> {
        let desired: &Pod = self.pending.as_ref().map_or(&self.allocated, |pending| &pending.desired);
        let both = self.allocated.containers().zip(desired.containers());
        both.map(|((_, old), (_, new))| {
            let [allocated, desired] = [old, new].map(|spec| Resource::Cpu.request(&spec.resources));
            let held = self.holding.containers.get(&old.name).map(|grant| Quantity::from_whole(grant.cpus.len()));
            (old.name.clone(), Requests { desired, allocated, actual: held.unwrap_or(allocated) })
        })
        .collect()
    }
}
