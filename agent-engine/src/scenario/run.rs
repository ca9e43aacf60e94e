//! Runs a scenario's steps on a node.

use std::collections::{BTreeMap, BTreeSet};

use super::Scenario;
use super::input::{CONTAINER_LIMIT, Location, Name, POD_LIMIT, ScenarioError};
use super::pods::{Request, ResourceChange, Target};
use super::setup::{Assigned, Setup};
use super::startup::{self, Started};
use crate::alloc::plan::Resident;
use crate::alloc::request::{guaranteed_container, match_holding};
use crate::alloc::step::Reporter;
use crate::alloc::{Action, Caveat, Decision, Grant, Holding, Node, NodeError, Outcome, Reason, Refusal, Step};
use crate::cpuset::{Cpu, CpuSet};
use crate::ids::{ContainerName, PodUid};
use crate::kubelet::config::TopologyPolicy;
use crate::pod::{ContainerRole, Pod, QosClass, ResourceList, RestartPolicy};
use crate::quantity::Quantity;
use crate::text::Text;
use crate::topology::Topology;
use crate::view::Quietness;

/// A scenario under way. Each item is a step's result, or the error that ends it.
#[derive(Debug)]
pub struct Simulation {
    node: Node,
    topology: Topology,
    implied: Option<ResourceList>,
    topology_policy: TopologyPolicy,
    /// Why no choice of CPUs from here on is exact.
    doubts: Vec<String>,
    steps: std::vec::IntoIter<(Location, Request)>,
    quietness: BTreeMap<Cpu, Quietness>,
    /// The namespaces seen for each pod name, in order. The pod in the first has the bare name as its UID.
    namespaces: BTreeMap<Text, Vec<Option<Text>>>,
    /// Pods known only by their CPUs in `assigned`.
    placeholders: BTreeSet<PodUid>,
}

impl Simulation {
    /// Sets up the starting state. `observed` is this machine's noise, which the scenario's own figures override.
    pub fn new(
        scenario: Scenario,
        topology: &Topology,
        observed: BTreeMap<Cpu, Quietness>,
    ) -> Result<Self, ScenarioError> {
        let Scenario { setup, steps, .. } = scenario;
        Self::start(&setup, steps, topology, observed).map_err(|error| setup.locate(error))
    }

    /// Builds the node, and puts the pods from the starting state and from `assigned` on it.
    fn start(
        setup: &Setup,
        steps: Vec<(Location, Request)>,
        topology: &Topology,
        observed: BTreeMap<Cpu, Quietness>,
    ) -> Result<Self, ScenarioError> {
        let Started { node, topology, implied, doubts } = startup::start(setup, topology)?;
        let mut simulation = Self {
            node,
            topology,
            implied,
            topology_policy: setup.config.topology_policy,
            doubts,
            steps: steps.into_iter(),
            quietness: observed,
            namespaces: BTreeMap::default(),
            placeholders: BTreeSet::default(),
        };
        for (index, (cpus, seen)) in setup.quietness.iter().enumerate() {
            simulation
                .check_online(cpus)
                .map_err(|error| ScenarioError::at(format_args!("quietness[{index}].cpus"), error))?;
            simulation.quietness.extend(cpus.iter().map(|cpu| (cpu, *seen)));
        }
        for resident in &setup.residents {
            let advised = |problem| format!("{problem}; give the topology of the node that it is from");
            simulation
                .restore_resident(resident)
                .map_err(|problem| ScenarioError::at("the starting state", advised(problem)))?;
        }
        for (index, entry) in setup.assigned.iter().enumerate() {
            simulation
                .assign(entry)
                .map_err(|problem| ScenarioError::at(format_args!("assigned[{index}]"), problem))?;
        }
        Ok(simulation)
    }

    /// Breaks ties toward quiet CPUs. False if no noise is known, so that it makes no difference.
    pub fn prefer_quiet(&mut self) -> bool {
        self.node.prefer_quiet(&self.quietness);
        !self.quietness.is_empty()
    }

    /// The node as the steps so far have left it. Its pods' UIDs are their names.
    pub fn node(&self) -> &Node {
        &self.node
    }

