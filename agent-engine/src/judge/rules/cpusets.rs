//! Compares promises with effective cpusets: `cpuset_drift`, `overlap` and `cpu_offline`.

use std::collections::BTreeMap;

use super::crowds::Crowds;
use crate::cpuset::CpuSet;
use crate::ids::ContainerKey;
use crate::judge::context::{NamedContainer, Owner, RuleContext};
use crate::judge::evidence::{Evidence, Root, RuleOutput, named};
use crate::model::FindingKind::{CpuOffline, CpusetDrift, Overlap};
use crate::pod::ContainerRole;
use crate::view::Container;

/// Checks every running container's cpuset against the promises.
pub(in crate::judge) fn check(context: &RuleContext, output: &mut RuleOutput) {
    let promised: CpuSet = context.judged().map(|owner| owner.promise).collect();
    let mut crowds = Crowds::default();
    for member in context.members.iter().filter(|member| member.is_running()) {
        if let Some(owner) = context.as_owner(member).filter(|owner| owner.is_judged() && !owner.promise.is_empty()) {
            offline(context, owner, output);
            drift(context, member, owner, output);
            in_shared_pool(context, owner, output);
            output.evidence.extend(promised_twice(context, owner));
        }
        let is_near = member.change.reach.intersects(&promised) || member.promise.is_some();
        if is_near && !crowds.absorbs(context, member, &promised) {
            overlap(context, member, output);
        }
    }
    crowds.add_counts(context, output);
}

/// Reports `cpu_offline` if a promised CPU is offline.
fn offline(context: &RuleContext, owner: &Owner, output: &mut RuleOutput) {
    let gone = owner.promise - &context.online;
    if !gone.is_empty() && !context.online.is_empty() {
        let message = format!("its promise is {}, with {} offline", owner.promise, named(&gone));
        output.add(
            Evidence::new(CpuOffline, &owner.subject, gone, message).traced_to(&owner.key).rooted(Root::Checkpoint),
        );
    }
}

/// Reports `cpuset_drift` if the owner's cpuset differs, or briefly differed, from its promise and is not settling.
fn drift(context: &RuleContext, member: &NamedContainer, owner: &Owner, output: &mut RuleOutput) {
    let (promise, container, change) = (owner.promise, owner.container, member.change);
    let extra = member.extra_cpus(context);
    // An offline CPU leaves every cpuset, and has its own finding.
    let difference = |effective: &CpuSet| &(&(effective - &extra) ^ promise) & &context.online;
    let evidence = |wrong: CpuSet, message: String| {
        Evidence::new(CpusetDrift, &owner.subject, wrong, message).traced_to(&owner.key)
    };

    let lost_shared = &(&(&change.shared_cpus & &extra) - &container.effective) & &context.online;
    let wrong = &difference(&container.effective) | &lost_shared;
    let settling = member.settling(context, context.now);
    if !wrong.is_subset(&settling) {
        let mut message = format!("its cpuset is {} and its promise is {promise}", container.effective);
        if !change.shared_cpus.is_empty() {
            message = format!("{message}, to which CRI-O added {}", change.shared_cpus);
        }
        message.push_str(sandbox_note(container));
        if container.configured.is_empty() {
            message.push_str("; its cpuset.cpus is empty, so it has its parent's CPUs");
        } else if container.configured == *promise && container.has_crio_child() {
            message.push_str("; its cpuset.cpus has lost CRI-O's shared CPUs");
        } else if container.configured == *promise {
            message.push_str("; its cpuset.cpus is right, so a cgroup above it is narrower");
        }
        output.add(evidence(wrong, message).caused_by(change.blame()).after(change.min_duration()));
        return;
    }
    // They may have been lost before the agent could see which they were.
    let asked_for_shared = member.pod.is_some_and(|pod| pod.asks_for_shared_cpus(&owner.key.container));
    if asked_for_shared && container.has_crio_child() && container.configured == *promise {
        let message = format!("its cpuset is its promise {promise} alone, without the shared CPUs that CRI-O added");
        output.add(evidence(CpuSet::new(), message).caused_by(change.blame()).after(change.min_duration()));
    }
    if !wrong.is_empty() {
        output.mark_settling(&owner.key, || format!("its cpuset is still {}", container.effective));
    }
    for lapse in change.lapses.iter().filter(|lapse| !lapse.judged) {
        let message = format!("its cpuset was briefly {} and its promise is {promise}", lapse.cpus);
        output.add(evidence(difference(&lapse.cpus), message).caused_by(change.causes(lapse.cause.as_ref())));
    }
}

/// Reports `overlap` if the checkpoint also has some of the owner's promised CPUs in the shared pool, or marks the
/// owner as settling while they change hands.
fn in_shared_pool(context: &RuleContext, owner: &Owner, output: &mut RuleOutput) {
    let Some(assignments) = context.assignments else { return };
    let both = owner.promise & &assignments.shared;
    if both.is_empty() {
        return;
    }
    let message = format!("the checkpoint also has {} in the shared pool", named(&both));
    if both.is_subset(&context.history.settling(None, None, context.now)) {
        output.mark_settling(&owner.key, || message);
    } else {
        output.add(Evidence::new(Overlap, &owner.subject, both, message).rooted(Root::Checkpoint));
    }
}

