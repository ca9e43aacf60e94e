//! What one view says about one container's size, in whichever form its kubelet reports it.

use std::cell::OnceCell;
use std::collections::BTreeMap;

use crate::cpuset::CpuSet;
use crate::ids::ContainerKey;
use crate::model::{FindingKind, Mode, ResizeStage, Source, SourceState, Subject, Terms};
use crate::pod::{Condition, ContainerSpec, Pod, ResizeRestart};
use crate::quantity::Quantity;
use crate::text::Text;
use crate::time::{Duration, Timestamp};
use crate::view::{Container, Lifecycle, NodeView, OwnerSample};

/// Kubernetes allows no more, and a pod must not be able to excuse a mismatch for longer.
const LONGEST_SHRINK_DELAY: Duration = Duration::from_secs(10);

/// The running containers, indexed only once a resize needs them.
pub(super) struct Running<'a> {
    view: &'a NodeView,
    by_key: OnceCell<BTreeMap<ContainerKey, &'a Container>>,
}

impl<'a> Running<'a> {
    /// Prepares to look up the view's running containers by key. The index is built on first use.
    pub(super) fn in_view(view: &'a NodeView) -> Self {
        Self { view, by_key: OnceCell::new() }
    }

    /// The running containers by key, indexed on first use.
    fn by_key(&self) -> &BTreeMap<ContainerKey, &'a Container> {
        self.by_key.get_or_init(|| {
            let running = self.view.containers.values().filter(|container| container.lifecycle == Lifecycle::Running);
            running.filter_map(|container| Some((container.key()?, &**container))).collect()
        })
    }
}

/// Why a resize is blocked.
pub(super) struct Blocker {
    /// `Gated`, `Deferred` or `Infeasible`.
    pub stage: ResizeStage,
    pub reason: Option<Text>,
    /// The pod generation that kubelet's condition is about, if it gives one.
    pub generation: Option<i64>,
}

/// One container's resize-related state in one view.
pub(super) struct Reading<'a, 'view> {
    pub view: &'a NodeView,
    pub running: &'a Running<'view>,
    pub key: &'a ContainerKey,
    pub promise: &'a CpuSet,
    pub now: Timestamp,
}

impl Reading<'_, '_> {
    /// The desired CPU request: the container's, or the pod's if the container runs on the pod's shared pool.
    pub(super) fn requested(&self) -> Option<Quantity> {
        let pod = self.pod().filter(|_| self.view.is_up(Source::Pods))?;
        let resources = if self.pod_set().is_some() { pod.spec.resources.as_ref()? } else { &self.spec()?.resources };
        resources.requests.cpu()
    }

    /// The CPU request that kubelet admitted: the container's, or the pod's for a container on the pod's shared pool.
    pub(super) fn granted(&self) -> Option<Quantity> {
        if self.pod_set().is_none() {
            return self.view.granted(self.key);
        }
        let from_file = || self.view.allocated.get(&self.key.pod)?.budget.as_ref()?.requests.cpu();
        from_file().or_else(|| self.pod().filter(|_| self.view.is_up(Source::Pods))?.status.allocated_resources.cpu())
    }

    /// The size of the promise or the pod set, which should come to equal the grant.
    pub(super) fn promised(&self) -> Quantity {
        let size = Quantity::from_whole(self.pod_set().unwrap_or(self.promise).len());
        // A promise whose size does not follow the request matches any grant.
        self.granted().filter(|_| self.terms().is_some_and(|terms| !terms.follows_request)).unwrap_or(size)
    }

    /// Whether the effective cpuset matches the promise, or contains it if the container also uses the shared pool.
    pub(super) fn is_written(&self, effective: &CpuSet) -> bool {
        let shares_pool = self.terms().is_some_and(|terms| terms.shares_pool);
        if shares_pool { self.promise.is_subset(effective) } else { effective == self.promise }
    }

    /// The terms of the promise, if an allocator other than kubelet or `manage` made it.
    fn terms(&self) -> Option<&Terms> {
        self.view.assignments.as_ref()?.terms.get(self.key)
    }

    /// The pod's `metadata.generation`.
    pub(super) fn generation(&self) -> Option<i64> {
        self.pod()?.metadata.generation
    }

    /// Kubelet's `Deferred` or `Infeasible`, from the `PodResizePending` condition or the older `status.resize`.
    pub(super) fn kubelet_blocker(&self) -> Option<Blocker> {
        let condition = self.condition("PodResizePending");
        let verdict = condition.map(|pending| &pending.reason).or(self.pod()?.status.resize.as_ref())?;
        let stage = match verdict.raw() {
            "Deferred" => ResizeStage::Deferred,
            "Infeasible" => ResizeStage::Infeasible,
            _ => return None,
        };
        let reason = condition.map(|pending| pending.message.clone()).filter(|message| !message.is_empty());
        Some(Blocker { stage, reason, generation: condition.and_then(|pending| pending.observed_generation) })
    }

