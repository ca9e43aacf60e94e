//! Finds the owners that started before they had their CPUs: `started_unplaced`.

use std::collections::{BTreeMap, BTreeSet};

use super::store::Store;
use crate::ids::{ContainerId, ContainerKey};
use crate::model::FindingKind;
use crate::text::Text;
use crate::view::{Container, Lifecycle, NodeView, Notice};

#[derive(Debug, Default)]
pub(super) struct UnplacedStarts {
    /// The containers that started on all CPUs or on the shared pool. Only the owners among them are reported.
    containers: BTreeSet<ContainerId>,
    /// Whether those that started while the agent was away have been looked for.
    has_looked_back: bool,
}

impl UnplacedStarts {
    /// Restores the list of containers that started without their CPUs. With no store, running containers predate
    /// `manage`, which had promised them nothing.
    pub(super) fn resume(store: Option<&Store>) -> Self {
        let containers = store.map(|store| store.started_unplaced.clone()).unwrap_or_default();
        Self { containers, has_looked_back: store.is_none() }
    }

    /// Notes containers that started without their CPUs.
    pub(super) fn add(&mut self, containers: impl IntoIterator<Item = ContainerId>) {
        self.containers.extend(containers);
    }

    /// Notes the containers that started without their CPUs while the agent was away, or that run on the shared pool
    /// for lack of room. Call it before any cpuset write, which removes the evidence.
    pub(super) fn observe(&mut self, view: &NodeView, store: &Store, unplaced: &BTreeMap<ContainerKey, Option<Text>>) {
        self.containers.retain(|id| view.containers.contains_key(id));
        let looks_back = !std::mem::replace(&mut self.has_looked_back, true);
        if !looks_back && unplaced.is_empty() {
            return;
        }
        let online = view.topology.online();
        let is_unplaced = |container: &Container| {
            let cpus = &container.configured;
            let was_never_placed = cpus.is_empty() || online.is_subset(cpus) || store.is_pool(cpus);
            let is_new_to_store = container.key().is_none_or(|key| store.cpus_of(&key).is_none());
            // An owner whose cpuset drifted while the agent was away did start on its CPUs.
            (looks_back && was_never_placed && (is_new_to_store || cpus.is_empty()) && store.manages(&container.pod))
                || container.key().is_some_and(|key| unplaced.contains_key(&key))
        };
        let running = view.containers.iter().filter(|(_, container)| container.lifecycle == Lifecycle::Running);
        self.containers.extend(running.filter(|(_, container)| is_unplaced(container)).map(|(id, _)| id.clone()));
    }

    /// The running containers that started without the CPUs which `store` now gives them, each with its notice.
    pub(super) fn owners<'a>(
        &'a self,
        view: &'a NodeView,
        store: &'a Store,
    ) -> impl Iterator<Item = (&'a ContainerId, Notice)> {
        self.containers.iter().filter_map(|id| {
            let key = view.containers.get(id).filter(|container| container.lifecycle != Lifecycle::Exited)?.key()?;
            let cpus = store.cpus_of(&key)?.clone();
            let message = format!("it started on other CPUs, before it was given {cpus}").into();
            let kind = FindingKind::StartedUnplaced;
            Some((id, Notice { kind, container: Some(key), cpus, message, cause: None, stage: None }))
        })
    }
}
