//! `--evict`: removes the pods that are in the way of a growth, through the Eviction API.

use agent_engine::pod::YIELDS_TO_ANNOTATION;
use anyhow::{Context, Result, ensure};
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use kube::api::{DeleteParams, EvictParams, Patch, PatchParams, Preconditions};
use serde_json::json;

use crate::cluster::{Cluster, node_of};
use crate::pods::full_name;

/// The pods to evict for one growth.
#[derive(Default)]
pub(super) struct Victims(Vec<Pod>);

#[derive(Clone, Copy, PartialEq, Eq)]
enum Attempt {
    DryRun,
    Real,
}

impl Victims {
    /// Looks up the pods that must be evicted for `heir` to grow, which its plan names as `NAMESPACE/NAME`.
    pub(super) async fn find(cluster: &Cluster, heir: &Pod, names: &[String]) -> Result<Self> {
        let mut victims = Vec::new();
        for full in names {
            let (namespace, name) =
                full.split_once('/').with_context(|| format!("the pod {full} is not in the API"))?;
            let pod = cluster.call(&format!("read {full}"), cluster.pods_in(namespace).get(name)).await?;
            let is_in_the_way = node_of(&pod)? == node_of(heir)? && priority(&pod) < priority(heir);
            ensure!(is_in_the_way, "{full} has been replaced since the plan; run this again");
            victims.push(pod);
        }
        Ok(Self(victims))
    }

    /// The sentence that lists the pods to be evicted, if there are any.
    pub(super) fn describe(&self) -> Option<String> {
        let each: Vec<_> =
            self.0.iter().map(|pod| format!("{} (priority {})", full_name(pod), priority(pod))).collect();
        (!each.is_empty()).then(|| format!("To make room, this evicts {}.", each.join(", ")))
    }

    /// Tries each eviction as a dry run. Returns why one would be refused, if so.
    pub(super) async fn refusal(&self, cluster: &Cluster, heir: &Pod) -> Result<Option<String>> {
        self.each(cluster, heir, Attempt::DryRun).await
    }

    /// Marks each pod's CPUs for `heir` and evicts it, up to the first that is refused. Returns why it was, if so.
    pub(super) async fn evict(&self, cluster: &Cluster, heir: &Pod) -> Result<Option<String>> {
        self.each(cluster, heir, Attempt::Real).await
    }

    /// Evicts each pod in turn, or tries to, marking its CPUs for `heir`. Returns why one was refused, if so.
    async fn each(&self, cluster: &Cluster, heir: &Pod, attempt: Attempt) -> Result<Option<String>> {
        for pod in &self.0 {
            yield_to(cluster, pod, heir.uid(), attempt).await?;
            let refusal = evict(cluster, pod, attempt).await;
            if !matches!(refusal, Ok(None)) {
                yield_to(cluster, pod, None, attempt).await?;
            }
            if let Some(why) = refusal? {
                return Ok(Some(format!("a disruption budget forbids evicting {}: {why}", full_name(pod))));
            }
        }
        Ok(None)
    }
}

/// The pod's scheduling priority.
fn priority(pod: &Pod) -> i32 {
    pod.spec.as_ref().and_then(|spec| spec.priority).unwrap_or(0)
}

/// Annotates a pod that is to be evicted with the pod that gets its CPUs. `None` takes that back.
async fn yield_to(cluster: &Cluster, pod: &Pod, heir: Option<String>, attempt: Attempt) -> Result<()> {
    let patch = Patch::Merge(json!({"metadata": {"uid": pod.uid(), "annotations": {YIELDS_TO_ANNOTATION: heir}}}));
    let params = PatchParams { dry_run: attempt == Attempt::DryRun, ..PatchParams::default() };
    let doing = format!("annotate {}", full_name(pod));
    cluster.call(&doing, cluster.pods_beside(pod).patch(&pod.name_any(), &params, &patch)).await.map(drop)
}

/// Evicts a pod. Returns the API server's reason, if a disruption budget refuses.
async fn evict(cluster: &Cluster, pod: &Pod, attempt: Attempt) -> Result<Option<String>> {
    let dry_run = attempt == Attempt::DryRun;
    let preconditions = Some(Preconditions { uid: pod.uid(), resource_version: None });
    let mut params = EvictParams::default();
    params.post_options.dry_run = dry_run;
    params.delete_options = Some(DeleteParams { dry_run, preconditions, ..DeleteParams::default() });
    let request = async {
        match cluster.pods_beside(pod).evict(&pod.name_any(), &params).await {
            Err(kube::Error::Api(status)) if status.code == http::StatusCode::TOO_MANY_REQUESTS => {
                let mut causes = status.details.iter().flat_map(|details| &details.causes);
                let budget = causes.find(|cause| cause.reason == "DisruptionBudget").map(|cause| cause.message.clone());
                budget.map(Some).ok_or(kube::Error::Api(status))
            }
            answer => answer.map(|_| None),
        }
    };
    cluster.call(&format!("evict {}", full_name(pod)), request).await
}
