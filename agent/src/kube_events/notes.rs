//! Decides which Events to emit, and rate-limits them.

use std::collections::{BTreeMap, BTreeSet};

use agent_engine::ids::{ContainerKey, PodUid};
use agent_engine::journal::{UNNAMED, Write, WriteResult};
use agent_engine::rate_limit::TokenBucket;
use agent_engine::status::{Change, Finding, FindingKind, Incident, IncidentId, Severity};
use agent_engine::text::Text;
use agent_engine::time::{Duration, Timestamp, format_duration};
use agent_engine::view::Notice;

use crate::clock;
use crate::metrics::{EventResult, Metrics};

/// The rate limit for each pod and category of Event.
const RATE_LIMIT: TokenBucket = TokenBucket::new(10, Duration::from_mins(1));

/// An Event's `type`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display)]
pub(super) enum EventType {
    Normal,
    Warning,
}

/// Each category has its own rate limit, so that a burst of writes cannot silence an incident.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Category {
    Incident,
    Advice,
    Write,
}

/// An Event before its pod has been looked up.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Note {
    pub pod: PodUid,
    pub event_type: EventType,
    pub reason: &'static str,
    pub message: String,
    pub at: Timestamp,
}

#[derive(Debug, Default)]
pub(super) struct Notes {
    /// For each open incident, the pods that got its opening Event.
    notified: BTreeMap<IncidentId, BTreeSet<PodUid>>,
    refusals: BTreeSet<(ContainerKey, Text)>,
    rate_limits: BTreeMap<(PodUid, Category), TokenBucket>,
    metrics: Metrics,
}

impl Notes {
    /// Resumes an earlier run's open incidents, whose pods already got their opening Event.
    pub(super) fn resume(open: &[Incident], metrics: Metrics) -> Self {
        let pods = |incident| by_pod(incident).into_keys().cloned().collect();
        Self {
            notified: open.iter().map(|incident| (incident.id, pods(incident))).collect(),
            metrics,
            ..Self::default()
        }
    }

    /// The Events to emit for one change in the judgement.
    pub(super) fn of_change(&mut self, change: &Change, now: Timestamp) -> Vec<Note> {
        let note =
            |pod: &PodUid, event_type, reason, message| Note { pod: pod.clone(), event_type, reason, message, at: now };
        let mut advice = |pod: &PodUid, reason, message| {
            Vec::from_iter(
                self.allow(pod, Category::Advice, now).then(|| note(pod, EventType::Warning, reason, message)),
            )
        };
        match change {
            Change::BadAnnotation { pod, problem } => advice(&pod.pod_uid, "BadAnnotation", problem.to_string()),
            Change::FindingOpened(finding) if finding.kind == FindingKind::RepairContested => {
                advice(&finding.subject.pod_uid, "RepairContested", event_message(&[finding]))
            }
            Change::IncidentOpened(incident) | Change::IncidentGrew(incident) => {
                let mut notified = self.notified.remove(&incident.id).unwrap_or_default();
                let mut notes = Vec::new();
                for (pod, findings) in by_pod(incident) {
                    if !notified.contains(pod) && self.allow(pod, Category::Incident, now) {
                        notified.insert(pod.clone());
                        notes.push(note(pod, EventType::Warning, "CPUPromiseBroken", event_message(&findings)));
                    }
                }
                self.notified.insert(incident.id, notified);
                notes
            }
            // A pod that got the opening Event always gets the closing one, whatever the rate limit.
            Change::IncidentClosed(incident) => {
                let lasted = format_duration(incident.length(now));
                let opened = clock::to_wall().apply(incident.opened);
                let message = format!("The incident that opened at {opened:.0} ended after {lasted}.");
                let notified = self.notified.remove(&incident.id).unwrap_or_default();
                notified.iter().map(|pod| note(pod, EventType::Normal, "CPUIncidentEnded", message.clone())).collect()
            }
            _ => Vec::new(),
        }
    }

    /// One Event for each new reason to refuse a resize. The finding cannot be used: it stays open across refusals.
    pub(super) fn of_refusals(&mut self, notices: &[Notice], now: Timestamp) -> Vec<Note> {
        let refusals = notices.iter().filter(|notice| notice.kind == FindingKind::ResizeRefused);
        let refusals: BTreeSet<_> =
            refusals.filter_map(|notice| Some((notice.container.clone()?, notice.message.clone()))).collect();
        let earlier = std::mem::replace(&mut self.refusals, refusals.clone());
        let note = |(key, why): &(ContainerKey, Text)| {
            let message = format!("resize_refused in container {}: {why}.", key.container);
            let note = Note {
                pod: key.pod.clone(),
                event_type: EventType::Warning,
                reason: "ResizeRefused",
                message,
                at: now,
            };
            self.allow(&key.pod, Category::Advice, now).then_some(note)
        };
        refusals.difference(&earlier).filter_map(note).collect()
    }

    /// The Event for a cpuset write. There is none for a pause container or a `QoS` slice, or over the rate limit.
    pub(super) fn of_write(&mut self, write: &Write) -> Option<Note> {
        // Users do not define pause containers or slices, so Events about them are noise.
        if write.subject.container.raw() == UNNAMED || write.is_to_slice() {
            return None;
        }
        let (event_type, reason) = match write.result {
            WriteResult::Ok => (EventType::Normal, "CPUSetWritten"),
            WriteResult::DryRun => (EventType::Normal, "CPUSetDryRun"),
            WriteResult::Failed => (EventType::Warning, "CPUSetWriteFailed"),
        };
        let (pod, at) = (write.subject.pod_uid.clone(), write.at);
        self.allow(&pod, Category::Write, at).then(|| Note {
            pod,
            event_type,
            reason,
            message: format!("pinwarden {write}"),
            at,
        })
    }

