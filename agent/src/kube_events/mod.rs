//! Kubernetes Events on pods. The state task queues them, and a separate task sends them.

mod notes;

use std::collections::VecDeque;

use agent_engine::journal::Write;
use agent_engine::pod::Pod;
use agent_engine::status::{Change, Incident};
use agent_engine::text::Text;
use agent_engine::time::{Duration, Timestamp};
use agent_engine::view::{NodeView, Source};
use k8s_openapi::api::core::v1::{Event, EventSource, ObjectReference};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ObjectMeta, Time};
use kube::api::{Api, PostParams};
use tokio::sync::mpsc;

use self::notes::{Note, Notes};
use crate::clock;
use crate::metrics::{EventResult, Metrics};

const COMPONENT: &str = "pinwarden";
/// Events that may wait for the API server; more are dropped.
const QUEUE: usize = 512;
/// The API server's limit for Events of the newer API.
const MESSAGE_BYTES: usize = 1024;
/// Leaves room for a suffix within the 253 bytes of an object's name.
const NAME_BYTES: usize = 230;
const SEND_INTERVAL: Duration = Duration::from_millis(100);
const REQUEST_TIMEOUT: Duration = Duration::from_secs(15);
const RETRY: Duration = Duration::from_secs(5);

pub(crate) struct Events {
    notes: Notes,
    /// Notes whose pod is unknown, waiting for the pod watch to come up.
    pending_notes: VecDeque<Note>,
    /// Events with their steady-clock times, since the wall clock may be stepped while they are queued.
    queue: Option<mpsc::Sender<(Event, Timestamp)>>,
    serial: i128,
    metrics: Metrics,
}

impl Events {
    /// Starts the sender, inside the Tokio runtime. With no client, nothing is sent.
    /// `resumed` are the journal's open incidents.
    pub(crate) fn start(client: Option<kube::Client>, resumed: &[Incident], metrics: Metrics) -> Self {
        let queue = client.map(|client| {
            let (queue, events) = mpsc::channel(QUEUE);
            tokio::spawn(send_all(client, events, metrics.clone()));
            queue
        });
        Self {
            notes: Notes::resume(resumed, metrics.clone()),
            pending_notes: VecDeque::new(),
            queue,
            serial: 0,
            metrics,
        }
    }

    /// Queues Events for a judgement's changes and for newly refused resizes.
    pub(crate) fn record(&mut self, view: &NodeView, changes: &[Change]) {
        let now = clock::now();
        self.pending_notes.extend(changes.iter().flat_map(|change| self.notes.of_change(change, now)));
        self.pending_notes.extend(self.notes.of_refusals(&view.notices, now));
        self.enqueue_pending(view);
    }

    /// Queues the Event for one of the agent's cpuset writes.
    pub(crate) fn record_write(&mut self, view: &NodeView, write: &Write) {
        self.pending_notes.extend(self.notes.of_write(write));
        self.enqueue_pending(view);
    }

    /// Looks up each pending note's pod and queues its Event. Notes on unknown pods wait only while the watch is down.
    fn enqueue_pending(&mut self, view: &NodeView) {
        let notes = std::mem::take(&mut self.pending_notes);
        let Some(queue) = &self.queue else { return };
        for note in notes {
            if let Some(pod) = view.pods.get(&note.pod) {
                self.serial = note.at.as_nanosecond().max(self.serial + 1);
                let at = note.at;
                if queue.try_send((event(note, pod, view, self.serial), at)).is_err() {
                    self.metrics.count_event(EventResult::Dropped);
                }
            } else if !view.is_up(Source::Pods) && self.pending_notes.len() < QUEUE {
                self.pending_notes.push_back(note);
            } else {
                self.metrics.count_event(EventResult::Dropped);
            }
        }
    }
}

