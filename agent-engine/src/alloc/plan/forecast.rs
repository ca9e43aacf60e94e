//! What a real node does with a resize, given that no kubelet up to 1.37 moves exclusive CPUs.

use std::collections::BTreeMap;

use serde::Serialize;

use crate::alloc::eligibility::{Resource, qos_class};
use crate::alloc::numa_mask::is_strict;
use crate::alloc::request::{Load, changes, check_change};
use crate::alloc::tenants::PodState;
use crate::alloc::{Node, Outcome, Reason, Step};
use crate::cpuset::CpuSet;
use crate::ids::ContainerName;
use crate::kubelet::config::{CpuPolicy, KubeletConfig};
use crate::model::Mode;
use crate::pod::{Pod, QosClass};

const RESIZE_GATE: &str = "InPlacePodVerticalScaling";
const EXCLUSIVE_GATE: &str = "InPlacePodVerticalScalingExclusiveCPUs";
/// Stands for 1.34 to 1.37, which behave alike, when the version is not known.
const ASSUMED_MINOR: u16 = 36;

/// The component that decides a resize's outcome.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, strum::Display)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Decider {
    ApiServer,
    Kubelet,
    Pinwarden,
}

/// What this node would really do with a resize.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Forecast {
    pub decided_by: Decider,
    pub outcome: Outcome,
    /// The pod's promises afterwards, which can stay as they are even though the resize is `applied`.
    pub cpus: BTreeMap<ContainerName, CpuSet>,
    pub message: String,
}

impl Forecast {
    /// Predicts the real outcome of a resize. `node` and `tenant` have the requests that kubelet granted, and `step` is
    /// the engine's answer.
    pub(super) fn new(mode: Mode, node: &Node, tenant: &PodState, desired: &Pod, step: &Step) -> Self {
        let config = &node.allocator.config;
        let minor = config.version.map_or(ASSUMED_MINOR, |version| version.minor);
        let unmoved = |decided_by, outcome, message: String| Self {
            decided_by,
            outcome,
            cpus: tenant.holding.promises(),
            message,
        };
        let by_kubelet = |outcome, message: &str| unmoved(Decider::Kubelet, outcome, message.to_owned());
        let as_planned = |decided_by, message: &str| Self {
            cpus: step.cpus.clone(),
            ..unmoved(decided_by, step.outcome, message.to_owned())
        };

        if let Err(refusal) = check_change(&tenant.allocated, desired) {
            return unmoved(Decider::ApiServer, Outcome::Infeasible, format!("The API server refuses it: {refusal}."));
        }
        if !config.feature_gates.get(RESIZE_GATE).copied().unwrap_or(minor >= 33) {
            return by_kubelet(
                Outcome::Infeasible,
                &format!("Kubelet resizes nothing in place: its {RESIZE_GATE} gate is off."),
            );
        }
        let changed = |resource| changes(&tenant.allocated, desired, resource);
        let guarded = mode != Mode::Manage
            && config.cpu_policy == CpuPolicy::Static
            && qos_class(desired) == QosClass::Guaranteed;
        let blocked = match minor {
            ..32 => false,
            32 | 33 => changed(Resource::Cpu) || changed(Resource::Memory),
            34.. => changed(Resource::Cpu),
        };
        if guarded && blocked && !config.gate_is_on(EXCLUSIVE_GATE) {
            let message = "Kubelet refuses it as Infeasible, as it does any change to a Guaranteed pod's CPUs under the \
                           static policy. Recreate the pod with the new size.";
            return by_kubelet(Outcome::Infeasible, &note_assumed_version(config, message));
        }
        if let Err(refusal) = Load::of(desired).check_room(tenant.load, node.load.minus(tenant.load), &node.allocatable)
        {
            let outcome = if refusal.reason == Reason::NodeFull { Outcome::Deferred } else { Outcome::Infeasible };
            return by_kubelet(outcome, &format!("Kubelet does not grant it: {refusal}."));
        }
        if mode == Mode::Manage {
            let message = if step.outcome == Outcome::Applied {
                "Kubelet grants it, and pinwarden applies it."
            } else {
                "Kubelet grants it, but pinwarden keeps the CPUs as they are and reports resize_refused."
            };
            return as_planned(Decider::Pinwarden, message);
        }
        let rule = node.allocator.rule(desired);
        let wanted = |name| rule.placement(desired.container(name), None).count();
        let held = |name| tenant.holding.containers.get(name).map_or(0, |grant| grant.cpus.len());
        if desired.containers().all(|(_, spec)| wanted(&spec.name) == held(&spec.name)) {
            by_kubelet(Outcome::Applied, "Kubelet applies it, and no exclusive CPUs need to move.")
        } else if minor >= 38 {
            as_planned(
                Decider::Kubelet,
                "If this kubelet implements KEP-5554, it does as planned; no release has been seen to.",
            )
        } else if is_strict(config.topology_policy) && !tenant.holding.containers.is_empty() {
            let message = "Kubelet leaves it Deferred for ever: its topology manager has no placement for a size other \
                           than the one that the container holds.";
            by_kubelet(Outcome::Deferred, &note_assumed_version(config, message))
        } else {
            let message = "Kubelet reports it as done and leaves the CPUs as they are, so the pod will claim a size that \
                           it does not have.";
            by_kubelet(Outcome::Applied, &note_assumed_version(config, message))
        }
    }
}

/// Appends the assumed kubelet version to `message`, if the real one is not known.
fn note_assumed_version(config: &KubeletConfig, message: &str) -> String {
    if config.version.is_some() {
        message.to_owned()
    } else {
        format!("{message} (This assumes kubelet 1.34 to 1.37.)")
    }
}