    /// The CPUs that kubelet sees.
    pub fn topology(&self) -> &Topology {
        &self.topology
    }

    /// Fails if any of `cpus` is not online on the simulated node.
    fn check_online(&self, cpus: &CpuSet) -> Result<(), NodeError> {
        let outside = cpus - self.node.online();
        if outside.is_empty() { Ok(()) } else { Err(NodeError::OutsideTopology(outside)) }
    }

    /// Puts a pod from a checkpoint or a snapshot on the node.
    fn restore_resident(
        &mut self,
        Resident { name, pod, holding, is_placeholder }: &Resident,
    ) -> Result<(), StepError> {
        let mut uid = self.register(&Target::named(&Name(name.clone())))?;
        // A deleted pod can linger beside its successor of the same name.
        while self.node.holding(&uid).is_some() {
            uid = format!("{}'", uid.raw()).into();
        }
        self.placeholders.extend(is_placeholder.then(|| uid.clone()));
        Ok(self.node.restore(&uid, pod.clone(), holding.clone())?)
    }

    /// Puts one entry of `assigned` on the node, as a container of a placeholder pod.
    fn assign(&mut self, entry: &Assigned) -> Result<(), StepError> {
        let grant =
            Grant { cpus: entry.cpus.clone(), baseline: entry.baseline.as_ref().unwrap_or(&entry.cpus).clone() };
        self.check_online(&(&grant.cpus | &grant.baseline))?;
        let uid = self.register(&Target::named(&entry.pod))?;
        if grant.cpus.is_empty() {
            return Ok(());
        }
        let earlier = self
            .node
            .tenants
            .get(&uid)
            .map(|tenant| (tenant.allocated.clone(), tenant.holding.clone(), tenant.gates.clone()));
        let (mut pod, mut holding, mut gates): (Pod, Holding, BTreeSet<Text>) = earlier.unwrap_or_default();
        let (name, role): (ContainerName, _) =
            (entry.container.0.clone().into(), entry.role.unwrap_or(ContainerRole::App));
        if holding.containers.contains_key(&name) {
            return Err(StepError::ListedTwice(name));
        }
        if holding.containers.len() >= CONTAINER_LIMIT {
            return Err(StepError::TooManyContainers);
        }
        // Only an init container's CPUs can be another's too.
        for (other_role, other) in pod.containers() {
            let common = &holding.containers[&other.name].cpus & &grant.cpus;
            if !common.is_empty() && role != ContainerRole::Init && other_role != ContainerRole::Init {
                return Err(NodeError::Overlap(common, uid).into());
            }
        }
        let mut spec = guaranteed_container(name.clone(), Quantity::from_whole(grant.cpus.len()), None);
        spec.restart_policy = (role == ContainerRole::Sidecar).then_some(RestartPolicy::Always);
        match role {
            ContainerRole::App => pod.spec.containers.push(spec),
            ContainerRole::Init | ContainerRole::Sidecar => pod.spec.init_containers.push(spec),
            ContainerRole::Ephemeral => return Err(StepError::Ephemeral),
        }
        pod.spec.priority = entry.priority.or(pod.spec.priority);
        holding.containers.insert(name, grant);
        gates.extend(entry.gates.iter().flatten().map(|gate| gate.0.clone()));
        self.placeholders.insert(uid.clone());
        self.redefine(&uid, pod, holding, gates)
    }

    /// Replaces a pod's spec, CPUs and gates, bypassing admission.
    fn redefine(&mut self, uid: &PodUid, pod: Pod, holding: Holding, gates: BTreeSet<Text>) -> Result<(), StepError> {
        self.node.remove(uid);
        self.node.restore(uid, pod, holding)?;
        Ok(self.node.set_gates(uid, gates)?)
    }

