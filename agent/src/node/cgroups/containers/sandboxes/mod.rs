//! Finds the sandboxes that contain their pod's whole workload, so that each is judged in place of its containers.
//!
//! Under gVisor and Kata a container has no task in a cgroup of its own: all of the pod runs where the pause container
//! would. An ordinary sandbox is one process, beside containers that have their own.

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::Arc;

use agent_engine::cgroup_path::{CgroupKind, classify, parent};
use agent_engine::ids::{CgroupPath, ContainerName, PodUid};
use agent_engine::pod::{ContainerRole, Pod};
use agent_engine::status::Subject;
use agent_engine::time::{Duration, Timestamp, after};
use agent_engine::view::{Identity, Lifecycle, NodeView, Source};

use super::{Containers, Tracked, Workload};
use crate::node::cgroups::index::CgroupIndex;
use crate::sources::cgroups::Cgroupfs;
use crate::sources::log_links;
use cli_common::input::{InputError, SizeLimit, read_text};

const SEARCH_PERIOD: Duration = Duration::from_secs(1);
/// Room for every possible process ID.
const PROCESSES_LIMIT: SizeLimit = SizeLimit::mib(32);

/// The inputs of a search for sandboxes that contain their pod's workload.
pub(crate) struct SandboxSearch<'a> {
    pub view: &'a NodeView,
    pub cgroupfs: &'a Cgroupfs,
    pub tree: &'a CgroupIndex,
    pub log_dir: &'a Path,
    pub settle: Duration,
    /// The current time, or `None` on the first scan of the node.
    pub seen_late: Option<Timestamp>,
    pub now: Timestamp,
}

impl Containers {
    /// Names each sandbox that contains its pod's workload after one of the pod's containers, once a `SEARCH_PERIOD`.
    pub(crate) fn name_sandboxes(&mut self, search: &SandboxSearch) -> Result<(), InputError> {
        if !self.sandbox_search.is_due(SEARCH_PERIOD, search.now) {
            return Ok(());
        }
        let is_alive = |tracked: &Tracked| tracked.has_tasks || tracked.container.lifecycle == Lifecycle::Running;
        let ordinary = self.all.values().filter(|tracked| tracked.has_own_name() && is_alive(tracked));
        let ordinary: BTreeSet<PodUid> = ordinary.map(|tracked| tracked.container.pod.clone()).collect();
        let (mut links, mut result) = (None, Ok(()));
        for (id, tracked) in self.all.iter_mut().filter(|(_, tracked)| !tracked.has_own_name()) {
            if ordinary.contains(&tracked.container.pod) {
                tracked.workload = Workload::InOwnCgroups;
                tracked.revert_to_sandbox();
                continue;
            }
            match search.examine(tracked, &mut links) {
                Ok(changed) => self.stale.extend(changed.then(|| id.clone())),
                Err(error) if error.is_gone() => {}
                Err(error) => result = Err(error),
            }
        }
        result.inspect_err(|_| self.sandbox_search.make_due())
    }
}

