//! Carries out what `repair`, `manage` and the shield decide.

mod flags;
mod kubelet_settings;
mod masks;
mod outlets;
mod publish;
mod quota_lifts;
mod release;
mod resource_topology;
mod shield;

#[cfg(test)]
mod test_node;
mod worker;
mod writer;

use std::path::Path;
use std::sync::Arc;

use agent_engine::alloc::{ConfigError, Node};
use agent_engine::enforce::{Job, Manage, ManageSettings, Pause, Repair, Stored};
use agent_engine::ids::{ContainerId, Pid};
use agent_engine::journal::{Write, WriteResult};
use agent_engine::judge::Settings;
use agent_engine::kubelet::config::{CpuPolicy, KubeletConfig};
use agent_engine::status::{Status, Subject};
use agent_engine::time::{Duration, Timestamp, between};
use agent_engine::view::{Assignments, Mode, NodeView, Notice, SourceState};
use futures_util::future::OptionFuture;

pub(crate) use self::flags::{EnforceFlags, NriSocket, SystemdSocket};
use self::kubelet_settings::kubelet_settings;
use self::outlets::Outlets;
use self::quota_lifts::QuotaLifts;
pub(crate) use self::release::{ReleaseFlags, StoreAfterRelease};
pub use self::release::{Released, release};
use self::resource_topology::TopologyPublisher;
use self::shield::ShieldThread;

use self::worker::{Finished, Target, WorkItem, Worker};
use crate::clock;
use crate::config::NodeFlags;
use crate::metrics::{Metrics, RepairResult};
use crate::node::{Allocators, Enforcement};
use crate::sources::cgroups::{CgroupVersion, Cgroupfs};
use crate::sources::topology;
use crate::store_file::StoreFile;
use cli_common::input::InputError;

/// Shorter pauses are ordinary, as at the start or while kubelet admits a pod.
const PAUSE_LOG_DELAY: Duration = Duration::from_secs(5);

#[derive(Debug, thiserror::Error)]
pub enum EnforceError {
    #[error(
        "kubelet's CPU policy is static, so it assigns CPUs itself; manage needs policy none, or use --mode repair or --if-static observe"
    )]
    PolicyStatic,
    #[error("manage needs cgroup v2, and this node has v1")]
    CgroupV1,
    #[error("--mode {0} needs the API server, to see the pods and their annotations; give --kubeconfig")]
    NoApi(Mode),
    #[error("--publish-topology needs the API server; give --kubeconfig")]
    NoApiToPublish,
    #[error("manage cannot use this configuration: {0}")]
    Config(ConfigError),
    #[error(transparent)]
    Input(#[from] InputError),
    #[error("cannot start the thread that writes cpusets: {0}")]
    Thread(std::io::Error),
}

pub struct Enforcer {
    flags: EnforceFlags,
    /// `None` in `observe`.
    active: Option<(ActiveMode, Worker)>,
    /// Only in `manage`, and not in a dry run.
    outlets: Option<Outlets>,
    shield: Option<ShieldThread>,
    publisher: Option<TopologyPublisher>,
    quota_lifts: QuotaLifts,
    /// When `manage` has work to do even if nothing changes.
    deadline: Option<Timestamp>,
    /// Finished writes that `step` has not returned yet.
    writes: Vec<Write>,
    paused: PauseLogger,
    /// Kubelet's last known CPU policy.
    kubelet_policy: Option<CpuPolicy>,
    metrics: Metrics,
}

enum ActiveMode {
    Repair(Box<Repair>),
    Manage(Box<Manage>),
}

