//! Brings the store up to date with the node's pods: frees, resizes, then admits.
//!
//! The allocation engine is loaded afresh for each request, so the store is the only state and a restart loses nothing.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use super::ManageSettings;
use super::left_alone::LeftAlone;
use super::runtime::OnNoRoom;
use super::sizes::{Resize, Sizes, key};
use super::store::{AnnouncedShrink, Store};
use super::{earmarks, memory};

use crate::alloc::eligibility::{Placement, placement, pod_set_size, qos_class};
use crate::alloc::{Decision, Grant, Holding, Node, NodeError, Reason, resize_order};
use crate::cpuset::CpuSet;
use crate::enforce::due::{is_completed_init, is_exempt};
use crate::ids::{ContainerKey, ContainerName, PodUid};
use crate::kubelet::config::{KubeletConfig, TopologyPolicy};
use crate::model::FindingKind::{self, LooksPinned, NoRoom, ResizeRefused, Unpinned};
use crate::model::{ResizeStage, Source, SourceState};
use crate::pod::{ContainerRole, Phase, Pod, QosClass};
use crate::quantity::Quantity;
use crate::runtimes::{is_pinned_by_runtime, why_cpus_are_fixed};
use crate::text::Text;
use crate::time::{Timestamp, after};
use crate::view::{Identity, Lifecycle, NodeView, Notice};

const FROM_OLDER_VERSION: &str =
    "it has no exclusive CPUs, because it started under a pinwarden that ignored `spec.resources`; recreate the pod";

/// One allocation pass over the node's pods, which updates a copy of the store.
pub(super) struct Allocation<'a> {
    view: &'a NodeView,
    config: &'a KubeletConfig,
    /// The allocation engine with no pods loaded.
    empty: &'a Node,
    settings: &'a ManageSettings,
    now: Timestamp,
    /// The containers that have a cgroup with tasks in it.
    alive: BTreeSet<ContainerKey>,
    /// The CPU request with which kubelet last had the runtime create or update each container.
    runtime_requests: &'a BTreeMap<ContainerKey, Quantity>,
    /// The containers whose growth waits for kubelet to apply it.
    pub unapplied: BTreeSet<ContainerKey>,
    pub store: Store,
    pub notices: Vec<Notice>,
    /// Containers that qualify for CPUs and have none, with the reason. `None` until kubelet has chosen their devices.
    pub unplaced: BTreeMap<ContainerKey, Option<Text>>,
}

/// A refused request: the resize stage, which says whether it will be retried, and the reason.
type Refused = (ResizeStage, String);

impl<'a> Allocation<'a> {
    /// Starts one pass of `manage`'s allocation, on a copy of the store.
    pub(super) fn new(
        view: &'a NodeView,
        config: &'a KubeletConfig,
        empty: &'a Node,
        store: Store,
        settings: &'a ManageSettings,
        runtime_requests: &'a BTreeMap<ContainerKey, Quantity>,
        now: Timestamp,
    ) -> Self {
        let alive = view.containers.values().filter(|container| container.lifecycle != Lifecycle::Exited);
        let alive = alive.filter_map(|container| container.key()).collect();
        let (unapplied, notices, unplaced) = Default::default();
        Self { view, config, empty, settings, now, alive, runtime_requests, unapplied, store, notices, unplaced }
    }

    /// Runs the allocation pass: frees ended containers' CPUs, applies resizes, then admits new containers. Updates
    /// `waiting`, the time at which each pending resize was first seen.
    pub(super) fn run(&mut self, waiting: &mut BTreeMap<PodUid, Timestamp>) {
        let exemptions = &self.settings.exemptions;
        let mut pods: Vec<_> = self.view.pods.iter().map(|(uid, pod)| (uid, pod.as_ref())).collect();
        let is_unmanaged = |pod: &Pod| is_exempt(pod, exemptions) || is_pinned_by_runtime(self.view, Some(pod));
        self.store.left_alone = pods.iter().filter(|(_, pod)| is_unmanaged(pod)).map(|&(uid, _)| uid.clone()).collect();
        earmarks::update(&mut self.store, self.view, self.now);
        self.free();
        let left_alone = LeftAlone { view: self.view, exemptions };
        self.store.former_pools = left_alone.former_pools(&self.store);
        self.store.withheld = left_alone.withheld(&self.store);
        pods.retain(|(uid, pod)| {
            qos_class(pod) == QosClass::Guaranteed && !pod.is_ending() && !self.store.left_alone.contains(*uid)
        });
        let older = self.store.older_pods.take();
        let is_older = |uid: &PodUid, pod: &Pod| {
            older
                .as_ref()
                .map_or_else(|| pod.has_pod_budget() && self.has_live_container(uid), |older| older.contains(uid))
        };
        self.store.older_pods =
            Some(pods.iter().filter(|(uid, pod)| is_older(uid, pod)).map(|&(uid, _)| uid.clone()).collect());

        let sizes = Sizes { view: self.view, store: &self.store };
        let mut resizes: Vec<_> =
            pods.iter().filter_map(|&(uid, pod)| Some((uid, sizes.resize_of(uid, pod)?))).collect();
        *waiting =
            resizes.iter().map(|&(uid, _)| (uid.clone(), waiting.get(uid).copied().unwrap_or(self.now))).collect();
        resizes.sort_by_key(|(uid, resize)| (resize_order(&resize.from, &resize.to), waiting.get(*uid).copied()));
        let mut announced = std::mem::take(&mut self.store.shrinks);
        for (uid, resize) in resizes {
            self.resize(uid, resize, announced.remove(uid));
        }
        memory::follow_limits(&mut self.store, self.view);

        pods.sort_by_key(|(_, pod)| (Reverse(pod.spec.priority.unwrap_or(0)), pod.metadata.creation_timestamp));
        for (uid, pod) in pods {
            self.admit(uid, pod);
        }
        self.store.shared = self.empty.shared() - &self.store.assigned();
        self.store.slices = left_alone.slices(&self.store, self.empty.reserved());
    }

