//! Accounts for each promise's time by verdict.
//!
//! [`Ledger`] turns judgements into records, [`History`] reads records back, and [`Report`] sums them. Time that no
//! record vouches for is `unknown`.

mod history;
mod record;
mod report;
pub(crate) mod sealed;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

pub use self::history::{History, Memory};
use self::record::{Alive, Promise, Span, SpanId};
pub use self::record::{Purpose, Record, Seconds, Write, WriteResult};
pub use self::report::{Exemption, PromiseReport, Report};
pub use self::sealed::SealError;
use crate::ids::ContainerKey;
use crate::status::{Change, ContainerStatus, Incident, IncidentId, Status, Verdict};
use crate::text::Text;
use crate::time::{Duration, Timestamp, between};
use crate::view::{Source, SourceState};

/// How often a quiet node's journal gets a record.
const HEARTBEAT: Duration = Duration::from_mins(5);
/// Judgements further apart than this leave the time between them unknown.
const STALL: Duration = Duration::from_secs(10);

/// The open promises and incidents.
#[derive(Debug, Default)]
pub struct Ledger {
    open: BTreeMap<ContainerKey, Span>,
    incidents: BTreeMap<IncidentId, Incident>,
    last_id: SpanId,
    /// The latest judgement in this run of the agent.
    judged: Option<Timestamp>,
    heartbeat: Timestamp,
}

impl Ledger {
    /// Carries on from where the journal ends.
    pub fn resume(history: &History) -> Self {
        Self {
            open: history.open_spans().map(|span| (span.promise.subject.key(), span.clone())).collect(),
            incidents: history.open_incidents().map(|incident| (incident.id, incident.clone())).collect(),
            last_id: history.last_id(),
            ..Self::default()
        }
    }

    /// The records that this judgement adds; usually none.
    pub fn advance(&mut self, status: &Status, changes: &[Change]) -> Vec<Record> {
        let now = status.at;
        let watched = self.judged.replace(now).is_some_and(|last| between(last, now) <= STALL);
        let mut records = Vec::new();
        let mut earlier = std::mem::take(&mut self.open);
        if watched {
            for span in earlier.values_mut() {
                span.until = now.max(span.until);
            }
        }
        let mut carry_on = |container: &ContainerStatus, earlier: &mut BTreeMap<ContainerKey, Span>| {
            let key = container.subject.key();
            // For a moment, two runs of one container can both be listed.
            if self.open.contains_key(&key) {
                return;
            }
            let span = match earlier.remove(&key) {
                Some(span) if watched && continues(&span, container) => span,
                previous => self.begin(previous, container, now, &mut records),
            };
            self.open.insert(key, span);
        };
        let seen = status.containers.iter().filter(|seen| !seen.promise.is_empty() || seen.verdict != Verdict::Unknown);
        seen.for_each(|container| carry_on(container, &mut earlier));
        let kept: Vec<_> = earlier.values().filter_map(|span| out_of_sight(span, status)).collect();
        for container in &kept {
            carry_on(container, &mut earlier);
        }
        records.extend(earlier.into_values().map(|span| end_promise(span, now)));
        records.extend(changes.iter().filter_map(|change| self.follow(change)));
        if !watched || between(self.heartbeat, now) >= HEARTBEAT {
            self.heartbeat = now;
            records.extend(self.alive());
        }
        records
    }

    /// Vouches for the open spans up to the latest judgement.
    pub fn alive(&self) -> Option<Record> {
        Some(Record::Alive(Alive {
            at: self.judged?,
            spans: self.open.values().map(|span| span.id).collect(),
            incidents: self.incidents.keys().copied().collect(),
        }))
    }

    /// All that is open. A file that starts with these needs no earlier one.
    pub fn restate(&self) -> Vec<Record> {
        let spans = self.open.values().cloned().map(Record::Span);
        spans.chain(self.incidents.values().cloned().map(Record::Incident)).collect()
    }

    fn begin(
        &mut self,
        previous: Option<Span>,
        container: &ContainerStatus,
        now: Timestamp,
        records: &mut Vec<Record>,
    ) -> Span {
        // A wall clock set back between two runs must not count any time twice.
        let now = previous.as_ref().map_or(now, |span| now.max(span.until));
        let (mut promised, mut before) = (now, Seconds::default());
        match previous {
            Some(span) if span.promise.cpus == container.promise => {
                (promised, before) = (span.promise.from, span.totals());
                before.add(Verdict::Unknown, between(span.until, now));
                records.push(Record::Span(span));
            }
            Some(span) => records.push(end_promise(span, now)),
            None => {}
        }
        // From the clock, so that IDs stay unique even if the journal's latest records were lost.
        let micros = u64::try_from(now.as_microsecond()).unwrap_or_default();
        self.last_id = SpanId(micros.max(self.last_id.0.wrapping_add(1)));
        let span = Span {
            id: self.last_id,
            promise: Promise {
                subject: container.subject.clone(),
                cpus: container.promise.clone(),
                baseline: container.baseline.clone(),
                from: promised,
                to: None,
            },
            container_id: container.id.clone(),
            verdict: container.verdict,
            reason: container.reason.clone(),
            from: now,
            until: now,
            before,
        };
        records.push(Record::Span(span.clone()));
        span
    }

    fn follow(&mut self, change: &Change) -> Option<Record> {
        let incident = match change {
            Change::IncidentOpened(incident) | Change::IncidentGrew(incident) => {
                self.incidents.insert(incident.id, incident.clone());
                incident
            }
            Change::IncidentClosed(incident) => {
                self.incidents.remove(&incident.id);
                incident
            }
            _ => return None,
        };
        Some(Record::Incident(incident.clone()))
    }
}

fn continues(span: &Span, container: &ContainerStatus) -> bool {
    let promise = &span.promise;
    (span.verdict, &span.container_id) == (container.verdict, &container.id)
        && (&promise.subject, &promise.cpus, &promise.baseline)
            == (&container.subject, &container.promise, &container.baseline)
}

fn end_promise(mut span: Span, now: Timestamp) -> Record {
    span.promise.to = Some(now.max(span.until));
    Record::Span(span)
}

/// A promise that the agent cannot see for lack of a source has not ended: it is unknown.
fn out_of_sight(span: &Span, status: &Status) -> Option<ContainerStatus> {
    let down = |source| match status.sources.get(&source)? {
        SourceState::Down(reason) => Some(reason.clone()),
        SourceState::Up => None,
    };
    let listed = status.containers.iter().find(|container| container.subject == span.promise.subject);
    let reason: Option<Text> = match listed {
        Some(container) => container.reason.clone(),
        None => Some(down(Source::Checkpoint).or_else(|| down(Source::Cgroups))?),
    };
    Some(ContainerStatus {
        subject: span.promise.subject.clone(),
        promise: span.promise.cpus.clone(),
        baseline: span.promise.baseline.clone(),
        id: span.container_id.clone(),
        verdict: Verdict::Unknown,
        reason,
        ..ContainerStatus::default()
    })
}