    /// Runs one step, and retries pending resizes if it may have unblocked any.
    fn run(&mut self, request: Request) -> Result<Step, StepError> {
        let mut note = None;
        let (action, uid, decision) = match request {
            Request::Admit(target, pod) => {
                let uid = self.register(&target)?;
                let mut decision = self.admit(&uid, *pod)?;
                let is_aligned = self.topology_policy != TopologyPolicy::None;
                decision
                    .caveats
                    .extend(target.caveats.iter().filter(|&&one| is_aligned || one != Caveat::InjectedDevice));
                self.set_gates(&uid, target)?;
                (Action::Admit, uid, decision)
            }
            Request::Resize(target, change) => {
                let uid = self.uid_of(&target)?;
                self.set_gates(&uid, target)?;
                let decision = self.resize(&uid, change)?;
                (Action::Resize, uid, decision)
            }
            Request::Remove(target) => {
                let uid = self.uid_of(&target)?;
                self.placeholders.remove(&uid);
                note = (!self.node.remove(&uid)).then(|| NOT_ON_NODE.to_owned());
                (Action::Remove, uid, Decision::default())
            }
            Request::Ungate(target, gate) => {
                let uid = self.uid_of(&target)?;
                note = self.ungate(&uid, &gate);
                (Action::Ungate, uid, Decision::default())
            }
        };
        let frees_something = action != Action::Admit && decision.outcome == Outcome::Applied;
        let retries = if frees_something { self.node.retry() } else { Vec::new() };
        let reporter = Reporter {
            node: &self.node,
            quietness: &self.quietness,
            name_of: &|uid| uid.raw().into(),
            is_kubelet: true,
        };
        let chooses = matches!(action, Action::Admit | Action::Resize) || !retries.is_empty();
        let outlasts = decision.caveats.iter().any(|caveat| caveat.outlasts_its_step());
        let mut step = reporter.step(action, &uid, decision, retries);
        step.message = step.message.or(note);
        if chooses && !self.doubts.is_empty() {
            let reasons: Vec<_> = step.inexact_reason.iter().chain(&self.doubts).map(String::as_str).collect();
            (step.exact, step.inexact_reason) = (false, Some(Text::from(reasons.join("; ")).to_string()));
        } else if outlasts {
            self.doubts.push(format!("the CPUs that {} leaves are not known", uid.raw()));
        }
        Ok(step)
    }

    /// Runs an admission step. If kubelet's settings imply the allocatable CPU, checks the pod's requests against that
    /// only after its CPUs are found, as kubelet does.
    fn admit(&mut self, uid: &PodUid, pod: Pod) -> Result<Decision, NodeError> {
        let Some(implied) = self.implied.clone() else { return self.node.admit(uid, pod) };
        let decision = self.node.admit(uid, pod.clone())?;
        if decision.outcome != Outcome::Applied {
            return Ok(decision);
        }
        self.node.remove(uid);
        self.node.set_allocatable(implied);
        let counted = self.node.admit(uid, pod);
        self.node.set_allocatable(ResourceList::default());
        counted
    }

    /// Replaces the pod's gates, if the step gives any and the pod is on the node.
    fn set_gates(&mut self, uid: &PodUid, target: Target) -> Result<(), NodeError> {
        target
            .gates
            .filter(|_| self.node.holding(uid).is_some())
            .map_or(Ok(()), |gates| self.node.set_gates(uid, gates))
    }

    /// Runs a resize step. The short form builds on a deferred or gated resize, if there is one.
    fn resize(&mut self, uid: &PodUid, change: ResourceChange) -> Result<Decision, StepError> {
        if self.node.holding(uid).is_none() {
            return Ok(Decision::refused(Outcome::Infeasible, Refusal::new(Reason::NotOnNode, NOT_ON_NODE)));
        }
        let mut desired = match change {
            ResourceChange::Short(short) => {
                if let Some(priority) = short.priority {
                    self.node.update(uid, |tenant| tenant.allocated.spec.priority = Some(priority))?;
                }
                let tenant = self.node.tenant(uid)?;
                let waiting = tenant.pending.as_ref().filter(|pending| pending.outcome != Outcome::Infeasible);
                let base = waiting.map_or(&tenant.allocated, |pending| &pending.desired);
                short.applied_to(base).map_err(StepError::UnknownContainer)?
            }
            ResourceChange::Whole(pod) => {
                if self.placeholders.remove(uid) {
                    self.replace_placeholder(uid, &pod)?;
                }
                *pod
            }
        };
        desired.spec.priority = self.node.tenant(uid)?.allocated.spec.priority;
        Ok(self.node.resize(uid, desired)?)
    }

