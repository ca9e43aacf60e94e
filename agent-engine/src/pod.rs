//! The parts of a Kubernetes pod that bear on CPUs, in the API's own JSON shape.
//!
//! Commands, environment values and volumes have no field here, so they can never reach a snapshot or a log.

use std::collections::BTreeMap;

use serde::{Deserialize, Deserializer, Serialize};

use crate::ids::{ContainerName, Namespace, PodName, PodUid};
use crate::quantity::Quantity;
use crate::text::Text;
use crate::time::{Duration, Timestamp};

pub(crate) const RESIZE_GATES_ANNOTATION: &str = "pinwarden.io/resize-gates";
pub(crate) const NOISE_BUDGET_ANNOTATION: &str = "pinwarden.io/noise-budget";
pub(crate) const REPAIR_ANNOTATION: &str = "pinwarden.io/repair";
pub(crate) const SHRINK_NOTICE_ANNOTATION: &str = "pinwarden.io/shrink-notice";
pub(crate) const STALL_THRESHOLD_ANNOTATION: &str = "pinwarden.io/stall-threshold";
const BIND_MEMORY_ANNOTATION: &str = "pinwarden.io/bind-memory";
pub const CPUS_ASSIGNED_CONDITION: &str = "pinwarden.io/CPUsAssigned";
pub const CPUS_ANNOTATION: &str = "pinwarden.io/cpus";
pub const BASELINE_ANNOTATION: &str = "pinwarden.io/baseline";
pub const SIZES_ANNOTATION: &str = "pinwarden.io/sizes";
pub(crate) const MIN_CPUS_ANNOTATION: &str = "pinwarden.io/min-cpus";
pub const YIELDS_TO_ANNOTATION: &str = "pinwarden.io/yields-to";
const MIRROR_ANNOTATION: &str = "kubernetes.io/config.mirror";
/// OpenShift's annotation prefix, followed by the name of a workload such as `management`.
const WORKLOAD_TARGET_PREFIX: &str = "target.workload.openshift.io/";
/// CRI-O's annotation prefix, followed by the name of a container.
pub const SHARED_CPUS_PREFIX: &str = "cpu-shared.crio.io/";
pub const SHARED_CPUS_ON: &str = "enable";
/// The annotations for which CRI-O tunes a container's CPUs as it starts. Each may end in `/CONTAINER`.
const CRIO_TUNING: [&str; 4] =
    ["cpu-load-balancing.crio.io", "irq-load-balancing.crio.io", "cpu-c-states.crio.io", "cpu-freq-governor.crio.io"];

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Pod {
    pub metadata: Metadata,
    pub spec: PodSpec,
    #[serde(deserialize_with = "or_default")]
    pub status: PodStatus,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Metadata {
    pub name: PodName,
    pub namespace: Namespace,
    /// The API's UID. Kubelet's files use [`Pod::kubelet_uid`].
    pub uid: Text,
    pub generation: Option<i64>,
    pub creation_timestamp: Option<Timestamp>,
    pub deletion_timestamp: Option<Timestamp>,
    #[serde(deserialize_with = "or_default")]
    pub labels: BTreeMap<Text, Text>,
    /// Only pinwarden's own and the few that bear on cpusets: others can hold a whole manifest, secrets included.
    #[serde(deserialize_with = "known_annotations")]
    pub annotations: BTreeMap<Text, Text>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct PodSpec {
    #[serde(deserialize_with = "or_default")]
    pub init_containers: Vec<ContainerSpec>,
    pub containers: Vec<ContainerSpec>,
    #[serde(deserialize_with = "or_default")]
    pub ephemeral_containers: Vec<ContainerSpec>,
    /// The pod-level budget.
    pub resources: Option<Resources>,
    #[serde(deserialize_with = "or_default")]
    pub overhead: ResourceList,
    pub priority: Option<i32>,
    pub scale_down_grace_period_seconds: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub termination_grace_period_seconds: Option<i64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub runtime_class_name: Option<Text>,
    #[serde(deserialize_with = "or_default", skip_serializing_if = "Vec::is_empty")]
    pub resource_claims: Vec<PodClaim>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ContainerSpec {
    pub name: ContainerName,
    #[serde(deserialize_with = "or_default")]
    pub resources: Resources,
    /// `Always` on an init container makes it a sidecar.
    pub restart_policy: Option<RestartPolicy>,
    #[serde(deserialize_with = "or_default")]
    pub resize_policy: Vec<ResizeRule>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum RestartPolicy {
    Always,
    #[serde(other)]
    Other,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ResizeRule {
    pub resource_name: Text,
    pub restart_policy: ResizeRestart,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ResizeRestart {
    NotRequired,
    RestartContainer,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Resources {
    #[serde(deserialize_with = "or_default")]
    pub requests: ResourceList,
    #[serde(deserialize_with = "or_default")]
    pub limits: ResourceList,
    #[serde(deserialize_with = "or_default", skip_serializing_if = "Vec::is_empty")]
    pub claims: Vec<ClaimUse>,
}

/// A pod's name for a `ResourceClaim`. For a claim from a template, only the pod's status has the claim's own name.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct PodClaim {
    pub name: Text,
    pub resource_claim_name: Option<Text>,
}

/// A container's use of a claim: of one request in it, or else of all.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct ClaimUse {
    pub name: Text,
    pub request: Option<Text>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ResourceList(pub BTreeMap<Text, Quantity>);

impl ResourceList {
    pub(crate) fn cpu(&self) -> Option<Quantity> {
        self.0.get("cpu").copied()
    }

    pub(crate) fn memory(&self) -> Option<Quantity> {
        self.0.get("memory").copied()
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct PodStatus {
    pub phase: Phase,
    pub qos_class: Option<QosClass>,
    pub observed_generation: Option<i64>,
    pub conditions: Vec<Condition>,
    /// How kubelets up to 1.32 report a resize.
    pub resize: Option<Text>,
    pub init_container_statuses: Vec<ContainerReport>,
    pub container_statuses: Vec<ContainerReport>,
    pub ephemeral_container_statuses: Vec<ContainerReport>,
    /// What kubelet granted of the pod-level budget.
    pub allocated_resources: ResourceList,
    #[serde(deserialize_with = "or_default", skip_serializing_if = "Vec::is_empty")]
    pub resource_claim_statuses: Vec<PodClaim>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Phase {
    #[default]
    Pending,
    Running,
    Succeeded,
    Failed,
    #[serde(other)]
    Unknown,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::Display)]
pub enum QosClass {
    Guaranteed,
    Burstable,
    BestEffort,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Condition {
    #[serde(rename = "type")]
    pub kind: Text,
    pub status: Text,
    pub reason: Text,
    pub message: Text,
    pub last_transition_time: Option<Timestamp>,
    pub observed_generation: Option<i64>,
}

/// What kubelet reports about one container.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ContainerReport {
    pub name: ContainerName,
    #[serde(rename = "containerID")]
    pub container_id: Option<Text>,
    pub state: ContainerState,
    pub restart_count: u32,
    /// What kubelet granted.
    #[serde(alias = "resourcesAllocated")]
    pub allocated_resources: ResourceList,
    /// What kubelet says is applied.
    pub resources: Option<Resources>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct ContainerState {
    pub running: Option<Running>,
    pub terminated: Option<Terminated>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Running {
    pub started_at: Option<Timestamp>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Terminated {
    pub exit_code: i32,
}

/// What part a container plays in its pod.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ContainerRole {
    Init,
    Sidecar,
    App,
    Ephemeral,
}

impl Pod {
    /// The UID in kubelet's files and cgroup paths: for a static pod, not the API's.
    pub fn kubelet_uid(&self) -> PodUid {
        self.metadata.annotations.get(MIRROR_ANNOTATION).unwrap_or(&self.metadata.uid).clone().into()
    }

    /// Whether this is the mirror of a static pod.
    pub(crate) fn is_static(&self) -> bool {
        self.metadata.annotations.contains_key(MIRROR_ANNOTATION)
    }

    /// The value of one of the pod's annotations, if it is one that pinwarden keeps.
    pub(crate) fn annotation(&self, name: &str) -> Option<&Text> {
        self.metadata.annotations.get(name)
    }

    /// Whether the pod asks for OpenShift's workload partitioning, which only a partitioned node grants.
    pub fn has_workload_target(&self) -> bool {
        self.metadata.annotations.keys().any(|name| name.raw().starts_with(WORKLOAD_TARGET_PREFIX))
    }

    /// Whether the pod asks CRI-O to add the node's shared CPUs to the container's exclusive ones.
    pub(crate) fn asks_for_shared_cpus(&self, container: &ContainerName) -> bool {
        self.metadata.annotations.iter().any(|(name, value)| {
            name.raw().strip_prefix(SHARED_CPUS_PREFIX) == Some(container.raw()) && value.raw() == SHARED_CPUS_ON
        })
    }

    /// The first annotation by which the pod has CRI-O tune its CPUs, if any.
    pub(crate) fn crio_tuning(&self) -> Option<&Text> {
        self.metadata.annotations.keys().find(|name| is_crio_tuning(name.raw()))
    }

    /// Whether the pod asks for its memory to be bound to the NUMA nodes of its CPUs.
    pub(crate) fn asks_to_bind_memory(&self) -> bool {
        self.annotation(BIND_MEMORY_ANNOTATION).is_some_and(|value| value.raw().trim() == "true")
    }

    /// The size below which `manage` shrinks none of the pod's containers, from `pinwarden.io/min-cpus`. The error is a
    /// value that is no count of CPUs.
    pub(crate) fn min_cpus(&self) -> Result<Option<usize>, &Text> {
        let count = |value: &Text| value.raw().trim().parse::<Quantity>().ok()?.whole();
        self.annotation(MIN_CPUS_ANNOTATION).map(|value| count(value).ok_or(value)).transpose()
    }

    /// The pod that gets this one's CPUs when it ends, if it is being evicted to make room for that pod's growth.
    pub(crate) fn yields_to(&self) -> Option<PodUid> {
        Some(self.annotation(YIELDS_TO_ANNOTATION)?.raw().trim().into())
    }

    /// Whether the pod opts out of repair with `pinwarden.io/repair: off`.
    pub(crate) fn refuses_repair(&self) -> bool {
        self.annotation(REPAIR_ANNOTATION).is_some_and(|value| value.raw().trim() == "off")
    }

    /// The notice that the pod wants before a shrink takes CPUs. The error is an annotation that is not a duration.
    pub(crate) fn shrink_notice(&self) -> Result<Duration, &Text> {
        self.span(SHRINK_NOTICE_ANNOTATION).map(Option::unwrap_or_default)
    }

    /// The pod's own stall threshold, if it sets one. The error is an annotation that is not a duration.
    pub(crate) fn stall_threshold(&self) -> Result<Option<Duration>, &Text> {
        self.span(STALL_THRESHOLD_ANNOTATION)
    }

    /// Parses an annotation as a duration. The error is the invalid value.
    fn span(&self, annotation: &str) -> Result<Option<Duration>, &Text> {
        let Some(value) = self.annotation(annotation) else { return Ok(None) };
        // Accept the Greek letter mu, which looks just like the micro sign.
        let span = value.raw().trim().replace('μ', "u").parse::<jiff::SignedDuration>().ok();
        span.and_then(|span| span.try_into().ok()).map(Some).ok_or(value)
    }

    /// Whether the pod requests an extended resource, which is how devices are requested.
    pub(crate) fn asks_for_devices(&self) -> bool {
        let lists = self.containers().flat_map(|(_, spec)| [&spec.resources.requests, &spec.resources.limits]);
        lists.flat_map(|list| &list.0).any(|(name, amount)| name.raw().contains('/') && amount.milli() > 0)
    }

    /// The gates listed in the annotation `pinwarden.io/resize-gates`.
    pub(crate) fn resize_gates(&self) -> impl Iterator<Item = Text> {
        let names = self.annotation(RESIZE_GATES_ANNOTATION).map_or("", Text::raw);
        names.split(',').map(str::trim).filter(|name| !name.is_empty()).map(Text::from)
    }

    /// Every container, in the order that kubelet admits them; ephemeral ones last.
    pub fn containers(&self) -> impl Iterator<Item = (ContainerRole, &ContainerSpec)> {
        let init = self.spec.init_containers.iter().map(|spec| match spec.restart_policy {
            Some(RestartPolicy::Always) => (ContainerRole::Sidecar, spec),
            _ => (ContainerRole::Init, spec),
        });
        init.chain(self.spec.containers.iter().map(|spec| (ContainerRole::App, spec)))
            .chain(self.spec.ephemeral_containers.iter().map(|spec| (ContainerRole::Ephemeral, spec)))
    }

    /// The spec of the container called `name`, and whether it is an init, sidecar, app or ephemeral one.
    pub fn container(&self, name: &ContainerName) -> Option<(ContainerRole, &ContainerSpec)> {
        self.containers().find(|(_, spec)| spec.name == *name)
    }

    /// Kubelet's status for each container: init, app and ephemeral.
    pub fn reports(&self) -> impl Iterator<Item = &ContainerReport> {
        let status = &self.status;
        status
            .init_container_statuses
            .iter()
            .chain(&status.container_statuses)
            .chain(&status.ephemeral_container_statuses)
    }

    /// Kubelet's status for the container called `name`.
    pub(crate) fn report(&self, name: &ContainerName) -> Option<&ContainerReport> {
        self.reports().find(|report| report.name == *name)
    }

    /// Whether the pod has pod-level CPU or memory.
    pub(crate) fn has_pod_budget(&self) -> bool {
        let lists = self.spec.resources.iter().flat_map(|budget| [&budget.requests, &budget.limits]);
        lists.into_iter().any(|list| list.cpu().or(list.memory()).is_some())
    }

    /// Whether the pod has ended or is being deleted.
    pub fn is_ending(&self) -> bool {
        self.metadata.deletion_timestamp.is_some() || matches!(self.status.phase, Phase::Succeeded | Phase::Failed)
    }
}

/// Whether this annotation asks CRI-O to tune the pod's CPUs.
fn is_crio_tuning(annotation: &str) -> bool {
    CRIO_TUNING.contains(&annotation.split('/').next().unwrap_or(annotation))
}

/// Deserializes `null` as the default, since manifests often have a key with no value.
fn or_default<'de, D: Deserializer<'de>, T: Deserialize<'de> + Default>(deserializer: D) -> Result<T, D::Error> {
    Ok(Option::deserialize(deserializer)?.unwrap_or_default())
}

/// Deserializes only the annotations that pinwarden uses, since others can hold secrets.
fn known_annotations<'de, D: Deserializer<'de>>(deserializer: D) -> Result<BTreeMap<Text, Text>, D::Error> {
    let mut annotations: BTreeMap<Text, Text> = or_default(deserializer)?;
    annotations.retain(|name, value| match name.raw() {
        name if name.starts_with(WORKLOAD_TARGET_PREFIX) => {
            // Only its presence counts.
            *value = Text::default();
            true
        }
        name if name.starts_with(SHARED_CPUS_PREFIX) => value.raw() == SHARED_CPUS_ON,
        name if is_crio_tuning(name) => {
            // Load balancing that stays on is no tuning.
            let value = std::mem::take(value);
            !(name.contains("load-balancing") && ["enable", "false"].contains(&value.raw()))
        }
        name => name.starts_with("pinwarden.io/") || name == MIRROR_ANNOTATION,
    });
    Ok(annotations)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_pod_keeps_no_secrets() {
        let pod: Pod = serde_json::from_value(json!({
            "metadata": {"annotations": {
                "kubectl.kubernetes.io/last-applied-configuration": "hunter2",
                "target.workload.openshift.io/management": "hunter2",
                "cpu-shared.crio.io/c": "hunter2",
            }},
            "spec": {"containers": [{"name": "c", "args": ["hunter2"], "env": [{"name": "KEY", "value": "hunter2"}]}]},
            "status": {"containerStatuses": [{"name": "c", "state": {"terminated": {"message": "hunter2"}}}]},
        }))
        .unwrap();
        assert!(!serde_json::to_string(&pod).unwrap().contains("hunter2"));
    }

    #[test]
    fn a_static_pod_goes_by_its_config_hash() {
        let metadata = json!({"uid": "api", "annotations": {"kubernetes.io/config.mirror": "hash"}});
        let pod: Pod = serde_json::from_value(json!({"metadata": metadata})).unwrap();
        assert_eq!(pod.kubelet_uid().raw(), "hash");
    }
}
