//! Reads the journal's bytes back. A line that cannot be read is counted and skipped.

use std::collections::BTreeMap;
use std::mem::take;

use super::clock::{ClockReading, ClockSetting, ClockStep};
use super::line::Line;
use super::record::{Alive, Record, Span, SpanId, Write, retime_incident, update_figures};
use crate::cpuset::CpuSet;
use crate::ids::{CgroupPath, ContainerId, ContainerKey, NodeName};
use crate::sealed::SealError;
use crate::status::{Incident, IncidentId};
use crate::time::Timestamp;

const RECORD_START: &[u8] = br#"{"v":"#;
/// Enough for any accident, while a line full of false starts still takes linear time.
const MOST_RECORDS_IN_A_LINE: usize = 16;

/// The journal's contents, with every timestamp converted to one clock.
#[derive(Debug, Default)]
pub struct History {
    pub(super) spans: BTreeMap<SpanId, Span>,
    pub(super) incidents: BTreeMap<IncidentId, Incident>,
    /// Keyed to drop duplicates, because an append that failed halfway is repeated whole.
    pub(super) writes: BTreeMap<(Timestamp, CgroupPath), Write>,
    /// The last heartbeat in file order.
    pub(super) latest: Option<Alive>,
    /// The time of the first heartbeat. Older files contain nothing later.
    began: Option<Timestamp>,
    /// The number of unreadable lines.
    pub(super) damaged: usize,
    /// The number of lines written by a newer pinwarden.
    pub(super) newer: usize,
    steps: BTreeMap<Timestamp, ClockStep>,
    lost: BTreeMap<Timestamp, usize>,
    /// The clock that every time here is on. `None` if no line has named one.
    pub(super) clock: Option<ClockSetting>,
    /// The reading last passed to [`Self::follow`], and the clock step that it revealed.
    pub(super) followed: Option<(ClockReading, Option<ClockStep>)>,
}

/// What the judge takes over from the agent's previous run.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Memory {
    /// Each container's baseline, with the ID of the container instance that last had it.
    pub baselines: BTreeMap<ContainerKey, (ContainerId, CpuSet)>,
    /// The incidents still open, with times on the judge's monotonic clock.
    pub open_incidents: Vec<Incident>,
}

impl History {
    /// Adds the records of one file. Files go in oldest first.
    pub fn read(&mut self, bytes: &[u8]) {
        // Convert each line to the history's clock, so that clock steps retime the history only once, at the end.
        let mut newest = self.clock.clone();
        for bytes in bytes.split(|&byte| byte == b'\n').filter(|line| !line.trim_ascii().is_empty()) {
            match Line::parse(bytes) {
                Ok(line) => self.add_line(line, &mut newest),
                Err(SealError::Newer(_)) => self.newer += 1,
                Err(_) => {
                    self.damaged += 1;
                    self.salvage(bytes, &mut newest);
                }
            }
        }
        self.set_clock(newest);
    }

    /// Adds the heartbeat file, `journal.pulse`, after the other files. It can predate their last lines, so it never
    /// sets the clock.
    pub fn read_pulse(&mut self, bytes: &[u8]) {
        match (Line::parse(bytes), self.clock.as_ref()) {
            (Ok(Line { record, clock: None }), _) | (Ok(Line { record, .. }), None) => self.add(record),
            (Ok(Line { mut record, clock: Some(clock) }), Some(own)) => {
                if clock.is_same_boot(own) {
                    record.retime(&clock.translation(own));
                    self.add(record);
                }
            }
            (Err(SealError::Newer(_)), _) => self.newer += 1,
            (Err(_), _) => self.damaged += 1,
        }
    }

    /// Converts every timestamp to the current wall clock, and returns any clock step since the last record.
    pub fn follow(&mut self, reading: &ClockReading) -> Option<ClockStep> {
        let (clock, step) = ClockSetting::after(self.clock.as_ref(), self.end(), reading);
        self.set_clock(Some(clock));
        self.steps.extend(step.map(|step| (step.at, step)));
        self.followed = Some((reading.clone(), step));
        step
    }

