//! Which containers qualify for exclusive CPUs, for how many, and why the others do not.
//!
//! Everything here answers for the static policy, whichever policy the configuration names, because `manage` applies
//! the same rules under policy `none`. Manifests may be as written: the API server's defaults are applied here.

use std::fmt;

use crate::ids::ContainerName;
use crate::kubelet::config::{KubeletConfig, KubeletVersion, TopologyPolicy, TopologyScope};
use crate::pod::{ContainerRole, ContainerSpec, Pod, QosClass, Resources};
use crate::quantity::Quantity;

const POD_LEVEL_GATE: &str = "PodLevelResources";
const POD_MANAGERS_GATE: &str = "PodLevelResourceManagers";
/// The first release in which pod-level resources turn exclusive CPUs off.
const POD_LEVEL_OPTS_OUT: KubeletVersion = KubeletVersion { major: 1, minor: 34 };

/// The resources that decide a pod's QoS class, and the only ones that can be resized.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display, strum::IntoStaticStr)]
#[strum(serialize_all = "lowercase")]
pub enum Resource {
    Cpu,
    Memory,
}

impl Resource {
    pub(crate) const BOTH: [Self; 2] = [Self::Cpu, Self::Memory];

    /// The resource's name in a pod's spec.
    pub(crate) fn name(self) -> &'static str {
        self.into()
    }

    /// This resource's limit, or zero if none is set.
    pub(super) fn limit(self, resources: &Resources) -> Quantity {
        resources.limits.0.get(self.name()).copied().unwrap_or_default()
    }

    /// This resource's request, which defaults to its limit.
    pub(super) fn request(self, resources: &Resources) -> Quantity {
        resources.requests.0.get(self.name()).copied().unwrap_or_else(|| self.limit(resources))
    }

    /// The most that the pod's containers request at any one time.
    pub(crate) fn containers_request(self, pod: &Pod) -> Quantity {
        peak(pod, |spec| self.request(&spec.resources))
    }

    /// The pod-level request, which defaults to the containers' requests and then to the pod-level limit.
    pub(super) fn pod_request(self, pod: &Pod) -> Option<Quantity> {
        let budget = pod.spec.resources.as_ref()?;
        let defaulted = || {
            let from_containers = Some(self.containers_request(pod)).filter(|&sum| sum > Quantity::ZERO);
            from_containers.or_else(|| budget.limits.0.get(self.name()).copied())
        };
        budget.requests.0.get(self.name()).copied().or_else(defaulted)
    }
}

/// The CFS quota that kubelet gives a Guaranteed pod's own cgroup.
pub fn pod_quota(pod: &Pod) -> Quantity {
    let containers = || peak(pod, |spec| Resource::Cpu.limit(&spec.resources));
    let budget = pod.spec.resources.as_ref().and_then(|budget| budget.limits.cpu());
    budget.unwrap_or_else(containers) + pod.spec.overhead.cpu().unwrap_or_default()
}

/// The pod's peak total of `amount`: init containers run one at a time, and sidecars keep running.
pub(super) fn peak(pod: &Pod, amount: impl Fn(&ContainerSpec) -> Quantity) -> Quantity {
    let (mut running, mut highest) = (Quantity::ZERO, Quantity::ZERO);
    for (role, spec) in pod.containers() {
        match role {
            ContainerRole::Init => highest = highest.max(running + amount(spec)),
            ContainerRole::Sidecar | ContainerRole::App => running = running + amount(spec),
            ContainerRole::Ephemeral => {}
        }
    }
    highest.max(running)
}

/// Which CPUs a container runs on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Placement {
    /// On the node's shared pool, with no checkpoint entry.
    Shared,
    /// On this many CPUs of its own.
    Exclusive(usize),
    /// On what is left of its pod's set. It has a checkpoint entry, which is not a promise to it alone.
    PodPool,
}

impl Placement {
    /// The number of exclusive CPUs, which may be zero.
    pub(crate) fn count(self) -> usize {
        match self {
            Self::Exclusive(count) => count,
            Self::Shared | Self::PodPool => 0,
        }
    }
}

/// The field that keeps a container from getting exclusive CPUs.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Obstacle {
    /// The container that has the field; `None` for a pod-level field.
    pub container: Option<ContainerName>,
    /// The field's path, such as `resources.limits.memory`.
    pub field: String,
    problem: String,
}

impl fmt::Display for Obstacle {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.container {
            Some(name) => write!(out, "{} of container {name} {}", self.field, self.problem),
            None => write!(out, "the pod's {} {}", self.field, self.problem),
        }
    }
}

/// The QoS class that the API server recorded, or else the one that it would assign.
pub(crate) fn qos_class(pod: &Pod) -> QosClass {
    pod.status.qos_class.unwrap_or_else(|| class_of_spec(pod))
}

