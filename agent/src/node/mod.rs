//! Keeps the node view up to date.

mod account;

mod allocators;
mod attachment;
mod cgroups;
mod health;
mod kernel;
mod kubelet;
mod locality;
mod periodic;
mod pods;
mod samples;
mod stalls;
mod view_buffer;

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::sync::Arc;

use agent_engine::ids::{ContainerId, Pid, PodRef};
use agent_engine::judge::Settings;
use agent_engine::kubelet::config::{CpuPolicy, KubeletConfig};
use agent_engine::status::{ContainerStatus, Status, Subject, Verdict};
use agent_engine::time::{Duration, Timestamp};
use agent_engine::view::{Activity, Assignments, Mode, NodeView, Notice, Source, SourceState};
use futures_util::FutureExt;
use tokio::time::{Instant, sleep, sleep_until};

use self::account::{AccountSampler, Reading};

pub(crate) use self::allocators::Allocators;
use self::cgroups::containers::{SandboxSearch, StartsWith};
use self::kernel::KernelState;
use self::kubelet::KubeletState;
use self::locality::Locality;
use self::periodic::Periodic;
use self::pods::PodWatcher;
use self::samples::Sampler;
use self::view_buffer::ViewBuffer;
use crate::affinity::Affinity;
use crate::clock;
use crate::config::NodeFlags;
use crate::metrics::Metrics;
use crate::probes::OwnedCpus;
use crate::sources::topology;
use cli_common::input::InputError;

const TICK: Duration = Duration::from_secs(1);
/// How often the kernel's counters are read, and so how finely the account is dated.
const SAMPLE_PERIOD: Duration = Duration::from_secs(2);
/// How long the first judgement waits for the API server.
const POD_SYNC_TIMEOUT: Duration = Duration::from_secs(10);
/// And for kubelet, without which a claim has no container.
const POD_RESOURCES_TIMEOUT: Duration = Duration::from_secs(1);
const REOPEN_PERIOD: Duration = Duration::from_secs(5);
/// In a storm of cgroup events the agent rests for this many times as long as it worked, within these bounds.
const REST_FACTOR: u32 = 3;
const SHORTEST_REST: Duration = Duration::from_millis(2);
const LONGEST_REST: Duration = Duration::from_millis(100);
/// After news the agent waits for more, for this fraction of the time that it last worked, within these bounds.
const GATHER_DIVISOR: u32 = 4;
const SHORTEST_GATHER: Duration = Duration::from_millis(1);
const LONGEST_GATHER: Duration = Duration::from_millis(3);

/// How often the node is judged when there is no news.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Pace {
    EverySecond,
    EverySample,
}

impl Pace {
    /// How often to judge after this status: less often while every promise is held with no stall, and `manage` has no
    /// deadlines to keep.
    pub(crate) fn after(status: &Status) -> Self {
        // The probes name only so many stalls between two judgements.
        let is_quiet = |one: &ContainerStatus| {
            let watch = one.stalls.as_ref().and_then(|stalls| stalls.latest.as_ref());
            matches!(one.verdict, Verdict::Held | Verdict::Exempt)
                && watch.is_none_or(|watch| watch.seen.stalls.is_empty())
        };
        if status.mode != Mode::Manage && status.blind.is_empty() && status.containers.iter().all(is_quiet) {
            Self::EverySample
        } else {
            Self::EverySecond
        }
    }
}

pub(crate) struct ViewKeeper {
    flags: NodeFlags,
    metrics: Metrics,
    view: NodeView,
    buffer: ViewBuffer,
    kubelet: KubeletState,
    allocators: Allocators,
    names: PodWatcher,
    /// `None` while the cgroups cannot be opened.
    kernel: Option<KernelState>,
    reopen: Periodic,
    sample_pace: Periodic,
    counters: Sampler,
    accounts: AccountSampler,
    locality: Locality,
    affinity: Affinity,
    /// As last told to the probes. They stay in force while the checkpoint cannot be read.
    owners: BTreeMap<ContainerId, OwnedCpus>,
    /// When the last refresh began.
    refreshed: Option<(Timestamp, Instant)>,
}

/// What `repair` and `manage` add to the view.
pub(crate) trait Enforcement {
    /// The mode that is in effect, which in a dry run of `manage` is `observe`.
    fn mode(&self) -> Mode;
    /// The assignments that take the place of kubelet's in `manage`.
    fn assignments(&self) -> Option<Assignments>;
    /// Kubelet's configuration with `manage`'s flags on top.
    fn config(&self, kubelets: Option<KubeletConfig>) -> Option<KubeletConfig>;
    /// The findings that enforcement itself reports.
    fn notices(&self, kubelets: Option<&KubeletConfig>) -> Vec<Notice>;
    /// Whether `manage` breaks ties toward quiet CPUs.
    fn prefers_quiet(&self) -> bool;

