//! `manage`: pinwarden as the allocator.
//!
//! A decision takes effect only once it is stored, and cpusets are only ever written from the store. So whenever the
//! agent is stopped, the next one finds the same assignments and finishes the writing.

mod allocation;
pub(super) mod annotations;
mod condition;
mod earmarks;
mod left_alone;
mod memory;
pub(super) mod placements;
pub(super) mod runtime;
mod sizes;
pub(super) mod stopping;
pub(super) mod store;
mod unplaced_starts;
mod writes;

use std::collections::{BTreeMap, BTreeSet};

use self::allocation::Allocation;
use self::annotations::Annotations;
use self::placements::{ContainerPlacement, CpuPlacement, Placements};
use self::runtime::OnNoRoom;
use self::sizes::Sizes;
use self::unplaced_starts::UnplacedStarts;
use self::writes::{CpusetWrites, Desired};
use super::due::is_exempt;
use super::pause::require_up;
use super::{Order, OrderOutcome, Pause, Store};
use crate::alloc::Node;
use crate::alloc::eligibility::qos_class;
use crate::cpuset::CpuSet;
use crate::ids::{CgroupPath, ContainerId, ContainerKey, PodUid};
use crate::judge::Exemptions;
use crate::kubelet::config::{CpuPolicy, KubeletConfig};
use crate::model::{Assignments, FindingKind, ResizeStage, Source};
use crate::pod::{Condition, QosClass};
use crate::quantity::Quantity;
use crate::rate_limit::Backoff;
use crate::runtimes::is_pinned_by_runtime;
use crate::text::Text;
use crate::time::{Duration, Timestamp, between};
use crate::view::{Container, Lifecycle, NodeView, Notice};

/// How long the `store_rebuilt` notice is reported.
const REBUILT_NOTICE_DURATION: Duration = Duration::from_hours(1);

/// The state of the store file: as found at startup, or as last saved.
#[derive(Clone, Debug)]
#[expect(clippy::large_enum_variant, reason = "there is one at a time")]
pub enum Stored {
    Sound(Store),
    Absent,
    /// Unreadable. The text says what is wrong and where the damaged file is kept.
    Damaged(Text),
}

/// Work for the writer. Its result must be reported before the next call of [`Manage::decide`].
#[derive(Clone, Debug, PartialEq)]
#[expect(clippy::large_enum_variant, reason = "there is one at a time")]
pub enum Job {
    Save(Store),
    Write(Vec<Order>),
}

/// What the operator sets for `manage`, besides the allocator's configuration.
#[derive(Clone, Debug, Default)]
pub struct ManageSettings {
    pub exemptions: Exemptions,
    pub max_shrink_notice: Duration,
    /// Whether every owner's memory is bound to the NUMA nodes of its CPUs, and not only that of pods which ask.
    pub binds_memory: bool,
    pub on_no_room: OnNoRoom,
}

/// The state machine of `manage` mode.
#[derive(Debug)]
pub struct Manage {
    settings: ManageSettings,
    stored: Stored,
    /// The stored assignments, in the form that the judge reads.
    assignments: Option<Assignments>,
    writes: CpusetWrites,
    /// When each pending resize was first seen.
    waiting: BTreeMap<PodUid, Timestamp>,
    /// Delays retries of a failed save.
    save_backoff: Backoff,
    save_error: Option<Text>,
    rebuilt: Option<(Timestamp, Notice)>,
    notices: Vec<Notice>,
    pause: Option<Pause>,
    unplaced_starts: UnplacedStarts,
    started_unplaced: Vec<Notice>,
    unplaced: BTreeMap<ContainerKey, Option<Text>>,
    /// The pods with a decision that is not stored yet.
    unsaved: BTreeSet<PodUid>,
    /// The CPU request with which kubelet last had the runtime create or update each container.
    runtime_requests: BTreeMap<ContainerKey, Quantity>,
    /// The containers whose growth waits for kubelet to apply it.
    unapplied: BTreeSet<ContainerKey>,
}

impl Manage {
    /// Starts `manage` from what its store file held.
    pub fn new(stored: Stored, settings: ManageSettings, now: Timestamp) -> Self {
        let store = if let Stored::Sound(store) = &stored { Some(store) } else { None };
        Self {
            settings,
            assignments: store.map(|store| store.assignments(now)),
            unplaced_starts: UnplacedStarts::resume(store),
            started_unplaced: Vec::new(),
            stored,
            writes: CpusetWrites::default(),
            waiting: BTreeMap::default(),
            save_backoff: Backoff::default(),
            save_error: None,
            rebuilt: None,
            notices: Vec::default(),
            pause: None,
            unplaced: BTreeMap::default(),
            unsaved: BTreeSet::default(),
            runtime_requests: BTreeMap::default(),
            unapplied: BTreeSet::default(),
        }
    }

