//! Patches the annotations of `manage` onto pods, off the state task.

use std::sync::Arc;
use std::time::Duration;

use agent_engine::enforce::Annotations;
use agent_engine::pod::{BASELINE_ANNOTATION, CPUS_ANNOTATION, Pod};
use k8s_openapi::api::core::v1::Pod as ApiPod;
use kube::api::{Api, Patch, PatchParams};
use serde_json::json;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use crate::sources::api::describe;

pub(super) const REQUEST_LIMIT: Duration = Duration::from_secs(15);
/// Gives the watch time to bring a patch back, and limits the rate against someone who keeps editing.
const PAUSE: Duration = Duration::from_secs(1);
const RETRY: Duration = Duration::from_secs(10);

pub(super) type Outdated = Vec<(Arc<Pod>, Annotations)>;

/// Send it the whole list after each judgement; it works from the latest.
pub(super) fn start(client: kube::Client) -> watch::Sender<Outdated> {
    let (sender, mut latest) = watch::channel(Outdated::new());
    tokio::spawn(async move {
        let mut last_error = None;
        while let Ok(outdated) = latest.wait_for(|outdated| !outdated.is_empty()).await.map(|list| list.clone()) {
            let mut error = None;
            for (pod, annotations) in &outdated {
                error = patch(&client, pod, annotations).await.err().or(error);
            }
            if let Some(error) = error.as_ref().filter(|_| error != last_error) {
                tracing::warn!("{error}; trying again");
            }
            sleep(if error.is_some() { RETRY } else { PAUSE }).await;
            last_error = error;
        }
    });
    sender
}

/// A pod that is gone needs no annotations.
pub(super) async fn patch(client: &kube::Client, pod: &Pod, annotations: &Annotations) -> Result<(), String> {
    let (name, namespace) = (&pod.metadata.name, &pod.metadata.namespace);
    // With the UID, the patch cannot land on a new pod of the same name.
    let annotations = json!({CPUS_ANNOTATION: annotations.cpus, BASELINE_ANNOTATION: annotations.baseline});
    let patch = Patch::Merge(json!({"metadata": {"uid": pod.metadata.uid, "annotations": annotations}}));
    let api = Api::<ApiPod>::namespaced(client.clone(), namespace.raw());
    let why = match timeout(REQUEST_LIMIT, api.patch_metadata(name.raw(), &PatchParams::default(), &patch)).await {
        Ok(Ok(_)) => return Ok(()),
        Ok(Err(kube::Error::Api(answer))) if answer.code == 404 => return Ok(()),
        Ok(Err(error)) => describe(&error),
        Err(_) => "the API server did not answer".to_owned(),
    };
    Err(format!("cannot change the annotations of {namespace}/{name}: {}", agent_engine::text::Text::from(why)))
}
