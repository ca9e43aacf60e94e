//! The pod condition that says whether each container has the CPUs that it was granted.

use std::collections::{BTreeMap, BTreeSet};

use super::sizes::Sizes;
use super::store::Store;
use crate::ids::{ContainerKey, PodUid};
use crate::model::{FindingKind, ResizeStage};
use crate::pod::{CPUS_ASSIGNED_CONDITION, Condition, Pod};
use crate::text::Text;
use crate::view::{Lifecycle, NodeView, Notice};

#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::IntoStaticStr)]
enum Reason {
    Assigned,
    NoRoom,
    ResizeGated,
    ResizeDeferred,
    ResizeInfeasible,
    ShrinkAnnounced,
    ResizePending,
    Moving,
}

/// The pods whose condition is out of date, each with the desired condition, or `None` to remove it.
///
/// When the status changes, `last_transition_time` is left for the caller to fill in.
pub(super) fn outdated(
    store: &Store,
    view: &NodeView,
    unplaced: &BTreeMap<ContainerKey, Option<Text>>,
    notices: &[Notice],
) -> BTreeMap<PodUid, Option<Condition>> {
    let alive = view.containers.values().filter(|container| container.lifecycle == Lifecycle::Running);
    let moving = alive.filter(|container| {
        container.key().and_then(|key| store.cpus_of(&key)).is_some_and(|cpus| !container.is_on(cpus))
    });
    let (moving, placed): (BTreeSet<_>, _) = (moving.map(|container| &container.pod).collect(), store.pods());

    let state = |uid: &PodUid, pod: &Pod| {
        let no_room = unplaced.iter().find_map(|(key, why)| why.as_ref().filter(|_| key.pod == *uid));
        let notice = notices.iter().find(|notice| notice.container.as_ref().is_some_and(|key| key.pod == *uid));
        Some(if let Some(why) = no_room {
            (Reason::NoRoom, why.raw())
        } else if let Some(notice) = notice.filter(|notice| notice.kind != FindingKind::LooksPinned) {
            let reason = match notice.stage {
                Some(ResizeStage::Gated) => Reason::ResizeGated,
                Some(ResizeStage::Deferred) => Reason::ResizeDeferred,
                Some(_) => Reason::ResizeInfeasible,
                None => Reason::NoRoom,
            };
            (reason, notice.message.raw())
        } else if !placed.contains(uid) {
            return None;
        } else if store.shrinks.contains_key(uid) {
            (Reason::ShrinkAnnounced, "it keeps its CPUs until the shrink's notice has run out")
        } else if (Sizes { view, store }).differs_from_spec(uid, pod) {
            (Reason::ResizePending, "kubelet has yet to grant or apply the new size")
        } else if moving.contains(uid) {
            (Reason::Moving, "a container's cpuset is not its promise yet")
        } else {
            (Reason::Assigned, "each container has the CPUs that it was granted")
        })
    };
    let differing = |(uid, pod): (&PodUid, &std::sync::Arc<Pod>)| {
        let present = pod.status.conditions.iter().find(|condition| condition.kind.raw() == CPUS_ASSIGNED_CONDITION);
        let desired = state(uid, pod).map(|(reason, message)| condition(pod, present, reason, message));
        // Ignore `observed_generation` if the API server drops it, or the update would be resent forever.
        let is_same = |(desired, present): (&Condition, &Condition)| {
            *present
                == Condition {
                    observed_generation: present.observed_generation.and(desired.observed_generation),
                    ..desired.clone()
                }
        };
        let is_right = desired.as_ref().zip(present).map_or(desired.is_none() && present.is_none(), is_same);
        (!is_right && !pod.is_ending()).then(|| (uid.clone(), desired))
    };
    view.pods.iter().filter_map(differing).collect()
}

/// Builds the pod's `CPUsAssigned` condition. It carries the pod's generation, so `kubectl wait` can tell which resize
/// it answers.
fn condition(pod: &Pod, present: Option<&Condition>, reason: Reason, message: &str) -> Condition {
    let status = Text::from(if reason == Reason::Assigned { "True" } else { "False" });
    Condition {
        kind: CPUS_ASSIGNED_CONDITION.into(),
        last_transition_time: present.filter(|old| old.status == status).and_then(|old| old.last_transition_time),
        status,
        reason: <&str>::from(reason).into(),
        message: Text::from(message).to_string().into(),
        observed_generation: pod.metadata.generation,
    }
}