impl Enforcer {
    /// Starts what the flags need: the cpuset writer, the shield, `manage`'s NRI plugin and the `NodeResourceTopology`
    /// publisher. In other modes than `manage` it uninstalls the NRI relay, except in a dry run. Call it inside the
    /// Tokio runtime, once the state directory exists.
    pub(crate) fn new(
        flags: &EnforceFlags,
        node: &NodeFlags,
        state_dir: &Path,
        client: Option<kube::Client>,
        settings: &Settings,
        metrics: Metrics,
    ) -> Result<Self, EnforceError> {
        let mut enforcer = Self {
            flags: flags.clone(),
            active: None,
            outlets: None,
            shield: None,
            publisher: None,
            quota_lifts: QuotaLifts::default(),
            deadline: None,
            writes: Vec::default(),
            paused: PauseLogger::default(),
            kubelet_policy: None,
            metrics,
        };
        // With no agent to keep the store current, the relay would hold new pods to it for ever.
        if flags.mode != Mode::Manage
            && !flags.dry_run
            && let Err(error) = crate::nri::uninstall(state_dir, &node.proc_root)
        {
            tracing::warn!("manage's NRI relay cannot be removed: {error}");
        }
        if flags.publish_topology && !flags.dry_run {
            let client = client.clone().ok_or(EnforceError::NoApiToPublish)?;
            enforcer.publisher = Some(TopologyPublisher::start(client, node));
        }
        if flags.mode == Mode::Observe {
            return Ok(enforcer);
        }
        let cgroups = Cgroupfs::open(&node.cgroup_root)?;
        if flags.mode == Mode::Manage {
            check_manageable(flags, node, &cgroups)?;
        }
        let client = client.ok_or(EnforceError::NoApi(flags.mode))?;

        let manage = |stored| {
            let (exemptions, max_shrink_notice) = (settings.exemptions.clone(), flags.max_shrink_notice);
            let settings = ManageSettings {
                exemptions,
                max_shrink_notice,
                binds_memory: flags.bind_memory,
                on_no_room: flags.on_no_room,
            };
            ActiveMode::Manage(Manage::new(stored, settings, clock::now()).into())
        };
        let (decider, target) = match (flags.mode, flags.dry_run) {
            (Mode::Manage, true) => (manage(Stored::Absent), Target::DryRun),
            (Mode::Manage, false) => {
                let store = StoreFile::lock(state_dir)?;
                enforcer.outlets =
                    Some(Outlets::start(flags, node, state_dir, settings, client).map_err(EnforceError::Thread)?);
                (
                    manage(store.load()?),
                    Target::Manage { cgroups, store, systemd: flags.systemd.systemd_socket.clone() },
                )
            }
            (_, dry_run) => {
                let repair = Repair::new(settings.clone(), Pid(std::process::id()));
                // On cgroup v1 systemd leaves cpusets alone.
                let systemd = (cgroups.version() == CgroupVersion::V2).then(|| flags.systemd.systemd_socket.clone());
                (
                    ActiveMode::Repair(repair.into()),
                    if dry_run { Target::DryRun } else { Target::Repair { cgroups, systemd } },
                )
            }
        };
        enforcer.active = Some((decider, Worker::start(target).map_err(EnforceError::Thread)?));
        enforcer.shield = ShieldThread::start(flags, node, state_dir).map_err(EnforceError::Thread)?;
        Ok(enforcer)
    }

    /// Whether a repair waits only for a newer answer from the pod-resources API.
    pub(crate) fn wants_pod_resources(&self) -> bool {
        matches!(&self.active, Some((ActiveMode::Repair(repair), _)) if repair.wants_pod_resources())
    }

