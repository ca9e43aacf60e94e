//! A scenario's steps, and the two ways to write a pod in them: the short form and a whole manifest.

use std::collections::BTreeSet;

use serde::Deserialize;
use serde_json::{Value, json};

use super::injection::Injectors;
use super::input::{CONTAINER_LIMIT, Name, ScenarioError, deserialize_at};
use crate::alloc::Caveats;
use crate::alloc::eligibility::Resource;
use crate::alloc::request::{guaranteed_container, guaranteed_resources, resources_mut};
use crate::ids::ContainerName;
use crate::pod::{ContainerSpec, Pod, RESIZE_GATES_ANNOTATION, ResizeRule, Resources, RestartPolicy};
use crate::quantity::Quantity;
use crate::text::Text;

/// One step of a scenario.
#[derive(Clone, Debug)]
pub(super) enum Request {
    Admit(Target, Box<Pod>),
    Resize(Target, ResourceChange),
    Remove(Target),
    Ungate(Target, Text),
}

/// The pod that a step is about.
#[derive(Clone, Debug)]
pub(super) struct Target {
    /// `None` unless the scenario states it.
    pub namespace: Option<Text>,
    pub name: Text,
    /// Gates that replace the pod's.
    pub gates: Option<Vec<Text>>,
    /// Why the manifest may not be the pod that kubelet gets.
    pub caveats: Caveats,
}

#[derive(Clone, Debug)]
pub(super) enum ResourceChange {
    /// The short form, which changes only the amounts that it mentions.
    Short(Short),
    Whole(Box<Pod>),
}

/// A pod in a scenario's short form.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub(super) struct Short {
    pod: Name,
    containers: Option<Vec<ShortContainer>>,
    init_containers: Option<Vec<ShortContainer>>,
    /// The pod-level budget.
    cpu: Option<Quantity>,
    memory: Option<Quantity>,
    pub priority: Option<i32>,
    gates: Option<Vec<Name>>,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
struct ShortContainer {
    name: Name,
    cpu: Option<Quantity>,
    memory: Option<Quantity>,
    restart_policy: Option<Sidecar>,
    resize_policy: Option<Vec<ResizeRule>>,
}

