//! Checks on a pod's requests as plain amounts: API server validation, room on the node, and which containers a
//! resize restarts.

use super::allocator::Holding;
use super::eligibility::{Resource, class_of_spec, qos_class};
use super::refusal::{Reason, Refusal};
use crate::ids::ContainerName;
use crate::pod::{ContainerRole, ContainerSpec, Pod, ResizeRestart, ResourceList, Resources};
use crate::quantity::Quantity;

/// The CPU and memory requests of one or more pods, as counted against the node's allocatable amounts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Load([Quantity; 2]);

/// The node's allocatable CPU and memory; `None` for a resource that is not accounted for.
pub(crate) type Limits = [Option<Quantity>; 2];

impl Load {
    /// The pod's effective requests, overhead included.
    pub(crate) fn of(pod: &Pod) -> Self {
        Self::from_fn(|resource| {
            let overhead = pod.spec.overhead.0.get(resource.name()).copied().unwrap_or_default();
            resource.pod_request(pod).unwrap_or_else(|| resource.containers_request(pod)) + overhead
        })
    }

    /// Builds a pod's CPU and memory requests from a function of the resource.
    pub(crate) fn from_fn(amount: impl FnMut(Resource) -> Quantity) -> Self {
        Self(Resource::BOTH.map(amount))
    }

    /// The request for one resource.
    pub(crate) fn get(self, resource: Resource) -> Quantity {
        self.0[resource as usize]
    }

    /// The sum of two sets of requests.
    pub(crate) fn plus(self, other: Self) -> Self {
        Self::from_fn(|resource| self.get(resource) + other.get(resource))
    }

    /// These requests less `other`.
    pub(crate) fn minus(self, other: Self) -> Self {
        Self::from_fn(|resource| self.get(resource).saturating_sub(other.get(resource)))
    }

    /// Extracts the CPU and memory from the node's `allocatable` resources.
    pub(crate) fn limits(allocatable: &ResourceList) -> Limits {
        Resource::BOTH.map(|resource| allocatable.0.get(resource.name()).copied())
    }

    /// Whether the node has room for these requests: [`Self::check_room`] without the refusal's message.
    pub(crate) fn has_room(self, current: Self, others: Self, limits: Limits) -> bool {
        Resource::BOTH.into_iter().zip(limits).all(|(resource, total)| {
            let left = total.map(|total| total.saturating_sub(others.get(resource)));
            self.get(resource) <= current.get(resource) || left.is_none_or(|left| self.get(resource) <= left)
        })
    }

    /// Checks that a pod's requests can go from `current` to `self` while other pods request `others`.
    pub(crate) fn check_room(self, current: Self, others: Self, allocatable: &ResourceList) -> Result<(), Refusal> {
        let rising = Resource::BOTH.into_iter().filter(|&resource| self.get(resource) > current.get(resource));
        let limited = rising.filter_map(|resource| Some((resource, *allocatable.0.get(resource.name())?)));
        let refuse = |reason, resource, room: String| {
            Err(Refusal::new(reason, format!("the pod requests {} of {resource}, {room}", self.get(resource))))
        };
        if let Some((resource, total)) = limited.clone().find(|&(resource, total)| self.get(resource) > total) {
            return refuse(
                Reason::ExceedsAllocatable,
                resource,
                format!("and the whole node has only {total} allocatable"),
            );
        }
        for (resource, total) in limited {
            let left = total.saturating_sub(others.get(resource));
            if self.get(resource) > left {
                return refuse(
                    Reason::NodeFull,
                    resource,
                    format!("and other pods leave only {left} of the node's {total}"),
                );
            }
        }
        Ok(())
    }
}

impl Resource {
    /// Sets the request. A limit follows it if the two were equal, or if it would be exceeded.
    pub(crate) fn set(self, resources: &mut Resources, amount: Quantity) {
        let request = self.request(resources);
        if let Some(limit) =
            resources.limits.0.get_mut(self.name()).filter(|limit| **limit == request || **limit < amount)
        {
            *limit = amount;
        }
        resources.requests.0.insert(self.name().into(), amount);
    }

    /// This resource's request and limit.
    fn of(self, resources: &Resources) -> (Quantity, Quantity) {
        (self.request(resources), self.limit(resources))
    }
}

/// A container that is Guaranteed by itself. `memory` defaults to one byte, which is enough for that.
pub(crate) fn guaranteed_container(name: ContainerName, cpu: Quantity, memory: Option<Quantity>) -> ContainerSpec {
    ContainerSpec {
        name,
        resources: guaranteed_resources(cpu, memory.unwrap_or(Quantity::from_whole(1))),
        ..ContainerSpec::default()
    }
}

/// Resources whose requests equal their limits.
pub(crate) fn guaranteed_resources(cpu: Quantity, memory: Quantity) -> Resources {
    let amounts = ResourceList([(Resource::Cpu.name().into(), cpu), (Resource::Memory.name().into(), memory)].into());
    Resources { requests: amounts.clone(), limits: amounts, claims: Vec::new() }
}

/// Sets each container's CPU request to the number of exclusive CPUs that it holds.
pub(crate) fn match_holding(pod: &mut Pod, holding: &Holding) {
    for (name, grant) in &holding.containers {
        if let Some(resources) = resources_mut(pod, name) {
            Resource::Cpu.set(resources, Quantity::from_whole(grant.cpus.len()));
        }
    }
}

/// The resources of the init or app container called `name`.
pub(crate) fn resources_mut<'a>(pod: &'a mut Pod, name: &ContainerName) -> Option<&'a mut Resources> {
    let mut specs = pod.spec.init_containers.iter_mut().chain(&mut pod.spec.containers);
    specs.find(|spec| spec.name == *name).map(|spec| &mut spec.resources)
}

