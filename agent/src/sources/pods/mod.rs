//! Lists and watches this node's pods.
//!
//! Objects are decoded one at a time from JSON into the slim [`Pod`], so an undecodable pod affects no other. Each
//! watch has a server-side timeout, so one that stays open longer has hung.

mod cache;
#[cfg(test)]
mod tests;

use std::convert::Infallible;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use agent_engine::ids::{NodeName, PodUid};
use agent_engine::pod::Pod;
use agent_engine::text::Text;
use futures_util::{AsyncBufReadExt, AsyncReadExt};
use kube::Client;
use kube::api::{ListParams, WatchParams};
use kube::core::Request;
use serde::Deserialize;
use serde_json::value::RawValue;
use tokio::sync::watch;
use tokio::time::{Instant, sleep, sleep_until, timeout};

pub(crate) use self::cache::PodCache;

use self::cache::{Decoded, PodUpdate, Undecodable};

use cli_common::network_error::describe;

const PODS: &str = "/api/v1/pods";
const LIST_LIMIT: u64 = 256 << 20;
/// Above the largest object that the API server stores.
const EVENT_LIMIT: u64 = 16 << 20;

const GONE: u16 = 410;

#[derive(Clone, Copy)]
struct Timing {
    /// Each watch lasts from this long to twice as long.
    watch_seconds: u32,
    /// The timeout of a list, and the grace period after `watch_seconds`.
    timeout: Duration,
    first_retry: Duration,
    max_retry: Duration,
    /// How long without an error starts the back-off afresh.
    reset_after: Duration,
}

/// Those of client-go's reflector.
const TIMING: Timing = Timing {
    watch_seconds: 300,
    timeout: Duration::from_secs(15),
    first_retry: Duration::from_millis(800),
    max_retry: Duration::from_secs(30),
    reset_after: Duration::from_mins(2),
};

/// Watches the pods in a separate task, until the receiver is dropped. The watch never waits for the reader.
pub(crate) fn follow(client: Client, node: &NodeName) -> watch::Receiver<PodCache> {
    let (known, receiver) = watch::channel(PodCache::default());
    spawn(TIMING, client, node, known);
    receiver
}

