//! In-place resize of exclusive CPUs, after KEP-5554: growth keeps the current CPUs, and a shrink keeps the baseline.

use super::admit::{PodMember, long_running_cpus, members, peak_exclusive_cpus};
use super::allocator::{Draft, Grant, Holding};
use super::eligibility::{PodRule, Resource};
use super::machine::Level;
use super::numa::hints::Demand;
use super::numa_mask::{NumaMask, is_strict};
use super::refusal::{Reason, Refusal, cpus_phrase};
use crate::cpuset::CpuSet;
use crate::pod::{MIN_CPUS_ANNOTATION, Pod};
use crate::quantity::Quantity;

impl Draft<'_> {
    /// The pod's CPUs after a resize from `allocated` to `desired`.
    pub(super) fn resize(&mut self, allocated: &Pod, desired: &Pod, before: &Holding) -> Result<Holding, Refusal> {
        let rule = self.allocator.rule(desired);
        let members = members(desired, rule);
        let request = |pod: &Pod, member: &PodMember<'_>| {
            pod.container(member.name).map(|(_, spec)| Resource::Cpu.request(&spec.resources)).unwrap_or_default()
        };
        let mut holding = before.clone();
        if desired.has_pod_budget() && rule != PodRule::WholeRequests {
            self.resize_pod_set(desired, rule, &mut holding).map_err(|refusal| refusal.of("the pod"))?;
            for member in &members {
                check_unchanged(member, before).map_err(|refusal| member.prefix_subject(refusal))?;
            }
            holding.share_pod_set(&members);
            return Ok(holding);
        }
        if rule == PodRule::NothingPinned {
            return Ok(holding);
        }
        if let Some(minimum) = desired.min_cpus().ok().flatten().filter(|_| self.allocator.config.follows_min_cpus) {
            for member in members.iter().filter(|member| member.is_long_running()) {
                let Some(grant) = holding.containers.get_mut(member.name) else { continue };
                self.narrow_baseline(grant, request(desired, member), minimum)
                    .map_err(|refusal| member.prefix_subject(refusal))?;
            }
        }
        let before = &holding.clone();
        let by_pod = self.allocator.aligns_whole_pods();
        let mut mask = None;
        if by_pod {
            let demand = self.pod_demand(&members, before, peak_exclusive_cpus(desired, rule));
            mask = self.align(&demand, None).map_err(|refusal| refusal.of("the pod"))?;
        }
        for member in &members {
            let wanted = request(desired, member);
            if !member.is_long_running() {
                if wanted == request(allocated, member) {
                    continue;
                }
                let message = "is an init container that runs once, so its CPUs cannot be resized";
                return Err(member.prefix_subject(Refusal::new(Reason::InitContainer, message)));
            }
            let grant = before.containers.get(member.name);
            if !by_pod {
                mask = self
                    .align(&self.demand(grant, member.placement.count()), Some(member.name))
                    .map_err(|refusal| member.prefix_subject(refusal))?;
            }
            if let Some(resized) =
                self.resize_grant(grant, wanted, mask).map_err(|refusal| member.prefix_subject(refusal))?
            {
                self.replace(&mut holding, |holding| drop(holding.containers.insert(member.name.clone(), resized)));
            }
        }
        Ok(holding)
    }

    /// For `pinwarden.io/min-cpus`: refuses a shrink below `minimum`. For an allowed shrink below the baseline, it
    /// narrows the baseline to the new size.
    fn narrow_baseline(&mut self, grant: &mut Grant, wanted: Quantity, minimum: usize) -> Result<(), Refusal> {
        let count = wanted.rounded_up();
        if count < minimum.min(grant.cpus.len()) {
            let message = format!("cannot shrink below the {} of its {MIN_CPUS_ANNOTATION}", cpus_phrase(minimum));
            return Err(Refusal::new(Reason::BelowBaseline, message));
        }
        if count < grant.baseline.len() {
            self.check_whole_cores(count, grant.cpus.len())?;
            grant.baseline = self.allocator.chooser.take(&grant.baseline, None, count, 0, &mut self.caveats)?;
        }
        Ok(())
    }

    /// Resizes the pod set by the rules for a container. Exclusive containers lie within its baseline, so they stay.
    fn resize_pod_set(&mut self, desired: &Pod, rule: PodRule, holding: &mut Holding) -> Result<(), Refusal> {
        let size = if let PodRule::PodSet(size) = rule { size } else { 0 };
        if size == 0 && holding.pod_set.is_none() {
            return Ok(());
        }
        let mask = self.align(&self.demand(holding.pod_set.as_ref(), size), None)?;
        let wanted = Resource::Cpu.pod_request(desired).unwrap_or_default();
        let resized = self.resize_grant(holding.pod_set.as_ref(), wanted, mask)?;
        self.replace(holding, |holding| holding.pod_set = resized);
        Ok(())
    }

    /// Changes a holding, and moves the difference to or from the shared pool.
    fn replace(&mut self, holding: &mut Holding, change: impl FnOnce(&mut Holding)) {
        self.shared |= &(&holding.cpus() & &self.allocator.whole_pool());
        change(holding);
        self.shared -= &holding.cpus();
    }

    /// The topology manager's request for resizing `grant` to `count` CPUs.
    fn demand(&self, grant: Option<&Grant>, count: usize) -> Demand {
        match grant {
            None => Demand::new(self.free(), CpuSet::new(), count),
            Some(Grant { cpus, .. }) if count > cpus.len() => Demand::new(self.free(), cpus.clone(), count),
            Some(Grant { cpus, .. }) if count == cpus.len() => Demand::new(cpus.clone(), CpuSet::new(), count),
            Some(Grant { cpus, baseline }) => Demand::new(cpus - baseline, baseline.clone(), count),
        }
    }

    /// The topology manager's request for resizing a whole pod, under scope `pod`.
    fn pod_demand(&self, members: &[PodMember<'_>], holding: &Holding, peak: usize) -> Demand {
        let mut demand = Demand { peak, ..Demand::new(self.free(), CpuSet::new(), long_running_cpus(members)) };
        for member in members.iter().filter(|member| member.is_long_running()) {
            let Some(Grant { cpus, baseline }) = holding.containers.get(member.name) else { continue };
            let count = member.placement.count();
            let near_baseline = self.allocator.chooser.machine.widened(Level::Numa, baseline).count_common(cpus);
            // A shrink that fits on its baseline's nodes need not hold the pod to any others.
            let kept = if count < cpus.len() && count <= near_baseline { baseline } else { cpus };
            demand.available |= &(cpus - kept);
            demand.required |= kept;
        }
        demand
    }

    /// Resizes one grant to `wanted` CPUs. `None` for a container that stays on the shared pool.
    fn resize_grant(
        &mut self,
        grant: Option<&Grant>,
        wanted: Quantity,
        mask: Option<NumaMask>,
    ) -> Result<Option<Grant>, Refusal> {
        let Some(grant @ Grant { cpus, baseline }) = grant else {
            return wanted.whole().map_or(Ok(None), |count| Err(shared_to_exclusive(count)));
        };
        let kept = grant.kept_for(wanted.rounded_up())?;
        let count = wanted.whole().ok_or_else(exclusive_to_shared)?;
        self.check_whole_cores(count, cpus.len())?;
        let pool = if count < cpus.len() { cpus - baseline } else { self.free() };
        let chooser = &self.allocator.chooser;
        let chosen = chooser.take_aligned(&pool, Some(kept), count, mask, &mut self.caveats)?;
        // Hints for a whole pod count CPUs that a later container has yet to give up.
        let policy = self.allocator.config.topology_policy;
        if is_strict(policy) && mask.is_some_and(|mask| !chosen.is_subset(&chooser.zone(mask))) {
            let message = format!(
                "would spill off its pod's NUMA nodes (topology policy {policy}); shrink the pod's other containers first"
            );
            return Err(Refusal::new(Reason::TopologyAffinity, message));
        }
        Ok(Some(Grant { cpus: chosen, baseline: baseline.clone() }))
    }
}

/// Refuses a change in a container's number of exclusive CPUs, which a pod with pod-level resources may not make.
fn check_unchanged(member: &PodMember<'_>, holding: &Holding) -> Result<(), Refusal> {
    match (holding.containers.get(member.name).map_or(0, |grant| grant.cpus.len()), member.placement.count()) {
        (held, count) if held == count => Ok(()),
        (0, count) => Err(shared_to_exclusive(count)),
        (_, 0) => Err(exclusive_to_shared()),
        _ => {
            let message = "cannot change its number of exclusive CPUs, because the pod has pod-level resources";
            Err(Refusal::new(Reason::PodLevelResources, message))
        }
    }
}

/// The refusal for a move from the shared pool to `count` exclusive CPUs.
fn shared_to_exclusive(count: usize) -> Refusal {
    let message =
        format!("started on shared CPUs and cannot move to {} of its own; recreate the pod", cpus_phrase(count));
    Refusal::new(Reason::SharedToExclusive, message)
}

/// The refusal for a move from exclusive CPUs to the shared pool.
fn exclusive_to_shared() -> Refusal {
    let message = "has exclusive CPUs and cannot move to shared ones; ask for a whole number, or recreate the pod";
    Refusal::new(Reason::ExclusiveToShared, message)
}