    /// Starts the cpuset writes and saves that the judgement calls for, and returns the writes that have finished since
    /// the last call.
    pub(crate) fn step(&mut self, view: &Arc<NodeView>, status: &Status, now: Timestamp) -> Vec<Write> {
        self.kubelet_policy = view.policy.or(self.kubelet_policy);
        if let Some(publisher) = &self.publisher {
            publisher.follow(view, status);
        }
        if let Some(shield) = &mut self.shield {
            shield.follow(view);
        }
        if let (Some(outlets), Some((ActiveMode::Manage(manage), _))) = (&mut self.outlets, &mut self.active) {
            outlets.publish_view(view);
            outlets.pass_requests(manage);
            manage.note_unplaced_starts(outlets.unplaced_starts());
        }
        match &mut self.active {
            Some((ActiveMode::Repair(repair), worker)) => {
                repair.observe(view, now);
                if !worker.is_busy() {
                    let contests = repair.notices().len();
                    let orders = repair.decide(view, status, now);
                    self.paused.note(orders.as_ref().err(), now);
                    if repair.notices().len() > contests {
                        self.metrics.count_repair(RepairResult::Contested);
                    }
                    if let Some(orders) = orders.ok().filter(|orders| !orders.is_empty()) {
                        worker.submit(WorkItem::Job(Job::Write(orders)));
                    }
                }
            }
            Some((ActiveMode::Manage(manage), worker)) if !worker.is_busy() => {
                // A dry run is judged as `observe`, so its view has kubelet's own configuration.
                let configured = || NodeView {
                    kubelet: self.flags.override_config(view.kubelet.clone()),
                    prefers_quiet: self.flags.prefer_quiet,
                    ..NodeView::clone(view)
                };
                if let Some(job) = manage.decide(self.flags.dry_run.then(configured).as_ref().unwrap_or(view), now) {
                    worker.submit(WorkItem::Job(job));
                }
                self.paused.note(manage.pause(), now);
                if let Some(outlets) = &self.outlets {
                    outlets.publish_placements(manage, view);
                    // Last, so that whoever reads an annotation finds the cpusets in place.
                    if !worker.is_busy() {
                        outlets.publish_pod_patches(manage, view);
                        let limited = self.quota_lifts.take_due(manage.limited_owners(view), now);
                        if !limited.is_empty() {
                            worker.submit(WorkItem::LiftQuotas(limited));
                        }
                    }
                }
                self.deadline = manage.next_deadline(now).into_iter().chain(self.quota_lifts.next()).min();
            }
            _ => {}
        }
        std::mem::take(&mut self.writes)
    }

    /// Waits for the worker's job and applies its result or, with no job, for `manage`'s next deadline or the request to
    /// the runtime that a growth waits for. Refresh and judge the view afterwards. Cancel-safe.
    pub(crate) async fn woken(&mut self) {
        let Some((decider, worker)) = &mut self.active else { return std::future::pending().await };
        if !worker.is_busy() {
            let deadline = self.deadline.map(|deadline| tokio::time::sleep(between(clock::now(), deadline)));
            let awaits_runtime = matches!(decider, ActiveMode::Manage(manage) if manage.awaits_runtime());
            let request = self.outlets.as_mut().filter(|_| awaits_runtime).map(Outlets::requested);
            tokio::select! {
                Some(()) = OptionFuture::from(deadline) => return,
                Some(()) = OptionFuture::from(request) => return,
                else => {}
            }
        }
        let finished = worker.finished().await;
        let now = clock::now();
        match (finished, decider) {
            (Finished::Saved(store, result), ActiveMode::Manage(manage)) => {
                if let Err(error) = &result {
                    tracing::warn!("the assignments stay as they were until they can be stored: {error}");
                }
                manage.saved(store, result, now);
            }
            (Finished::Lifted(failures), _) => {
                for (owner, error) in failures {
                    tracing::warn!("the CFS quota of {owner} cannot be lifted: {error}");
                    self.quota_lifts.failed(owner, now);
                }
            }
            (Finished::Saved(..), ActiveMode::Repair(_)) => {}
            (Finished::Wrote(results), decider) => {
                for (order, outcome) in &results {
                    match decider {
                        ActiveMode::Repair(repair) => repair.done(order, outcome, now),
                        ActiveMode::Manage(manage) => manage.done(order, outcome),
                    }
                    self.writes.extend(order.record(outcome, now).inspect(|write| report_write(write, &self.metrics)));
                }
            }
        }
    }
}

impl Enforcement for Enforcer {
    /// `manage` promises nothing in a dry run, or once kubelet has taken over.
    fn mode(&self) -> Mode {
        let is_passive = self.flags.dry_run || self.kubelet_policy == Some(CpuPolicy::Static);
        if self.flags.mode == Mode::Manage && is_passive { Mode::Observe } else { self.flags.mode }
    }

    fn assignments(&self) -> Option<Assignments> {
        match &self.active {
            Some((ActiveMode::Manage(manage), _)) => manage.assignments().cloned(),
            _ => None,
        }
    }

    fn config(&self, kubelets: Option<KubeletConfig>) -> Option<KubeletConfig> {
        self.flags.override_config(kubelets)
    }

    fn prefers_quiet(&self) -> bool {
        self.flags.prefer_quiet
    }

    fn writes_cpusets(&self) -> bool {
        self.mode() != Mode::Observe && !self.flags.dry_run
    }

    fn sets_slices(&self) -> bool {
        self.flags.mode == Mode::Manage
    }