    /// Takes a token from the pod's rate limit for `category`. With none left, counts the Event as dropped.
    fn allow(&mut self, pod: &PodUid, category: Category, now: Timestamp) -> bool {
        self.rate_limits.retain(|_, bucket| !bucket.is_full(now));
        let allowed = self.rate_limits.entry((pod.clone(), category)).or_insert(RATE_LIMIT).take(now);
        if !allowed {
            self.metrics.count_event(EventResult::Dropped);
        }
        allowed
    }
}

/// The incident's violations, grouped by the affected pod.
fn by_pod(incident: &Incident) -> BTreeMap<&PodUid, Vec<&Finding>> {
    let mut pods = BTreeMap::<_, Vec<_>>::new();
    for finding in &incident.findings {
        if finding.severity == Severity::Violation && !finding.subject.is_node() {
            pods.entry(&finding.subject.pod_uid).or_default().push(finding);
        }
    }
    pods
}

/// An Event's message. Only the first finding is described in full, since it caused the others.
fn event_message(findings: &[&Finding]) -> String {
    let Some((first, rest)) = findings.split_first() else { return String::new() };
    let sentence = |text: String| format!("{}.", text.trim_end_matches('.'));
    let mut sentences = vec![format!("{} in container {}: {}", first.kind, first.subject.container, first.message)];
    sentences.extend(first.cause.iter().map(|cause| format!("Cause: {cause}")));
    let others: BTreeSet<&str> = rest.iter().map(|finding| finding.kind.into()).collect();
    sentences.extend((!others.is_empty()).then(|| format!("Also: {}", Vec::from_iter(others).join(", "))));
    sentences.extend((!first.next_step.is_empty()).then(|| format!("Next: {}", first.next_step)));
    sentences.into_iter().map(sentence).collect::<Vec<_>>().join(" ")
}

#[cfg(test)]
pub(super) mod tests {
    use super::*;

    /// An open incident with one `overlap` violation for each of `pods`.
    pub(crate) fn incident(id: u64, pods: &[&str]) -> Incident {
        let finding = |pod| {
            serde_json::json!({"kind": "overlap", "severity": "violation", "pod_uid": pod, "container": "app", "cpus": "2",
                "since": "2026-01-05T03:02:11Z", "message": "shared\nwith x", "next_step": "look"})
        };
        let findings = pods.iter().map(|pod| serde_json::from_value(finding(pod)).unwrap()).collect();
        Incident { id: IncidentId(id), opened: Timestamp::UNIX_EPOCH, closed: None, findings }
    }

    /// The Events for `change` at time `second`, each as `POD REASON`.
    fn sent(notes: &mut Notes, change: &Change, second: i64) -> Vec<String> {
        let notes = notes.of_change(change, Timestamp::from_second(second).unwrap());
        notes.iter().map(|note| format!("{} {}", note.pod, note.reason)).collect()
    }

    #[test]
    fn each_affected_pod_hears_once_of_the_start_and_once_of_the_end() {
        let notes = &mut Notes::default();
        assert_eq!(sent(notes, &Change::IncidentOpened(incident(1, &["a", "a"])), 0), ["a CPUPromiseBroken"]);
        assert_eq!(sent(notes, &Change::IncidentGrew(incident(1, &["a", "b"])), 1), ["b CPUPromiseBroken"]);
        let closed = Change::IncidentClosed(incident(1, &["a", "b"]));
        assert_eq!(sent(notes, &closed, 2), ["a CPUIncidentEnded", "b CPUIncidentEnded"]);
    }

    #[test]
    fn a_resumed_incident_is_not_announced_again() {
        let notes = &mut Notes::resume(&[incident(1, &["a"])], Metrics::default());
        assert!(sent(notes, &Change::IncidentGrew(incident(1, &["a"])), 0).is_empty());
        assert_eq!(sent(notes, &Change::IncidentClosed(incident(1, &["a"])), 1), ["a CPUIncidentEnded"]);
    }

    #[test]
    fn a_flapping_pod_is_limited_and_others_are_not() {
        let notes = &mut Notes::default();
        let mut flap = |id, pod, second| {
            sent(notes, &Change::IncidentOpened(incident(id, &[pod])), second).len()
                + sent(notes, &Change::IncidentClosed(incident(id, &[pod])), second).len()
        };
        assert_eq!((0..100).map(|id| flap(id, "a", 0)).sum::<usize>(), 20);
        assert_eq!([flap(100, "b", 0), flap(101, "a", 60), flap(102, "a", 61)], [2, 2, 0]);
    }

    #[test]
    fn each_new_reason_for_a_refusal_is_told_once() {
        let mut notes = Notes::default();
        let notified = ["too small", "too small", "gated"].map(|why| {
            let notice =
                serde_json::json!({"kind": "resize_refused", "container": "a/app", "cpus": "2", "message": why});
            notes.of_refusals(&[serde_json::from_value(notice).unwrap()], Timestamp::UNIX_EPOCH).len()
        });
        assert_eq!(notified, [1, 0, 1]);
    }

    #[test]
    fn a_message_stays_on_one_line() {
        let incident = incident(1, &["a"]);
        assert_eq!(event_message(&[&incident.findings[0]]), "overlap in container app: shared\\nwith x. Next: look.");
    }
}