#[derive(Clone, Copy, Debug, Deserialize)]
enum Sidecar {
    Always,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Removal {
    pod: Name,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Ungating {
    pod: Name,
    gate: Name,
}

impl Request {
    /// An admission step from a pod's manifest or a workload's template.
    pub(super) fn admit(place: &str, body: &Value, injectors: &Injectors) -> Result<Self, ScenarioError> {
        let (target, pod) = manifest(place, body)?.ok_or_else(|| ScenarioError::at(place, "expected a pod"))?;
        Ok(Self::Admit(Target { caveats: injectors.caveats(body), ..target }, pod))
    }

    /// A copy of this admission for one replica, with `-N` appended to the pod's name.
    pub(super) fn numbered(&self, replica: u64) -> Self {
        let mut request = self.clone();
        if let Self::Admit(target, _) = &mut request {
            target.name = format!("{}-{replica}", target.name.raw()).into();
        }
        request
    }

    /// Parses one entry of `steps`.
    pub(super) fn read(place: &str, step: Value, injectors: &Injectors) -> Result<Self, ScenarioError> {
        const ACTIONS: &str = "`admit`, `resize`, `remove` or `ungate`";
        let fields: Vec<(String, Value)> =
            if let Value::Object(fields) = step { fields.into_iter().collect() } else { Vec::new() };
        let keys: Vec<&str> = fields.iter().map(|(key, _)| key.as_str()).collect();
        let [(action, body)] = fields.as_slice() else {
            return Err(ScenarioError::at(place, format_args!("a step has one key, {ACTIONS}; this has {keys:?}")));
        };
        let place = &format!("{place}.{action}");
        Ok(match (action.as_str(), manifest(place, body)?) {
            ("admit", Some(_)) => Self::admit(place, body.get("pod").unwrap_or(body), injectors)?,
            ("admit", None) => {
                let short: Short = deserialize_at(place, body)?;
                Self::Admit(short.target(), short.new_pod(place)?.into())
            }
            ("resize", Some((target, pod))) => Self::Resize(target, ResourceChange::Whole(pod)),
            ("resize", None) => {
                let short: Short = deserialize_at(place, body)?;
                check_names(place, short.every_container().map(|container| &container.name.0).map(Text::raw))?;
                Self::Resize(short.target(), ResourceChange::Short(short))
            }
            ("remove", Some((target, _))) => Self::Remove(target),
            ("remove", None) => Self::Remove(Target::named(&deserialize_at::<Removal>(place, body)?.pod)),
            ("ungate", _) => {
                let Ungating { pod, gate } = deserialize_at(place, body)?;
                Self::Ungate(Target::named(&pod), gate.0)
            }
            _ => return Err(ScenarioError::at(place, format_args!("unknown step; expected {ACTIONS}"))),
        })
    }
}

impl Target {
    /// Parses `NAME` or `NAMESPACE/NAME`.
    pub(super) fn named(Name(written): &Name) -> Self {
        let (namespace, name) = written.raw().split_once('/').unzip();
        Self {
            namespace: namespace.map(Text::from),
            name: name.map_or_else(|| written.clone(), Text::from),
            gates: None,
            caveats: Caveats::new(),
        }
    }
}

/// Parses a pod manifest, ignoring unknown fields, which belong to Kubernetes. `None` if `body` is not a manifest.
pub(super) fn manifest(place: &str, body: &Value) -> Result<Option<(Target, Box<Pod>)>, ScenarioError> {
    if let Some(inner) =
        body.get("pod").filter(|inner| inner.is_object() && body.as_object().is_some_and(|all| all.len() == 1))
    {
        return manifest(&format!("{place}.pod"), inner);
    }
    if body.get("pod").is_some() || ["apiVersion", "kind", "metadata", "spec"].iter().all(|key| body.get(key).is_none())
    {
        return Ok(None);
    }
    if body.get("kind").is_some_and(|kind| kind != "Pod") {
        return Err(ScenarioError::at(format_args!("{place}.kind"), "only a Pod can be simulated"));
    }
    let metadata = &body["metadata"];
    // As for the API server, an empty string is a field that is not set.
    let field = |key| metadata.get(key).filter(|value| *value != "").unwrap_or(&Value::Null);
    let name = if field("name").is_null() { field("generateName") } else { field("name") };
    let Name(name) = deserialize_at(&format!("{place}.metadata.name"), name)?;
    let namespace: Option<Name> = deserialize_at(&format!("{place}.metadata.namespace"), field("namespace"))?;
    // A status describes another node, and of the metadata only the gates matter.
    let annotations = json!({RESIZE_GATES_ANNOTATION: metadata["annotations"][RESIZE_GATES_ANNOTATION]});
    let has_gates = !annotations[RESIZE_GATES_ANNOTATION].is_null();
    let pod: Pod = deserialize_at(
        place,
        &json!({"metadata": {"annotations": has_gates.then_some(annotations)}, "spec": body["spec"]}),
    )?;
    check_containers(&format!("{place}.spec"), &pod)?;
    let gates = has_gates.then(|| pod.resize_gates().collect());
    Ok(Some((Target { namespace: namespace.map(|name| name.0), name, gates, caveats: Caveats::new() }, pod.into())))
}

/// Checks that the pod has an app container, and that its containers' names are valid.
fn check_containers(place: &str, pod: &Pod) -> Result<(), ScenarioError> {
    if pod.spec.containers.is_empty() {
        return Err(ScenarioError::at(format_args!("{place}.containers"), "a pod needs a container"));
    }
    check_names(place, pod.containers().map(|(_, spec)| spec.name.raw()))
}

/// Checks that container names are non-empty, unique, and no more than `CONTAINER_LIMIT` in number.
fn check_names<'a>(place: &str, names: impl Iterator<Item = &'a str>) -> Result<(), ScenarioError> {
    let mut seen = BTreeSet::new();
    for name in names {
        let problem = if name.is_empty() {
            "a container has no name".to_owned()
        } else if !seen.insert(name) {
            format!("two containers are called {}", Text::excerpt(name))
        } else if seen.len() > CONTAINER_LIMIT {
            format!("more than the limit of {CONTAINER_LIMIT} containers")
        } else {
            continue;
        };
        return Err(ScenarioError::at(format_args!("{place}.containers"), problem));
    }
    Ok(())
}

impl Short {
    /// The pod that this step names, with any gates that it sets.
    fn target(&self) -> Target {
        let gates = self.gates.as_ref().map(|gates| gates.iter().map(|gate| gate.0.clone()).collect());
        Target { gates, ..Target::named(&self.pod) }
    }

