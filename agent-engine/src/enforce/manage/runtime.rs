//! What to tell the container runtime as it creates, starts and updates containers.
//!
//! The runtime keeps its own record of each container's cpuset and writes it back at every update, so each answer also
//! corrects the records that direct writes have left behind.

use std::collections::{BTreeMap, BTreeSet};

use super::placements::{CpuPlacement, Placements};
use crate::cpuset::CpuSet;
use crate::ids::ContainerId;
use crate::model::Subject;
use crate::pod::Pod;
use crate::text::Text;
use crate::topology::NumaId;

const NOT_IN_TIME: &str = "its CPUs could not be chosen and stored in the time that the runtime allows";

/// What happens to a new container that cannot be given its exclusive CPUs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, strum::Display, strum::EnumString, strum::EnumIter)]
#[strum(serialize_all = "snake_case")]
pub enum OnNoRoom {
    /// The container starts on the shared pool, and is placed once there is room.
    #[default]
    Unpinned,
    /// The container's creation fails, and kubelet retries.
    Reject,
}

/// A container as the runtime describes it.
#[derive(Clone, Debug, Default)]
pub struct RuntimeContainer {
    pub id: ContainerId,
    pub subject: Subject,
    pub labels: BTreeMap<Text, Text>,
    pub is_guaranteed: bool,
    pub is_static: bool,
    pub resources: RuntimeResources,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct RuntimeResources {
    /// The CPU request, if it is a whole number.
    pub whole_cpus: Option<usize>,
    pub has_quota: bool,
    pub memory_limit: Option<u64>,
    /// Empty if none is set, as is `memory_nodes`.
    pub cpus: CpuSet,
    pub memory_nodes: BTreeSet<NumaId>,
}

/// What to set for one container.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Adjustment {
    pub container: ContainerId,
    pub cpus: CpuSet,
    pub lifts_quota: bool,
    /// Set only when the container is created.
    pub memory_nodes: BTreeSet<NumaId>,
}

/// A mirror of the runtime's containers, with the resources that it has on record for each.
#[derive(Debug, Default)]
pub struct RuntimeRecords(BTreeMap<ContainerId, Recorded>);

#[derive(Debug)]
struct Recorded {
    container: RuntimeContainer,
    /// The cpuset that `manage` gave the container at creation, if any.
    given: Option<CpuSet>,
}

impl RuntimeContainer {
    /// Whether `manage` places this container. For an unknown pod, the exemptions decide by the runtime's labels.
    fn is_managed(&self, placements: &Placements) -> bool {
        placements.managed.get(&self.subject.pod_uid).copied().unwrap_or_else(|| {
            let mut pod = Pod::default();
            pod.metadata.labels.clone_from(&self.labels);
            !placements.exemptions.covers(&self.subject, Some(&pod))
        })
    }

    /// Whether the runtime's create request can be answered now, without waiting for a placement decision.
    pub fn is_decided(&self, placements: &Placements) -> bool {
        !self.is_guaranteed
            || placements.stalled.is_some()
            || placements.containers.contains_key(&self.subject.key())
            || !self.is_managed(placements)
    }