    /// Whether any container of the pod has tasks.
    fn has_live_container(&self, pod: &PodUid) -> bool {
        self.alive.range(key(pod, &ContainerName::default())..).next().is_some_and(|key| key.pod == *pod)
    }

    /// Frees the CPUs and memory bindings of containers that have ended or are no longer managed.
    ///
    /// A container keeps its CPUs while it runs, even if its pod has left the API. A pod set is freed as a whole.
    fn free(&mut self) {
        let mut store = std::mem::take(&mut self.store);
        store.pod_sets.retain(|uid, _| {
            let is_active = self.view.pods.get(uid).is_some_and(|pod| !has_ended(pod));
            !store.left_alone.contains(uid) && (is_active || self.has_live_container(uid))
        });
        let stays = |key: &ContainerKey| match self.view.pods.get(&key.pod) {
            _ if store.pod_sets.contains_key(&key.pod) => true,
            Some(pod) => !store.left_alone.contains(&key.pod) && !self.has_finished(pod, key),
            None => self.alive.contains(key),
        };
        store.exclusive.retain(|key, _| stays(key));
        store.fractional.retain(stays);
        store.memory.retain(|key, _| stays(key));
        self.store = store;
    }

    /// Whether the container has no tasks and will not be restarted.
    fn has_finished(&self, pod: &Pod, key: &ContainerKey) -> bool {
        (is_completed_init(pod, &key.container) || has_ended(pod)) && !self.alive.contains(key)
    }

    /// Applies a pod's resize to the store, announces it if it is a shrink with notice, or reports its refusal.
    fn resize(&mut self, uid: &PodUid, Resize { from, to, granted }: Resize, announced: Option<AnnouncedShrink>) {
        let before = self.store.holding(uid);
        let notice = to.shrink_notice().unwrap_or_default().min(self.settings.max_shrink_notice);
        let asked = self.try_allocate(uid, &(&self.store.assigned() - &before.cpus()), |node| {
            if !notice.is_zero() {
                // Ignore noise, so that the CPUs of an announced shrink are chosen again.
                node.prefer_quiet(&BTreeMap::new());
            }
            node.restore(uid, from, before.clone())?;
            node.resize(uid, to.clone())
        });
        let fixed = why_cpus_are_fixed(self.view, uid).map(|why| Err((ResizeStage::Infeasible, why)));
        let holding = match fixed.unwrap_or(asked) {
            Ok(holding) => holding,
            Err((stage, why)) => {
                for (key, granted) in granted {
                    if self.follow_grant_between_runs(&to, &key, granted) {
                        continue;
                    }
                    let message = format!("kubelet granted {granted} CPUs, and it keeps those it has: {why}");
                    self.add_notice(ResizeRefused, Some(stage), key, &message);
                }
                return;
            }
        };
        if !granted.is_empty() && granted.iter().all(|(key, &cpus)| self.is_unapplied_growth(key, cpus)) {
            return self.unapplied.extend(granted.into_keys());
        }
        let loses = |name: &ContainerName, cpus: &CpuSet| {
            let key = key(uid, name);
            self.alive.contains(&key) && self.store.cpus_of(&key).is_some_and(|now| !now.is_subset(cpus))
        };
        let shrunk = holding.entries().filter(|(name, cpus)| loses(name, cpus));
        let cpus: BTreeMap<_, _> = shrunk.map(|(name, cpus)| (name.clone(), cpus.clone())).collect();
        // Use the earlier deadline, so that neither a clock step nor a longer annotation delays the shrink.
        let latest = after(self.now, notice);
        let at =
            announced.filter(|announced| announced.cpus == cpus).map_or(latest, |announced| announced.at.min(latest));
        if cpus.is_empty() || at <= self.now {
            self.store.set_holding(uid, holding);
        } else {
            self.store.shrinks.insert(uid.clone(), AnnouncedShrink { at, cpus });
        }
    }

