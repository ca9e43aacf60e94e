//! Tracks the node's pods, and names containers from the pods or from kubelet's log links.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use agent_engine::ids::{ContainerId, NodeName, PodUid};
use agent_engine::pod::Pod;
use agent_engine::status::Subject;
use agent_engine::time::{Duration, Timestamp};
use agent_engine::view::{NodeView, Source, SourceState, sync_map};
use tokio::sync::watch;

use super::cgroups::containers::Containers;
use super::health;
use super::periodic::Periodic;

use crate::sources::log_links;
use crate::sources::pods::{self, PodCache};
use crate::sources::watch::DirWatch;

/// In case inotify missed a change.
const REREAD_PERIOD: Duration = Duration::from_secs(30);

pub(super) struct PodWatcher {
    log_dir: PathBuf,
    links: DirWatch,
    reread: Periodic,
    /// Whether the pod cache has changed since containers were last named.
    pods_changed: bool,
    /// The pods that have changed since then, whose statuses may name a container.
    changed_pods: BTreeSet<PodUid>,
    known: Option<watch::Receiver<PodCache>>,
}

impl PodWatcher {
    /// Starts watching the node's pods in the API server, and kubelet's log links.
    pub(super) fn new(log_dir: PathBuf, client: Option<kube::Client>, node: &NodeName) -> Self {
        Self {
            links: DirWatch::new(log_links::dir(&log_dir)),
            log_dir,
            reread: Periodic::default(),
            pods_changed: true,
            changed_pods: BTreeSet::new(),
            known: client.map(|client| pods::follow(client, node)),
        }
    }

    /// Waits up to `timeout` for the first pod list, so that the first judgement can use it.
    pub(super) async fn sync(&mut self, timeout: Duration) {
        if let Some(known) = &mut self.known {
            // With no answer, the source is down.
            let _ = tokio::time::timeout(timeout, known.changed()).await;
        }
    }

    /// Waits for a change in the pods or the log links. Cancel-safe.
    pub(super) async fn changed(&mut self) {
        let update = async { self.known.as_mut()?.changed().await.ok() };
        tokio::select! {
            () = self.links.changed() => self.reread.make_due(),
            Some(()) = update => self.pods_changed = true,
        }
    }

    /// Copies the pod cache into the view, and resets the view's unverifiable pods to the undecodable ones.
    pub(super) fn refresh_pods(&mut self, view: &mut NodeView) {
        view.unverifiable.clear();
        let Some(known) = self.known.as_mut().map(watch::Receiver::borrow_and_update) else { return };
        self.pods_changed |= known.has_changed();
        if self.pods_changed {
            self.changed_pods.extend(sync_map(&mut view.pods, known.pods.iter()));
            self.changed_pods.retain(|uid| view.pods.contains_key(uid));
        }
        view.unverifiable.clone_from(&known.undecodable);
        let unanswered = || SourceState::Down("the API server has not answered yet".into());
        health::set(view, Source::Pods, known.state.clone().unwrap_or_else(unanswered));
    }

    /// Names containers from log links, else `by_runtime`, else pod statuses. `seen_late` is `None` on the first scan.
    pub(super) fn name(
        &mut self,
        view: &mut NodeView,
        containers: &mut Containers,
        seen_late: Option<Timestamp>,
        now: Timestamp,
        by_runtime: impl Fn(&ContainerId) -> Option<Subject>,
    ) {
        let (pods_changed, has_newcomers) = (std::mem::take(&mut self.pods_changed), containers.take_newcomers());
        let changed_pods = std::mem::take(&mut self.changed_pods);
        let tries_all = self.reread.is_due(REREAD_PERIOD, now) || has_newcomers;
        let mut links = BTreeMap::new();
        if tries_all {
            let is_unnamed = |id: &_| containers.get(id).is_some_and(|tracked| tracked.container.subject().is_none());
            let result = log_links::read_wanted(&self.log_dir, is_unnamed);
            links = health::record(view, Source::LogLinks, result).unwrap_or_default();
        } else if !pods_changed {
            return;
        }
        let by_status = |id: &_, pod: &_| {
            if tries_all || changed_pods.contains(pod) { named_by(view.pods.get(pod)?, id) } else { None }
        };
        containers
            .name(|id, pod| links.remove(id).or_else(|| by_runtime(id)).or_else(|| by_status(id, pod)), seen_late);
    }
}

/// The name of container `id`, from the pod's container statuses.
fn named_by(pod: &Pod, id: &ContainerId) -> Option<Subject> {
    let report =
        pod.reports().find(|report| report.container_id.as_ref().is_some_and(|uri| uri.raw().ends_with(id.raw())))?;
    Some(Subject {
        namespace: pod.metadata.namespace.clone(),
        pod: pod.metadata.name.clone(),
        container: report.name.clone(),
        pod_uid: pod.kubelet_uid(),
    })
}
