//! What-if queries on a live node: a resize (the engine's answer, and what this node would really do), or a new pod.

mod forecast;

use std::collections::BTreeSet;

use serde::Serialize;

pub use self::forecast::{Decider, Forecast};
use super::eligibility::{Placement, Resource, placement};
use super::request::{guaranteed_container, match_holding, resources_mut};
use super::step::Reporter;
use super::{Action, ConfigError, Decision, Grant, Holding, Node, NodeError, Outcome, Step, with_cpus, with_pod_cpus};
use crate::ids::{ContainerKey, ContainerName, Namespace, PodName, PodUid};
use crate::kubelet::config::{KubeletConfig, KubeletVersion};
use crate::model::{Assignments, Mode, Source};
use crate::pod::{ContainerSpec, Phase, Pod, ResourceList};
use crate::quantity::Quantity;
use crate::runtimes::why_cpus_are_fixed;
use crate::status::Status;
use crate::text::Text;
use crate::view::NodeView;

/// The resize that `plan` is asked about.
#[derive(Clone, Debug)]
pub struct Question {
    pub namespace: Namespace,
    pub pod: PodName,
    pub target: Target,
    pub cpus: Quantity,
    pub prefer_quiet: bool,
    /// Kubelet's version. It overrides the view's, which may be unknown.
    pub version: Option<KubeletVersion>,
}

/// Whose CPU request a resize changes.
#[derive(Clone, Debug)]
pub enum Target {
    /// The name may be left out for a pod with one container.
    Container(Option<ContainerName>),
    /// The pod's own, in `spec.resources`.
    Pod,
}

