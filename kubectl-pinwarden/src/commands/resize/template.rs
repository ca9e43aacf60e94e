//! Makes a `StatefulSet`'s template follow its resized pods, with no restart.
//!
//! Its controller restarts no pod below the partition, and none that is labelled with the update revision. So the
//! partition is raised with the template, the pods are relabelled, and the partition is put back.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use cli_common::paging::list_all;
use k8s_openapi::api::apps::v1::{StatefulSet, StatefulSetSpec, StatefulSetStatus};
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use kube::api::{Api, ListParams, Patch, PatchParams};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::time::{Instant, sleep};

use super::POLL;
use super::size::Size;
use crate::cluster::Cluster;
use crate::pods::belongs_to;

const REVISION_LABEL: &str = "controller-revision-hash";
const UNFINISHED_ANNOTATION: &str = "pinwarden.io/unfinished-resize";

/// What a later run needs in order to finish. It is on the `StatefulSet` while the partition is raised.
#[derive(Serialize, Deserialize)]
struct Unfinished {
    /// The partition to put back. `None` under `OnDelete`, which has none.
    partition: Option<i32>,
    /// The generation in which only the CPUs of the template changed.
    generation: i64,
}

pub(super) struct Template<'a> {
    cluster: &'a Cluster,
    api: Api<StatefulSet>,
    /// As it was before any pod was resized.
    set: StatefulSet,
    spec: StatefulSetSpec,
    unfinished: Option<Unfinished>,
}

impl<'a> Template<'a> {
    /// Reads the `StatefulSet` of `pods`, and fails unless its template could follow them.
    pub(super) async fn check(cluster: &'a Cluster, name: &str, pods: &[Pod], size: &Size) -> Result<Self> {
        let api = Api::<StatefulSet>::namespaced(cluster.client.clone(), &pods[0].namespace().unwrap_or_default());
        let set = cluster.call("read the StatefulSet", api.get(name)).await?;
        let unfinished = set.annotations().get(UNFINISHED_ANNOTATION).map(|json| serde_json::from_str(json));
        let unfinished: Option<Unfinished> = unfinished.transpose().context(UNFINISHED_ANNOTATION)?;
        let (spec, status) = (set.spec.clone(), set.status.clone().unwrap_or_default());
        let replicas = spec.replicas.unwrap_or(1);
        ensure!(
            usize::try_from(replicas) == Ok(pods.len()),
            "{} of its {replicas} replicas run; wait until all do",
            pods.len()
        );
        if let Some(Unfinished { partition, generation }) = unfinished {
            ensure!(
                set.metadata.generation == Some(generation),
                "it has changed since an unfinished resize; set its partition back to {}, which may restart its pods, \
                 and remove its annotation {UNFINISHED_ANNOTATION}",
                partition.unwrap_or(0)
            );
        } else {
            // Relabelling such a pod would hide the change that it lacks.
            let is_current = |pod: &Pod| pod.labels().get(REVISION_LABEL) == status.update_revision.as_ref();
            ensure!(
                status.observed_generation == set.metadata.generation && pods.iter().all(is_current),
                "not every replica runs its present template; finish that rollout first"
            );
        }
        let template = Self { cluster, api, set, spec, unfinished };
        if !template.has(size) {
            template.patch(template.change(size)?, &PatchParams::default().dry_run()).await?;
        }
        Ok(template)
    }

    /// Whether the `StatefulSet`'s template already has `size`, and no earlier change of it is unfinished.
    pub(super) fn has(&self, size: &Size) -> bool {
        self.unfinished.is_none() && self.spec.template.spec.as_ref().is_some_and(|spec| size.is_in(spec))
    }

