//! Brings the store up to date with the node's pods: frees, resizes, then admits.
//!
//! The allocation engine is loaded afresh for each request, so the store is the only state and a restart loses nothing.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use super::store::{Reservation, Store};
use crate::alloc::eligibility::{placement, qos_class};
use crate::alloc::{Decision, Grant, Holding, Node, NodeError, Reason, resize_order, with_cpus};
use crate::cpuset::CpuSet;
use crate::enforce::due::{has_run_once, is_exempt};
use crate::ids::{ContainerKey, ContainerName, PodUid};
use crate::judge::Exemptions;
use crate::kubelet::config::KubeletConfig;
use crate::model::FindingKind::{self, ResizeRefused, Unpinned};
use crate::model::ResizeStage;
use crate::pod::{ContainerRole, Phase, Pod, QosClass};
use crate::quantity::Quantity;
use crate::runtimes::is_pinned_by_runtime;
use crate::time::Timestamp;
use crate::view::{Lifecycle, NodeView, Notice};

pub(super) struct Allocation<'a> {
    view: &'a NodeView,
    config: &'a KubeletConfig,
    /// The engine with no pods.
    empty: &'a Node,
    /// The containers that have a cgroup with tasks in it.
    alive: BTreeSet<ContainerKey>,
    pub store: Store,
    pub notices: Vec<Notice>,
}

impl<'a> Allocation<'a> {
    pub(super) fn new(view: &'a NodeView, config: &'a KubeletConfig, empty: &'a Node, store: Store) -> Self {
        let alive = view.containers.values().filter(|container| container.lifecycle != Lifecycle::Exited);
        let alive = alive.filter_map(|container| container.key()).collect();
        Self { view, config, empty, alive, store, notices: Vec::new() }
    }

    /// `waiting` holds since when each resize has waited, and is kept up to date.
    pub(super) fn run(&mut self, exemptions: &Exemptions, waiting: &mut BTreeMap<PodUid, Timestamp>, now: Timestamp) {
        let mut pods: Vec<_> = self.view.pods.iter().map(|(uid, pod)| (uid, pod.as_ref())).collect();
        let is_foreign = |pod: &Pod| is_exempt(pod, exemptions) || is_pinned_by_runtime(self.view, Some(pod));
        self.store.left_alone = pods.iter().filter(|(_, pod)| is_foreign(pod)).map(|&(uid, _)| uid.clone()).collect();
        self.free();
        pods.retain(|(uid, pod)| {
            qos_class(pod) == QosClass::Guaranteed && !pod.is_ending() && !self.store.left_alone.contains(*uid)
        });

        let mut resizes: Vec<_> =
            pods.iter().filter_map(|&(uid, pod)| Some((uid, self.resize_of(uid, pod)?))).collect();
        *waiting = resizes.iter().map(|&(uid, _)| (uid.clone(), waiting.get(uid).copied().unwrap_or(now))).collect();
        resizes.sort_by_key(|(uid, (from, to))| (resize_order(from, to), waiting.get(*uid).copied()));
        for (uid, (from, to)) in resizes {
            self.resize(uid, from, &to);
        }

        pods.sort_by_key(|(_, pod)| (Reverse(pod.spec.priority.unwrap_or(0)), pod.metadata.creation_timestamp));
        for (uid, pod) in pods {
            self.admit(uid, pod);
        }
        self.store.shared = self.empty.shared() - &self.store.assigned();
    }

    /// A container keeps its CPUs for as long as it runs, even if its pod has left the API.
    fn free(&mut self) {
        let mut store = std::mem::take(&mut self.store);
        let stays = |key: &ContainerKey| match self.view.pods.get(&key.pod) {
            Some(pod) => !store.left_alone.contains(&key.pod) && !self.has_finished(pod, key),
            None => self.alive.contains(key),
        };
        store.exclusive.retain(|key, _| stays(key));
        store.fractional.retain(stays);
        self.store = store;
    }

    fn has_finished(&self, pod: &Pod, key: &ContainerKey) -> bool {
        let ran_once = has_run_once(pod, &key.container);
        (ran_once || matches!(pod.status.phase, Phase::Succeeded | Phase::Failed)) && !self.alive.contains(key)
    }

    /// What kubelet granted. Its file can be ahead of the API, and then of a gate that was set before the resize, so
    /// the file counts only once the pod's spec or status agrees. The status alone can be several resizes old.
    fn granted(&self, pod: &Pod, key: &ContainerKey) -> Option<Quantity> {
        let asked = pod.container(&key.container).and_then(|(_, spec)| spec.resources.requests.cpu());
        let reported = pod.report(&key.container).and_then(|report| report.allocated_resources.cpu());
        self.view.granted(key).filter(|&granted| [asked, reported].contains(&Some(granted)))
    }

    /// The pod with only the containers for which `size` gives a CPU request, and with those requests.
    fn cut(uid: &PodUid, pod: &Pod, size: impl Fn(&ContainerKey) -> Option<Quantity>) -> Pod {
        let size = |name: &ContainerName| size(&key(uid, name));
        let mut cut = pod.clone();
        cut.spec.init_containers.retain(|spec| size(&spec.name).is_some());
        cut.spec.containers.retain(|spec| size(&spec.name).is_some());
        if cut.spec.containers.is_empty() {
            cut.spec.containers = std::mem::take(&mut cut.spec.init_containers);
        }
        pod.containers().fold(cut, |cut, (_, spec)| {
            size(&spec.name).and_then(|cpus| with_cpus(&cut, &spec.name, cpus)).unwrap_or(cut)
        })
    }