/// Lists the node's pods once, leaving out undecodable ones.
pub(crate) async fn list(client: &Client, node: &NodeName) -> Result<Vec<Arc<Pod>>, PodsError> {
    Ok(NodePods::new(TIMING, client.clone(), node).list().await?.0.into_iter().flatten().collect())
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum PodsError {
    #[error("the API server refuses: {0}; allow the agent to list and watch pods")]
    Forbidden(Text),
    #[error("the API server is away: {0}")]
    Unavailable(Text),
    #[error("the API server has stopped answering")]
    Timeout,
    #[error("the API server's answer cannot be read: {0}")]
    Malformed(Text),
    #[error("the API server's answer is larger than the limit of {} MiB", .0 >> 20)]
    TooLarge(u64),
    #[error("the API server no longer has the version being watched")]
    Expired,
}

impl PodsError {
    /// Classifies an HTTP status code from the API server.
    fn from_code(code: u16, message: String) -> Self {
        match code {
            401 | 403 => Self::Forbidden(message.into()),
            GONE => Self::Expired,
            _ => Self::Unavailable(message.into()),
        }
    }

    /// The error for a response of the API server that cannot be decoded.
    fn malformed(cause: impl std::fmt::Display) -> Self {
        Self::Malformed(Text::excerpt(&cause.to_string()))
    }
}

impl From<kube::Error> for PodsError {
    fn from(error: kube::Error) -> Self {
        let code = if let kube::Error::Api(status) = &error { status.code } else { 0 };
        Self::from_code(code, describe(&error))
    }
}

impl From<std::io::Error> for PodsError {
    fn from(error: std::io::Error) -> Self {
        Self::Unavailable(describe(&error).into())
    }
}

/// Spawns the task that keeps `cache` current until its receivers are dropped.
fn spawn(timing: Timing, client: Client, node: &NodeName, cache: watch::Sender<PodCache>) {
    let pods = NodePods::new(timing, client, node);
    tokio::spawn(async move {
        tokio::select! {
            () = cache.closed() => {}
            never = pods.follow(&cache) => match never {},
        }
    });
}

struct NodePods {
    timing: Timing,
    client: Client,
    selector: String,
}

impl NodePods {
    /// Prepares to list and watch the pods of `node`.
    fn new(timing: Timing, client: Client, node: &NodeName) -> Self {
        Self { timing, client, selector: format!("spec.nodeName={}", node.raw()) }
    }

    /// Lists and watches forever, retrying with exponential backoff.
    async fn follow(&self, cache: &watch::Sender<PodCache>) -> Infallible {
        let mut delay = self.timing.first_retry;
        loop {
            let began = Instant::now();
            let Err(error) = self.sync_and_watch(cache).await;
            if !matches!(error, PodsError::Expired) {
                cache.send_modify(|pods| pods.apply(PodUpdate::Down(error.to_string().into())));
            }
            if began.elapsed() > self.timing.reset_after {
                delay = self.timing.first_retry;
            }
            // Add jitter: every node loses the API server at once, and they should not all reconnect at once.
            sleep(delay.mul_f64(1.0 + fastrand::f64())).await;
            delay = (delay * 2).min(self.timing.max_retry);
        }
    }

    /// Lists the pods into `cache`, and then renews the watch until an error.
    async fn sync_and_watch(&self, cache: &watch::Sender<PodCache>) -> Result<Infallible, PodsError> {
        let (pods, mut version) = self.list().await?;
        cache.send_modify(|cache| cache.apply(PodUpdate::Listed(pods)));
        loop {
            let seconds = fastrand::u32(self.timing.watch_seconds..2 * self.timing.watch_seconds);
            let deadline = Duration::from_secs(seconds.into()) + self.timing.timeout;
            let earliest_next = Instant::now() + self.timing.first_retry;
            timeout(deadline, self.watch_once(seconds, &mut version, cache))
                .await
                .map_err(|_| PodsError::Timeout)??;
            sleep_until(earliest_next).await;
        }
    }

    /// Lists the pods, and returns them with the list's resource version.
    async fn list(&self) -> Result<(Vec<Decoded>, String), PodsError> {
        // From the server's cache, as kubelet lists: otherwise each node makes etcd scan the cluster's pods.
        let request = Request::new(PODS).list(&ListParams::default().fields(&self.selector).match_any());
        let fetch = async {
            let mut body = Vec::new();
            let answer = self.client.request_stream(request.map_err(kube::Error::BuildRequest)?).await?;
            // Not `read_to_end`, which zeroes all the spare room again after each wait.
            futures_util::io::copy_buf(answer.take(LIST_LIMIT), &mut body).await?;
            ensure_below(LIST_LIMIT, &body).map(|()| body)
        };
        let body = timeout(self.timing.timeout, fetch).await.map_err(|_| PodsError::Timeout)??;
        let list: List = serde_json::from_slice(&body).map_err(PodsError::malformed)?;
        let mut pods = Vec::new();
        for item in list.items.unwrap_or_default() {
            pods.push(decode(item)?);
            tokio::task::coop::consume_budget().await;
        }
        Ok((pods, list.metadata.resource_version))
    }

    /// Applies one watch request's events to `cache`, advancing the resource version in `version`.
    async fn watch_once(
        &self,
        seconds: u32,
        version: &mut String,
        cache: &watch::Sender<PodCache>,
    ) -> Result<(), PodsError> {
        let parameters = WatchParams::default().fields(&self.selector).timeout(seconds);
        let request = Request::new(PODS).watch(&parameters, version).map_err(kube::Error::BuildRequest)?;
        let mut answer = pin!(self.client.request_stream(request).await?);
        loop {
            let mut line = Vec::new();
            if answer.as_mut().take(EVENT_LIMIT).read_until(b'\n', &mut line).await? == 0 {
                return Ok(());
            }
            ensure_below(EVENT_LIMIT, &line)?;
            let event: WatchEvent = serde_json::from_slice(&line).map_err(PodsError::malformed)?;
            let header: Header = serde_json::from_str(event.object.get()).map_err(PodsError::malformed)?;
            let update = match event.kind {
                WatchEventKind::Added | WatchEventKind::Modified => Some(PodUpdate::Changed(decode(event.object)?)),
                WatchEventKind::Deleted => Some(PodUpdate::Deleted(header.metadata.kubelet_uid())),
                WatchEventKind::Bookmark => None,
                WatchEventKind::Error => return Err(PodsError::from_code(header.code, header.message)),
            };
            *version = header.metadata.resource_version;
            if let Some(update) = update {
                cache.send_modify(|pods| pods.apply(update));
            }
        }
    }
}

/// Fails if `answer` reached `limit`, where reading stops, so that it was truncated.
fn ensure_below(limit: u64, answer: &[u8]) -> Result<(), PodsError> {
    if (answer.len() as u64) < limit { Ok(()) } else { Err(PodsError::TooLarge(limit)) }
}

/// Decodes a pod. The outer error is only for an object whose metadata cannot be decoded either.
fn decode(object: &RawValue) -> Result<Decoded, PodsError> {
    let why = match serde_json::from_str(object.get()) {
        Ok(pod) => return Ok(Ok(pod)),
        Err(error) => Text::message(error),
    };
    let metadata = serde_json::from_str::<Header>(object.get()).map_err(PodsError::malformed)?.metadata;
    tracing::warn!("pod {}/{} cannot be decoded: {why}", metadata.namespace, metadata.name);
    Ok(Err(Undecodable { uid: metadata.kubelet_uid(), why }))
}

#[derive(Deserialize)]
struct List<'a> {
    metadata: WatchMetadata,
    #[serde(borrow)]
    items: Option<Vec<&'a RawValue>>,
}

#[derive(Deserialize)]
struct WatchEvent<'a> {
    #[serde(rename = "type")]
    kind: WatchEventKind,
    #[serde(borrow)]
    object: &'a RawValue,
}

#[derive(Deserialize)]
#[serde(rename_all = "UPPERCASE")]
enum WatchEventKind {
    Added,
    Modified,
    Deleted,
    Bookmark,
    Error,
}

/// The fields that the watch needs from a pod, a bookmark or an error.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Header {
    metadata: WatchMetadata,
    code: u16,
    message: String,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct WatchMetadata {
    namespace: Text,
    name: Text,
    uid: PodUid,
    resource_version: String,
    annotations: Option<MirrorAnnotation>,
}

#[derive(Deserialize)]
struct MirrorAnnotation {
    #[serde(rename = "kubernetes.io/config.mirror")]
    uid: Option<PodUid>,
}

impl WatchMetadata {
    /// The pod's UID in kubelet's files, as [`Pod::kubelet_uid`] finds it.
    fn kubelet_uid(&self) -> PodUid {
        self.annotations.as_ref().and_then(|mirror| mirror.uid.as_ref()).unwrap_or(&self.uid).clone()
    }
}