/// The pod's init and app containers; ephemeral ones cannot be resized.
fn resizable(pod: &Pod) -> impl Iterator<Item = &ContainerSpec> {
    pod.spec.init_containers.iter().chain(&pod.spec.containers)
}

/// Validates a pod's resources as the API server does.
pub(crate) fn check_spec(pod: &Pod) -> Result<(), Refusal> {
    let over_limit = |resource: Resource, request: Quantity, resources: &Resources| {
        resources.limits.0.get(resource.name()).copied().filter(|&limit| request > limit)
    };
    let over_budget = |message: String| Err(Refusal::new(Reason::ExceedsPodBudget, message));
    for resource in Resource::BOTH {
        for ContainerSpec { name, resources, .. } in resizable(pod) {
            let (request, own_limit) = resource.of(resources);
            if let Some(limit) = over_limit(resource, request, resources) {
                let message = format!("container {name} requests {request} of {resource}, above its limit of {limit}");
                return Err(Refusal::new(Reason::Invalid, message));
            }
            if let Some(limit) = pod.spec.resources.as_ref().and_then(|budget| over_limit(resource, own_limit, budget))
            {
                return over_budget(format!(
                    "container {name} has a {resource} limit of {own_limit}, above the pod's {limit}"
                ));
            }
        }
        let (Some(budget), Some(request)) = (&pod.spec.resources, resource.pod_request(pod)) else { continue };
        let total = resource.containers_request(pod);
        if total > request {
            return over_budget(format!("the containers request {total} of {resource}, above the pod's {request}"));
        }
        if let Some(limit) = over_limit(resource, request, budget) {
            return over_budget(format!(
                "the pod requests {request} of {resource}, above its pod-level limit of {limit}"
            ));
        }
    }
    Ok(())
}

/// Validates a resize as the API server does.
pub(crate) fn check_change(allocated: &Pod, desired: &Pod) -> Result<(), Refusal> {
    let invalid = |message: &str| Err(Refusal::new(Reason::Invalid, message));
    if allocated.is_static() {
        return invalid("a static pod cannot be resized");
    }
    let shape = |pod: &Pod| {
        let kept = pod.containers().filter(|(role, _)| *role != ContainerRole::Ephemeral);
        kept.map(|(role, spec)| (role, spec.name.clone())).collect::<Vec<_>>()
    };
    if shape(allocated) != shape(desired) {
        return invalid("a resize cannot add, remove or reorder containers");
    }
    let (from, to) = (qos_class(allocated), class_of_spec(desired));
    if from != to {
        return Err(Refusal::new(
            Reason::QosChange,
            format!("a resize cannot change the QoS class, here from {from} to {to}"),
        ));
    }
    let none = Resources::default();
    let budgets = [allocated, desired].map(|pod| pod.spec.resources.as_ref().unwrap_or(&none));
    let containers = resizable(allocated).zip(resizable(desired)).map(|(old, new)| [&old.resources, &new.resources]);
    for [old, new] in containers.chain([budgets]) {
        let dropped = |(old, new): (Quantity, Quantity)| old > Quantity::ZERO && new == Quantity::ZERO;
        let drops = |resource: Resource| {
            dropped((resource.request(old), resource.request(new)))
                || dropped((resource.limit(old), resource.limit(new)))
        };
        if Resource::BOTH.into_iter().any(drops) {
            return invalid("a resize cannot remove a request or a limit");
        }
        let others = |resources: &Resources| {
            let mut all = resources.requests.0.clone();
            all.extend(resources.limits.0.clone());
            all.retain(|name, _| Resource::BOTH.iter().all(|resource| resource.name() != name.raw()));
            all
        };
        if others(old) != others(new) {
            return invalid("a resize can change only CPU and memory");
        }
    }
    check_spec(desired)
}

/// Each container's request and limit, and the pod's, before and after.
fn pairs(allocated: &Pod, desired: &Pod, resource: Resource) -> impl Iterator<Item = [(Quantity, Quantity); 2]> {
    let budget = move |pod: &Pod| pod.spec.resources.as_ref().map(|budget| resource.of(budget)).unwrap_or_default();
    let containers = resizable(allocated).zip(resizable(desired));
    containers
        .map(move |(old, new)| [old, new].map(|spec| resource.of(&spec.resources)))
        .chain([[allocated, desired].map(budget)])
}

/// Whether the resize changes any request or limit of `resource`.
pub(crate) fn changes(allocated: &Pod, desired: &Pod, resource: Resource) -> bool {
    pairs(allocated, desired, resource).any(|[old, new]| old != new)
}

/// The containers whose `resizePolicy` restarts them for this change.
pub(crate) fn restarts(allocated: &Pod, desired: &Pod) -> Vec<ContainerName> {
    // A container with no limit of its own is held to the pod's.
    let applied =
        |pod: &Pod, spec: &ContainerSpec, resource: Resource| match (resource.of(&spec.resources), &pod.spec.resources)
        {
            ((request, Quantity::ZERO), Some(budget)) => (request, resource.limit(budget)),
            (own, _) => own,
        };
    let restarted = allocated.containers().zip(desired.containers()).filter(|((role, old), (_, new))| {
        let asks = |resource: Resource| {
            let mut rules = old.resize_policy.iter().chain(&new.resize_policy);
            rules.any(|rule| {
                rule.resource_name.raw() == resource.name() && rule.restart_policy == ResizeRestart::RestartContainer
            })
        };
        matches!(role, ContainerRole::App | ContainerRole::Sidecar)
            && Resource::BOTH
                .into_iter()
                .any(|resource| asks(resource) && applied(allocated, old, resource) != applied(desired, new, resource))
    });
    restarted.map(|((_, spec), _)| spec.name.clone()).collect()
}