    /// The stored assignments. `None` until there is a store.
    pub fn assignments(&self) -> Option<&Assignments> {
        self.assignments.as_ref()
    }

    /// The findings that `manage` itself reports, such as a refused resize.
    pub fn notices(&self) -> impl Iterator<Item = &Notice> {
        self.notices.iter().chain(&self.started_unplaced).chain(self.rebuilt.iter().map(|(_, notice)| notice))
    }

    /// Notes containers that the runtime started before they had their CPUs.
    pub fn note_unplaced_starts(&mut self, containers: impl IntoIterator<Item = ContainerId>) {
        self.unplaced_starts.add(containers);
    }

    /// Takes the CPU requests that kubelet has lately asked the runtime to apply, which let growths go ahead.
    pub fn set_runtime_requests(&mut self, requests: impl IntoIterator<Item = (ContainerKey, Quantity)>) {
        self.runtime_requests = requests.into_iter().collect();
    }

    /// Whether a growth waits for such a request.
    pub fn awaits_runtime(&self) -> bool {
        !self.unapplied.is_empty()
    }

    /// Why no new assignments are being made.
    pub fn pause(&self) -> Option<&Pause> {
        self.pause.as_ref()
    }

    /// The pod annotations that need updating, with their desired values.
    pub fn annotations(&self, view: &NodeView) -> BTreeMap<PodUid, Annotations> {
        match &self.stored {
            Stored::Sound(store) if self.pause.is_none() => annotations::outdated(store, view),
            _ => BTreeMap::new(),
        }
    }

    /// The pod conditions that need updating. `None` removes one.
    pub fn conditions(&self, view: &NodeView) -> BTreeMap<PodUid, Option<Condition>> {
        match &self.stored {
            Stored::Sound(store) if self.pause.is_none() => {
                condition::outdated(store, view, &self.unplaced, &self.notices)
            }
            _ => BTreeMap::new(),
        }
    }

    /// Where each container belongs, as of the last [`Self::decide`], whose `view` must be passed.
    ///
    /// `None` if there is no store, or if kubelet or another allocator may be assigning CPUs itself.
    pub fn placements(&self, view: &NodeView) -> Option<Placements> {
        let has_rival = matches!(check_may_write(view), Err(Pause::Policy(_) | Pause::Source(Source::Allocators)));
        let (Stored::Sound(store), false) = (&self.stored, has_rival) else { return None };
        let unstorable = self.save_error.as_ref().map(|error| format!("nothing can be stored: {}", error.raw()));
        let mut placements = Placements {
            stalled: self.pause.as_ref().map(ToString::to_string).or(unstorable).map(Text::from),
            in_place: self.writes.in_place.clone(),
            slices: self.writes.slices.clone(),
            crowded: self.writes.crowded.clone(),
            ..Placements::stored(store, self.settings.exemptions.clone())
        };
        let mut keys: BTreeSet<_> = self.assignments.iter().flat_map(Assignments::iter).map(|(key, _)| key).collect();
        for (uid, pod) in &view.pods {
            let is_managed = !is_exempt(pod, &self.settings.exemptions) && !is_pinned_by_runtime(view, Some(pod));
            placements.managed.insert(uid.clone(), is_managed);
            if is_managed && self.pause.is_none() && qos_class(pod) == QosClass::Guaranteed {
                keys.extend(pod.containers().map(|(_, spec)| sizes::key(uid, &spec.name)));
            }
        }
        placements.containers =
            keys.into_iter().filter_map(|key| Some((key.clone(), self.placement(store, view, &key)?))).collect();
        let running = view.containers.iter().filter(|(_, container)| container.lifecycle == Lifecycle::Running);
        for (id, container) in running.filter(|(id, _)| !self.writes.in_place.contains(*id)) {
            placements.out_of_place.insert(id.clone(), container.effective.clone());
            if let Some((key, cpus)) = container.key().and_then(|key| Some((key.clone(), store.cpus_of(&key)?))) {
                placements.vacating |= &(&container.effective & &(&store.previous_cpus(&key) - cpus));
            }
        }
        Some(placements)
    }

