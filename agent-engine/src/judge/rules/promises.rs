//! Compares grants with promises: `unpinned`, `size_mismatch`, `baseline_lost`, `promise_moved` and `misaligned`.

use crate::alloc::misalignment;
use crate::cpuset::CpuSet;
use crate::judge::context::{Owner, RuleContext};
use crate::judge::evidence::{Evidence, Root, RuleOutput, named};
use crate::model::FindingKind::{BaselineLost, Misaligned, PromiseMoved, ResizeRefused, SizeMismatch, Unpinned};
use crate::model::Mode;
use crate::pod::Pod;
use crate::resizes::Timelines;
use crate::time::after;

/// Checks each judged owner's promise against its grant, its baseline and kubelet's alignment rules.
pub(in crate::judge) fn check(context: &RuleContext, timelines: &Timelines, output: &mut RuleOutput) {
    for owner in context.judged() {
        if owner.promise.is_empty() {
            output.evidence.extend((!context.has_notice(&owner.key, Unpinned)).then(|| unpinned(context, owner)));
        } else if context.terms(&owner.key).is_some() {
            // Sizes, baselines and alignment are kubelet's rules. Other allocators may pick new CPUs at a resize.
            let resizes = timelines.resizes(&owner.key);
            let mut stages = resizes.iter().flat_map(|resize| &resize.stages);
            let is_resizing = stages.any(|reached| after(reached.at, context.settle) > context.now);
            output.evidence.extend(moved(context, owner).filter(|_| !is_resizing));
        } else if !context.is_in_pod_pool(&owner.key) {
            size_mismatch(context, owner, timelines, output);
            let rules = [baseline_lost, moved, misaligned];
            output.evidence.extend(rules.into_iter().filter_map(|rule| rule(context, owner)));
        }
    }
}

/// Reports `unpinned` for a container that qualifies for exclusive CPUs and has none.
fn unpinned(context: &RuleContext, owner: &Owner) -> Evidence {
    let message =
        format!("it qualifies for exclusive CPUs and has none; it runs on {}", named(&owner.container.effective));
    Evidence::new(Unpinned, &owner.subject, CpuSet::new(), message).rooted(Root::Checkpoint).after(context.settle)
}

/// Reports `size_mismatch` if the promise's CPU count differs from the grant, unless `manage` accounts for that.
fn size_mismatch(context: &RuleContext, owner: &Owner, timelines: &Timelines, output: &mut RuleOutput) {
    let granted = context.view.granted(&owner.key).filter(|granted| granted.whole() != Some(owner.promise.len()));
    let Some(granted) = granted else { return };
    let (is_managed, pod) = (context.view.mode == Mode::Manage, context.pod(&owner.key));
    let is_announced = context.assignments.is_some_and(|assignments| assignments.shrinking.contains(&owner.key.pod));
    // Nobody resizes a pod that is being deleted.
    let is_ending = pod.map_or(is_managed, Pod::is_ending);
    let is_held_back = is_announced
        || context.has_notice(&owner.key, ResizeRefused)
        || (is_managed && context.view.is_growth_unapplied(&owner.key, owner.promise.len(), granted));
    if is_held_back || is_ending || context.manage_is_paused() {
        return;
    }
    let message =
        format!("kubelet granted {granted} CPUs, and its promise has {} ({})", owner.promise.len(), owner.promise);
    // One grant after another can keep `manage` a step behind for any length of time.
    if is_managed && timelines.last_grant(&owner.key).is_some_and(|at| after(at, context.settle) > context.now) {
        return output.mark_settling(&owner.key, || message);
    }
    let window = context.settle.saturating_add(timelines.shrink_delay(&owner.key));
    output.add(Evidence::new(SizeMismatch, &owner.subject, owner.promise.clone(), message).after(window));
}

/// Reports `baseline_lost` if the promise no longer includes all the CPUs it had at admission.
fn baseline_lost(context: &RuleContext, owner: &Owner) -> Option<Evidence> {
    let baseline = context.history.baseline(&owner.key).filter(|baseline| !baseline.is_subset(owner.promise))?;
    let lost = baseline - owner.promise;
    let message = format!("its promise is now {}, without {} of its baseline {baseline}", owner.promise, named(&lost));
    Some(Evidence::new(BaselineLost, &owner.subject, lost, message).traced_to(&owner.key))
}

/// Reports `promise_moved` if the running container was just given other CPUs, not by growing or shrinking.
fn moved(context: &RuleContext, owner: &Owner) -> Option<Evidence> {
    let from = &context.history.moves.iter().find(|moved| moved.key == owner.key)?.from;
    let message = format!("its promise moved from {from} to {} while it ran, which no resize does", owner.promise);
    Some(
        Evidence::new(PromiseMoved, &owner.subject, from ^ owner.promise, message)
            .traced_to(&owner.key)
            .rooted(Root::Checkpoint),
    )
}

/// Reports `misaligned` if the promise breaks an alignment rule of kubelet's configuration.
fn misaligned(context: &RuleContext, owner: &Owner) -> Option<Evidence> {
    // With a CPU offline the topology is no longer the one that kubelet allocated from.
    let assignments = context.assignments.filter(|all| all.shared.is_subset(&context.online))?;
    let set = assignments.pod_sets.get(&owner.key.pod).unwrap_or(owner.promise);
    let fault = misalignment(
        Some(set).filter(|set| set.is_subset(&context.online))?,
        &context.view.topology,
        context.view.kubelet.as_ref()?,
    )?;
    let message = format!("its promise is {}, and {fault}", owner.promise);
    Some(Evidence::new(Misaligned, &owner.subject, owner.promise.clone(), message).rooted(Root::Policy))
}
