//! Tracks kubelet: its state files, its configuration, and its pod-resources API.

use std::path::PathBuf;
use std::sync::Arc;

use agent_engine::alloc::reserved_cpus;
use agent_engine::kubelet::config::KubeletConfig;
use agent_engine::promises::dra::ClaimListing;
use agent_engine::time::{Duration, Timestamp, after};
use agent_engine::topology::Topology;
use agent_engine::view::{Assignments, NodeView, PodResourcesAnswer, Source, SourceState};
use tokio::sync::{Notify, mpsc};

use super::health;
use super::periodic::Periodic;
use crate::config::NodeFlags;
use crate::sources::checkpoint::{self, CheckpointError};
use crate::sources::kubelet::{self, Kubelet};
use crate::sources::stamp::Stamp;
use crate::sources::watch::DirWatch;
use crate::sources::{allocated, pod_resources};
use cli_common::input::InputError;

const POD_RESOURCES_PERIOD: Duration = Duration::from_secs(5);
/// The minimum gap between queries, since kubelet's rate limit is shared with every other client on the node.
const POD_RESOURCES_SPACING: Duration = Duration::from_millis(100);
/// Looking for kubelet reads the name of every process, so it is frequent only while a restart is likely.
const SEARCH_PERIOD: Duration = Duration::from_secs(15);
const SEARCH_PERIOD_AFTER_EXIT: Duration = Duration::from_secs(1);
const RESTART_TIME: Duration = Duration::from_mins(1);
/// In case inotify missed a change.
const REREAD_PERIOD: Duration = Duration::from_secs(30);

type Answer = Result<(PodResourcesAnswer, ClaimListing), InputError>;

pub(super) struct KubeletState {
    flags: NodeFlags,
    watch: DirWatch,
    reread: Periodic,
    /// The checkpoint file as last read.
    stamp: Option<Stamp>,
    pub assignments: Option<Assignments>,
    pub config: Option<KubeletConfig>,
    /// `None` while kubelet does not answer.
    pub claims: Option<ClaimListing>,
    /// Kubelet's root is inaccessible, so workload partitioning must be inferred from its checkpoint.
    infers_partitioning: bool,
    process: Option<Kubelet>,
    exited: Option<Timestamp>,
    search: Periodic,
    query_trigger: Arc<Notify>,
    answers: mpsc::Receiver<Answer>,
    answer: Option<Answer>,
}

impl KubeletState {
    /// Starts watching kubelet's directory, and polling its pod-resources API.
    pub(super) fn new(flags: &NodeFlags) -> Self {
        let (sender, answers) = mpsc::channel(1);
        let query_trigger = Arc::new(Notify::new());
        tokio::spawn(poll_pod_resources(flags.kubelet_dir.clone(), query_trigger.clone(), sender));
        Self {
            flags: flags.clone(),
            watch: DirWatch::new(flags.kubelet_dir.clone()),
            reread: Periodic::default(),
            stamp: None,
            assignments: None,
            config: None,
            claims: None,
            infers_partitioning: false,
            process: None,
            exited: None,
            search: Periodic::default(),
            query_trigger,
            answers,
            answer: None,
        }
    }

    /// Waits for a change in kubelet's directory or a pod-resources reply. Cancel-safe.
    pub(super) async fn changed(&mut self) {
        tokio::select! {
            () = self.watch.changed() => self.reread.make_due(),
            Some(answer) = self.answers.recv() => self.answer = Some(answer),
        }
    }

    /// Waits up to `timeout` for a pod-resources reply. A later reply arrives through `changed`.
    pub(super) async fn wait_for_pod_resources(&mut self, timeout: Duration) {
        self.answer = tokio::time::timeout(timeout, self.answers.recv()).await.ok().flatten();
    }

    /// Requests an early pod-resources query, without waiting for the reply.
    pub(super) fn query_pod_resources(&self) {
        self.query_trigger.notify_one();
    }

    /// Updates the view from the latest pod-resources reply, kubelet's state files and its configuration.
    pub(super) fn refresh(&mut self, view: &mut NodeView, now: Timestamp) {
        if let Some(answer) = self.answer.take() {
            (view.pod_resources, self.claims) = health::record(view, Source::PodResources, answer).unzip();
        }
        let reread = self.reread.is_due(REREAD_PERIOD, now);
        if reread {
            let allocated = allocated::read(&self.flags.kubelet_dir).transpose();
            if allocated.is_none() {
                view.sources.remove(&Source::AllocatedState);
            }
            let allocated = allocated.and_then(|result| health::record(view, Source::AllocatedState, result));
            view.allocated = Arc::new(allocated.unwrap_or_default());
        }
        // Not left to inotify: a cpuset just read can be newer than the last event handled.
        let stamp = Stamp::of(&self.flags.kubelet_dir.join(checkpoint::FILE_NAME)).ok();
        if reread || stamp != self.stamp {
            self.stamp = stamp;
            self.read_checkpoint(view);
        }
        self.follow_process(view, now);
        if let (Some(config), Some(assignments), true) = (&mut self.config, &self.assignments, self.infers_partitioning)
        {
            config.workload_partitioning = shows_partitioning(assignments, config, &view.topology);
        }
    }

