//! Accounts for each promise's time by verdict.
//!
//! [`Recorder`] turns judgements into records, [`History`] reads records back, and [`Report`] sums them. Time that no
//! record vouches for is `unknown`.

mod clock;
#[cfg(test)]
mod clock_tests;
mod history;
mod line;
mod record;
mod report;

#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

use self::clock::ClockSetting;
pub use self::clock::{ClockReading, ClockStep};
pub use self::history::{History, Memory};
pub use self::line::Line;
use self::record::{Alive, Promise, Span, SpanId, retime_incident, update_figures};
pub use self::record::{Purpose, Record, Seconds, UNNAMED, Write, WriteResult};
pub use self::report::{NOT_COVERED, PromiseReport, Report, Stretch};

use crate::ids::{ContainerKey, NodeName};
use crate::model::{Authority, Source, SourceState};
use crate::status::{Change, ContainerStatus, Incident, IncidentId, Started, Status, Verdict};
use crate::text::Text;
use crate::time::{Duration, Shift, Timestamp, between};

/// How often a quiet node's journal gets a record.
const HEARTBEAT: Duration = Duration::from_mins(5);
/// Judgements further apart than this leave the time between them unknown.
const STALL: Duration = Duration::from_secs(10);
/// The agent sees a new container within this time, unless something is wrong.
const FIRST_SIGHT: Duration = Duration::from_secs(1);

/// The open promises and incidents. It is given times on the judge's steady clock, and keeps them on the wall clock.
#[derive(Debug, Default)]
pub struct Recorder {
    /// No new promise is dated before this, since the time up to it may be on record already.
    settled: Timestamp,
    open: BTreeMap<ContainerKey, Span>,
    incidents: BTreeMap<IncidentId, Incident>,
    last_id: SpanId,
    node: Option<NodeName>,
    /// The latest judgement in this run of the agent.
    judged: Option<Timestamp>,
    heartbeat: Timestamp,
    clock: Option<ClockSetting>,
    reading: Option<ClockReading>,
    /// Not yet in any record.
    steps: Vec<ClockStep>,
}

impl Recorder {
    /// Makes a recorder that carries on from the last records of an earlier run's journal.
    pub fn resume(history: &History) -> Self {
        let (reading, step) = history.followed.clone().unzip();

        Self {
            open: history.open_spans().map(|span| (span.promise.subject.key(), span.clone())).collect(),
            incidents: history.open_incidents().map(|incident| (incident.id, incident.clone())).collect(),
            last_id: history.last_id(),
            settled: history.last_record().unwrap_or_default(),
            clock: history.clock.clone(),
            reading,
            steps: step.flatten().into_iter().collect(),
            ..Self::default()
        }
    }

    /// Gives the recorder a reading of the wall clock. A step moves all open records with it, and goes on record with
    /// the next judgement.
    pub fn set_clock(&mut self, reading: &ClockReading) -> Option<ClockStep> {
        let (at, booted) = (reading.now, reading.booted);
        let Some((last, clock)) = self.reading.replace(reading.clone()).zip(self.clock.as_ref()) else {
            self.clock = Some(ClockSetting::after(self.clock.as_ref(), None, reading).0);
            return None;
        };
        if last.booted == booted {
            return None;
        }
        let step = ClockStep { at, by: Shift::between(last.booted, booted), exact: true };
        let stepped = clock.stepped(step.by);
        let to = clock.translation(&stepped);
        self.open.values_mut().for_each(|span| span.retime(&to));
        self.incidents.values_mut().for_each(|incident| retime_incident(incident, &to));
        self.steps.iter_mut().for_each(|step| step.at = to(step.at));
        (self.judged, self.clock) = (self.judged.map(&to), Some(stepped));
        self.steps.push(step);
        Some(step)
    }

    /// Encodes a new record as a line of the journal, with the state of the wall clock.
    pub fn line(&self, record: &Record) -> String {
        Line { record, clock: self.clock.clone() }.sealed()
    }

    /// The journal's record of a cpuset write, dated by the wall clock.
    pub fn write(&self, write: &Write) -> Record {
        Record::Write(Write { at: self.to_wall().apply(write.at), ..write.clone() })
    }

    /// The offset from the steady clock to the wall clock.
    fn to_wall(&self) -> Shift {
        self.reading.as_ref().map(|reading| reading.to_wall).unwrap_or_default()
    }

    /// The journal records that this judgement adds; usually none.
    pub fn advance(&mut self, status: &Status, changes: &[Change]) -> Vec<Record> {
        let now = self.to_wall().apply(status.at);
        self.node = Some(status.node.clone()).filter(|node| !node.raw().is_empty());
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
                None => {
                    let unseen = self.unseen_start(container, watched, now, &mut records);
                    self.begin(unseen, container, now, &mut records)
                }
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
        if !earlier.is_empty() {
            self.settled = now;
        }
        records.extend(earlier.into_values().map(|span| end_promise(span, now)));
        records.extend(changes.iter().filter_map(|change| self.follow(change)));
        for finding in status.findings.iter().filter(|finding| finding.time.is_some()) {
            if let Some(incident) = finding.incident.and_then(|id| self.incidents.get_mut(&id)) {
                update_figures(incident, finding);
            }
        }
        if !watched || between(self.heartbeat, now) >= HEARTBEAT || !self.steps.is_empty() {
            self.heartbeat = now;
            let clock_steps = std::mem::take(&mut self.steps);
            records.extend(self.heartbeat().map(|alive| Record::Alive(Alive { clock_steps, ..alive })));
        }
        records
    }

