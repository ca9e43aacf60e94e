//! The link from grant to promise: `unpinned`, `size_mismatch`, `baseline_lost`, `promise_moved` and `misaligned`.

use crate::alloc::misalignment;
use crate::cpuset::CpuSet;
use crate::judge::context::{Owner, Scene};
use crate::judge::evidence::{Dossier, Evidence, Root, named};
use crate::model::FindingKind::{BaselineLost, Misaligned, PromiseMoved, ResizeRefused, SizeMismatch, Unpinned};
use crate::resizes::Timelines;
use crate::time::Duration;

pub(in crate::judge) fn check(scene: &Scene, timelines: &Timelines, dossier: &mut Dossier) {
    for owner in scene.judged() {
        if owner.promise.is_empty() {
            dossier.evidence.extend((!scene.has_notice(&owner.key, Unpinned)).then(|| unpinned(scene, owner)));
        } else if !scene.is_in_pod_pool(&owner.key) {
            dossier.evidence.extend(size_mismatch(scene, owner, timelines.shrink_delay(&owner.key)));
            let rules = [baseline_lost, moved, misaligned];
            dossier.evidence.extend(rules.into_iter().filter_map(|rule| rule(scene, owner)));
        }
    }
}

fn unpinned(scene: &Scene, owner: &Owner) -> Evidence {
    let message =
        format!("it qualifies for exclusive CPUs and has none; it runs on {}", named(&owner.container.effective));
    Evidence::new(Unpinned, &owner.subject, CpuSet::new(), message).rooted(Root::Checkpoint).after(scene.settle)
}

fn size_mismatch(scene: &Scene, owner: &Owner, shrink_delay: Duration) -> Option<Evidence> {
    let granted = scene.view.granted(&owner.key).filter(|granted| granted.whole() != Some(owner.promise.len()))?;
    if scene.has_notice(&owner.key, ResizeRefused) || scene.manage_is_paused() {
        return None;
    }
    let message =
        format!("kubelet granted {granted} CPUs, and its promise has {} ({})", owner.promise.len(), owner.promise);
    Some(
        Evidence::new(SizeMismatch, &owner.subject, owner.promise.clone(), message)
            .after(scene.settle.saturating_add(shrink_delay)),
    )
}

fn baseline_lost(scene: &Scene, owner: &Owner) -> Option<Evidence> {
    let baseline = scene.history.baseline(&owner.key).filter(|baseline| !baseline.is_subset(owner.promise))?;
    let lost = baseline - owner.promise;
    let message = format!("its promise is now {}, without {} of its baseline {baseline}", owner.promise, named(&lost));
    Some(Evidence::new(BaselineLost, &owner.subject, lost, message).traced_to(&owner.key))
}

fn moved(scene: &Scene, owner: &Owner) -> Option<Evidence> {
    let from = &scene.history.moves.iter().find(|moved| moved.key == owner.key)?.from;
    let message = format!("its promise moved from {from} to {} while it ran, which no resize does", owner.promise);
    Some(
        Evidence::new(PromiseMoved, &owner.subject, from ^ owner.promise, message)
            .traced_to(&owner.key)
            .rooted(Root::Checkpoint),
    )
}

fn misaligned(scene: &Scene, owner: &Owner) -> Option<Evidence> {
    // With a CPU offline the topology is no longer the one that kubelet allocated from.
    let assignments = scene.assignments.filter(|all| all.shared.is_subset(&scene.online))?;
    let set = assignments.pod_sets.get(&owner.key.pod).unwrap_or(owner.promise);
    let fault = misalignment(
        Some(set).filter(|set| set.is_subset(&scene.online))?,
        &scene.view.topology,
        scene.view.kubelet.as_ref()?,
    )?;
    let message = format!("its promise is {}, and {fault}", owner.promise);
    Some(Evidence::new(Misaligned, &owner.subject, owner.promise.clone(), message).rooted(Root::Policy))
}