    /// Replaces a placeholder pod's spec with its first real manifest, keeping the CPUs that it has.
    fn replace_placeholder(&mut self, uid: &PodUid, manifest: &Pod) -> Result<(), StepError> {
        let tenant = self.node.tenant(uid)?.clone();
        if let Some(name) = tenant.holding.containers.keys().find(|name| manifest.container(name).is_none()) {
            return Err(StepError::LeftOut(name.clone()));
        }
        let mut pod = manifest.clone();
        match_holding(&mut pod, &tenant.holding);
        pod.status.qos_class = Some(QosClass::Guaranteed);
        pod.spec.priority = tenant.allocated.spec.priority.or(pod.spec.priority);
        self.redefine(uid, pod, tenant.holding, tenant.gates)
    }

    /// Removes a resize gate. Returns a message if the pod or the gate is missing, or if other gates remain.
    fn ungate(&mut self, uid: &PodUid, gate: &Text) -> Option<String> {
        let Ok((had, left)) = self.node.update(uid, |tenant| {
            (tenant.gates.remove(gate), tenant.gates.iter().map(Text::to_string).collect::<Vec<_>>())
        }) else {
            return Some(NOT_ON_NODE.to_owned());
        };
        let missing = (!had).then(|| format!("the pod has no gate {gate}"));
        let remaining = (!left.is_empty()).then(|| format!("its resizes still wait for: {}", left.join(", ")));
        missing.into_iter().chain(remaining).reduce(|first, second| format!("{first}; {second}"))
    }

    /// Registers the name of a pod that is about to be put on the node, and returns its UID. Enforces `POD_LIMIT`.
    fn register(&mut self, target: &Target) -> Result<PodUid, StepError> {
        if self.uid_of(target).is_err() {
            self.namespaces.entry(target.name.clone()).or_default().push(target.namespace.clone());
        }
        let uid = self.uid_of(target)?;
        let full = self.node.tenants.len() >= POD_LIMIT && self.node.holding(&uid).is_none();
        if full { Err(StepError::TooManyPods) } else { Ok(uid) }
    }

    /// Looks up a registered pod's UID. A namespace omitted here or at the pod's first mention matches any.
    fn uid_of(&self, target: &Target) -> Result<PodUid, StepError> {
        let Target { namespace, name, .. } = target;
        let known = self.namespaces.get(name).map_or(&[][..], Vec::as_slice);
        let position = known.iter().position(|other| other.is_none() || namespace.is_none() || other == namespace);
        match (position, namespace) {
            (None, _) => Err(StepError::NeverMentioned(name.clone())),
            (Some(1..), Some(namespace)) => Ok(format!("{}/{}", namespace.raw(), name.raw()).into()),
            _ => Ok(name.clone().into()),
        }
    }
}

impl Iterator for Simulation {
    type Item = Result<Step, ScenarioError>;

    fn next(&mut self) -> Option<Self::Item> {
        let (place, request) = self.steps.next()?;
        Some(self.run(request).map_err(|problem| place.error(problem)))
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        self.steps.size_hint()
    }
}

impl ExactSizeIterator for Simulation {}

const NOT_ON_NODE: &str = "the pod is not on the node: it was rejected or removed";

#[derive(Debug, thiserror::Error)]
enum StepError {
    #[error(transparent)]
    Node(#[from] NodeError),
    #[error("pod {0} is not in `assigned`, and no earlier step admits it")]
    NeverMentioned(Text),
    #[error("the pod has no container {0}")]
    UnknownContainer(ContainerName),
    #[error("the manifest lacks container {0}, which is in `assigned`")]
    LeftOut(ContainerName),
    #[error("container {0} is listed twice")]
    ListedTwice(ContainerName),
    #[error("an ephemeral container cannot have exclusive CPUs")]
    Ephemeral,
    #[error("more than the limit of {POD_LIMIT} pods on the node")]
    TooManyPods,
    #[error("more than the limit of {CONTAINER_LIMIT} containers")]
    TooManyContainers,
}
