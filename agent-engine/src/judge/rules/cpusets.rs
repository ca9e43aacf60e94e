//! The link from promise to effective cpuset: `cpuset_drift`, `overlap` and `cpu_offline`.

use std::collections::BTreeMap;

use crate::cpuset::CpuSet;
use crate::ids::ContainerKey;
use crate::judge::context::{Member, Owner, Scene};
use crate::judge::evidence::{Dossier, Evidence, Root, named};
use crate::model::FindingKind::{CpuOffline, CpusetDrift, Overlap};
use crate::pod::ContainerRole;
use crate::view::Container;

pub(in crate::judge) fn check(scene: &Scene, dossier: &mut Dossier) {
    let promised: CpuSet = scene.judged().map(|owner| owner.promise).collect();
    for member in scene.members.iter().filter(|member| member.is_running()) {
        if let Some(owner) = scene.as_owner(member).filter(|owner| owner.is_judged() && !owner.promise.is_empty()) {
            offline(scene, owner, dossier);
            drift(scene, member, owner, dossier);
            in_shared_pool(scene, owner, dossier);
        }
        if member.track.reach.intersects(&promised) || member.promise.is_some() {
            overlap(scene, member, dossier);
        }
    }
}

fn offline(scene: &Scene, owner: &Owner, dossier: &mut Dossier) {
    let gone = owner.promise - &scene.online;
    if !gone.is_empty() && !scene.online.is_empty() {
        let message = format!("its promise is {}, with {} offline", owner.promise, named(&gone));
        dossier.add(
            Evidence::new(CpuOffline, &owner.subject, gone, message).traced_to(&owner.key).rooted(Root::Checkpoint),
        );
    }
}

fn drift(scene: &Scene, member: &Member, owner: &Owner, dossier: &mut Dossier) {
    let (promise, container, track) = (owner.promise, owner.container, member.track);
    let extra = member.extra_cpus(scene);
    // An offline CPU leaves every cpuset, and has its own finding.
    let difference = |effective: &CpuSet| &(&(effective - &extra) ^ promise) & &scene.online;
    let evidence = |wrong: CpuSet, message: String| {
        Evidence::new(CpusetDrift, &owner.subject, wrong, message).traced_to(&owner.key)
    };

    let wrong = difference(&container.effective);
    let settling = member.settling(scene, scene.now);
    if !wrong.is_subset(&settling) {
        let mut message = format!("its cpuset is {} and its promise is {promise}", container.effective);
        if !track.shared_cpus.is_empty() {
            message = format!("{message}, to which CRI-O added {}", track.shared_cpus);
        }
        message.push_str(sandbox_note(container));
        if container.configured.is_empty() {
            message.push_str("; its cpuset.cpus is empty, so it has its parent's CPUs");
        } else if container.configured == *promise {
            message.push_str("; its cpuset.cpus is right, so a cgroup above it is narrower");
        }
        dossier.add(evidence(wrong, message).caused_by(track.blame()).after(track.patience()));
        return;
    }
    if !wrong.is_empty() {
        dossier.settle(&owner.key, || format!("its cpuset is still {}", container.effective));
    }
    for lapse in track.lapses.iter().filter(|lapse| !lapse.judged) {
        let message = format!("its cpuset was briefly {} and its promise is {promise}", lapse.cpus);
        dossier.add(evidence(difference(&lapse.cpus), message).caused_by(track.causes(lapse.cause.as_ref())));
    }
}

/// The checkpoint itself hands the CPUs to every shared container, those still to come included.
fn in_shared_pool(scene: &Scene, owner: &Owner, dossier: &mut Dossier) {
    let Some(assignments) = scene.assignments else { return };
    let both = owner.promise & &assignments.shared;
    if both.is_empty() {
        return;
    }
    let message = format!("the checkpoint also has {} in the shared pool", named(&both));
    if both.is_subset(&scene.history.settling(None, None, scene.now)) {
        dossier.settle(&owner.key, || message);
    } else {
        dossier.add(Evidence::new(Overlap, &owner.subject, both, message).rooted(Root::Checkpoint));
    }
}

