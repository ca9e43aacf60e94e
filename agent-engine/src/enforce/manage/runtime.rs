//! What to tell the container runtime as it creates, starts and updates a container.
//!
//! An answer never updates another container: CRI-O would hold up the whole node if that one is stopping. So the
//! runtime's record of a cpuset goes stale, and is corrected when the runtime is about to write it back.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::placements::{ContainerPlacement, CpuPlacement, Placements, SliceState};
use crate::cgroup_path::QosSlice;
use crate::cpuset::CpuSet;
use crate::ids::ContainerId;
use crate::model::Subject;
use crate::pod::{CPUS_ASSIGNED_CONDITION, Pod};
use crate::quantity::Quantity;
use crate::text::Text;
use crate::topology::NumaId;

const NOT_IN_TIME: &str = "its CPUs could not be chosen and stored in the time that the runtime allows";

/// What happens to a new container that cannot be given its exclusive CPUs.
#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    Serialize,
    Deserialize,
    strum::Display,
    strum::EnumString,
    strum::EnumIter,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum OnNoRoom {
    /// The container starts on the shared pool, and is placed once there is room.
    Unpinned,
    /// The container's creation fails, and kubelet retries.
    #[default]
    Reject,
}

/// A container as the runtime describes it.
#[derive(Clone, Debug, Default)]
pub struct RuntimeContainer {
    pub id: ContainerId,
    pub subject: Subject,
    pub labels: BTreeMap<Text, Text>,
    /// `None` in a Guaranteed pod.
    pub slice: Option<QosSlice>,
    pub is_static: bool,
    /// Whether its pod asks CRI-O to add shared CPUs to it.
    pub asks_for_shared_cpus: bool,
    /// What the runtime has on record.
    pub resources: RuntimeResources,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct RuntimeResources {
    /// As far as `cpu.shares` tells it.
    pub cpu_request: Option<Quantity>,
    pub has_quota: bool,
    pub memory_limit: Option<u64>,
    /// Empty if none is set, as is `memory_nodes`.
    pub cpus: CpuSet,
    pub memory_nodes: BTreeSet<NumaId>,
}

impl RuntimeResources {
    /// The CPU request, if it is a whole number.
    fn whole_cpus(&self) -> Option<usize> {
        self.cpu_request?.whole()
    }
}

/// What becomes of the CFS quota that kubelet asks for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum QuotaChange {
    Keep,
    Lift,
    /// Kubelet takes the status's CPU limit from the runtime's quota. So the runtime is given one of this many CPUs
    /// that cannot run out within a second, and the agent then lifts it in the cgroup.
    RecordOnly(usize),
}

/// What to set for one container.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Adjustment {
    pub cpus: CpuSet,
    pub quota: QuotaChange,
    /// Set only when the container is created.
    pub memory_nodes: BTreeSet<NumaId>,
}

impl RuntimeContainer {
    /// Whether the runtime's create request can be answered now, without waiting for a placement decision.
    pub fn is_decided(&self, placements: &Placements) -> bool {
        let key = self.subject.key();
        let held = if placements.is_exclusive(&key) { placements.due(&key).len() } else { 0 };
        let awaits_growth =
            |placed: &ContainerPlacement| placed.is_changing && self.resources.whole_cpus() > Some(held);
        self.slice.is_some()
            || placements.stalled.is_some()
            || (placements.containers.get(&key).is_some_and(|placed| !awaits_growth(placed))
                && self.surplus(placements, &self.resources).is_none())
            || !self.is_managed(placements)
    }