    /// The steps of the clock that were noticed from `since` on, oldest first.
    pub fn clock_steps(&self, since: Timestamp) -> Vec<ClockStep> {
        self.steps.range(since..).map(|(_, step)| *step).collect()
    }

    /// How many records the agent is known to have dropped from `since` on, because the disk could not be written.
    pub fn lost_records(&self, since: Timestamp) -> usize {
        self.lost.range(since..).fold(0, |sum, (_, count)| sum.saturating_add(*count))
    }

    /// Adds records that were lost at `at`, and that the journal itself does not count.
    pub fn add_loss(&mut self, at: Timestamp, count: usize) {
        self.lost.insert(at, count);
    }

    /// Whether older files can add nothing about the time from `since` on.
    pub fn reaches_back_to(&self, since: Timestamp) -> bool {
        self.began.is_some_and(|began| began < since)
    }

    /// The node's name. `None` for a journal from before heartbeats carried it.
    pub fn node(&self) -> Option<&NodeName> {
        self.latest.as_ref()?.node.as_ref()
    }

    /// When the agent last recorded a judgement.
    pub fn last_record(&self) -> Option<Timestamp> {
        self.spans.values().map(|span| span.until).chain(self.latest.as_ref().map(|alive| alive.at)).max()
    }

    /// The latest timestamp of any record.
    fn end(&self) -> Option<Timestamp> {
        let promises = self.spans.values().filter_map(|span| span.promise.to);
        let incidents = self.incidents.values().map(|incident| incident.closed.unwrap_or(incident.opened));
        promises.chain(incidents).chain(self.writes.keys().map(|(at, _)| *at)).chain(self.last_record()).max()
    }

    /// Recovers the intact records of a damaged line: a corrupted newline joins a good record to the bad one.
    fn salvage(&mut self, line: &[u8], newest: &mut Option<ClockSetting>) {
        let starts = (0..line.len()).filter(|&index| line[index..].starts_with(RECORD_START));
        let starts: Vec<_> = starts.rev().take(MOST_RECORDS_IN_A_LINE).collect();
        for (index, &start) in starts.iter().enumerate().rev() {
            let piece = &line[start..index.checked_sub(1).map_or(line.len(), |later| starts[later])];
            let close = piece.iter().rposition(|&byte| byte == b'}').map_or(0, |index| index + 1);
            if let Ok(line) = Line::parse(&piece[..close]) {
                self.add_line(line, newest);
            }
        }
    }

    /// Adds a line's record, converted to the history's clock. `newest` tracks the clock of the latest line.
    fn add_line(&mut self, Line { mut record, clock }: Line, newest: &mut Option<ClockSetting>) {
        if let Some(clock) = clock {
            if !newest.as_ref().is_some_and(|newest| newest.is_same_boot(&clock)) {
                self.set_clock(newest.take());
                self.set_clock(Some(clock.clone()));
            }
            *newest = Some(clock);
        }
        if let (Some(written), Some(own)) = (newest, &self.clock) {
            record.retime(&written.translation(own));
        }

        self.add(record);
    }

    /// Switches the history to `clock`, converting every timestamp.
    fn set_clock(&mut self, clock: Option<ClockSetting>) {
        let Some(clock) = clock.filter(|clock| Some(clock) != self.clock.as_ref()) else { return };
        match self.clock.take().filter(|own| own.is_same_boot(&clock)) {
            Some(own) => self.retime(&own.translation(&clock)),
            None if clock.earlier_shift().is_back() => self.retime(&|time| clock.earlier_shift().apply(time)),
            None => {}
        }
        self.clock = Some(clock);
    }