impl SandboxSearch<'_> {
    /// Names one sandbox if it contains the workload, and returns whether it changed. `links` caches the log links.
    fn examine(&self, tracked: &mut Tracked, links: &mut Option<Vec<Subject>>) -> Result<bool, InputError> {
        let pod = self.view.pods.get(&tracked.container.pod).map(AsRef::as_ref);
        let is_new = tracked.container.stands_for.is_empty();
        // Until the settle window is over, a cgroup with no name may be a container that is about to get one.
        let may_be_container = tracked.container.created.is_some_and(|at| after(at, self.settle) > self.now);
        let cgroup = match (is_new, may_be_container) {
            (true, true) => None,
            (true, false) => self.cgroup_with_workload(tracked, pod)?,
            // Recheck a named sandbox, since its pod can gain a container or a promise.
            (false, _) => pod.map(|_| tracked.root.clone()),
        };
        let Some(cgroup) = cgroup else { return Ok(false) };
        let containers = pod.map_or_else(|| self.containers_with_logs(&tracked.container.pod, links), started);
        let has_promise = |subject: &&Subject| {
            let is_init =
                matches!(pod.and_then(|pod| pod.container(&subject.container)), Some((ContainerRole::Init, _)));
            !is_init && self.view.assignments.as_ref().is_some_and(|all| all.get(&subject.key()).is_some())
        };
        let first_app = || containers.iter().find(|subject| is_app(pod, &subject.container));
        let Some(subject) = containers.iter().find(has_promise).or_else(first_app) else { return Ok(false) };
        let names: Vec<_> = containers.iter().map(|subject| subject.container.clone()).collect();
        if tracked.container.subject() == Some(subject) && tracked.container.stands_for == names {
            return Ok(false);
        }
        if cgroup != tracked.root {
            tracked.cgroup = self.cgroupfs.id(&cgroup)?;
            tracked.root = cgroup.clone();
            Arc::make_mut(&mut tracked.container).cgroup = cgroup;
        }
        let container = Arc::make_mut(&mut tracked.container);
        (container.identity, container.stands_for) = (Identity::Named(subject.clone()), names);
        if let Some(now) = self.seen_late {
            // The sandbox restarts its lifecycle under the new name, which gives `manage` time to place it.
            (container.lifecycle, container.created, container.started) = (Lifecycle::Starting, Some(now), None);
            tracked.executed = Some(now);
        }
        // Read it now, since the rolling scan skips sandboxes.
        tracked.has_tasks = tracked.read(self.cgroupfs, self.tree)?;
        tracked.set_alive(tracked.has_tasks, self.now);
        Ok(true)
    }

    /// The sandbox's cgroup or its pod's, if the workload is there.
    fn cgroup_with_workload(&self, tracked: &mut Tracked, pod: Option<&Pod>) -> Result<Option<CgroupPath>, InputError> {
        if !tracked.has_tasks {
            // With the cgroupfs driver, gVisor leaves the sandbox's cgroup empty too.
            let Some(above) = parent(&tracked.root).filter(|above| matches!(classify(above), CgroupKind::Pod(_)))
            else {
                return Ok(None);
            };
            return Ok((self.process_count(&above)? > 1).then_some(above));
        }
        // Kata may put only one process's vCPU threads in the sandbox's cgroup. A pod whose container has just exited
        // looks the same until kubelet reports the exit, which it cannot do while it is down.
        let is_reported_running = |pod: &Pod| {
            pod.spec.runtime_class_name.is_some()
                && !pod.is_ending()
                && pod.reports().any(|report| report.state.running.is_some())
        };
        let is_missing = pod.is_some_and(is_reported_running)
            && [Source::Pods, Source::PodResources].iter().all(|&source| self.view.is_up(source));
        tracked.workload = match tracked.workload {
            Workload::Unseen if is_missing => Workload::MissingSince(self.now),
            Workload::MissingSince(_) if !is_missing => Workload::Unseen,
            unchanged => unchanged,
        };
        let is_overdue =
            matches!(tracked.workload, Workload::MissingSince(since) if after(since, self.settle) <= self.now);
        Ok((is_overdue || self.process_count(&tracked.root)? > 1).then(|| tracked.root.clone()))
    }

    /// The number of processes in the cgroup.
    fn process_count(&self, cgroup: &CgroupPath) -> Result<usize, InputError> {
        Ok(read_text(&self.cgroupfs.dir(cgroup).join("cgroup.procs"), PROCESSES_LIMIT)?.lines().count())
    }

    /// The pod's containers that have a log link. `links` caches the links of all pods.
    fn containers_with_logs(&self, pod: &PodUid, links: &mut Option<Vec<Subject>>) -> Vec<Subject> {
        // Links that cannot be read are reported as their own source.
        let read = || log_links::read(self.log_dir).map(|links| links.into_values().collect()).unwrap_or_default();
        let own = links.get_or_insert_with(read).iter().filter(|subject| subject.pod_uid == *pod);
        own.cloned().collect::<BTreeSet<_>>().into_iter().collect()
    }
}

impl Tracked {
    /// Makes a named sandbox an ordinary one again, once its pod's containers turn out to have their own tasks.
    fn revert_to_sandbox(&mut self) {
        if !self.container.stands_for.is_empty() {
            let container = Arc::make_mut(&mut self.container);
            (container.identity, container.stands_for) = (Identity::Sandbox, Vec::new());
        }
    }
}

/// The names of all of the pod's containers, or none until one has been created. Before that, Kata gives the sandbox no
/// cpuset.
fn started(pod: &Pod) -> Vec<Subject> {
    if pod.reports().all(|report| report.container_id.is_none()) {
        return Vec::new();
    }
    let (namespace, name) = (&pod.metadata.namespace, &pod.metadata.name);
    let subject = |container: &ContainerName| Subject {
        namespace: namespace.clone(),
        pod: name.clone(),
        container: container.clone(),
        pod_uid: pod.kubelet_uid(),
    };
    pod.containers().map(|(_, spec)| subject(&spec.name)).collect()
}

/// Whether `name` is an app container of the pod. True if the pod is unknown.
fn is_app(pod: Option<&Pod>, name: &ContainerName) -> bool {
    pod.is_none_or(|pod| matches!(pod.container(name), Some((ContainerRole::App, _))))
}

#[cfg(test)]
mod tests;