    /// Whether the agent really writes cpusets: it is in `repair` or `manage`, and not in a dry run.
    fn writes_cpusets(&self) -> bool;

    /// Whether the view needs the cpusets of the `QoS` slices.
    fn sets_slices(&self) -> bool;

    /// Whether the NRI plugin is connected; `None` where NRI is not wanted.
    fn nri_state(&self) -> Option<SourceState>;

    /// A container's namespace, pod and name, as the runtime reported them over NRI.
    fn name_of(&self, id: &ContainerId) -> Option<Subject>;
}

impl ViewKeeper {
    /// Starts reading the topology, kubelet's files and the pods, and moves the agent off the promised CPUs.
    pub(crate) async fn open(flags: &NodeFlags, client: Option<kube::Client>, metrics: Metrics) -> Self {
        let view = NodeView { node: flags.node_name(), ..NodeView::default() };
        let mut node = Self {
            flags: flags.clone(),
            metrics,
            kubelet: KubeletState::new(flags),
            allocators: Allocators::new(flags),
            names: PodWatcher::new(flags.log_dir.clone(), client, &view.node),
            view,
            buffer: ViewBuffer::default(),
            kernel: None,
            reopen: Periodic::default(),
            sample_pace: Periodic::default(),
            accounts: AccountSampler::new(flags),
            counters: Sampler::new(flags.proc_root.clone(), clock::now()),
            locality: Locality::default(),
            affinity: Affinity::new(),
            owners: BTreeMap::new(),
            refreshed: None,
        };
        node.refresh_topology();
        node.kubelet.wait_for_pod_resources(POD_RESOURCES_TIMEOUT).await;
        node.kubelet.refresh(&mut node.view, clock::now());
        node.read_other_allocators(clock::now());
        node.take_promises(None);
        node.keep_off_promises();
        // In `manage` the promises are not known yet, and this is too heavy to risk on one of them.
        if node.view.policy == Some(CpuPolicy::Static) {
            crate::probes::prime_loader();
        }
        node.names.sync(POD_SYNC_TIMEOUT).await;
        node
    }

    /// Waits until the node may have changed, or `pace` calls for a judgement. Safe to cancel.
    pub(crate) async fn changed(&mut self, pace: Pace) {
        let Some((_, began)) = self.refreshed else { return };
        let (worked, next_sample) = (began.elapsed(), self.sample_pace.time_left(SAMPLE_PERIOD, clock::now()));
        tokio::select! {
            () = sleep_until(began + TICK), if pace == Pace::EverySecond => {}
            () = sleep(next_sample) => {}
            () = self.wait_for_source(Instant::now() + (worked * REST_FACTOR).clamp(SHORTEST_REST, LONGEST_REST)) => {
                // One change is often told by several sources. Where judging is costly, they share one judgement, but not
                // in `manage`, for which the runtime may be waiting.
                if self.view.mode != Mode::Manage && worked / GATHER_DIVISOR >= SHORTEST_GATHER {
                    sleep((worked / GATHER_DIVISOR).min(LONGEST_GATHER)).await;
                    self.kernel.as_mut().and_then(|kernel| kernel.changed().now_or_never());
                    self.kubelet.changed().now_or_never();
                    self.names.changed().now_or_never();
                }
            }
        }
    }

    /// Waits until kubelet, the API server or the kernel reports a change. The kernel is not listened to before
    /// `rested`.
    async fn wait_for_source(&mut self, rested: Instant) {
        let in_kernel = async {
            sleep_until(rested).await;
            self.kernel.as_mut()?.changed().await;
            Some(())
        };
        tokio::select! {
            () = self.kubelet.changed() => {}
            () = self.names.changed() => {}
            Some(()) = in_kernel => {}
        }
    }

    /// Asks kubelet's pod-resources API now. Its answer counts as a change.
    pub(crate) fn query_pod_resources(&self) {
        self.kubelet.query_pod_resources();
    }

    /// Sets the state of a source that is read elsewhere, such as the journal.
    pub(crate) fn set_source(&mut self, source: Source, state: SourceState) {
        health::set(&mut self.view, source, state);
    }

