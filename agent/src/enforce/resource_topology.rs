//! `--publish-topology`: keeps the node's `NodeResourceTopology` current, off the state task.

use std::path::Path;
use std::time::Duration;

use agent_engine::ids::NodeName;
use agent_engine::scheduler::ResourceTopology;
use agent_engine::status::{FindingKind, Status};
use agent_engine::text::Text;
use agent_engine::view::{NodeView, Notice};
use cli_common::network_error::describe;
use kube::api::{Api, ApiResource, DeleteParams, DynamicObject, GroupVersionKind, Patch, PatchParams};
use serde_json::json;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use super::publish::REQUEST_TIMEOUT;
use crate::config::NodeFlags;
use crate::sources::numa;

const FIELD_MANAGER: &str = "pinwarden";
/// Applying an unchanged object writes nothing. It follows the free huge pages, and notices another publisher.
const REFRESH: Duration = Duration::from_mins(1);
const RETRY: Duration = Duration::from_secs(10);
const SPACING: Duration = Duration::from_millis(200);
const NO_ANSWER: &str = "the API server did not answer";

pub(super) struct TopologyPublisher {
    wanted: watch::Sender<Option<ResourceTopology>>,
    failure: watch::Receiver<Option<Text>>,
}

impl TopologyPublisher {
    /// Starts the task that publishes the node's `NodeResourceTopology`.
    pub(super) fn start(client: kube::Client, node: &NodeFlags) -> Self {
        let ((wanted, mut latest), (report, failure)) = (watch::channel(None), watch::channel(None));
        let (objects, name, sys_root) = (objects(client), node.node_name(), node.sys_root.clone());
        tokio::spawn(async move {
            while let Ok(Some(topology)) = latest.wait_for(Option::is_some).await.map(|topology| topology.clone()) {
                let outcome = apply(&objects, &name, &sys_root, &topology).await;
                let next = if outcome.is_ok() { REFRESH } else { RETRY };
                report.send_replace(outcome.err().map(Text::from));
                sleep(SPACING).await;
                // Either a change or the timeout starts the next round.
                let _ = timeout(next, latest.changed()).await;
            }
        });
        Self { wanted, failure }
    }

    /// Updates the `NodeResourceTopology` from a judgement. While the node is not known, the object stays as it is.
    pub(super) fn follow(&self, view: &NodeView, status: &Status) {
        super::outlets::replace_if_different(&self.wanted, ResourceTopology::of(view, status));
    }

    /// The `topology_unpublished` finding, if the last attempt to publish failed.
    pub(super) fn notice(&self) -> Option<Notice> {
        let message = format!("its NodeResourceTopology is not published: {}", self.failure.borrow().as_ref()?.raw());
        Some(Notice::of_node(FindingKind::TopologyUnpublished, message.into()))
    }
}

/// The API of `NodeResourceTopology` objects.
fn objects(client: kube::Client) -> Api<DynamicObject> {
    let kind = GroupVersionKind::gvk("topology.node.k8s.io", "v1alpha2", "NodeResourceTopology");
    Api::all_with(client, &ApiResource::from_gvk_with_plural(&kind, "noderesourcetopologies"))
}

/// Applies the `NodeResourceTopology` without force, so that the API server refuses to overwrite another publisher's.
async fn apply(
    objects: &Api<DynamicObject>,
    node: &NodeName,
    sys_root: &Path,
    topology: &ResourceTopology,
) -> Result<(), String> {
    let mut object = topology.fields(&numa::memory(sys_root).map_err(|error| error.to_string())?);
    (object["apiVersion"], object["kind"]) = ("topology.node.k8s.io/v1alpha2".into(), "NodeResourceTopology".into());
    object["metadata"] = json!({"name": node});
    let (params, patch) = (PatchParams::apply(FIELD_MANAGER), Patch::Apply(object));
    match timeout(REQUEST_TIMEOUT, objects.patch(node.raw(), &params, &patch)).await.map_err(|_| NO_ANSWER)? {
        Ok(_) => Ok(()),
        Err(kube::Error::Api(answer)) if answer.code == 409 => Err(format!(
            "another publisher has it, so pinwarden stands back ({})",
            Text::excerpt(answer.message.lines().next().unwrap_or_default())
        )),
        Err(kube::Error::Api(answer)) if answer.code == 404 => {
            Err("the cluster lacks its CustomResourceDefinition".into())
        }
        Err(error) => Err(describe(&error)),
    }
}

/// Deletes the node's object if pinwarden alone wrote it, since a stale one misleads the scheduler.
pub(super) async fn withdraw(client: kube::Client, node: &NodeName) -> Result<(), String> {
    let objects = objects(client);
    let delete_ours = async {
        let writers = objects.get(node.raw()).await?.metadata.managed_fields.unwrap_or_default();
        if !writers.is_empty() && writers.iter().all(|writer| writer.manager.as_deref() == Some(FIELD_MANAGER)) {
            objects.delete(node.raw(), &DeleteParams::default()).await?;
        }
        kube::Result::Ok(())
    };
    match timeout(REQUEST_TIMEOUT, delete_ours).await.map_err(|_| NO_ANSWER)? {
        // An agent that may not read it has not published it either.
        Err(kube::Error::Api(answer)) if [403, 404].contains(&answer.code) => Ok(()),
        outcome => outcome.map_err(|error| describe(&error)),
    }
}
