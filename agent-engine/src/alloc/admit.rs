//! Admission: the CPUs that kubelet gives a new pod.

use super::allocator::{Draft, Grant, Holding};
use super::eligibility::{Placement, PodRule, peak};
use super::numa::hints::Demand;
use super::numa_mask::{NumaMask, is_strict};
use super::refusal::{Reason, Refusal, cpus_phrase};
use crate::cpuset::CpuSet;
use crate::ids::ContainerName;
use crate::pod::{ContainerRole, Pod};
use crate::quantity::Quantity;

/// One of a pod's containers, with its role and CPU placement.
#[derive(Clone, Copy)]
pub(super) struct PodMember<'a> {
    pub name: &'a ContainerName,
    pub role: ContainerRole,
    pub placement: Placement,
}

impl PodMember<'_> {
    /// Whether the container runs for the pod's whole life, as all but plain init containers do.
    pub(super) fn is_long_running(&self) -> bool {
        self.role != ContainerRole::Init
    }

    /// Prefixes the refusal's message with this container's name.
    pub(super) fn prefix_subject(&self, refusal: Refusal) -> Refusal {
        refusal.of(format_args!("container {}", self.name))
    }
}

/// The pod's non-ephemeral containers, in kubelet's admission order.
pub(super) fn members(pod: &Pod, rule: PodRule) -> Vec<PodMember<'_>> {
    let admitted = pod.containers().filter(|(role, _)| *role != ContainerRole::Ephemeral);
    admitted
        .map(|(role, spec)| PodMember { name: &spec.name, role, placement: rule.placement(Some((role, spec)), None) })
        .collect()
}

/// The most exclusive CPUs that the pod needs at once.
pub(super) fn peak_exclusive_cpus(pod: &Pod, rule: PodRule) -> usize {
    peak(pod, |spec| Quantity::from_whole(rule.placement(Some((ContainerRole::App, spec)), None).count())).rounded_up()
}

/// The total number of exclusive CPUs of the containers that run for the pod's whole life.
pub(super) fn long_running_cpus(members: &[PodMember<'_>]) -> usize {
    members
        .iter()
        .filter(|member| member.is_long_running())
        .fold(0, |sum, member| sum.saturating_add(member.placement.count()))
}

impl Draft<'_> {
    /// Assigns exclusive CPUs to a new pod's containers, as kubelet's static policy does.
    pub(super) fn admit(&mut self, pod: &Pod) -> Result<Holding, Refusal> {
        let rule = self.allocator.rule(pod);
        let members = members(pod, rule);
        if let PodRule::PodSet(size) = rule {
            return self.admit_pod_set(&members, size);
        }
        let by_pod = self.allocator.aligns_whole_pods();
        let mut mask = None;
        if by_pod {
            let demand = Demand::new(self.free(), CpuSet::new(), peak_exclusive_cpus(pod, rule));
            mask = self.align(&demand, None).map_err(|refusal| refusal.of("the pod"))?;
        }
        let mut holding = Holding::default();
        // CPUs of finished init containers, which later containers may reuse.
        let mut reusable = CpuSet::new();
        for member in &members {
            let Placement::Exclusive(count) = member.placement else { continue };
            if !by_pod {
                let demand = Demand::new(self.free(), reusable.clone(), count);
                mask = self.align(&demand, Some(member.name)).map_err(|refusal| member.prefix_subject(refusal))?;
            }
            let cpus = self.claim(count, &reusable, mask).map_err(|refusal| member.prefix_subject(refusal))?;
            reusable = if member.is_long_running() { &reusable - &cpus } else { &reusable | &cpus };
            holding.containers.insert(member.name.clone(), Grant::new(cpus));
        }
        Ok(holding)
    }

    /// Takes `count` CPUs from the free and `reusable` ones, preferring the NUMA nodes in `mask`.
    fn claim(&mut self, count: usize, reusable: &CpuSet, mask: Option<NumaMask>) -> Result<CpuSet, Refusal> {
        self.check_whole_cores(count, 0)?;
        let cpus =
            self.allocator.chooser.take_aligned(&(&self.free() | reusable), None, count, mask, &mut self.caveats)?;
        self.shared -= &cpus;
        Ok(cpus)
    }

    /// Assigns a pod-level set of `size` CPUs, and divides it among the pod's containers.
    fn admit_pod_set(&mut self, members: &[PodMember<'_>], size: usize) -> Result<Holding, Refusal> {
        let prefix_subject = |refusal: Refusal| refusal.of("the pod");
        self.check_pod_pool(members, size)?;
        let mask = self.align(&Demand::new(self.free(), CpuSet::new(), size), None).map_err(prefix_subject)?;
        let set = self.claim(size, &CpuSet::new(), mask).map_err(prefix_subject)?;
        let mut holding = Holding { pod_set: Some(Grant::new(set.clone())), ..Holding::default() };
        let mut left = set;
        for member in members {
            if let Placement::Exclusive(count) = member.placement {
                let taken = self.allocator.chooser.take(&left, None, count, 0, &mut self.caveats);
                let cpus = taken.map_err(|refusal| member.prefix_subject(refusal))?;
                if member.is_long_running() {
                    left -= &cpus;
                }
                holding.containers.insert(member.name.clone(), Grant::new(cpus));
            }
        }
        holding.share_pod_set(members);
        Ok(holding)
    }

    /// Refuses the pod if a container without exclusive CPUs would have none of the pod set left to run on.
    fn check_pod_pool(&self, members: &[PodMember<'_>], size: usize) -> Result<(), Refusal> {
        let starved = members.iter().enumerate().find(|(index, member)| {
            let rivals = if member.is_long_running() { members } else { &members[..*index] };
            member.placement == Placement::PodPool && long_running_cpus(rivals) >= size
        });
        let Some((_, member)) = starved else { return Ok(()) };
        let strict = is_strict(self.allocator.config.topology_policy);
        let reason = if strict { Reason::TopologyAffinity } else { Reason::EmptyPodSharedPool };
        let message = format!("would have no CPU: the exclusive containers use up the pod's {}", cpus_phrase(size));
        Err(member.prefix_subject(Refusal::new(reason, message)))
    }
}

impl Holding {
    /// Gives each non-exclusive container the pod set, minus the CPUs of exclusive containers that run alongside it.
    pub(super) fn share_pod_set(&mut self, members: &[PodMember<'_>]) {
        let Some(set) = &self.pod_set else { return };
        let left_by = |rivals: &[PodMember<'_>]| {
            let grants = rivals
                .iter()
                .filter(|rival| rival.is_long_running())
                .filter_map(|rival| self.containers.get(rival.name));
            &set.cpus - &grants.map(|grant| &grant.cpus).collect()
        };
        let pooled = members.iter().enumerate().filter(|(_, member)| member.placement == Placement::PodPool);
        self.pooled = pooled
            .map(|(index, member)| {
                (member.name.clone(), left_by(if member.is_long_running() { members } else { &members[..index] }))
            })
            .collect();
    }
}