    /// Times this pod's interrupts, as the operator asks.
    pub(crate) fn trace(&mut self, pod: Option<PodRef>) {
        if let Some(kernel) = &mut self.kernel {
            kernel.stalls.requested = pod;
        }
    }

    /// Brings the view of the node up to date. Returns it, and the time to judge it at.
    pub(crate) fn refresh(
        &mut self,
        settings: &Settings,
        enforcement: Option<&dyn Enforcement>,
    ) -> (Arc<NodeView>, Timestamp) {
        if self.refreshed.is_none() {
            // Attaching the probes is the heaviest thing that the agent does.
            self.take_promises(enforcement);
            self.keep_off_promises();
        }
        self.open_kernel();
        let began = clock::now();
        let previous = self.refreshed.replace((began, Instant::now())).map(|(at, _)| at);
        self.view.activity = Activity { from: previous.unwrap_or(began), ..Activity::default() };
        self.names.refresh_pods(&mut self.view);

        // The order matters; docs/dev/architecture.md says why, under "One judgement".
        let reading = self.read_threads(began);
        let drained = self.drain_probes(began);
        self.read_cgroups(drained, settings, enforcement, previous.map(|_| began), began);
        self.read_promises(enforcement, began);
        self.keep_off_promises();
        let now = clock::now();
        self.update_probes(settings, now);
        self.sample_counters(reading, now);
        (self.buffer.copy_of(&mut self.view), now)
    }

    /// Reads the scheduler's counters of the owners' threads, if a sample is due, and returns them with the time since
    /// the last. This is step 0 of a judgement.
    fn read_threads(&mut self, now: Timestamp) -> Option<(Reading, Duration)> {
        let interval = self.sample_pace.lap(SAMPLE_PERIOD, now)?;
        Some((self.kernel.as_mut()?.read_threads(&mut self.view, now), interval))
    }

    /// Takes the probes' counters, and then their events. This is step 1 of a judgement.
    fn drain_probes(&mut self, now: Timestamp) -> Result<(), InputError> {
        self.kernel.as_mut().map_or(Ok(()), |kernel| kernel.observe(&mut self.view, now))
    }

    /// Names new containers, and reads the cgroups that an event touched or that are due a check. This is step 2 of a
    /// judgement. `seen_late` dates the start of a container that is older than the agent and named only now.
    fn read_cgroups(
        &mut self,
        drained: Result<(), InputError>,
        settings: &Settings,
        enforcement: Option<&dyn Enforcement>,
        seen_late: Option<Timestamp>,
        now: Timestamp,
    ) {
        let (Some(kernel), view) = (&mut self.kernel, &mut self.view) else { return };
        self.names.name(view, &mut kernel.cgroups.containers, seen_late, now, |id| enforcement?.name_of(id));
        let read = kernel.read(view, &self.owners, now);
        let self::cgroups::Cgroups { containers, cgroupfs, tree, .. } = &mut kernel.cgroups;
        let (log_dir, settle) = (&self.flags.log_dir, settings.settle_window(view));
        let named = containers.name_sandboxes(&SandboxSearch { view, cgroupfs, tree, log_dir, settle, seen_late, now });
        let slices = enforcement.filter(|enforcement| enforcement.sets_slices()).map(|_| kernel.cgroups.qos_slices());
        let slices = slices.transpose().map(|slices| view.qos_slices = slices.unwrap_or_default());
        health::record(view, Source::Cgroups, drained.and(read).and(named).and(slices));
        kernel.show_stalls(view, &self.owners);
    }

    /// Step 3 of a judgement: puts in the view the online CPUs, every allocator's promises, enforcement's state, and the
    /// NUMA nodes' devices and free memory. It follows the cgroups, because promises change before cpusets do.
    fn read_promises(&mut self, enforcement: Option<&dyn Enforcement>, now: Timestamp) {
        self.refresh_topology();
        self.kubelet.refresh(&mut self.view, now);
        self.read_other_allocators(now);
        self.take_promises(enforcement);
        self.locality.read_node(&mut self.view, &self.flags, now);
    }

    /// Opens the cgroups and attaches the probes, if that has not succeeded yet and a retry is due.
    fn open_kernel(&mut self) {
        if self.kernel.is_none() && self.reopen.is_due(REOPEN_PERIOD, clock::now()) {
            let kernel = KernelState::open(&self.flags, &mut self.view, self.metrics.clone(), clock::now());
            self.kernel = health::record(&mut self.view, Source::Cgroups, kernel);
        }
    }

