//! Reads the journal's bytes back. A line that cannot be read is counted and skipped.

use std::collections::BTreeMap;

use super::SealError;
use super::record::{Alive, Record, Span, SpanId, Write};
use crate::cpuset::CpuSet;
use crate::ids::{CgroupPath, ContainerId, ContainerKey};
use crate::status::{Incident, IncidentId};
use crate::time::Timestamp;

const RECORD_START: &[u8] = br#"{"v":"#;
/// Enough for any accident, while a line full of false starts still takes linear time.
const MOST_RECORDS_IN_A_LINE: usize = 16;

#[derive(Debug, Default)]
pub struct History {
    pub(super) spans: BTreeMap<SpanId, Span>,
    pub(super) incidents: BTreeMap<IncidentId, Incident>,
    /// Keyed, because an append that failed halfway is repeated whole.
    pub(super) writes: BTreeMap<(Timestamp, CgroupPath), Write>,
    /// By its place in the files, since the clock can be set back between two runs.
    pub(super) latest: Option<Alive>,
    pub(super) damaged: usize,
    pub(super) newer: usize,
}

/// What the judge takes over from the agent's previous run.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Memory {
    /// Each with the run of the container that last had it.
    pub baselines: BTreeMap<ContainerKey, (ContainerId, CpuSet)>,
    pub open_incidents: Vec<Incident>,
}

impl History {
    /// Adds the records of one file. Files go in oldest first.
    pub fn read(&mut self, bytes: &[u8]) {
        for line in bytes.split(|&byte| byte == b'\n').filter(|line| !line.trim_ascii().is_empty()) {
            match Record::parse(line) {
                Ok(record) => self.add(record),
                Err(SealError::Newer(_)) => self.newer += 1,
                Err(_) => {
                    self.damaged += 1;
                    self.salvage(line);
                }
            }
        }
    }

    /// Damage that took a newline has joined a sound record to the damaged one.
    fn salvage(&mut self, line: &[u8]) {
        let starts = (0..line.len()).filter(|&index| line[index..].starts_with(RECORD_START));
        let mut end = line.len();
        for start in starts.rev().take(MOST_RECORDS_IN_A_LINE) {
            let piece = &line[start..end];
            let close = piece.iter().rposition(|&byte| byte == b'}').map_or(0, |index| index + 1);
            if let Ok(record) = Record::parse(&piece[..close]) {
                self.add(record);
            }
            end = start;
        }
    }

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
                self.latest = Some(alive);
            }
        }
    }

    pub fn memory(&self) -> Memory {
        let baseline =
            |span: &Span| (span.promise.subject.key(), (span.container_id.clone(), span.promise.baseline.clone()));
        Memory {
            baselines: self.open_spans().filter(|span| !span.promise.baseline.is_empty()).map(baseline).collect(),
            open_incidents: self.open_incidents().cloned().collect(),
        }
    }

    pub(super) fn last_id(&self) -> SpanId {
        self.spans.keys().next_back().copied().unwrap_or_default()
    }

    /// The latest span of each container, if its promise had not ended.
    pub(super) fn open_spans(&self) -> impl Iterator<Item = &Span> {
        let latest: BTreeMap<_, _> = self.spans.values().map(|span| (span.promise.subject.key(), span)).collect();
        // If the record of its end was lost, later heartbeats leave it out. A span that they list and that was itself
        // lost could be any promise's, though.
        let complete = self.latest.as_ref().filter(|alive| alive.spans.iter().all(|id| self.spans.contains_key(id)));
        let dropped = move |span: &Span| complete.is_some_and(|alive| alive.at > span.until);
        latest.into_values().filter(move |span| span.promise.to.is_none() && !dropped(span))
    }

    pub(super) fn open_incidents(&self) -> impl Iterator<Item = &Incident> {
        self.incidents.values().filter(|incident| self.closed(incident).is_none())
    }

    /// When it closed or, if that record was lost, the time by which it had.
    pub(super) fn closed(&self, incident: &Incident) -> Option<Timestamp> {
        let without_it = |alive: &&Alive| alive.at > incident.opened && !alive.incidents.contains(&incident.id);
        incident.closed.or_else(|| self.latest.as_ref().filter(without_it).map(|alive| alive.at))
    }
}