    /// Whether the runtime's update to `asked` can be answered now, without waiting for the resize.
    pub fn is_resized(&self, placements: &Placements, asked: &RuntimeResources) -> bool {
        let Some(placed) = placements.containers.get(&self.subject.key()) else { return true };
        let has_seen_grant =
            asked.whole_cpus.is_none() || placed.granted.and_then(crate::quantity::Quantity::whole) == asked.whole_cpus;
        let has_room = self.memory_shortfall(placements, asked).is_none();
        placements.stalled.is_some() || (has_seen_grant && has_room && placements.in_place.contains(&self.id))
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

impl RuntimeRecords {
    pub fn add(&mut self, container: RuntimeContainer) {
        self.0.insert(container.id.clone(), Recorded { container, given: None });
    }

    pub fn remove(&mut self, id: &ContainerId) {
        self.0.remove(id);
    }

    /// Answers the runtime's create request. `None` leaves the container unchanged; an error fails the creation.
    pub fn create(
        &mut self,
        mut container: RuntimeContainer,
        placements: &Placements,
        on_no_room: OnNoRoom,
    ) -> Result<Option<Adjustment>, Text> {
        // Two plugins that both set the CPUs make the creation fail.
        let already_has_cpuset = !container.resources.cpus.is_empty();
        if !container.is_managed(placements) || already_has_cpuset {
            self.add(container);
            return Ok(None);
        }
        let key = container.subject.key();
        let placed = placements.containers.get(&key);
        let no_room = match placed.map(|placed| &placed.place) {
            Some(CpuPlacement::NoRoom(why)) => Some(why.clone()),
            None if container.is_guaranteed && container.resources.whole_cpus.is_some() => {
                Some(placements.stalled.clone().unwrap_or_else(|| NOT_IN_TIME.into()))
            }
            _ => None,
        };
        // A node must be able to boot, and static pods are its control plane.
        if let Some(why) = no_room.filter(|_| on_no_room == OnNoRoom::Reject && !container.is_static) {
            return Err(why);
        }
        let binding = placed.and_then(|placed| placed.memory.as_ref()).filter(|binding| {
            let resources = &container.resources;
            resources.memory_nodes.is_empty() && resources.memory_limit <= Some(binding.amount.ordinary)
        });
        let memory_nodes = binding.map(|binding| binding.nodes.clone()).unwrap_or_default();
        let adjustment =
            Adjustment { memory_nodes, ..adjust(&mut container, placements.due(&key).clone(), placements) };
        self.0.insert(container.id.clone(), Recorded { container, given: Some(adjustment.cpus.clone()) });
        Ok(Some(adjustment))
    }

    /// Whether the container would start on its desired cpuset, and on no CPU that an owner is still leaving.
    ///
    /// The desired cpuset can have changed since the container was created.
    pub fn may_start(&self, container: &RuntimeContainer, placements: &Placements) -> bool {
        let given = self.0.get(&container.id).and_then(|recorded| recorded.given.as_ref());
        let desired = placements.due(&container.subject.key());
        let has_desired_cpuset = given == Some(desired) || placements.in_place.contains(&container.id);
        (has_desired_cpuset && !desired.intersects(&placements.vacating)) || !container.is_managed(placements)
    }

    /// Answers the runtime's update request with what to set alongside kubelet's values. An error fails the update.
    pub fn update(
        &mut self,
        mut container: RuntimeContainer,
        asked: &RuntimeResources,
        placements: &Placements,
    ) -> Result<Option<Adjustment>, Text> {
        let given = self.0.get(&container.id).and_then(|recorded| recorded.given.clone());
        if !may_adjust(&container, given.as_ref(), placements) {
            return Ok(None);
        }
        container.memory_shortfall(placements, asked).map_or(Ok(()), Err)?;
        let desired = placements.due(&container.subject.key());
        // A container gains CPUs only by a direct cgroup write, which waits until others have left them.
        let kept = placements.out_of_place.get(&container.id).map(|now| now & desired).filter(|kept| !kept.is_empty());
        let adjustment = adjust(&mut container, kept.unwrap_or_else(|| desired.clone()), placements);
        self.0.insert(container.id.clone(), Recorded { container, given });
        Ok(Some(adjustment))
    }

    /// Adjustments that bring the runtime's stale records up to date.
    ///
    /// An adjustment can remove CPUs, but adds only CPUs that the cgroup already has, because only the direct writes
    /// wait for other containers to leave them first.
    pub fn corrections(&mut self, placements: &Placements) -> Vec<Adjustment> {
        let mut corrections = Vec::new();
        for Recorded { container, given } in self.0.values_mut() {
            let (key, recorded) = (container.subject.key(), &container.resources);
            let desired = placements.due(&key);
            let only_gains_own_cpus = *desired != placements.shared && recorded.cpus.is_subset(desired);
            let cpus = if placements.in_place.contains(&container.id) {
                desired.clone()
            } else if only_gains_own_cpus {
                continue;
            } else if recorded.cpus.is_empty() {
                desired.clone()
            } else {
                desired & &recorded.cpus
            };
            let has_quota_to_lift = recorded.has_quota && placements.is_exclusive(&key);
            let is_up_to_date = cpus == recorded.cpus && !has_quota_to_lift;
            if !is_up_to_date && !cpus.is_empty() && may_adjust(container, given.as_ref(), placements) {
                corrections.push(adjust(container, cpus, placements));
            }
        }
        corrections
    }
}

/// Whether `manage` may adjust the container. If its pod is unknown, only if `manage` placed it at creation.
fn may_adjust(container: &RuntimeContainer, given: Option<&CpuSet>, placements: &Placements) -> bool {
    placements.managed.get(&container.subject.pod_uid).copied().unwrap_or(given.is_some())
}

/// Builds the adjustment that sets `cpus` and lifts an owner's CFS quota, and applies it to the mirrored record.
fn adjust(container: &mut RuntimeContainer, cpus: CpuSet, placements: &Placements) -> Adjustment {
    let lifts_quota = placements.is_exclusive(&container.subject.key());
    container.resources.cpus.clone_from(&cpus);
    container.resources.has_quota &= !lifts_quota;
    Adjustment { container: container.id.clone(), cpus, lifts_quota, memory_nodes: BTreeSet::new() }
}