    /// Rereads the CPU topology if the online CPUs have changed.
    fn refresh_topology(&mut self) {
        let (root, view) = (&self.flags.sys_root, &mut self.view);
        if view.is_up(Source::Topology) && topology::online(root).is_ok_and(|online| online == view.topology.online()) {
            return;
        }
        let read = topology::read(root).and_then(|topology| Ok((topology, topology::isolated(root)?)));
        if let Some(read) = health::record(view, Source::Topology, read) {
            (view.topology, view.isolated) = read;
        }
        if let Some(kernel) = &mut self.kernel {
            kernel.cgroups.containers.touch_all();
        }
    }

    /// Puts in the view the promises of kubelet or `manage`, merged with those of other allocators.
    fn take_promises(&mut self, enforcement: Option<&dyn Enforcement>) {
        let view = &mut self.view;
        view.kubelet.clone_from(&self.kubelet.config);
        let mut managed = None;
        if let Some(enforcement) = enforcement {
            (view.mode, view.notices) = (enforcement.mode(), enforcement.notices(view.kubelet.as_ref()));
            view.enforcer = enforcement.writes_cpusets().then(|| Pid(std::process::id()));
            if let Some(state) = enforcement.nri_state() {
                health::set(view, Source::Nri, state);
            }
            if view.mode == Mode::Manage {
                (managed, view.prefers_quiet) = (Some(enforcement.assignments()), enforcement.prefers_quiet());
                view.kubelet = enforcement.config(view.kubelet.take());
            }
        }
        let own = managed.as_ref().unwrap_or(&self.kubelet.assignments);
        let all = self.allocators.added_to(own.as_ref(), view);
        if view.assignments.as_ref() != all.as_deref() {
            view.assignments = all.map(Cow::into_owned);
        }
    }

    /// Reads the records of DRA drivers and NRI policies that assign CPUs.
    fn read_other_allocators(&mut self, now: Timestamp) {
        // Their records speak of containers, which must be as fresh as the cpusets.
        if let Some(kernel) = self.kernel.as_mut().filter(|_| !self.view.other_authorities.is_empty()) {
            kernel.show_containers(&mut self.view);
        }
        self.allocators.refresh(&mut self.view, self.kubelet.claims.as_ref(), now);
        if self.allocators.wants_claims(now) {
            self.query_pod_resources();
        }
    }

    /// Moves the agent's own threads off the promised CPUs.
    fn keep_off_promises(&mut self) {
        let set_aside = self.allocators.set_aside();
        if self.view.assignments.is_some() || !set_aside.is_empty() {
            let promised = &self.view.assignments.as_ref().map(Assignments::assigned).unwrap_or_default() | &set_aside;
            self.affinity.avoid(&promised, &(&self.view.topology.online() - &self.view.isolated));
        }
    }

    /// Tells the probes which container owns which CPUs. This is step 4 of a judgement.
    fn update_probes(&mut self, settings: &Settings, now: Timestamp) {
        let (Some(kernel), view) = (&mut self.kernel, &mut self.view) else { return };
        let starts_with = match view.mode {
            Mode::Manage => StartsWith::Placement(view.assignments.as_ref()),
            Mode::Observe | Mode::Repair => StartsWith::Exec,
        };
        kernel.cgroups.containers.advance(&kernel.cgroups.tree, starts_with, settings.settle_window(view), now);
        if let Some(assignments) = &view.assignments {
            let former = std::mem::replace(&mut self.owners, kernel.cgroups.owners(assignments));
            // A promise can end because its container has, which no event tells while the cgroup stays.
            for id in former.keys().filter(|id| !self.owners.contains_key(*id)) {
                kernel.cgroups.containers.touch(id);
            }
        }
        kernel.publish(view, &self.owners, &settings.stalls, now);
    }

    /// Samples the kernel's own counters for the owners and their CPUs. This is step 5 of a judgement.
    fn sample_counters(&mut self, reading: Option<(Reading, Duration)>, now: Timestamp) {
        let (Some(kernel), view) = (&mut self.kernel, &mut self.view) else { return };
        self.locality.read_owners(view, &self.flags, &mut kernel.cgroups, &self.owners, now);
        self.counters.note(view, &mut kernel.cgroups, &self.owners);
        if let Some((reading, interval)) = reading {
            let sampled = self.accounts.sample(view, reading, &kernel.cgroups, &kernel.stalls, &self.owners);
            let counted = self.counters.sample(view, &mut kernel.cgroups, &self.owners, interval, now);
            health::record(view, Source::OwnerCounters, sampled.and(counted));
        }
        self.accounts.show_halts(view);
        kernel.show_containers(view);
    }
}