/// Computes the QoS class from the pod's spec, ignoring its status.
pub(super) fn class_of_spec(pod: &Pod) -> QosClass {
    let asks = |resources: &Resources| {
        Resource::BOTH.iter().any(|resource| resource.request(resources) + resource.limit(resources) > Quantity::ZERO)
    };
    if !pod.spec.resources.iter().chain(pod.containers().map(|(_, spec)| &spec.resources)).any(asks) {
        QosClass::BestEffort
    } else if class_obstacle(pod).is_some() {
        QosClass::Burstable
    } else {
        QosClass::Guaranteed
    }
}

/// Where the static policy puts a container. `granted` is the CPU request that kubelet admitted, which differs from
/// the spec's while a resize is pending; `None` takes the spec's.
pub(crate) fn placement(
    pod: &Pod,
    name: &ContainerName,
    granted: Option<Quantity>,
    config: &KubeletConfig,
) -> Placement {
    PodRule::of(pod, config).placement(pod.container(name), granted)
}

/// The size of the pod-level set that the pod qualifies for.
pub(crate) fn pod_set_size(pod: &Pod, config: &KubeletConfig) -> Option<usize> {
    match PodRule::of(pod, config) {
        PodRule::PodSet(size) => Some(size),
        PodRule::NothingPinned | PodRule::WholeRequests | PodRule::GuaranteedContainers => None,
    }
}

/// The field that denies exclusive CPUs to a container whose CPU request is whole and equals its limit, if any.
pub(crate) fn looks_pinned(pod: &Pod, name: &ContainerName, config: &KubeletConfig) -> Option<Obstacle> {
    let (role, spec) = pod.container(name)?;
    let cpus = Resource::Cpu.request(&spec.resources);
    let asks =
        role != ContainerRole::Ephemeral && cpus.whole().is_some() && cpus == Resource::Cpu.limit(&spec.resources);
    if !asks || placement(pod, name, None, config).count() > 0 {
        return None;
    }
    let of_pod = |field: &str, problem: String| Obstacle { container: None, field: field.to_owned(), problem };
    if budget_counts(pod, config) && !config.gate_is_on(POD_MANAGERS_GATE) {
        let problem = format!("is set, which turns exclusive CPUs off without kubelet's {POD_MANAGERS_GATE} gate");
        return Some(of_pod("spec.resources", problem));
    }
    class_obstacle(pod).or_else(|| container_obstacle(spec)).or_else(|| {
        let request = Resource::Cpu.pod_request(pod).filter(|request| request.whole().is_none())?;
        Some(of_pod("spec.resources.requests.cpu", format!("is {request}, not a whole number")))
    })
}

/// Which of a pod's containers qualify for exclusive CPUs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum PodRule {
    NothingPinned,
    /// Each container that requests whole CPUs.
    WholeRequests,
    /// Each container that requests whole CPUs and would be Guaranteed by itself.
    GuaranteedContainers,
    /// As `GuaranteedContainers`, but from a pod set of this size, whose remainder the other containers share.
    PodSet(usize),
}

impl PodRule {
    /// The rule that kubelet's static policy applies to the pod.
    pub(super) fn of(pod: &Pod, config: &KubeletConfig) -> Self {
        if qos_class(pod) != QosClass::Guaranteed {
            Self::NothingPinned
        } else if !budget_counts(pod, config) {
            Self::WholeRequests
        } else if !config.gate_is_on(POD_MANAGERS_GATE) {
            Self::NothingPinned
        } else if config.topology_scope == TopologyScope::Container || config.topology_policy == TopologyPolicy::None {
            Self::GuaranteedContainers
        } else {
            Resource::Cpu.pod_request(pod).and_then(Quantity::whole).map_or(Self::NothingPinned, Self::PodSet)
        }
    }

    /// Where this rule puts a container. `granted` overrides the CPU request in its spec.
    pub(super) fn placement(
        self,
        container: Option<(ContainerRole, &ContainerSpec)>,
        granted: Option<Quantity>,
    ) -> Placement {
        let Some((_, spec)) = container.filter(|(role, _)| *role != ContainerRole::Ephemeral) else {
            return Placement::Shared;
        };
        let whole = granted.unwrap_or_else(|| Resource::Cpu.request(&spec.resources)).whole();
        let guaranteed = || whole.filter(|_| container_obstacle(spec).is_none());
        match self {
            Self::NothingPinned => Placement::Shared,
            Self::WholeRequests => whole.map_or(Placement::Shared, Placement::Exclusive),
            Self::GuaranteedContainers => guaranteed().map_or(Placement::Shared, Placement::Exclusive),
            Self::PodSet(_) => guaranteed().map_or(Placement::PodPool, Placement::Exclusive),
        }
    }
}