    /// Answers the runtime's create request. `None` leaves the container unchanged; an error fails the creation.
    pub fn create(&self, placements: &Placements, on_no_room: OnNoRoom) -> Result<Option<Adjustment>, Text> {
        // Two plugins that both set the CPUs make the creation fail.
        let already_has_cpuset = !self.resources.cpus.is_empty();
        if !self.is_managed(placements)
            || already_has_cpuset
            || self.slice_state(placements) == Some(SliceState::Confined)
        {
            return Ok(None);
        }
        let key = self.subject.key();
        let placed = placements.containers.get(&key);
        let no_room = match placed.map(|placed| &placed.place) {
            Some(CpuPlacement::NoRoom(why)) => Some(why.clone()),
            // An init container that runs again, as after a reboot, must not hold up a pod that has its CPUs.
            None if placements.stalled.is_some() && placements.has_cpus(&key.pod) => None,
            None if self.may_qualify() => Some(placements.stalled.clone().unwrap_or_else(|| NOT_IN_TIME.into())),
            Some(_) if placements.stalled.is_none() => {
                self.surplus(placements, &self.resources).map(|_| NOT_IN_TIME.into())
            }
            _ => None,
        };
        // A node must be able to boot, and static pods are its control plane.
        if let Some(why) = no_room.filter(|_| on_no_room == OnNoRoom::Reject && !self.is_static) {
            return Err(why);
        }
        let binding = placed.and_then(|placed| placed.memory.as_ref()).filter(|binding| {
            self.resources.memory_nodes.is_empty() && self.resources.memory_limit <= Some(binding.amount.ordinary)
        });
        Ok(Some(Adjustment {
            cpus: placements.due(&key).clone(),
            quota: if placements.is_exclusive(&key) { QuotaChange::Lift } else { QuotaChange::Keep },
            memory_nodes: binding.map(|binding| binding.nodes.clone()).unwrap_or_default(),
        }))
    }

    /// Whether the runtime may start the container now. One that `manage` places must have its desired cpuset, with no
    /// CPU that another is still leaving. Any other waits only for its `QoS` slice to be widened, if it needs that.
    pub fn may_start(&self, placements: &Placements) -> bool {
        if !self.is_managed(placements) {
            // Its slice is widened for it, unless it has all that it needs.
            let has_its_cpus = placements.promised.is_empty()
                || (!self.resources.cpus.is_empty() && self.resources.cpus.is_subset(&placements.shared));
            return has_its_cpus || placements.stalled.is_some() || self.slice_state(placements).is_none();
        }
        let desired = placements.due(&self.subject.key());
        self.has_desired_cpuset(placements) && !desired.intersects(&(&placements.vacating | &placements.crowded))
    }

    /// Whether the container has or may get exclusive CPUs, and would not start on them now.
    pub fn would_start_unplaced(&self, placements: &Placements) -> bool {
        let has_own_cpus = *placements.due(&self.subject.key()) != placements.shared;
        self.is_managed(placements)
            && if has_own_cpus { !self.has_desired_cpuset(placements) } else { self.may_qualify() }
    }

    /// Whether the runtime's update to `asked` can be answered now, without waiting for the resize.
    pub fn is_resized(&self, placements: &Placements, asked: &RuntimeResources) -> bool {
        let Some(placed) = placements.containers.get(&self.subject.key()) else { return true };
        let has_seen_grant = asked.whole_cpus().is_none() || placed.granted == asked.cpu_request;
        let has_room = self.memory_shortfall(placements, asked).is_none();
        placements.stalled.is_some() || (has_seen_grant && has_room && placements.in_place.contains(&self.id))
    }

    /// Answers the runtime's update request with what to set alongside kubelet's values. An error fails the update.
    pub fn update(&self, asked: &RuntimeResources, placements: &Placements) -> Result<Option<Adjustment>, Text> {
        let key = self.subject.key();
        let (desired, is_exclusive) = (placements.due(&key), placements.is_exclusive(&key));
        let has_nothing_to_correct = self.resources.cpus.is_empty() && !is_exclusive;
        // Kubelet asks for a cpuset only under its static policy.
        let is_kubelets = !asked.cpus.is_empty() && asked.cpus != self.resources.cpus;
        if !self.is_managed(placements) || self.is_static || has_nothing_to_correct || is_kubelets {
            return Ok(None);
        }
        self.memory_shortfall(placements, asked).map_or(Ok(()), Err)?;
        // While the update fails, the pod's status has the old size, and so the scheduler and quotas charge that.
        if let Some(held) = self.surplus(placements, asked).filter(|_| asked.cpu_request < self.resources.cpu_request) {
            return Err(format!(
                "it still has {held} exclusive CPUs; the condition {CPUS_ASSIGNED_CONDITION} says why"
            )
            .into());
        }
        // A container gains CPUs only by a direct cgroup write, which waits until others have left them.
        let kept = placements.out_of_place.get(&self.id).map(|now| now & desired).filter(|kept| !kept.is_empty());
        let cpus = &kept.unwrap_or_else(|| desired.clone()) | &self.crio_shared_cpus(placements);
        Ok(Some(Adjustment { cpus, quota: self.quota_after(asked, placements), memory_nodes: BTreeSet::new() }))
    }