    /// Whether `granted` is a growth that kubelet has not begun to apply.
    ///
    /// A container with no tasks waits too, since the runtime may be creating it at the old size. A pod set is charged
    /// by the pod's own request, for which kubelet asks no runtime.
    fn is_unapplied_growth(&self, key: &ContainerKey, granted: Quantity) -> bool {
        let held = self.store.exclusive.get(key).map_or(0, |own| own.cpus.len());
        !self.store.pod_sets.contains_key(&key.pod)
            && self.view.is_growth_unapplied(key, held, granted)
            && self.runtime_requests.get(key) != Some(&granted)
    }

    /// Carries out a refused resize for a container that is between two runs. Returns whether it did.
    ///
    /// Kubelet starts it at the granted size, which the cluster then charges, and it has no threads on any CPU. A
    /// growth can go on waiting, since it is charged more than it has.
    fn follow_grant_between_runs(&mut self, pod: &Pod, key: &ContainerKey, granted: Quantity) -> bool {
        if !self.is_between_runs(key) || self.store.pod_sets.contains_key(&key.pod) {
            return false;
        }
        let Some(held) = self.store.exclusive.get(key).map(|own| own.cpus.clone()) else {
            if self.is_unapplied_growth(key, granted) {
                return self.unapplied.insert(key.clone());
            }
            return self.store.fractional.remove(key);
        };
        if granted > Quantity::from_whole(held.len()) {
            return false;
        }
        self.store.exclusive.remove(key);
        // Within its own CPUs, so that no waiting pod takes them first. Failing that, it is admitted as any other.
        let wanting = [(key.clone(), granted)].into();
        let smaller = Sizes { view: self.view, store: &self.store }.pod_to_admit(&key.pod, pod, &wanting, false);
        let others = &(self.empty.shared() - self.empty.reserved()) - &held;
        if let Ok(holding) = self.try_allocate(&key.pod, &others, |node| node.admit(&key.pod, smaller)) {
            self.store.set_holding(&key.pod, holding);
        }
        true
    }

    /// Whether the container is known to have no tasks, as between an exit and a restart. False if it may be running in
    /// a cgroup that has no name yet.
    fn is_between_runs(&self, key: &ContainerKey) -> bool {
        let report = self.view.pods.get(&key.pod).and_then(|pod| pod.report(&key.container));
        let has_exited = || self.view.containers.values().any(|container| container.key().as_ref() == Some(key));
        let has_unnamed = || {
            let mut own = self.view.containers.values().filter(|container| container.pod == key.pod);
            own.any(|container| container.identity == Identity::Unnamed && container.lifecycle != Lifecycle::Exited)
        };
        !self.alive.contains(key)
            && (has_exited() || report.is_none_or(|report| report.state.running.is_none()) || !has_unnamed())
    }

    /// Assigns CPUs to the pod's unplaced containers, all or none.
    fn admit(&mut self, uid: &PodUid, pod: &Pod) {
        let wanting = self.unplaced_requests(uid, pod);
        if wanting.is_empty() {
            return;
        }
        if self.store.older_pods.as_ref().is_some_and(|older| older.contains(uid)) {
            return self.add_notices_if_alive(LooksPinned, wanting.into_keys(), FROM_OLDER_VERSION);
        }
        let aligns_devices = self.config.topology_policy != TopologyPolicy::None && pod.asks_for_devices();
        if aligns_devices && !self.is_admitted(uid) {
            return self.unplaced.extend(wanting.into_keys().map(|key| (key, None)));
        }
        let sizes = Sizes { view: self.view, store: &self.store };
        let newcomers = sizes.pod_to_admit(uid, pod, &wanting, pod_set_size(pod, self.config).is_some());
        let asked = match self.view.sources.get(&Source::Devices).filter(|_| aligns_devices) {
            Some(SourceState::Down(why)) => Err(format!("where its devices are is not known: {}", why.raw())),
            _ => self
                .try_allocate(uid, &self.unavailable_cpus(pod, &wanting), |node| node.admit(uid, newcomers))
                .map_err(|(_, why)| why),
        };
        match asked {
            Ok(holding) => {
                self.store.set_holding(uid, holding);
                // Binding the memory of a running container would stall it.
                let binds = self.settings.binds_memory || pod.asks_to_bind_memory();
                for key in wanting.into_keys().filter(|key| binds && !self.alive.contains(key)) {
                    memory::bind(&mut self.store, self.view, self.config, key);
                }
            }
            Err(why) => {
                self.unplaced.extend(wanting.keys().map(|key| (key.clone(), Some(why.as_str().into()))));
                if self.settings.on_no_room == OnNoRoom::Reject && !pod.is_static() {
                    for key in wanting.keys() {
                        if !self.alive.contains(key) {
                            self.add_notice(NoRoom, None, key.clone(), &format!("it cannot start: {why}"));
                        }
                    }
                }
                let message = format!("it could not be placed, and runs on the shared pool: {why}");
                self.add_notices_if_alive(Unpinned, wanting.into_keys(), &message);
            }
        }
    }