    fn nri_state(&self) -> Option<SourceState> {
        self.outlets.as_ref().map(Outlets::nri_state)
    }

    fn name_of(&self, id: &ContainerId) -> Option<Subject> {
        self.outlets.as_ref()?.name_of(id)
    }

    fn notices(&self, kubelets: Option<&KubeletConfig>) -> Vec<Notice> {
        let mut notices = match &self.active {
            Some((ActiveMode::Repair(repair), _)) => repair.notices().to_vec(),
            Some((ActiveMode::Manage(manage), _)) if !self.flags.dry_run => manage.notices().cloned().collect(),
            _ => Vec::new(),
        };
        notices.extend(self.shield.iter().flat_map(ShieldThread::notices));
        notices.extend(self.publisher.as_ref().and_then(TopologyPublisher::notice));
        notices.extend(self.flags.reserved_mismatch(kubelets).filter(|_| self.mode() == Mode::Manage));
        notices
    }
}

/// Logs a write and counts it in the metrics.
fn report_write(write: &Write, metrics: &Metrics) {
    metrics.count_repair(match write.result {
        WriteResult::Ok => RepairResult::Applied,
        WriteResult::Failed => RepairResult::Failed,
        WriteResult::DryRun => RepairResult::DryRun,
    });
    if write.result == WriteResult::Failed { tracing::warn!("{write}") } else { tracing::info!("{write}") }
}

/// Tracks a pause in enforcement, to log it once if it lasts.
#[derive(Default)]
struct PauseLogger {
    since: Option<Timestamp>,
    logged: Option<Pause>,
}

impl PauseLogger {
    /// Logs a pause that has lasted `PAUSE_LOG_DELAY`, and later its end.
    fn note(&mut self, pause: Option<&Pause>, now: Timestamp) {
        let Some(pause) = pause else {
            if std::mem::take(self).logged.is_some() {
                tracing::info!("enforcement has resumed");
            }
            return;
        };
        if between(*self.since.get_or_insert(now), now) >= PAUSE_LOG_DELAY && self.logged.as_ref() != Some(pause) {
            tracing::warn!("enforcement is paused: {pause}");
            self.logged = Some(pause.clone());
        }
    }
}

/// Checks that `manage` can run on this node. Unknown settings pass, because nothing is written until they are known.
fn check_manageable(flags: &EnforceFlags, node: &NodeFlags, cgroups: &Cgroupfs) -> Result<(), EnforceError> {
    let (policy, config) = kubelet_settings(node);
    if matches!(policy, Ok(CpuPolicy::Static)) {
        return Err(EnforceError::PolicyStatic);
    }
    if let Some(other) = Allocators::new(node).first_found() {
        let advice = "it does not run beside another allocator, so use --mode observe or repair";
        return Err(InputError::invalid(Path::new("--mode manage"), format!("{other}; {advice}")).into());
    }
    if cgroups.version() == CgroupVersion::V1 {
        return Err(EnforceError::CgroupV1);
    }
    let config = flags.override_config(Some(config.unwrap_or_default())).unwrap_or_default();
    let config = KubeletConfig { cpu_policy: CpuPolicy::Static, ..config };
    Node::new(&topology::read(&node.sys_root)?, &config).map(drop).map_err(EnforceError::Config)
}

#[cfg(test)]
mod tests {
    use super::test_node::TestNode;
    use super::*;

    #[test]
    fn the_policy_is_static_if_either_file_says_so_and_unknown_if_neither_can() {
        let node = TestNode::with(&[]);
        let configured = NodeFlags { kubelet_config: Some(node.path("config")), ..node.flags() };
        node.0.write("config", "cpuManagerPolicy: static");
        assert_eq!(kubelet_settings(&node.flags()).0.unwrap(), CpuPolicy::None);
        assert_eq!(kubelet_settings(&configured).0.unwrap(), CpuPolicy::Static);
        let refusal = check_manageable(&EnforceFlags::default(), &configured, &node.cgroups());
        assert!(matches!(refusal, Err(EnforceError::PolicyStatic)));

        node.0.write("kubelet/cpu_manager_state", "{torn");
        assert!(kubelet_settings(&node.flags()).0.unwrap_err().to_string().contains("cpu_manager_state"));
    }
}