    /// Reads kubelet's checkpoint into the view, or marks that source down.
    fn read_checkpoint(&mut self, view: &mut NodeView) {
        let result = checkpoint::read(&self.flags.kubelet_dir);
        view.checkpoint_fault = match &result {
            Err(CheckpointError::Refused(error)) => Some(error.to_string().into()),
            _ => None,
        };
        let checkpoint = health::record(view, Source::Checkpoint, result);
        let policy = checkpoint.as_ref().map(|checkpoint| checkpoint.policy);
        if let Some(policy) = policy.filter(|_| view.policy != policy) {
            tracing::info!("kubelet's CPU policy is {policy}");
            self.search.make_due();
        }
        view.policy = policy;
        let mut assignments = checkpoint.map(|checkpoint| checkpoint.assignments);
        if let (Some(new), Some(old)) = (&mut assignments, &self.assignments)
            && (&new.shared, &new.containers, &new.pod_sets) == (&old.shared, &old.containers, &old.pod_sets)
        {
            new.modified = old.modified;
        } else {
            self.query_pod_resources();
        }
        self.assignments = assignments;
    }

    /// Finds the kubelet process and reads its configuration once for each kubelet start: later edits are not in force.
    fn follow_process(&mut self, view: &mut NodeView, now: Timestamp) {
        if self.process.take_if(|process| !process.is_running()).is_some() {
            self.exited = Some(now);
            self.search.make_due();
        }
        let restarting = self.exited.is_some_and(|at| after(at, RESTART_TIME) > now);
        let period = if restarting { SEARCH_PERIOD_AFTER_EXIT } else { SEARCH_PERIOD };
        if (self.process.is_some() && self.config.is_some()) || !self.search.is_due(period, now) {
            return;
        }
        if self.process.is_none() {
            match kubelet::search(&self.flags.proc_root) {
                Ok(found) => self.process = found,
                // `--kubelet-config` is meant for nodes where the kubelet process is not visible.
                Err(_) if self.flags.kubelet_config.is_some() => {}
                Err(error) => {
                    return health::set(view, Source::KubeletConfig, SourceState::Down(error.to_string().into()));
                }
            }
        }
        // While kubelet is down, its last configuration is still the one that made the promises.
        if self.process.is_some() || self.exited.is_none() {
            let result = kubelet::read_config(self.process.as_ref(), self.flags.kubelet_config.as_deref());
            self.config = health::record(view, Source::KubeletConfig, result);
            self.infers_partitioning = self.process.as_ref().is_none_or(|found| found.partitions_workloads().is_err());
        }
    }
}

/// Whether the checkpoint implies OpenShift's workload partitioning: it lacks every reserved CPU, though no policy
/// option excludes them. Only OpenShift's kubelet writes such a file.
fn shows_partitioning(assignments: &Assignments, config: &KubeletConfig, topology: &Topology) -> bool {
    let plain = KubeletConfig { workload_partitioning: false, ..config.clone() };
    let reserved = reserved_cpus(topology, &plain);
    !plain.keeps_reserved_cpus_apart()
        && !reserved.is_empty()
        && !assignments.shared.is_empty()
        && !reserved.intersects(&(&assignments.shared | &assignments.assigned()))
}

/// Queries the pod-resources API every `POD_RESOURCES_PERIOD`, or sooner when `again` is notified.
async fn poll_pod_resources(dir: PathBuf, again: Arc<Notify>, answers: mpsc::Sender<Answer>) {
    while answers.send(pod_resources::query(&dir).await).await.is_ok() {
        tokio::time::sleep(POD_RESOURCES_SPACING).await;
        // A notification and a timeout both trigger the next query.
        let _ = tokio::time::timeout(POD_RESOURCES_PERIOD, again.notified()).await;
    }
}

#[cfg(test)]
mod tests {
    use agent_engine::kubelet::config::Options;

    use super::*;

    #[test]
    fn only_a_checkpoint_without_any_reserved_cpu_shows_partitioning() {
        for (shared, is_strict, expected) in [
            ("2-7", false, true),
            ("1-7", false, false),
            ("0-7", false, false),
            ("2-7", true, false),
            ("", false, false),
        ] {
            let cpu_policy_options = Options([("strict-cpu-reservation".into(), is_strict.to_string().into())].into());
            let config =
                KubeletConfig { reserved_cpus: "0-1".parse().unwrap(), cpu_policy_options, ..KubeletConfig::default() };
            let assignments = Assignments { shared: shared.parse().unwrap(), ..Assignments::default() };
            assert_eq!(
                shows_partitioning(&assignments, &config, &Topology::default()),
                expected,
                "{shared} {is_strict}"
            );
        }
    }
}
