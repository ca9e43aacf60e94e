//! The waits of the chart's uninstall hook: on each node for the agent, and in the cluster for each node's `release`.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::path::Path;
use std::time::Duration;

use agent_engine::text::Text;
use anyhow::{Context, Result};
use cli_common::input::InputError;
use cli_common::network_error::describe;
use cli_common::paging::list_all;
use k8s_openapi::api::apps::v1::DaemonSet;
use k8s_openapi::api::core::v1::{Event, Node, Pod};
use kube::Client;
use kube::api::{Api, ListParams, PostParams};
use serde_json::json;
use tokio::time::{Instant, sleep, timeout, timeout_at};

use crate::config::NodeFlags;
use crate::sources::api;

const POLL: Duration = Duration::from_secs(2);
const EVENTS_TIMEOUT: Duration = Duration::from_secs(20);

/// The nodes that are not released, each with the reason.
#[derive(Default)]
struct Progress {
    left: BTreeMap<String, Text>,
    /// Whether the `DaemonSet` has a pod for each of its nodes. A node with none is not released, and cannot be named.
    has_every_pod: bool,
    /// Whether waiting longer could change that.
    is_final: bool,
}

/// Blocks while an agent has the lock on the state directory.
pub(crate) fn wait_for_agent_to_exit(state_dir: &Path) -> Result<(), InputError> {
    File::open(state_dir).and_then(|dir| dir.lock()).map_err(|error| InputError::io(state_dir, error))
}

/// Waits up to `limit` for the pods of `daemonset` to run `release`, and reports each node that is not released in the
/// log and in an Event. It still succeeds then, because an error would make Helm fail the uninstall.
pub(crate) async fn wait_for_nodes(flags: &NodeFlags, daemonset: &str, limit: Duration) -> Result<()> {
    let client = api::client(flags).await?.context("there are no credentials for the API server")?;
    let (deadline, mut progress) = (Instant::now() + limit, None);
    while let Ok(read) = timeout_at(deadline, read_progress(&client, daemonset)).await {
        progress = read.inspect_err(|error| tracing::warn!("{}", describe(error))).ok().or(progress);
        if progress.as_ref().is_some_and(|progress| progress.is_final) || Instant::now() >= deadline {
            break;
        }
        sleep(POLL).await;
    }
    let Progress { left, has_every_pod, .. } =
        progress.context("the API server did not say which nodes are released")?;
    if !has_every_pod {
        tracing::warn!(
            "DaemonSet {daemonset} has not made a pod for every node, so some are not released; its Events say why. \
             Run `pinwarden release` on each node that has no such pod"
        );
    } else if left.is_empty() {
        tracing::info!("every node is released");
    }
    let messages = left
        .iter()
        .map(|(node, why)| (node, format!("node {node} is not released: {why}; run `pinwarden release` on it")));
    let messages: Vec<_> = messages.inspect(|(_, message)| tracing::warn!("{message}")).collect();
    let post_all = async {
        for (node, message) in messages {
            post_event(&client, node, &message).await?;
        }
        anyhow::Ok(())
    };
    if let Err(error) = timeout(EVENTS_TIMEOUT, post_all).await.unwrap_or_else(|late| Err(late.into())) {
        tracing::warn!("not every such node has an Event: {error}");
    }
    Ok(())
}

/// Finds, from the `DaemonSet`'s pods, which nodes have been released and which have not.
async fn read_progress(client: &Client, daemonset: &str) -> kube::Result<Progress> {
    let set = Api::<DaemonSet>::default_namespaced(client.clone()).get(daemonset).await?;
    let labels = set.spec.selector.match_labels.unwrap_or_default();
    let selector: Vec<_> = labels.iter().map(|(name, value)| format!("{name}={value}")).collect();
    let pods =
        list_all(&Api::<Pod>::default_namespaced(client.clone()), ListParams::default().labels(&selector.join(",")))
            .await?;
    let status = set.status.filter(|status| status.observed_generation.is_some());
    let has_every_pod = status
        .is_some_and(|status| usize::try_from(status.desired_number_scheduled).is_ok_and(|all| pods.len() >= all));

    let mut left: BTreeMap<_, _> =
        pods.iter().filter_map(|pod| Some((node_of(pod)?, why_not_released(pod)?))).collect();
    let nodes = list_all(&Api::<Node>::all(client.clone()), ListParams::default()).await?;
    let ready: BTreeSet<_> = nodes.into_iter().filter(is_ready).filter_map(|node| node.metadata.name).collect();
    left.iter_mut().filter(|(node, _)| !ready.contains(*node)).for_each(|(_, why)| *why = "it is unreachable".into());
    Ok(Progress { is_final: has_every_pod && !left.keys().any(|node| ready.contains(node)), left, has_every_pod })
}

/// The node that a `DaemonSet`'s pod is for, also before it is scheduled.
fn node_of(pod: &Pod) -> Option<String> {
    let spec = pod.spec.as_ref()?;
    let required =
        || spec.affinity.as_ref()?.node_affinity.as_ref()?.required_during_scheduling_ignored_during_execution.as_ref();
    let named = || required()?.node_selector_terms.first()?.match_fields.as_ref()?.first()?.values.as_ref()?.first();
    spec.node_name.as_ref().or_else(named).cloned()
}

/// Why a node's `release` has not succeeded; `None` once the pod's init container, which runs it, has.
fn why_not_released(pod: &Pod) -> Option<Text> {
    let status = pod.status.as_ref().and_then(|status| status.init_container_statuses.as_ref()?.first());
    let runs = status.into_iter().flat_map(|status| [&status.state, &status.last_state]);
    match runs.flatten().find_map(|state| state.terminated.as_ref()) {
        Some(end) if end.exit_code == 0 => None,
        Some(end) => Some(Text::message(end.message.as_deref().unwrap_or("`release` failed").trim())),
        None => Some("its pod did not run `release` in time".into()),
    }
}

/// Whether the node's `Ready` condition is true.
fn is_ready(node: &Node) -> bool {
    let mut conditions = node.status.iter().filter_map(|status| status.conditions.as_ref()).flatten();
    conditions.any(|condition| condition.type_ == "Ready" && condition.status == "True")
}

/// Posts a warning Event on a node that was not released.
async fn post_event(client: &Client, node: &str, message: &str) -> Result<()> {
    let now = jiff::Timestamp::now();
    let event = json!({
        "metadata": {"generateName": "pinwarden-"},
        "involvedObject": {"kind": "Node", "name": node, "uid": node},
        "type": "Warning", "reason": "CPUsNotReleased", "message": message, "source": {"component": "pinwarden"},
        "count": 1, "firstTimestamp": now, "lastTimestamp": now,
    });
    let events = Api::<Event>::namespaced(client.clone(), "default");
    Ok(events.create(&PostParams::default(), &serde_json::from_value(event)?).await.map(drop)?)
}