/// Builds the Event for `note`. `serial` makes its name unique.
fn event(note: Note, pod: &Pod, view: &NodeView, serial: i128) -> Event {
    let (name, namespace) = (pod.metadata.name.raw(), Some(pod.metadata.namespace.raw().to_owned()));
    let prefix = name[..name.floor_char_boundary(NAME_BYTES)].trim_end_matches(['.', '-']);
    let mut message = note.message;
    message.truncate(message.floor_char_boundary(MESSAGE_BYTES));
    Event {
        // A fixed name makes retries idempotent.
        metadata: ObjectMeta {
            name: Some(format!("{prefix}.{serial:x}")),
            namespace: namespace.clone(),
            ..ObjectMeta::default()
        },
        involved_object: ObjectReference {
            api_version: Some("v1".into()),
            kind: Some("Pod".into()),
            name: Some(name.to_owned()),
            namespace,
            // `kubectl describe` looks for the API's UID, also for a static pod.
            uid: Some(pod.metadata.uid.raw().to_owned()),
            ..ObjectReference::default()
        },
        type_: Some(note.event_type.to_string()),
        reason: Some(note.reason.into()),
        message: Some(message),
        source: Some(EventSource { component: Some(COMPONENT.into()), host: Some(view.node.raw().to_owned()) }),
        reporting_component: Some(COMPONENT.into()),
        reporting_instance: Some(view.node.raw().to_owned()),
        count: Some(1),
        ..Event::default()
    }
}

/// Sends Events in order. Retries while the API server is unavailable, and drops an Event that it rejects.
async fn send_all(client: kube::Client, mut events: mpsc::Receiver<(Event, Timestamp)>, metrics: Metrics) {
    let (mut refused, parameters) = (None, PostParams::default());
    while let Some((mut event, at)) = events.recv().await {
        let api = Api::<Event>::namespaced(client.clone(), event.metadata.namespace.as_deref().unwrap_or_default());
        let mut is_waiting = false;
        let result = loop {
            let time = k8s_openapi::jiff::Timestamp::from_second(clock::to_wall().apply(at).as_second()).ok().map(Time);
            (event.first_timestamp, event.last_timestamp) = (time.clone(), time);
            match tokio::time::timeout(REQUEST_TIMEOUT, api.create(&parameters, &event)).await {
                Ok(Ok(_)) => break EventResult::Sent,
                Ok(Err(kube::Error::Api(answer))) if answer.code == 409 => break EventResult::Sent,
                Ok(Err(kube::Error::Api(answer))) if answer.code < 500 && answer.code != 429 => {
                    if refused.replace(answer.code) != Some(answer.code) {
                        tracing::warn!("the API server refused an Event: {:?}", answer.message);
                    }
                    break EventResult::Failed;
                }
                failure => {
                    if !std::mem::replace(&mut is_waiting, true) {
                        let cause = failure.ok().and_then(Result::err).map_or("no answer".into(), Text::message);
                        tracing::warn!("Events wait for the API server: {cause}");
                    }
                    metrics.count_event(EventResult::Failed);
                    tokio::time::sleep(RETRY).await;
                }
            }
        };
        metrics.count_event(result);
        tokio::time::sleep(SEND_INTERVAL).await;
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use serde_json::json;

    use super::notes::tests::incident;
    use super::*;

    #[test]
    fn an_event_waits_for_its_pod_and_names_a_static_one_by_the_api_uid() {
        let (queue, mut sent) = mpsc::channel(QUEUE);
        let mut events = Events { queue: Some(queue), ..Events::start(None, &[], Metrics::default()) };
        let mut view = NodeView::default();
        events.record(&view, &[Change::IncidentOpened(incident(1, &["hash"]))]);
        assert!(sent.try_recv().is_err());

        let metadata = json!({"name": "p", "uid": "api", "annotations": {"kubernetes.io/config.mirror": "hash"}});
        view.pods.insert("hash".into(), Arc::new(serde_json::from_value(json!({"metadata": metadata})).unwrap()));
        events.record(&view, &[]);
        assert_eq!(sent.try_recv().unwrap().0.involved_object.uid.as_deref(), Some("api"));
    }
}