    /// The request that the container's place answers, if it has a place.
    fn reserved_size(&self, pod: &Pod, key: &ContainerKey) -> Option<Quantity> {
        if self.store.fractional.contains(key) {
            // Any fraction stands for another.
            let granted = self.granted(pod, key).filter(|cpus| cpus.whole().is_none());
            return Some(granted.unwrap_or(Quantity::from_milli(1)));
        }
        self.store.exclusive.get(key).map(|reservation| Quantity::from_whole(reservation.cpus.len()))
    }

    fn is_resizing(&self, pod: &Pod, key: &ContainerKey) -> bool {
        self.reserved_size(pod, key)
            .zip(self.granted(pod, key))
            .is_some_and(|(reserved_size, granted)| reserved_size != granted)
    }

    /// The pod as it is placed and as it was granted, if the two differ.
    fn resize_of(&self, uid: &PodUid, pod: &Pod) -> Option<(Pod, Pod)> {
        pod.containers().any(|(_, spec)| self.is_resizing(pod, &key(uid, &spec.name))).then(|| {
            let granted = |key: &ContainerKey| {
                self.reserved_size(pod, key).map(|reserved_size| self.granted(pod, key).unwrap_or(reserved_size))
            };
            (Self::cut(uid, pod, |key| self.reserved_size(pod, key)), Self::cut(uid, pod, granted))
        })
    }

    fn resize(&mut self, uid: &PodUid, from: Pod, to: &Pod) {
        let grant = |(&name, reservation): (&&ContainerName, &&Reservation)| {
            (name.clone(), Grant { cpus: reservation.cpus.clone(), baseline: reservation.baseline.clone() })
        };
        let containers = self.store.by_pod().get(uid).into_iter().flatten().map(grant).collect();
        let holding = Holding { containers, ..Holding::default() };
        let others = &self.store.assigned() - &holding.cpus();
        let asked = self.ask(uid, &others, |node| {
            node.restore(uid, from, holding)?;
            node.resize(uid, to.clone())
        });
        let (Err((stage, why)), Some(pod)) = (asked, self.view.pods.get(uid)) else { return };
        for key in to.containers().map(|(_, spec)| key(uid, &spec.name)) {
            if let Some(granted) = self.granted(pod, &key).filter(|_| self.is_resizing(pod, &key)) {
                self.notice(
                    ResizeRefused,
                    Some(stage),
                    key,
                    &format!("kubelet granted {granted} CPUs, and it keeps those it has: {why}"),
                );
            }
        }
    }

    /// Places the pod's containers that have no place yet, all or none.
    fn admit(&mut self, uid: &PodUid, pod: &Pod) {
        let mut wanting = BTreeMap::new();
        for (_, spec) in pod.containers().filter(|(role, _)| *role != ContainerRole::Ephemeral) {
            let key = key(uid, &spec.name);
            if self.reserved_size(pod, &key).is_some() || self.has_finished(pod, &key) {
                continue;
            }
            match placement(pod, &spec.name, self.view.granted(&key), self.config).count() {
                0 if pod.has_pod_budget() => {}
                0 => drop(self.store.fractional.insert(key)),
                count => drop(wanting.insert(key, Quantity::from_whole(count))),
            }
        }
        if wanting.is_empty() {
            return;
        }
        let newcomers = Self::cut(uid, pod, |key| wanting.get(key).copied());
        if let Err((_, why)) = self.ask(uid, &self.store.assigned(), |node| node.admit(uid, newcomers)) {
            wanting.retain(|key, _| self.alive.contains(key));
            for key in wanting.into_keys() {
                self.notice(
                    Unpinned,
                    None,
                    key,
                    &format!("it could not be placed, and runs on the shared pool: {why}"),
                );
            }
        }
    }

    /// Puts a request to an engine on which `taken` is in use, and stores what the pod then holds.
    fn ask(
        &mut self,
        uid: &PodUid,
        taken: &CpuSet,
        request: impl FnOnce(&mut Node) -> Result<Decision, NodeError>,
    ) -> Result<(), (ResizeStage, String)> {
        let mut node = self.empty.clone();
        let others = [(ContainerName::default(), Grant::new(taken & &self.view.topology.online()))].into();
        let decision = node
            .restore(&PodUid::default(), Pod::default(), Holding { containers: others, ..Holding::default() })
            .and_then(|()| request(&mut node))
            .map_err(|error| (ResizeStage::Infeasible, error.to_string()))?;
        if let Some(refusal) = decision.refusal {
            let (stage, retry) = match refusal.reason {
                Reason::ResizeGates => (ResizeStage::Gated, ""),
                Reason::NotEnoughCpus | Reason::TopologyAffinity => {
                    (ResizeStage::Deferred, "; it is tried again whenever CPUs come free")
                }
                _ => (ResizeStage::Infeasible, ""),
            };
            return Err((stage, format!("{refusal} ({}){retry}", refusal.reason)));
        }
        if node.shared().is_empty() {
            let why = format!("no CPU would be left for the shared pool ({})", Reason::NotEnoughCpus);
            return Err((ResizeStage::Deferred, why));
        }
        for (name, grant) in node.holding(uid).into_iter().flat_map(|holding| holding.containers.clone()) {
            self.store.exclusive.insert(key(uid, &name), Reservation { cpus: grant.cpus, baseline: grant.baseline });
        }
        Ok(())
    }

    fn notice(&mut self, kind: FindingKind, stage: Option<ResizeStage>, key: ContainerKey, message: &str) {
        let cpus = self.store.exclusive.get(&key).map(|reservation| reservation.cpus.clone()).unwrap_or_default();
        self.notices.push(Notice { kind, container: Some(key), cpus, message: message.into(), cause: None, stage });
    }
}

fn key(pod: &PodUid, container: &ContainerName) -> ContainerKey {
    ContainerKey { pod: pod.clone(), container: container.clone() }
}