/// Whether the pod has pod-level resources, and this kubelet's CPU manager takes notice of them.
fn budget_counts(pod: &Pod, config: &KubeletConfig) -> bool {
    pod.has_pod_budget()
        && config.feature_gates.get(POD_LEVEL_GATE) != Some(&false)
        && config.version.is_none_or(|version| version >= POD_LEVEL_OPTS_OUT)
}

/// The first field that keeps the pod from being Guaranteed. Pod-level resources, where set, alone decide that.
fn class_obstacle(pod: &Pod) -> Option<Obstacle> {
    let Some(budget) = pod.spec.resources.as_ref().filter(|_| pod.has_pod_budget()) else {
        let mut lasting = pod.containers().filter(|(role, _)| *role != ContainerRole::Ephemeral);
        return lasting.find_map(|(_, spec)| container_obstacle(spec));
    };
    let (field, problem) = Resource::BOTH.into_iter().find_map(|resource| {
        inequality(resource, resource.pod_request(pod).unwrap_or_default(), resource.limit(budget))
    })?;
    Some(Obstacle { container: None, field: format!("spec.{field}"), problem })
}

/// The first field that keeps the container from being Guaranteed by itself.
fn container_obstacle(spec: &ContainerSpec) -> Option<Obstacle> {
    let (field, problem) = Resource::BOTH.into_iter().find_map(|resource| {
        inequality(resource, resource.request(&spec.resources), resource.limit(&spec.resources))
    })?;
    Some(Obstacle { container: Some(spec.name.clone()), field, problem })
}

/// The field and the problem, if the limit is not set or the request differs from it.
fn inequality(resource: Resource, request: Quantity, limit: Quantity) -> Option<(String, String)> {
    if limit == Quantity::ZERO {
        Some((format!("resources.limits.{resource}"), "is not set".to_owned()))
    } else {
        (request != limit).then(|| (format!("resources.requests.{resource}"), "differs from the limit".to_owned()))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::alloc::testing::{limits, manifest};

    /// A pod with 2 CPUs for container `a`, the resources `second` for `b`, and the pod-level resources `budget`.
    fn pod(second: &Value, budget: &Value) -> Pod {
        let containers = json!([{"name": "a", "resources": limits("2")}, {"name": "b", "resources": second}]);
        manifest("p", &json!({"containers": containers, "resources": budget}))
    }

    /// A configuration with the `PodLevelResourceManagers` gate on.
    fn managers(scope: TopologyScope) -> KubeletConfig {
        KubeletConfig {
            feature_gates: [(POD_MANAGERS_GATE.into(), true)].into(),
            topology_policy: TopologyPolicy::BestEffort,
            topology_scope: scope,
            ..KubeletConfig::default()
        }
    }

    #[test]
    fn placement_follows_class_budget_and_scope() {
        use Placement::{Exclusive, PodPool, Shared};
        let (plain, none) = (KubeletConfig::default(), Value::Null);
        let budget = |cpu| json!({"requests": {"cpu": cpu, "memory": "4Gi"}, "limits": {"cpu": cpu, "memory": "4Gi"}});
        let (by_container, by_pod) = (managers(TopologyScope::Container), managers(TopologyScope::Pod));
        for (pod, config, places, field) in [
            (pod(&limits("500m"), &none), &plain, [Exclusive(2), Shared], None),
            (pod(&json!({"limits": {"cpu": 1}}), &none), &plain, [Shared, Shared], Some("resources.limits.memory")),
            (pod(&none, &budget("4")), &plain, [Shared, Shared], Some("spec.resources")),
            (pod(&none, &budget("4")), &by_container, [Exclusive(2), Shared], None),
            (pod(&none, &budget("4")), &by_pod, [Exclusive(2), PodPool], None),
            (pod(&none, &budget("3500m")), &by_pod, [Shared, Shared], Some("spec.resources.requests.cpu")),
            // The pod-level request defaults to the containers' 2, not to the limit.
            (pod(&none, &limits("4")), &by_pod, [Shared, Shared], Some("spec.resources.requests.cpu")),
        ] {
            assert_eq!(["a", "b"].map(|name| placement(&pod, &name.into(), None, config)), places);
            assert_eq!(looks_pinned(&pod, &"a".into(), config).map(|found| found.field).as_deref(), field);
        }
    }

    #[test]
    fn the_granted_request_counts_while_a_resize_is_pending() {
        let pod = pod(&limits("1"), &Value::Null);
        let granted = Some(Quantity::from_whole(4));
        assert_eq!(placement(&pod, &"a".into(), granted, &KubeletConfig::default()), Placement::Exclusive(4));
    }

    #[test]
    fn a_pod_that_asks_for_nothing_is_best_effort() {
        assert_eq!(qos_class(&manifest("p", &json!({"containers": [{"name": "a"}]}))), QosClass::BestEffort);
    }
}
