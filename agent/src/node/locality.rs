//! Reads on which NUMA nodes the owners' memory and devices are, and what `manage` needs in order to place them.

use std::collections::BTreeMap;

use agent_engine::ids::ContainerId;
use agent_engine::kubelet::config::TopologyPolicy;
use agent_engine::time::{Duration, Timestamp};
use agent_engine::view::{Mode, NodeView, Source};

use super::cgroups::Cgroups;
use super::health;
use super::periodic::Periodic;
use crate::config::NodeFlags;
use crate::probes::OwnedCpus;
use crate::sources::{numa, optional};
use cli_common::input::InputError;

const PERIOD: Duration = Duration::from_secs(10);

#[derive(Default)]
pub(super) struct Locality {
    devices: Periodic,
    memory: Periodic,
}

impl Locality {
    /// Reads the NUMA nodes of devices and, if `manage` aligns placements, each node's free memory.
    /// Call it after reading kubelet's allocated state, which kubelet writes after choosing a pod's devices.
    pub(super) fn read_node(&mut self, view: &mut NodeView, flags: &NodeFlags, now: Timestamp) {
        let places = view.mode == Mode::Manage
            && view.kubelet.as_ref().is_some_and(|config| config.topology_policy != TopologyPolicy::None);
        if (places || (has_several_numa_nodes(view) && self.devices.is_due(PERIOD, now)))
            && let Some(devices) = health::record(view, Source::Devices, numa::devices(&flags.kubelet_dir))
        {
            view.devices = devices;
        }
        if places {
            view.free_memory =
                health::record(view, Source::NumaMemory, numa::free_memory(&flags.sys_root)).unwrap_or_default();
        }
    }

    /// Reads which NUMA nodes hold each owner's memory, once a `PERIOD` and only on a multi-node machine.
    pub(super) fn read_owners(
        &mut self,
        view: &mut NodeView,
        flags: &NodeFlags,
        cgroups: &mut Cgroups,
        owners: &BTreeMap<ContainerId, OwnedCpus>,
        now: Timestamp,
    ) {
        if !has_several_numa_nodes(view) || !self.memory.is_due(PERIOD, now) {
            return;
        }
        let read = numa::nodes_with_memory(&flags.sys_root).and_then(|available| {
            let mut failure: Result<(), InputError> = Ok(());
            for id in owners.keys() {
                let Some(tracked) = cgroups.containers.get(id) else { continue };
                let place = optional(numa::memory_place(
                    &cgroups.cgroupfs,
                    &tracked.root,
                    &tracked.container.cgroup,
                    &available,
                ));
                let known = place.as_ref().ok().cloned().flatten();
                if known != tracked.container.memory {
                    cgroups.containers.update(id, |container| container.memory = known);
                }
                failure = failure.and(place.map(drop));
            }
            failure
        });
        health::record(view, Source::OwnerMemory, read);
    }
}

fn has_several_numa_nodes(view: &NodeView) -> bool {
    view.topology.cpus.array_windows().any(|[one, next]| one.numa != next.numa)
}