    /// The pod's unplaced containers, each with the exclusive CPUs that it requests (zero in a pod set's pool).
    ///
    /// Also records in the store the containers whose request is fractional.
    fn unplaced_requests(&mut self, uid: &PodUid, pod: &Pod) -> BTreeMap<ContainerKey, Quantity> {
        let mut wanting = BTreeMap::new();
        for (_, spec) in pod.containers().filter(|(role, _)| *role != ContainerRole::Ephemeral) {
            let key = key(uid, &spec.name);
            if self.store.cpus_of(&key).is_some()
                || self.store.fractional.contains(&key)
                || self.has_finished(pod, &key)
            {
                continue;
            }
            match placement(pod, &spec.name, self.view.granted(&key), self.config) {
                Placement::Shared if pod.has_pod_budget() => {}
                Placement::Shared => drop(self.store.fractional.insert(key)),
                placed => drop(wanting.insert(key, Quantity::from_whole(placed.count()))),
            }
        }
        wanting
    }

    /// The CPUs that the `wanting` containers cannot be given.
    ///
    /// An init container that runs again, as after a reboot, may use the CPUs of its pod's app containers, which wait
    /// for it.
    fn unavailable_cpus(&self, pod: &Pod, wanting: &BTreeMap<ContainerKey, Quantity>) -> CpuSet {
        let has_role = |key: &ContainerKey, role| pod.container(&key.container).is_some_and(|(own, _)| own == role);
        let only_init = wanting.keys().all(|key| has_role(key, ContainerRole::Init));
        let uid = pod.kubelet_uid();
        let waits = |key: &ContainerKey| {
            only_init && key.pod == uid && has_role(key, ContainerRole::App) && !self.alive.contains(key)
        };
        let idle: CpuSet =
            self.store.exclusive.iter().filter(|(key, _)| waits(key)).map(|(_, own)| &own.cpus).collect();
        &self.store.assigned() - &idle
    }

    /// Whether kubelet has recorded the pod or created its sandbox, by which time it has chosen the pod's devices.
    fn is_admitted(&self, uid: &PodUid) -> bool {
        self.view.allocated.contains_key(uid) || self.view.containers.values().any(|container| container.pod == *uid)
    }

    /// Runs `request` on a fresh allocation engine with `taken` in use, and returns the CPUs the pod would then have.
    fn try_allocate(
        &self,
        uid: &PodUid,
        taken: &CpuSet,
        request: impl FnOnce(&mut Node) -> Result<Decision, NodeError>,
    ) -> Result<Holding, Refused> {
        let mut node = self.empty.clone();
        node.follow_devices(uid, &self.view.devices);
        let kept = &self.store.withheld | &(&earmarks::of_others(&self.store, uid) - &self.store.assigned());
        let taken = taken | &(&(&kept & node.shared()) - node.reserved());
        let others = [(ContainerName::default(), Grant::new(&taken & &self.view.topology.online()))].into();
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
        Ok(node.holding(uid).cloned().unwrap_or_default())
    }

    /// Adds a notice for each container in `keys` that has tasks.
    fn add_notices_if_alive(&mut self, kind: FindingKind, keys: impl Iterator<Item = ContainerKey>, message: &str) {
        for key in keys {
            if self.alive.contains(&key) {
                self.add_notice(kind, None, key, message);
            }
        }
    }

    /// Reports a finding about a container from this allocation pass.
    fn add_notice(&mut self, kind: FindingKind, stage: Option<ResizeStage>, key: ContainerKey, message: &str) {
        let cpus = self.store.cpus_of(&key).cloned().unwrap_or_default();
        self.notices.push(Notice { kind, container: Some(key), cpus, message: message.into(), cause: None, stage });
    }
}

/// Whether the pod has succeeded or failed.
fn has_ended(pod: &Pod) -> bool {
    matches!(pod.status.phase, Phase::Succeeded | Phase::Failed)
}