/// Reports `overlap` if two allocators both promise CPUs to this owner.
fn promised_twice(context: &RuleContext, owner: &Owner) -> Option<Evidence> {
    let terms = context.terms(&owner.key)?;
    let (rival, cpus) = terms.rival.as_ref()?;
    let message = format!("both {rival} and {} promise it {}", terms.authority, named(cpus));
    Some(Evidence::new(Overlap, &owner.subject, cpus.clone(), message).rooted(Root::Checkpoint))
}

/// Reports `overlap` for each owner whose promise the neighbour's cpuset or promise covers, or briefly covered.
fn overlap(context: &RuleContext, neighbour: &NamedContainer, output: &mut RuleOutput) {
    let (container, change) = (neighbour.container, neighbour.change);
    let evidence = |victim: &Owner, cpus: CpuSet, message: String| {
        let by_checkpoint =
            context.assignments.is_some_and(|assignments| assignments.due(&neighbour.key).intersects(&cpus));
        let evidence = Evidence::new(Overlap, &victim.subject, cpus, message).traced_to(&neighbour.key);
        if by_checkpoint { evidence.rooted(Root::Checkpoint) } else { evidence }
    };

    let claimed =
        neighbour.promise.map_or_else(|| container.effective.clone(), |promise| promise | &container.effective);
    let (mut own_settling, mut covers) = (None, None);
    for (victim, cpus) in victims(context, neighbour, &claimed) {
        let also_promised = neighbour.promise.is_some_and(|promise| promise.intersects(&cpus));
        let settling = if also_promised {
            context.history.settling(None, None, context.now)
        } else {
            own_settling.get_or_insert_with(|| neighbour.settling(context, context.now)).clone()
        };
        let wrong = &cpus - &settling;
        if wrong.is_empty() {
            output.mark_settling(&victim.key, || format!("{} has yet to leave {}", neighbour.subject, named(&cpus)));
        } else if also_promised {
            let authority = context.authority(&neighbour.key);
            let by = (authority != context.authority(&victim.key)).then(|| format!(", by {authority}"));
            let message = format!("{} is promised {} too{}", neighbour.subject, named(&wrong), by.unwrap_or_default());
            output.add(evidence(victim, wrong, message));
        } else {
            let start = || format!("{} has cpuset {}, which covers ", neighbour.subject, container.effective);
            let message = [covers.get_or_insert_with(start), &named(&wrong), sandbox_note(container)].concat();
            output.add(evidence(victim, wrong, message).caused_by(change.blame()).after(change.min_duration()));
        }
    }
    for lapse in change.lapses.iter().filter(|lapse| !lapse.judged) {
        for (victim, cpus) in victims(context, neighbour, &(&lapse.cpus - &claimed)) {
            let message =
                format!("{} briefly had cpuset {}, which covers {}", neighbour.subject, lapse.cpus, named(&cpus));
            output.add(evidence(victim, cpus, message).caused_by(change.causes(lapse.cause.as_ref())));
        }
    }
}

/// A message suffix for a cpuset that belongs to the pod's sandbox. Empty for an ordinary container.
fn sandbox_note(container: &Container) -> &'static str {
    if container.stands_for.is_empty() { "" } else { "; that is the cpuset of its pod's sandbox, in which it runs" }
}

/// The owners whose promises `claimed` covers, each with the CPUs covered.
fn victims<'s, 'a>(
    context: &'s RuleContext<'a>,
    neighbour: &NamedContainer,
    claimed: &CpuSet,
) -> Vec<(&'s Owner<'a>, CpuSet)> {
    let mut victims = BTreeMap::new();
    for cpu in claimed.iter() {
        for owner in context.owners_of(cpu).filter(|owner| owner.is_judged() && owner.key != neighbour.key) {
            if !(neighbour.promise.is_some_and(|promise| promise.contains(cpu)) && may_share(context, owner, neighbour))
            {
                victims.entry(owner.id).or_insert_with(|| (owner, CpuSet::new())).1.insert(cpu);
            }
        }
    }
    victims.into_values().collect()
}

/// Whether two containers of one pod may be assigned the same CPU.
///
/// Kubelet does that on purpose for the pod's pool, and to reuse the CPUs of an init container that can still be
/// exiting.
fn may_share(context: &RuleContext, owner: &Owner, neighbour: &NamedContainer) -> bool {
    let keys = [&owner.key, &neighbour.key];
    let may_be_init = |key: &ContainerKey| {
        context.pod(key).is_none_or(|pod| matches!(pod.container(&key.container), Some((ContainerRole::Init, _))))
    };
    owner.key.pod == neighbour.key.pod
        && context.authority(&owner.key) == context.authority(&neighbour.key)
        && (keys.into_iter().any(may_be_init) || keys.into_iter().all(|key| context.is_in_pod_pool(key)))
}
