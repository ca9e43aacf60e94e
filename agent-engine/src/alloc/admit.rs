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

/// A container and where it belongs.
#[derive(Clone, Copy)]
pub(super) struct PodMember<'a> {
    pub name: &'a ContainerName,
    pub role: ContainerRole,
    pub placement: Placement,
}

impl PodMember<'_> {
    /// Whether it runs for the pod's life.
    pub(super) fn lasts(&self) -> bool {
        self.role != ContainerRole::Init
    }

    pub(super) fn blame(&self, refusal: Refusal) -> Refusal {
        refusal.of(format_args!("container {}", self.name))
    }
}

/// The pod's containers in the order that kubelet takes them.
pub(super) fn members(pod: &Pod, rule: PodRule) -> Vec<PodMember<'_>> {
    let admitted = pod.containers().filter(|(role, _)| *role != ContainerRole::Ephemeral);
    admitted
        .map(|(role, spec)| PodMember { name: &spec.name, role, placement: rule.placement(Some((role, spec)), None) })
        .collect()
}

/// The most exclusive CPUs that the pod needs at once.
pub(super) fn pod_count(pod: &Pod, rule: PodRule) -> usize {
    peak(pod, |spec| Quantity::from_whole(rule.placement(Some((ContainerRole::App, spec)), None).count())).rounded_up()
}

/// The sum of the exclusive CPUs of those members that run for the pod's life.
pub(super) fn lasting_count(members: &[PodMember<'_>]) -> usize {
    members.iter().filter(|member| member.lasts()).fold(0, |sum, member| sum.saturating_add(member.placement.count()))
}

impl Draft<'_> {
    pub(super) fn admit(&mut self, pod: &Pod) -> Result<Holding, Refusal> {
        let rule = self.allocator.rule(pod);
        let members = members(pod, rule);
        if let PodRule::PodSet(size) = rule {
            return self.admit_pod_set(&members, size);
        }
        let by_pod = self.allocator.aligns_whole_pods();
        let mut mask = None;
        if by_pod {
            let demand = Demand::new(self.free(), CpuSet::new(), pod_count(pod, rule));
            mask = self.align(&demand, None).map_err(|refusal| refusal.of("the pod"))?;
        }
        let mut holding = Holding::default();
        // What init containers have finished with by the time that the next container starts.
        let mut reusable = CpuSet::new();
        for member in &members {
            let Placement::Exclusive(count) = member.placement else { continue };
            if !by_pod {
                let demand = Demand::new(self.free(), reusable.clone(), count);
                mask = self.align(&demand, Some(member.name)).map_err(|refusal| member.blame(refusal))?;
            }
            let cpus = self.claim(count, &reusable, mask).map_err(|refusal| member.blame(refusal))?;
            reusable = if member.lasts() { &reusable - &cpus } else { &reusable | &cpus };
            holding.containers.insert(member.name.clone(), Grant::new(cpus));
        }
        Ok(holding)
    }

    fn claim(&mut self, count: usize, reusable: &CpuSet, mask: Option<NumaMask>) -> Result<CpuSet, Refusal> {
        self.check_whole_cores(count, 0)?;
        let cpus =
            self.allocator.chooser.take_aligned(&(&self.free() | reusable), None, count, mask, &mut self.caveats)?;
        self.shared -= &cpus;
        Ok(cpus)
    }

    fn admit_pod_set(&mut self, members: &[PodMember<'_>], size: usize) -> Result<Holding, Refusal> {
        let blame = |refusal: Refusal| refusal.of("the pod");
        self.check_pod_pool(members, size)?;
        let mask = self.align(&Demand::new(self.free(), CpuSet::new(), size), None).map_err(blame)?;
        let set = self.claim(size, &CpuSet::new(), mask).map_err(blame)?;
        let mut holding = Holding { pod_set: Some(Grant::new(set.clone())), ..Holding::default() };
        let mut left = set;
        for member in members {
            if let Placement::Exclusive(count) = member.placement {
                let taken = self.allocator.chooser.take(&left, None, count, 0, &mut self.caveats);
                let cpus = taken.map_err(|refusal| member.blame(refusal))?;
                if member.lasts() {
                    left -= &cpus;
                }
                holding.containers.insert(member.name.clone(), Grant::new(cpus));
            }
        }
        holding.share_pod_set(members);
        Ok(holding)
    }

    /// Every container without CPUs of its own must have some of the pod set left to run on.
    fn check_pod_pool(&self, members: &[PodMember<'_>], size: usize) -> Result<(), Refusal> {
        let starved = members.iter().enumerate().find(|(index, member)| {
            let rivals = if member.lasts() { members } else { &members[..*index] };
            member.placement == Placement::PodPool && lasting_count(rivals) >= size
        });
        let Some((_, member)) = starved else { return Ok(()) };
        let strict = is_strict(self.allocator.config.topology_policy);
        let reason = if strict { Reason::TopologyAffinity } else { Reason::EmptyPodSharedPool };
        let message = format!("would have no CPU: the exclusive containers use up the pod's {}", cpus_phrase(size));
        Err(member.blame(Refusal::new(reason, message)))
    }
}

impl Holding {
    /// Gives each container in the pod's pool what the exclusive containers running beside it leave of the pod set.
    pub(super) fn share_pod_set(&mut self, members: &[PodMember<'_>]) {
        let Some(set) = &self.pod_set else { return };
        let left_by = |rivals: &[PodMember<'_>]| {
            let grants =
                rivals.iter().filter(|rival| rival.lasts()).filter_map(|rival| self.containers.get(rival.name));
            &set.cpus - &grants.map(|grant| &grant.cpus).collect()
        };
        let pooled = members.iter().enumerate().filter(|(_, member)| member.placement == Placement::PodPool);
        self.pooled = pooled
            .map(|(index, member)| {
                (member.name.clone(), left_by(if member.lasts() { members } else { &members[..index] }))
            })
            .collect();
    }
}
