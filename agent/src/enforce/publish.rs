//! Patches the annotations and the condition of `manage` onto pods, off the state task.

use std::collections::HashMap;
use std::mem;
use std::sync::Arc;
use std::time::{Duration, Instant};

use agent_engine::enforce::Annotations;
use agent_engine::pod::{
    BASELINE_ANNOTATION, CPUS_ANNOTATION, CPUS_ASSIGNED_CONDITION, Condition, Pod, SIZES_ANNOTATION,
};
use agent_engine::time::Timestamp;
use k8s_openapi::api::core::v1::Pod as ApiPod;
use kube::api::{Api, Patch, PatchParams};
use serde_json::json;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use cli_common::network_error::describe;

pub(super) const REQUEST_TIMEOUT: Duration = Duration::from_secs(15);
/// The wait between rounds. It lets the pod watch see a patch, and rate-limits a fight with another editor.
const PAUSE: Duration = Duration::from_secs(1);
const RETRY: Duration = Duration::from_secs(10);

pub(super) type PendingPatches = Vec<(Arc<Pod>, PodPatch)>;

#[derive(Clone)]
pub(super) enum PodPatch {
    Annotations(Annotations),
    /// `None` removes the condition.
    Condition(Option<Condition>),
}

/// Starts the task that patches pods. Send the full list after each judgement; only the latest list is used.
pub(super) fn start(client: kube::Client) -> watch::Sender<PendingPatches> {
    let (sender, mut latest) = watch::channel(PendingPatches::new());
    tokio::spawn(async move {
        // Failure times by pod and patch kind, so that a patch which always fails delays no other.
        let mut failed = HashMap::new();
        while let Ok(outdated) = latest.wait_for(|outdated| !outdated.is_empty()).await.map(|list| list.clone()) {
            let key = |pod: &Pod, change: &PodPatch| (pod.metadata.uid.clone(), mem::discriminant(change));
            failed.retain(|known, _| outdated.iter().any(|(pod, change)| key(pod, change) == *known));
            for (pod, change) in &outdated {
                let last: Option<&Instant> = failed.get(&key(pod, change));
                if last.is_some_and(|at| at.elapsed() < RETRY) {
                    continue;
                }
                let Err(error) = patch(&client, pod, change).await else { continue };
                if failed.insert(key(pod, change), Instant::now()).is_none() {
                    tracing::warn!("{error}; trying again");
                }
            }
            sleep(PAUSE).await;
        }
    });
    sender
}

/// Sends one patch to the API server. A deleted pod counts as success.
pub(super) async fn patch(client: &kube::Client, pod: &Pod, change: &PodPatch) -> Result<(), String> {
    let (name, namespace) = (&pod.metadata.name, &pod.metadata.namespace);
    let (api, params) = (Api::<ApiPod>::namespaced(client.clone(), namespace.raw()), PatchParams::default());
    // With the UID, the patch cannot land on a new pod of the same name.
    let uid = &pod.metadata.uid;
    let send = async {
        match change {
            PodPatch::Annotations(Annotations { cpus, baseline, sizes }) => {
                let annotations =
                    json!({CPUS_ANNOTATION: cpus, BASELINE_ANNOTATION: baseline, SIZES_ANNOTATION: sizes});
                let patch = Patch::Merge(json!({"metadata": {"uid": uid, "annotations": annotations}}));
                api.patch_metadata(name.raw(), &params, &patch).await.map(drop)
            }
            PodPatch::Condition(condition) => {
                let entry = condition.clone().map_or_else(
                    || json!({"type": CPUS_ASSIGNED_CONDITION, "$patch": "delete"}),
                    |due| {
                        json!(Condition {
                            last_transition_time: due.last_transition_time.or(Some(Timestamp::now())),
                            ..due
                        })
                    },
                );
                let patch = Patch::Strategic(json!({"metadata": {"uid": uid}, "status": {"conditions": [entry]}}));
                api.patch_status(name.raw(), &params, &patch).await.map(drop)
            }
        }
    };
    let why = match timeout(REQUEST_TIMEOUT, send).await {
        Ok(Ok(())) => return Ok(()),
        Ok(Err(kube::Error::Api(answer))) if answer.code == 404 => return Ok(()),
        Ok(Err(error)) => describe(&error),
        Err(_) => "the API server did not answer".to_owned(),
    };
    let what = if matches!(change, PodPatch::Annotations(_)) { "annotations" } else { "condition" };
    Err(format!("cannot change the {what} of {namespace}/{name}: {}", agent_engine::text::Text::from(why)))
}