    /// One container's placement. `None` while it is undecided or not stored yet.
    fn placement(&self, store: &Store, view: &NodeView, key: &ContainerKey) -> Option<ContainerPlacement> {
        let is_saved = !self.unsaved.contains(&key.pod);
        let place = match (store.cpus_of(key), self.unplaced.get(key)) {
            (Some(cpus), _) if store.exclusive.contains_key(key) => CpuPlacement::Exclusive(cpus.clone()),
            (Some(cpus), _) => CpuPlacement::PodPool(cpus.clone()),
            (None, Some(why)) => CpuPlacement::NoRoom(why.clone()?),
            (None, None) => is_saved.then_some(CpuPlacement::Shared)?,
        };
        let shrink = store.shrinks.get(&key.pod);
        let is_changing = !is_saved || self.unapplied.contains(key);
        Some(ContainerPlacement {
            place,
            coming: shrink.and_then(|shrink| Some((shrink.cpus.get(&key.container)?.clone(), shrink.at))),
            memory: store.memory.get(key).cloned(),
            granted: view
                .pods
                .get(&key.pod)
                .filter(|_| !is_changing)
                .and_then(|pod| Sizes { view, store }.granted(pod, key)),
            is_changing,
        })
    }

    /// The cgroups of the owners that a CFS quota, their own or their pod's, could throttle.
    pub fn limited_owners<'a>(&self, view: &'a NodeView) -> impl Iterator<Item = &'a CgroupPath> {
        let store =
            if let (Stored::Sound(store), Ok(())) = (&self.stored, check_may_write(view)) { Some(store) } else { None };
        let is_owner = move |container: &Container| {
            store.zip(container.key()).is_some_and(|(store, key)| store.exclusive.contains_key(&key))
        };
        let limited = view
            .containers
            .values()
            .filter(|container| container.quota.is_some() && container.lifecycle != Lifecycle::Exited);
        limited.filter(move |container| is_owner(container)).map(|container| &container.cgroup)
    }

    /// The next job: cpuset writes, or else saving a changed store. `view.kubelet` must have the operator's overrides.
    pub fn decide(&mut self, view: &NodeView, now: Timestamp) -> Option<Job> {
        self.rebuilt.take_if(|(at, _)| between(*at, now) > REBUILT_NOTICE_DURATION);
        self.pause = check_may_write(view).err();
        if self.pause.is_some() {
            self.notices.clear();
            return None;
        }
        if let Stored::Sound(store) = &self.stored {
            self.unplaced_starts.observe(view, store, &self.unplaced);
            self.started_unplaced = self.unplaced_starts.owners(view, store).map(|(_, notice)| notice).collect();
        }
        // Without the API server nothing new is decided, while what is stored is still enforced.
        let plan = self.plan(view, now).inspect_err(|pause| self.pause = Some(pause.clone())).ok();
        let change = plan.filter(|plan| !matches!(&self.stored, Stored::Sound(store) if store == plan));
        self.unsaved.clear();
        if let Some(change) = &change {
            let stored = if let Stored::Sound(store) = &self.stored { store } else { &Store::default() };
            let differs = |uid: &&PodUid| {
                (stored.holding(uid), stored.shrinks.get(*uid)) != (change.holding(uid), change.shrinks.get(*uid))
            };
            self.unsaved = change.pods().into_iter().filter(differs).cloned().collect();
            self.report_unsaved(view, change);
        }
        // Finish the stored change first, so that no container ever has to gain and lose CPUs in one write.
        let orders = match (&self.stored, &self.assignments) {
            (Stored::Sound(store), Some(assignments)) => {
                self.writes.orders(&Desired { view, store, assignments, exemptions: &self.settings.exemptions }, now)
            }
            _ => Vec::new(),
        };
        if !orders.is_empty() {
            return Some(Job::Write(orders));
        }
        let change = change.filter(|_| self.save_backoff.is_over(now))?;
        Some(Job::Save(if let Stored::Sound(store) = &self.stored { change.replacing(store) } else { change }))
    }

    /// The first time after `now` at which [`Self::decide`] may have a job with no change of the view: a retry, or an
    /// announced shrink.
    pub fn next_deadline(&self, now: Timestamp) -> Option<Timestamp> {
        let store = if let Stored::Sound(store) = &self.stored { Some(store) } else { None };
        let shrinks = store.into_iter().flat_map(|store| store.shrinks.values()).map(|shrink| shrink.at);
        shrinks.chain(self.writes.retry_times()).chain([self.save_backoff.until()]).filter(|&at| at > now).min()
    }

    /// Records the result of a [`Job::Save`]. A failed save is retried with back-off.
    pub fn saved(&mut self, store: Store, result: Result<(), Text>, now: Timestamp) {
        self.save_error = result.err();
        if self.save_error.is_some() {
            self.save_backoff.attempt(now);
        } else {
            self.assignments = Some(store.assignments(now));
            self.stored = Stored::Sound(store);
        }
    }

    /// Records the outcome of one order of a [`Job::Write`].
    pub fn done(&mut self, order: &Order, outcome: &OrderOutcome) {
        self.writes.done(order, outcome);
    }

    /// Runs an allocation pass and returns the store that should be saved.
    fn plan(&mut self, view: &NodeView, now: Timestamp) -> Result<Store, Pause> {
        require_up(view, &[Source::Pods])?;
        let config = view.kubelet.clone().ok_or(Pause::NoConfig)?.for_manage();
        let mut empty = Node::new(&view.topology, &config).map_err(Pause::BadConfig)?;
        if view.prefers_quiet {
            empty.prefer_quiet(&view.quietness);
        }
        let store = match &self.stored {
            Stored::Sound(store) => store.clone(),
            Stored::Absent | Stored::Damaged(_) => self.rebuild(view, &config, &empty, now),
        };
        let mut allocation = Allocation::new(view, &config, &empty, store, &self.settings, &self.runtime_requests, now);
        allocation.run(&mut self.waiting);
        allocation.store.started_unplaced =
            self.unplaced_starts.owners(view, &allocation.store).map(|(id, _)| id.clone()).collect();
        (self.notices, self.unplaced, self.unapplied) = (allocation.notices, allocation.unplaced, allocation.unapplied);
        // If every shared CPU has gone offline, the old pool is the only one that is not empty.
        match &self.stored {
            Stored::Sound(store) if allocation.store.fault().is_some() => Ok(store.clone()),
            _ => Ok(allocation.store),
        }
    }

    /// Rebuilds a missing or damaged store from pod annotations, and prepares the `store_rebuilt` notice.
    fn rebuild(&mut self, view: &NodeView, config: &KubeletConfig, empty: &Node, now: Timestamp) -> Store {
        let exclusive = annotations::verified_reservations(view, config, &(empty.shared() - empty.reserved()));
        let mut store = Store { exclusive, older_pods: Some(BTreeSet::new()), ..Store::default() };
        if empty.shared().is_subset(&store.assigned()) {
            store.exclusive.clear();
        }
        let why = match &self.stored {
            Stored::Damaged(why) => Some(why.clone()),
            _ => (!store.exclusive.is_empty()).then(|| "the store was missing".into()),
        };
        self.rebuilt = why.map(|why| {
            let kept = store.exclusive.len();
            let message = format!("{why}; assignments kept from annotations that match their cgroups: {kept}").into();
            (now, Notice::of_node(FindingKind::StoreRebuilt, message))
        });
        store
    }

    /// If the last save failed, adds a notice for each resize and new owner in `change` that waits for the store.
    fn report_unsaved(&mut self, view: &NodeView, change: &Store) {
        let Some(error) = self.save_error.as_ref().map(Text::raw) else { return };
        let stored = if let Stored::Sound(store) = &self.stored { Some(&store.exclusive) } else { None };
        // The owners in a rebuilt store are on their CPUs already.
        let runs_elsewhere = |key: &ContainerKey, cpus: &CpuSet| {
            let mut alive = view.containers.values().filter(|container| container.lifecycle != Lifecycle::Exited);
            alive.any(|container| container.configured != *cpus && container.key().as_ref() == Some(key))
        };
        for (key, new) in &change.exclusive {
            let (kind, stage, cpus, what) = match stored.and_then(|stored| stored.get(key)) {
                Some(reservation) if reservation != new => (
                    FindingKind::ResizeRefused,
                    Some(ResizeStage::Deferred),
                    reservation.cpus.clone(),
                    "the resize waits until it",
                ),
                None if runs_elsewhere(key, &new.cpus) => {
                    (FindingKind::Unpinned, None, CpuSet::new(), "it has no CPUs of its own until their assignment")
                }
                None if stored.is_some() && self.settings.on_no_room == OnNoRoom::Reject => {
                    (FindingKind::NoRoom, None, CpuSet::new(), "it cannot start until its assignment")
                }
                _ => continue,
            };
            let message = format!("{what} can be stored in the state directory: {error}").into();
            self.notices.push(Notice { kind, container: Some(key.clone()), cpus, message, cause: None, stage });
        }
    }
}

/// Checks that the needed sources are up and that no other allocator, kubelet included, could fight `manage`.
fn check_may_write(view: &NodeView) -> Result<(), Pause> {
    let policies = [view.policy, view.kubelet.as_ref().map(|kubelet| kubelet.cpu_policy)];
    let is_known = view.policy.is_some() || view.is_up(Source::KubeletConfig);
    if !is_known || policies.contains(&Some(CpuPolicy::Static)) {
        return Err(Pause::Policy(CpuPolicy::None));
    }
    if view.has_other_allocator() {
        return Err(Pause::Source(Source::Allocators));
    }
    require_up(view, &[Source::Cgroups, Source::Topology])
}