    /// Gives the `StatefulSet`'s template `size`, which every replica must have by now.
    pub(super) async fn follow(&self, size: &Size, timeout: Duration) -> Result<()> {
        let mut change = self.change(size)?;
        let before = self.cluster.call("read the StatefulSet", self.api.get(&self.set.name_any())).await?;
        ensure!(before.metadata.generation == self.set.metadata.generation, "someone else changed it meanwhile");
        change["metadata"]["resourceVersion"] = before.resource_version().into();
        let generation = self.patch(change, &PatchParams::default()).await?.metadata.generation;

        let deadline = Instant::now() + timeout;
        let revision = self.wait(generation, deadline, |_| true).await?.update_revision;
        let pods = self.cluster.pods_in(&self.set.namespace().unwrap_or_default());
        let all = self.cluster.call("list the pods", list_all(&pods, ListParams::default())).await?;
        for pod in all.iter().filter(|pod| belongs_to(pod, "StatefulSet", &self.set.name_any())) {
            let name = pod.name_any();
            ensure!(pod.spec.as_ref().is_some_and(|spec| size.is_in(spec)), "{name} was recreated at its old size");
            let label = Patch::Merge(json!({"metadata": {"uid": pod.uid(), "labels": {REVISION_LABEL: revision}}}));
            self.cluster.call("label the pod", pods.patch(&name, &PatchParams::default(), &label)).await?;
        }
        // The controller's cache must have the labels before the partition comes down.
        self.wait(generation, deadline, |status| status.updated_replicas == Some(status.replicas)).await?;
        let mut restore = json!({"metadata": {"annotations": {UNFINISHED_ANNOTATION: null}}});
        if let Some(partition) = self.partition() {
            restore["spec"]["updateStrategy"]["rollingUpdate"]["partition"] = partition.into();
        }
        self.patch(restore, &PatchParams::default()).await.map(drop)
    }

    /// The partition of the rolling update that the operator had set.
    fn partition(&self) -> Option<i32> {
        let strategy = self.spec.update_strategy.clone().unwrap_or_default();
        let present = strategy.rolling_update.and_then(|rolling| rolling.partition).unwrap_or(0);
        let present = (strategy.type_.as_deref() != Some("OnDelete")).then_some(present);
        self.unfinished.as_ref().map_or(present, |unfinished| unfinished.partition)
    }

    /// The patch that sets the size and raises the partition.
    fn change(&self, size: &Size) -> Result<Value> {
        let spec = self.spec.template.spec.as_ref().context("its template has no spec")?;
        let is_repeated = self.unfinished.is_some() && size.is_in(spec);
        let generation = self.set.metadata.generation.unwrap_or(0) + i64::from(!is_repeated);
        let unfinished = serde_json::to_string(&Unfinished { partition: self.partition(), generation })?;
        let mut change = json!({
            "metadata": {"annotations": {UNFINISHED_ANNOTATION: unfinished}},
            "spec": {"template": {"spec": size.patch(spec).context("its template lacks that container")?}},
        });
        if self.partition().is_some() {
            change["spec"]["updateStrategy"]["rollingUpdate"]["partition"] = i32::MAX.into();
        }
        Ok(change)
    }

    /// Patches the `StatefulSet`.
    async fn patch(&self, change: Value, params: &PatchParams) -> Result<StatefulSet> {
        let (name, change) = (self.set.name_any(), Patch::Strategic(change));
        self.cluster.call("change the StatefulSet", self.api.patch(&name, params, &change)).await
    }

    /// Waits until the controller has seen `generation`, and its status satisfies `is_enough`.
    async fn wait(
        &self,
        generation: Option<i64>,
        deadline: Instant,
        is_enough: fn(&StatefulSetStatus) -> bool,
    ) -> Result<StatefulSetStatus> {
        loop {
            let set = self.cluster.call("read the StatefulSet", self.api.get(&self.set.name_any())).await?;
            ensure!(set.metadata.generation == generation, "someone else changed it meanwhile");
            match set.status {
                Some(status) if status.observed_generation == generation && is_enough(&status) => return Ok(status),
                _ => ensure!(Instant::now() < deadline, "its controller did not answer in time"),
            }
            sleep(POLL).await;
        }
    }
}