#[derive(Clone, Debug, Serialize)]
pub struct Plan {
    /// The answer under KEP-5554.
    #[serde(flatten)]
    pub step: Step,
    /// For a pod-level resize: the first container on the pod's shared pool, whose CPUs follow it.
    pub container: ContainerName,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub pod_level: bool,
    pub this_node: Forecast,
    pub mode: Mode,
    /// Whether the pod lacks the size as yet.
    pub changes_cpus: bool,
    #[serde(skip)]
    pub before: Node,
    #[serde(skip)]
    pub after: Node,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum PlanError {
    #[error("the agent does not know {0}; `pinwarden status` says why")]
    Blind(&'static str),
    #[error("no pod {0}/{1} is running on this node")]
    UnknownPod(Namespace, PodName),
    #[error("name one of the pod's containers with --container: {0}")]
    WhichContainer(String),
    #[error("the pod has no pod-level CPUs in spec.resources, so resize one of its containers")]
    NoPodLevelCpus,
    #[error("kubelet's configuration: {0}")]
    Config(#[from] ConfigError),
    #[error("the node's assignments are not consistent: {0}")]
    State(#[from] NodeError),
}

/// Predicts a resize on the live node, without changing anything.
pub fn plan(view: &NodeView, status: &Status, question: &Question) -> Result<Plan, PlanError> {
    let live = LiveNode::new(view, status, question.version)?;
    let uid =
        live.find(question).ok_or_else(|| PlanError::UnknownPod(question.namespace.clone(), question.pod.clone()))?;
    let granted = live.granted(&uid);
    let names =
        || granted.spec.containers.iter().chain(&granted.spec.init_containers).map(|spec| spec.name.to_string());
    let which = || PlanError::WhichContainer(names().collect::<Vec<_>>().join(", "));
    let spec = view.pods.get(&uid).map_or(&granted, AsRef::as_ref);
    let (container, desired) = match (&question.target, granted.spec.containers.as_slice()) {
        (Target::Container(Some(name)), _) | (Target::Container(None), [ContainerSpec { name, .. }]) => {
            (name.clone(), with_cpus(spec, name, question.cpus).ok_or_else(which)?)
        }
        (Target::Container(None), _) => return Err(which()),
        (Target::Pod, all) => {
            Resource::Cpu.pod_request(spec).ok_or(PlanError::NoPodLevelCpus)?;
            let pooled = live.holding(&uid).pooled;
            let follower = all.iter().find(|one| pooled.contains_key(&one.name)).or(all.first()).ok_or_else(which)?;
            (follower.name.clone(), with_pod_cpus(spec.clone(), question.cpus))
        }
    };

    let as_kubelet_has_it = live.node()?;
    // Kubelet may have granted a size that the CPUs never followed, and the engine starts from the CPUs.
    let mut before = as_kubelet_has_it.clone();
    let (mut allocated, holding) = (granted.clone(), live.holding(&uid));
    match_holding(&mut allocated, &holding);
    before.remove(&uid);
    before.restore(&uid, allocated, holding)?;
    if question.prefer_quiet || view.prefers_quiet {
        before.prefer_quiet(&view.quietness);
    }
    before.follow_devices(&uid, &view.devices);
    let mut after = before.clone();
    let decision = after.resize(&uid, desired.clone())?;
    let step = report(view, &after, Action::Resize, &uid, decision);
    let tenant = as_kubelet_has_it.tenant(&uid)?;
    let mut this_node = Forecast::new(view.mode, &as_kubelet_has_it, tenant, &desired, &step);
    let cpus = tenant.holding.promises();
    if let Some(why) =
        why_cpus_are_fixed(view, &uid).filter(|_| this_node.decided_by == Decider::Pinwarden && this_node.cpus != cpus)
    {
        let message = format!("Kubelet grants it, but pinwarden reports resize_refused: {why}.");
        this_node = Forecast { outcome: Outcome::Infeasible, cpus, message, ..this_node };
    }
    let changes_cpus = step.outcome != Outcome::Applied || before.holding(&uid) != after.holding(&uid);
    Ok(Plan {
        step,
        container,
        pod_level: matches!(question.target, Target::Pod),
        mode: view.mode,
        changes_cpus,
        this_node,
        before,
        after,
    })
}

/// Whether this node would admit the pod now, and on which CPUs. `memory` is the node's allocatable amount.
pub fn fit(
    view: &NodeView,
    status: &Status,
    pod: Pod,
    version: Option<KubeletVersion>,
    memory: Option<Quantity>,
) -> Result<Step, PlanError> {
    let mut node = LiveNode::new(view, status, version)?.node()?;
    node.allocatable.0.extend(memory.map(|memory| (Resource::Memory.name().into(), memory)));
    if view.prefers_quiet {
        node.prefer_quiet(&view.quietness);
    }
    let uid = format!("{}/{}", pod.metadata.namespace.raw(), pod.metadata.name.raw()).into();
    let decision = node.admit(&uid, pod)?;
    Ok(report(view, &node, Action::Admit, &uid, decision))
}

/// Turns the allocator's decision into the [`Step`] that users see, with pod names from the view.
fn report(view: &NodeView, node: &Node, action: Action, uid: &PodUid, decision: Decision) -> Step {
    let (quietness, is_kubelet) = (&view.quietness, view.mode != Mode::Manage);
    Reporter { node, quietness, name_of: &|uid| name_of(view, uid), is_kubelet }.step(action, uid, decision, Vec::new())
}

/// A pod whose requests or CPUs count against a node's capacity.
#[derive(Clone, Debug)]
pub(crate) struct Resident {
    pub name: Text,
    pub pod: Pod,
    pub holding: Holding,
    /// Whether the pod's spec is unknown, and `pod` is made up from kubelet's files.
    pub is_placeholder: bool,
}

/// The live node's pods and their CPUs, as the starting state for a simulation.
pub(crate) fn residents(view: &NodeView, status: &Status, config: &KubeletConfig) -> Result<Vec<Resident>, PlanError> {
    let live = LiveNode::with(view, status, config.clone())?;
    let resident = |uid| Resident {
        name: name_of(view, uid),
        pod: live.granted(uid),
        holding: live.holding(uid),
        is_placeholder: !view.pods.contains_key(uid),
    };
    Ok(live.active().into_iter().map(resident).collect())
}

/// The settings by which kubelet or `manage` assigns CPUs on the node.
pub(crate) fn node_config(view: &NodeView) -> Option<KubeletConfig> {
    let config = view.kubelet.clone()?;
    let cpu_policy = view.policy.unwrap_or(config.cpu_policy);
    Some(if view.mode == Mode::Manage { config.for_manage() } else { KubeletConfig { cpu_policy, ..config } })
}

/// The node's allocatable CPU, computed as kubelet does, since the agent does not read the Node object.
pub(crate) fn allocatable_cpu(view: &NodeView, config: &KubeletConfig) -> Quantity {
    Quantity::from_whole(view.topology.cpus.len()).saturating_sub(config.reserved_quantity())
}

/// `NAMESPACE/NAME`, or the UID of a pod that no source has named.
pub fn name_of(view: &NodeView, uid: &PodUid) -> Text {
    let from_api = view.pods.get(uid).map(|pod| (&pod.metadata.namespace, &pod.metadata.name));
    let from_logs = || {
        let subject = view
            .containers
            .values()
            .filter(|container| container.pod == *uid)
            .find_map(|container| container.subject())?;
        Some((&subject.namespace, &subject.pod))
    };
    from_api
        .or_else(from_logs)
        .map_or_else(|| uid.raw().into(), |(namespace, name)| format!("{}/{}", namespace.raw(), name.raw()).into())
}

/// Converts the agent's view of the live node into the engine's state.
struct LiveNode<'a> {
    view: &'a NodeView,
    status: &'a Status,
    assignments: &'a Assignments,
    config: KubeletConfig,
}

impl<'a> LiveNode<'a> {
    /// Models the live node with its own configuration, and with kubelet's version overridden by `version` if given.
    fn new(view: &'a NodeView, status: &'a Status, version: Option<KubeletVersion>) -> Result<Self, PlanError> {
        let config = node_config(view).ok_or(PlanError::Blind("kubelet's configuration"))?;
        Self::with(view, status, KubeletConfig { version: version.or(config.version), ..config })
    }

    /// Models the live node under `config`. Fails if the status is stale, the assignments are unknown, or another
    /// allocator is in use.
    fn with(view: &'a NodeView, status: &'a Status, config: KubeletConfig) -> Result<Self, PlanError> {
        if status.stale {
            return Err(PlanError::Blind("the node as it is now, since it has stopped judging"));
        }
        if view.has_other_allocator() {
            return Err(PlanError::Blind("how allocators other than kubelet and manage choose CPUs"));
        }
        let assignments = view.assignments.as_ref().ok_or(PlanError::Blind("which CPUs are assigned"))?;
        Ok(Self { view, status, assignments, config })
    }

    /// The unfinished pods, which count against the node's capacity.
    fn active(&self) -> BTreeSet<&'a PodUid> {
        // Kubelet takes back a finished pod's CPUs before it gives out any, so its checkpoint can still list them.
        let has_finished = |uid: &PodUid| {
            self.view.pods.get(uid).is_some_and(|pod| matches!(pod.status.phase, Phase::Succeeded | Phase::Failed))
        };
        let running =
            self.view.containers.values().filter(|_| !self.view.is_up(Source::Pods)).map(|container| &container.pod);
        self.view
            .pods
            .keys()
            .chain(running)
            .chain(self.assignments.containers.keys())
            .filter(|uid| !has_finished(uid))
            .collect()
    }

    /// The UID of the active pod that `question` names.
    fn find(&self, question: &Question) -> Option<PodUid> {
        let wanted = format!("{}/{}", question.namespace.raw(), question.pod.raw());
        let named = self.active().into_iter().filter(|uid| name_of(self.view, uid).raw() == wanted);
        // A deleted pod can linger beside its successor of the same name.
        named.max_by_key(|uid| self.view.pods.contains_key(*uid)).cloned()
    }

    /// Builds the engine's model of the node, with every active pod on it.
    fn node(&self) -> Result<Node, PlanError> {
        let mut node = Node::new(&self.view.topology, &self.config)?;
        node.set_allocatable(ResourceList(
            [(Resource::Cpu.name().into(), allocatable_cpu(self.view, &self.config))].into(),
        ));
        for uid in self.active() {
            let mut holding = self.holding(uid);
            // A neighbour's offline CPUs need not stop the answer.
            let online = &node.allocator.chooser.machine.online;
            holding.containers.values_mut().chain(&mut holding.pod_set).for_each(|grant| grant.cpus &= online);
            node.restore(uid, self.granted(uid), holding)?;
        }
        let withheld = &(&self.assignments.withheld & node.shared()) - node.reserved();
        if !withheld.is_empty() {
            let containers = [(ContainerName::default(), Grant::new(withheld))].into();
            node.restore(&"(exempt pods)".into(), Pod::default(), Holding { containers, ..Holding::default() })?;
        }
        Ok(node)
    }

    /// The pod with the resources that kubelet admitted, as far as they are known.
    fn granted(&self, uid: &PodUid) -> Pod {
        let admitted = self.view.allocated.get(uid);
        let Some(known) = self.view.pods.get(uid) else { return self.placeholder_pod(uid) };
        let mut pod = Pod::clone(known);
        for (_, spec) in known.containers() {
            let Some(resources) = resources_mut(&mut pod, &spec.name) else { continue };
            if let Some(admitted) = admitted.and_then(|admitted| admitted.containers.get(&spec.name)) {
                resources.clone_from(admitted);
            } else if let Some(cpus) =
                self.view.granted(&ContainerKey { pod: uid.clone(), container: spec.name.clone() })
            {
                Resource::Cpu.set(resources, cpus);
            }
        }
        pod.spec.resources = admitted.and_then(|admitted| admitted.budget.clone()).or(pod.spec.resources);
        pod
    }

    /// A placeholder, built from kubelet's files, for a pod that the API server has not reported. Its priority is
    /// unknown: beside pods whose priority is known, it is never suggested for preemption.
    fn placeholder_pod(&self, uid: &PodUid) -> Pod {
        let mut pod = Pod::default();
        pod.spec.priority = Some(i32::MAX).filter(|_| self.view.is_up(Source::Pods));
        if let Some(admitted) = self.view.allocated.get(uid) {
            let spec = |(name, resources): (&ContainerName, &_)| ContainerSpec {
                name: name.clone(),
                resources: Clone::clone(resources),
                ..ContainerSpec::default()
            };
            pod.spec.containers = admitted.containers.iter().map(spec).collect();
            pod.spec.resources.clone_from(&admitted.budget);
        } else {
            let entries = self.assignments.containers.get(uid).into_iter().flatten();
            pod.spec.containers = entries
                .map(|(name, entry)| guaranteed_container(name.clone(), Quantity::from_whole(entry.cpus.len()), None))
                .collect();
        }
        pod
    }

    /// The pod's assigned CPUs. A baseline comes from the checkpoint, else from the status, else is the current set.
    fn holding(&self, uid: &PodUid) -> Holding {
        let pod_set = self.assignments.pod_sets.get(uid).map(|cpus| Grant {
            cpus: cpus.clone(),
            baseline: self.assignments.pod_set_baselines.get(uid).unwrap_or(cpus).clone(),
        });
        let mut holding = Holding { pod_set, ..Holding::default() };
        let pod = holding.pod_set.as_ref().map(|_| self.granted(uid));
        for (name, entry) in self.assignments.containers.get(uid).into_iter().flatten() {
            if pod.as_ref().is_some_and(|pod| placement(pod, name, None, &self.config) == Placement::PodPool) {
                holding.pooled.insert(name.clone(), entry.cpus.clone());
                continue;
            }
            let judged = self
                .status
                .containers
                .iter()
                .find(|judged| judged.subject.pod_uid == *uid && judged.subject.container == *name);
            let remembered = judged.map(|judged| &judged.baseline).filter(|baseline| !baseline.is_empty());
            let baseline = entry.baseline.as_ref().or(remembered).unwrap_or(&entry.cpus).clone();
            holding.containers.insert(name.clone(), Grant { cpus: entry.cpus.clone(), baseline });
        }
        holding
    }
}