    /// The heartbeat record, which says that the open verdicts and incidents lasted until the latest judgement.
    pub fn alive(&self) -> Option<Record> {
        self.heartbeat().map(Record::Alive)
    }

    /// The heartbeat record, with the `count` of records that were dropped before it.
    pub fn alive_after_losing(&self, count: usize) -> Option<Record> {
        self.heartbeat().map(|alive| Record::Alive(Alive { lost: Some(count), ..alive }))
    }

    /// The content of a heartbeat: the time of the latest judgement, and the spans and incidents that are open.
    fn heartbeat(&self) -> Option<Alive> {
        let findings = self.incidents.values().flat_map(|incident| &incident.findings);
        Some(Alive {
            at: self.judged?,
            spans: self.open.values().map(|span| span.id).collect(),
            incidents: self.incidents.keys().copied().collect(),
            findings: findings.filter(|finding| finding.time.is_some()).cloned().collect(),
            node: self.node.clone(),
            ..Alive::default()
        })
    }

    /// The records of every open span and incident. A journal file that starts with these needs no earlier one.
    pub fn open_records(&self) -> Vec<Record> {
        let spans = self.open.values().cloned().map(Record::Span);
        spans.chain(self.incidents.values().cloned().map(Record::Incident)).collect()
    }

    /// The `unknown` span from a container's start to the agent's first sight of it, if there was such a time.
    fn unseen_start(
        &mut self,
        container: &ContainerStatus,
        watched: bool,
        now: Timestamp,
        records: &mut Vec<Record>,
    ) -> Option<Span> {
        let started = match container.started? {
            Started::Seen(at) => self.to_wall().apply(at),
            Started::Reported(at) => at,
        };
        // A container that the agent has long been watching has only now been given its promise.
        if watched && between(started, now) > STALL {
            return None;
        }
        let from = Some(started.max(self.settled)).filter(|&from| between(from, now) >= FIRST_SIGHT)?;
        let reason = Some("the agent had not seen the container yet".into());
        let unseen = ContainerStatus { verdict: Verdict::Unknown, reason, ..container.clone() };
        Some(Span { until: now, ..self.begin(None, &unseen, from, records) })
    }

    /// Opens the span of a container's new verdict, and records the end of its previous promise if that has changed.
    fn begin(
        &mut self,
        previous: Option<Span>,
        container: &ContainerStatus,
        now: Timestamp,
        records: &mut Vec<Record>,
    ) -> Span {
        // A step too small to be noticed between two runs must not count any time twice.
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
                labels: container.pod.as_deref().and_then(crate::labels::to_record),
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

    /// The journal record for an incident that opened, grew or closed; `None` for any other change.
    fn follow(&mut self, change: &Change) -> Option<Record> {
        let (Change::IncidentOpened(incident) | Change::IncidentGrew(incident) | Change::IncidentClosed(incident)) =
            change
        else {
            return None;
        };
        let (mut incident, to_wall) = (incident.clone(), self.to_wall());
        retime_incident(&mut incident, &|time| to_wall.apply(time));
        // These can be from an earlier boot, which a step does not move.
        if let Some(known) = self.incidents.remove(&incident.id) {
            incident.opened = known.opened;
            let mut members: Vec<_> = known.findings.iter().collect();
            for finding in &mut incident.findings {
                if let Some(index) = members.iter().position(|member| member.is_same(finding)) {
                    finding.since = members.remove(index).since;
                }
            }
        }
        if !matches!(change, Change::IncidentClosed(_)) {
            self.incidents.insert(incident.id, incident.clone());
        }
        Some(Record::Incident(incident))
    }
}

/// Whether the container still has the verdict and the promise of its open span.
fn continues(span: &Span, container: &ContainerStatus) -> bool {
    let promise = &span.promise;
    (span.verdict, &span.container_id) == (container.verdict, &container.id)
        && (&promise.subject, &promise.cpus, &promise.baseline)
            == (&container.subject, &container.promise, &container.baseline)
}

/// The record that ends a span's promise at `now`.
fn end_promise(mut span: Span, now: Timestamp) -> Record {
    span.promise.to = Some(now.max(span.until));
    Record::Span(span)
}

/// An `unknown` status for a promise that is missing only because a source is down, and so has not ended.
fn out_of_sight(span: &Span, status: &Status) -> Option<ContainerStatus> {
    let down = |source| match status.sources.get(&source)? {
        SourceState::Down(reason) => Some(reason.clone()),
        SourceState::Up => None,
    };
    let listed = status.containers.iter().find(|container| container.subject == span.promise.subject);
    let records = <Authority as strum::IntoEnumIterator>::iter().filter_map(Authority::source);
    let mut needed = [Source::Checkpoint, Source::Cgroups, Source::Allocators].into_iter().chain(records);
    let reason: Option<Text> = match listed {
        Some(container) => container.reason.clone(),
        None => Some(needed.find_map(down)?),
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