fn overlap(scene: &Scene, neighbour: &Member, dossier: &mut Dossier) {
    let (container, track) = (neighbour.container, neighbour.track);
    let evidence = |victim: &Owner, cpus: CpuSet, message: String| {
        let by_checkpoint =
            scene.assignments.is_some_and(|assignments| assignments.due(&neighbour.key).intersects(&cpus));
        let evidence = Evidence::new(Overlap, &victim.subject, cpus, message).traced_to(&neighbour.key);
        if by_checkpoint { evidence.rooted(Root::Checkpoint) } else { evidence }
    };

    let claimed =
        neighbour.promise.map_or_else(|| container.effective.clone(), |promise| promise | &container.effective);
    for (victim, cpus) in victims(scene, neighbour, &claimed) {
        let also_promised = neighbour.promise.is_some_and(|promise| promise.intersects(&cpus));
        let settling = if also_promised {
            scene.history.settling(None, None, scene.now)
        } else {
            neighbour.settling(scene, scene.now)
        };
        let wrong = &cpus - &settling;
        if wrong.is_empty() {
            dossier.settle(&victim.key, || format!("{} has yet to leave {}", neighbour.subject, named(&cpus)));
        } else if also_promised {
            let message = format!("{} is promised {} too", neighbour.subject, named(&wrong));
            dossier.add(evidence(victim, wrong, message));
        } else {
            let (name, note) = (neighbour.subject, sandbox_note(container));
            let message = format!("{name} has cpuset {}, which covers {}{note}", container.effective, named(&wrong));
            dossier.add(evidence(victim, wrong, message).caused_by(track.blame()).after(track.patience()));
        }
    }
    for lapse in track.lapses.iter().filter(|lapse| !lapse.judged) {
        for (victim, cpus) in victims(scene, neighbour, &(&lapse.cpus - &claimed)) {
            let message =
                format!("{} briefly had cpuset {}, which covers {}", neighbour.subject, lapse.cpus, named(&cpus));
            dossier.add(evidence(victim, cpus, message).caused_by(track.causes(lapse.cause.as_ref())));
        }
    }
}

fn sandbox_note(container: &Container) -> &'static str {
    if container.stands_for.is_empty() { "" } else { "; that is the cpuset of its pod's sandbox, in which it runs" }
}

/// The owners whose promises `claimed` covers, each with the CPUs covered.
fn victims<'s, 'a>(scene: &'s Scene<'a>, neighbour: &Member, claimed: &CpuSet) -> Vec<(&'s Owner<'a>, CpuSet)> {
    let mut victims = BTreeMap::new();
    for cpu in claimed.iter() {
        for owner in scene.owners_of(cpu).filter(|owner| owner.is_judged() && owner.key != neighbour.key) {
            if !(neighbour.promise.is_some_and(|promise| promise.contains(cpu)) && may_share(scene, owner, neighbour)) {
                victims.entry(owner.id).or_insert_with(|| (owner, CpuSet::new())).1.insert(cpu);
            }
        }
    }
    victims.into_values().collect()
}

/// Kubelet deals one CPU to two containers of a pod on purpose: for the pod's pool, or to reuse an init container's,
/// which can still be exiting.
fn may_share(scene: &Scene, owner: &Owner, neighbour: &Member) -> bool {
    let keys = [&owner.key, &neighbour.key];
    let may_be_init = |key: &ContainerKey| {
        scene.pod(key).is_none_or(|pod| matches!(pod.container(&key.container), Some((ContainerRole::Init, _))))
    };
    owner.key.pod == neighbour.key.pod
        && (keys.into_iter().any(may_be_init) || keys.into_iter().all(|key| scene.is_in_pod_pool(key)))
}