    /// The gate or refusal with which `manage` blocks the resize. Kubelet ignores gates, so it has already granted it.
    pub(super) fn manage_blocker(&self) -> Option<Blocker> {
        let mut refusals = self.view.notices.iter().filter(|notice| notice.kind == FindingKind::ResizeRefused);
        let notice = refusals.find(|notice| notice.container.as_ref() == Some(self.key));
        let gates: Vec<Text> = self.pod().into_iter().flat_map(Pod::resize_gates).collect();
        if self.view.mode == Mode::Manage && !gates.is_empty() {
            let names: Vec<&str> = gates.iter().map(Text::raw).collect();
            let reason = format!("it waits for the gates {}", Text::excerpt(&names.join(", ")));
            return Some(Blocker { stage: ResizeStage::Gated, reason: Some(reason.into()), generation: None });
        }
        notice.map(|notice| Blocker {
            stage: notice.stage.unwrap_or(ResizeStage::Deferred),
            reason: Some(notice.message.clone()),
            generation: None,
        })
    }

    /// Kubelet's error message, if it could not apply the resize.
    pub(super) fn failure(&self) -> Option<Text> {
        let failed = self.condition("PodResizeInProgress").filter(|progress| progress.reason.raw() == "Error");
        failed.map(|progress| progress.message.clone())
    }

    /// Whether the pod's status says that the resize to `size` is applied, with nothing in progress.
    pub(super) fn is_reported_complete(&self, size: Quantity) -> bool {
        let Some(pod) = self.pod() else { return false };
        let applied = pod.report(&self.key.container).and_then(|report| report.resources.as_ref()?.requests.cpu());
        applied == Some(size) && pod.status.resize.is_none() && self.condition("PodResizeInProgress").is_none()
    }

    /// Whether the container's `resizePolicy` for CPU is `RestartContainer`.
    pub(super) fn resizes_by_restart(&self) -> bool {
        let mut rules = self.spec().into_iter().flat_map(|spec| &spec.resize_policy);
        rules.any(|rule| rule.resource_name.raw() == "cpu" && rule.restart_policy == ResizeRestart::RestartContainer)
    }

    /// The scale-down delay, capped: the pod's own, or else `scale-delay-time` from the feature's earlier design.
    pub(super) fn shrink_delay(&self) -> Duration {
        let own = self.pod().and_then(|pod| pod.spec.scale_down_grace_period_seconds);
        let nodes = || self.view.kubelet.as_ref()?.cpu_policy_options.span("scale-delay-time");
        let delay = own.map(|seconds| Duration::from_secs(seconds.into())).or_else(nodes);
        delay.unwrap_or_default().min(LONGEST_SHRINK_DELAY)
    }

    /// The running container. Also `None` while cgroups cannot be read, since the view's copy is then stale.
    pub(super) fn container(&self) -> Option<&Container> {
        let is_stale = matches!(self.view.sources.get(&Source::Cgroups), Some(SourceState::Down(_)));
        self.running.by_key().get(self.key).copied().filter(|_| !is_stale)
    }

    /// The sample of the container's threads, if this view has one.
    pub(super) fn sample(&self) -> Option<&OwnerSample> {
        let is_ours = |id| self.view.containers.get(id).is_some_and(|one| one.key().as_ref() == Some(self.key));
        self.view.activity.samples.iter().find(|(id, _)| is_ours(*id)).map(|(_, sample)| sample)
    }

    /// Whether another container may still run on `cpus`. Those that share this one's pod pool do not count.
    pub(super) fn has_neighbours_on(&self, cpus: &CpuSet) -> bool {
        let belongs = |key: &ContainerKey| key == self.key || (key.pod == self.key.pod && self.pod_set().is_some());
        self.running.by_key().iter().any(|(key, other)| other.effective.intersects(cpus) && !belongs(key))
    }

    /// The container's names, from the running container or else from the pod.
    pub(super) fn subject(&self) -> Subject {
        let named = self.container().and_then(Container::subject).cloned();
        named.unwrap_or_else(|| Subject {
            namespace: self.pod().map(|pod| pod.metadata.namespace.clone()).unwrap_or_default(),
            pod: self.pod().map(|pod| pod.metadata.name.clone()).unwrap_or_default(),
            container: self.key.container.clone(),
            pod_uid: self.key.pod.clone(),
        })
    }

    /// The pod set, if this container runs on the pod's shared pool, and so is resized by resizing the pod.
    fn pod_set(&self) -> Option<&CpuSet> {
        let set = self.view.assignments.as_ref()?.pod_sets.get(&self.key.pod)?;
        let own = self.view.granted(self.key).or_else(|| self.spec()?.resources.requests.cpu());
        own.and_then(Quantity::whole).is_none_or(|count| count == 0).then_some(set)
    }

    /// The resized container's pod, if the API server has reported it.
    fn pod(&self) -> Option<&Pod> {
        self.view.pods.get(&self.key.pod).map(|pod| &**pod)
    }

    /// The resized container's spec.
    fn spec(&self) -> Option<&ContainerSpec> {
        self.pod()?.container(&self.key.container).map(|(_, spec)| spec)
    }

    /// The pod's condition of type `kind`, if its status is `True`.
    fn condition(&self, kind: &str) -> Option<&Condition> {
        let mut conditions = self.pod()?.status.conditions.iter();
        conditions.find(|condition| condition.kind.raw() == kind && condition.status.raw() == "True")
    }
}