    /// The container's number of exclusive CPUs, if that is more than `resources` request.
    fn surplus(&self, placements: &Placements, resources: &RuntimeResources) -> Option<usize> {
        let key = self.subject.key();
        let held = placements.is_exclusive(&key).then(|| placements.due(&key).len())?;
        (resources.cpu_request? < Quantity::from_whole(held)).then_some(held)
    }

    /// What becomes of the container's CFS quota when the runtime updates its resources to `asked`.
    fn quota_after(&self, asked: &RuntimeResources, placements: &Placements) -> QuotaChange {
        let key = self.subject.key();
        let Some(placed) = placements.containers.get(&key).filter(|_| placements.is_exclusive(&key)) else {
            return QuotaChange::Keep;
        };
        let held = placements.due(&key).len();
        // The store has no grants, so this is false while no agent is there to lift the quota.
        let is_resized = placed.granted == asked.cpu_request && asked.whole_cpus() == Some(held);
        if is_resized && asked.has_quota && asked.cpu_request != self.resources.cpu_request {
            QuotaChange::RecordOnly(held)
        } else {
            QuotaChange::Lift
        }
    }

    /// Whether `manage` places this container. For an unknown pod, the exemptions decide by the runtime's labels.
    fn is_managed(&self, placements: &Placements) -> bool {
        placements.managed.get(&self.subject.pod_uid).copied().unwrap_or_else(|| {
            let mut pod = Pod::default();
            pod.metadata.labels.clone_from(&self.labels);
            !placements.exemptions.covers(&self.subject, Some(&pod))
        })
    }

    /// Whether the container may qualify for exclusive CPUs: it is in no `QoS` slice, and requests whole CPUs.
    fn may_qualify(&self) -> bool {
        self.slice.is_none() && self.resources.whole_cpus().is_some()
    }

    /// Whether the container's `QoS` slice is confined to the shared pool or has a write pending. `None` if it is
    /// neither, and for a Guaranteed pod, which has no slice.
    fn slice_state(&self, placements: &Placements) -> Option<SliceState> {
        placements.slices.get(&self.slice?).copied()
    }

    /// Whether the container is on its desired cpuset, which can have changed since it was created.
    fn has_desired_cpuset(&self, placements: &Placements) -> bool {
        let inherits = self.resources.cpus.is_empty() && self.slice_state(placements) == Some(SliceState::Confined);
        let given = &self.resources.cpus - &self.crio_shared_cpus(placements);
        inherits || given == *placements.due(&self.subject.key()) || placements.in_place.contains(&self.id)
    }

    /// The CPUs that CRI-O added to an owner's record, after it was created on its promise.
    fn crio_shared_cpus(&self, placements: &Placements) -> CpuSet {
        let (key, recorded) = (self.subject.key(), &self.resources.cpus);
        let was_placed = placements.due(&key).is_subset(recorded) && !placements.shared.is_subset(recorded);
        if self.asks_for_shared_cpus && placements.is_exclusive(&key) && was_placed {
            recorded - &placements.promised
        } else {
            CpuSet::new()
        }
    }

    /// Why the memory limit may not grow to `asked`, if so. A running container's NUMA nodes cannot be changed.
    fn memory_shortfall(&self, placements: &Placements, asked: &RuntimeResources) -> Option<Text> {
        let binding = placements.containers.get(&self.subject.key())?.memory.as_ref()?;
        let grows = asked.memory_limit > self.resources.memory_limit.max(Some(binding.amount.ordinary));
        (grows && binding.nodes == self.resources.memory_nodes).then(|| {
            "its memory is confined to the NUMA nodes of its CPUs, which have no room for the new limit".into()
        })
    }
}