    /// Moves every timestamp in the history across a step of the wall clock, with `to`.
    fn retime(&mut self, to: &impl Fn(Timestamp) -> Timestamp) {
        self.spans.values_mut().for_each(|span| span.retime(to));
        self.incidents.values_mut().for_each(|incident| retime_incident(incident, to));
        self.latest.iter_mut().for_each(|alive| alive.retime(to));
        self.began = self.began.map(to);
        let writes = take(&mut self.writes).into_values().map(|write| Write { at: to(write.at), ..write });
        self.writes = writes.map(|write| ((write.at, write.cgroup.clone()), write)).collect();
        self.steps =
            take(&mut self.steps).into_iter().map(|(at, step)| (to(at), ClockStep { at: to(at), ..step })).collect();
        self.lost = take(&mut self.lost).into_iter().map(|(at, count)| (to(at), count)).collect();
    }

    /// Merges in a record whose times are already on the history's clock.
    fn add(&mut self, record: Record) {
        match record {
            Record::Span(mut span) => {
                if let Some(known) = self.spans.get(&span.id) {
                    span.until = span.until.max(known.until);
                    span.promise.to = span.promise.to.or(known.promise.to);
                }
                self.spans.insert(span.id, span);
            }
            Record::Incident(incident) => {
                self.incidents.insert(incident.id, incident);
            }
            Record::Write(write) => {
                self.writes.insert((write.at, write.cgroup.clone()), write);
            }
            Record::Alive(alive) => {
                for id in &alive.spans {
                    self.spans.entry(*id).and_modify(|span| span.until = span.until.max(alive.at));
                }
                for finding in &alive.findings {
                    if let Some(incident) = finding.incident.and_then(|id| self.incidents.get_mut(&id)) {
                        update_figures(incident, finding);
                    }
                }
                self.steps.extend(alive.clock_steps.iter().map(|step| (step.at, *step)));
                self.lost.extend(alive.lost.map(|count| (alive.at, count)));
                self.began.get_or_insert(alive.at);
                self.latest = Some(alive);
            }
        }
    }

    /// The baselines and open incidents that the judge resumes from after a restart.
    pub fn memory(&self) -> Memory {
        let baseline =
            |span: &Span| (span.promise.subject.key(), (span.container_id.clone(), span.promise.baseline.clone()));
        let to_steady = self.followed.as_ref().map(|(reading, _)| reading.to_wall.reversed()).unwrap_or_default();
        let mut open_incidents: Vec<_> = self.open_incidents().cloned().collect();
        for incident in &mut open_incidents {
            retime_incident(incident, &|time| to_steady.apply(time));
        }
        Memory {
            baselines: self.open_spans().filter(|span| !span.promise.baseline.is_empty()).map(baseline).collect(),
            open_incidents,
        }
    }

    /// The highest ID of any verdict's span in the journal.
    pub(super) fn last_id(&self) -> SpanId {
        self.spans.keys().next_back().copied().unwrap_or_default()
    }

    /// The latest verdict's span of each container, if its promise had not ended.
    pub(super) fn open_spans(&self) -> impl Iterator<Item = &Span> {
        let latest: BTreeMap<_, _> = self.spans.values().map(|span| (span.promise.subject.key(), span)).collect();
        // A span whose end record was lost is missing from later heartbeats. That proves nothing if the heartbeat lists
        // a span that was itself lost, since that span could belong to any promise.
        let complete = self.latest.as_ref().filter(|alive| alive.spans.iter().all(|id| self.spans.contains_key(id)));
        let dropped = move |span: &Span| complete.is_some_and(|alive| alive.at > span.until);
        latest.into_values().filter(move |span| span.promise.to.is_none() && !dropped(span))
    }

    /// The incidents that the journal has not seen close.
    pub(super) fn open_incidents(&self) -> impl Iterator<Item = &Incident> {
        self.incidents.values().filter(|incident| self.closed(incident).is_none())
    }

    /// When the incident closed or, if that record was lost, the time of the last heartbeat, which omits it.
    pub(super) fn closed(&self, incident: &Incident) -> Option<Timestamp> {
        let without_it = |alive: &&Alive| alive.at > incident.opened && !alive.incidents.contains(&incident.id);
        incident.closed.or_else(|| self.latest.as_ref().filter(without_it).map(|alive| alive.at))
    }
}