    /// The step's init containers, and then its app containers.
    fn every_container(&self) -> impl Iterator<Item = &ShortContainer> {
        self.init_containers.iter().chain(&self.containers).flatten()
    }

    /// Expands the short form into a Guaranteed pod.
    fn new_pod(&self, place: &str) -> Result<Pod, ScenarioError> {
        let specs = |field: &str, list: &Option<Vec<ShortContainer>>| {
            let spec = |(index, container): (usize, &ShortContainer)| {
                let missing = || ScenarioError::at(format_args!("{place}.{field}[{index}]"), "missing field `cpu`");
                Some(container.spec()).filter(|_| container.cpu.or(self.cpu).is_some()).ok_or_else(missing)
            };
            list.iter().flatten().enumerate().map(spec).collect::<Result<Vec<_>, _>>()
        };
        let mut pod = Pod::default();
        pod.spec.init_containers = specs("initContainers", &self.init_containers)?;
        pod.spec.containers = specs("containers", &self.containers)?;
        pod.spec.priority = self.priority;
        check_containers(place, &pod)?;
        if self.cpu.or(self.memory).is_some() {
            let cpu = self.cpu.unwrap_or_else(|| Resource::Cpu.containers_request(&pod));
            let least_memory = || Resource::Memory.containers_request(&pod).max(Quantity::from_whole(1));
            pod.spec.resources = Some(guaranteed_resources(cpu, self.memory.unwrap_or_else(least_memory)));
        }
        Ok(pod)
    }

    /// A copy of `pod` with this step's amounts applied. The error is the name of a container that the pod lacks.
    pub(super) fn applied_to(&self, pod: &Pod) -> Result<Pod, ContainerName> {
        let set = |resources: &mut Resources, amounts: [Option<Quantity>; 2]| {
            for (resource, amount) in Resource::BOTH.into_iter().zip(amounts) {
                if let Some(amount) = amount {
                    resource.set(resources, amount);
                }
            }
        };
        let mut pod = pod.clone();
        for container in self.every_container() {
            let name = container.name.0.clone().into();
            set(resources_mut(&mut pod, &name).ok_or(name)?, [container.cpu, container.memory]);
        }
        for spec in pod.spec.init_containers.iter_mut().chain(&mut pod.spec.containers) {
            let written = self.every_container().filter(|container| container.name.0.raw() == spec.name.raw());
            written
                .filter_map(|container| container.resize_policy.as_ref())
                .for_each(|rules| spec.resize_policy.clone_from(rules));
        }
        if self.cpu.or(self.memory).is_some() {
            set(pod.spec.resources.get_or_insert_default(), [self.cpu, self.memory]);
        }
        Ok(pod)
    }
}

impl ShortContainer {
    /// Expands the short form into a container spec. Without `cpu` it requests no CPU, and uses the pod's budget.
    fn spec(&self) -> ContainerSpec {
        let name: ContainerName = self.name.0.clone().into();
        let mut spec = ContainerSpec { name: name.clone(), ..ContainerSpec::default() };
        match (self.cpu, self.memory) {
            (Some(cpu), memory) => spec = guaranteed_container(name, cpu, memory),
            (None, Some(memory)) => Resource::Memory.set(&mut spec.resources, memory),
            (None, None) => {}
        }
        spec.restart_policy = self.restart_policy.map(|Sidecar::Always| RestartPolicy::Always);
        spec.resize_policy = self.resize_policy.clone().unwrap_or_default();
        spec
    }
}
