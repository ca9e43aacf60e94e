//! The journal, summed over a period.

use std::path::Path;

use agent_engine::ids::{Namespace, NodeName};
use agent_engine::journal::{ClockStep, History, PromiseReport, Report};
use agent_engine::stalls::{Period, Stall, StallReport, WatchRecord, WatchRecords};
use agent_engine::status::{Incident, Subject, Tally};
use agent_engine::time::{Duration, Timestamp, between, format_duration, seconds};
use agent_text::table;
use cli_common::moment::{self, Moment};

use crate::journal;
use cli_common::input::InputError;

/// How many of the latest writes the text shows; JSON has them all.
const WRITES_SHOWN: usize = 20;
const STEPS_SHOWN: usize = 5;

#[derive(serde::Serialize)]
pub(crate) struct NodeReport {
    /// `None` if the journal does not name it.
    node: Option<NodeName>,
    #[serde(flatten)]
    report: Report,
    /// One for each of the report's promises, in their order.
    losses: Vec<Loss>,
    clock_steps: Vec<ClockStep>,
    lost_records: usize,
}

/// What others took from a runnable container during one promise.
#[derive(serde::Serialize)]
struct Loss {
    #[serde(flatten)]
    subject: Subject,
    from: Timestamp,
    #[serde(rename = "watched_seconds", with = "seconds")]
    watched: Duration,
    #[serde(rename = "lost_seconds", with = "seconds")]
    lost: Duration,
    stalled: Tally,
    worst: Option<Stall>,
}

impl NodeReport {
    pub(crate) fn read(
        state_dir: &Path,
        unwritten: Vec<WatchRecord>,
        since: Moment,
        until: Option<Moment>,
    ) -> anyhow::Result<Self> {
        let advised = |error: InputError| {
            let advice = match &error {
                error if error.is_gone() => {
                    "there is no journal, since no agent has run with this state directory; start one with `pinwarden run`, or name its directory with --state-dir"
                }
                error if error.is_permission_denied() => "only root may read the journal; try again with sudo",
                _ => return error,
            };
            InputError::invalid(&error.path, advice)
        };
        let now = Timestamp::now();
        let period = moment::when(since, until, now)?.period(now);
        let history = journal::read_since(state_dir, period.from).map_err(advised)?;
        Ok(Self::new(&history, &journal::stalls::read(state_dir, None, period, unwritten)?, period))
    }

    pub(crate) fn keep_only(&mut self, namespace: &Namespace) {
        let Report { promises, incidents, exemptions, writes, .. } = &mut self.report;
        promises.retain(|promise| promise.subject.namespace == *namespace);
        incidents.retain(|incident| incident.findings.iter().any(|finding| finding.subject.namespace == *namespace));
        exemptions.retain(|exemption| exemption.subject.namespace == *namespace);
        writes.retain(|write| write.subject.namespace == *namespace);
        self.losses.retain(|loss| loss.subject.namespace == *namespace);
    }

    fn new(history: &History, records: &WatchRecords, Period { from, to }: Period) -> Self {
        let (clock_steps, lost_records) = (history.clock_steps(from), history.lost_records(from));
        let report = history.report(from, to).ending_at(to);
        let loss = |promise: &PromiseReport| {
            let period = Period { from: promise.from.max(from), to: promise.to.map_or(to, |end| end.min(to)) };
            let stalls = StallReport::new(records, period, |record| {
                record.subject == promise.subject && record.watch.cpus.intersects(&promise.cpus)
            });
            let (watched, lost, worst) =
                (stalls.watched_time(), stalls.lost(), stalls.stalls.first().map(|one| one.stall.clone()));
            Loss { subject: promise.subject.clone(), from: promise.from, watched, lost, stalled: stalls.stalled, worst }
        };
        let losses = report.promises.iter().map(loss).collect();
        Self { node: history.node().cloned(), report, losses, clock_steps, lost_records }
    }
}

pub(crate) fn as_text(NodeReport { node, report, losses, clock_steps, lost_records }: &NodeReport) -> String {
    let start = node.as_ref().map_or("From".to_owned(), |node| format!("{node} from"));
    let mut lines = vec![format!("{start} {:.0} to {:.0}", report.from, report.to)];
    if let Some(last) = report.last_record.filter(|&last| last < report.to) {
        lines.push(format!("The agent has recorded nothing since {last:.0}; the time since then is unknown."));
    }
    for (count, which) in [(report.damaged_records, "damaged"), (report.newer_records, "from a newer pinwarden")] {
        lines.extend((count > 0).then(|| format!("Records skipped as {which}: {count}")));
    }
    lines.extend((*lost_records > 0).then(|| format!("Records lost while the disk took none: {lost_records}")));
    let (earlier, latest) = clock_steps.split_at(clock_steps.len().saturating_sub(STEPS_SHOWN));
    lines.extend(
        (!earlier.is_empty()).then(|| format!("{} earlier steps of the clock are in --output json", earlier.len())),
    );
    lines.extend(latest.iter().map(|step| format!("The clock was {step}. Times follow the corrected clock.")));
    let mut section = |title: &str, body: Vec<String>| {
        lines.push(format!("\n{title}{}", if body.is_empty() { ": none" } else { "" }));
        lines.extend(body.iter().map(|line| format!("  {line}")));
    };
    section("Promises", promises(&report.promises, losses));
    section("Incidents", report.incidents.iter().flat_map(incident).collect());
    let exemptions = report.exemptions.iter().map(|exemption| {
        let reason = exemption.reason.as_ref().map(|reason| format!(": {reason}")).unwrap_or_default();
        format!("{} was not judged for {}{reason}", exemption.subject, format_duration(exemption.seconds))
    });
    section("Exemptions", exemptions.collect());
    let (earlier, latest) = report.writes.split_at(report.writes.len().saturating_sub(WRITES_SHOWN));
    let more = (!earlier.is_empty()).then(|| format!("{} earlier ones are in --output json", earlier.len()));
    let writes = latest.iter().map(|write| format!("{:.0}  {write}", write.at));
    section("Writes by repair and manage", more.into_iter().chain(writes).collect());
    section("What \"held\" does not cover", report.not_covered.map(String::from).into());
    lines.join("\n")
}

/// The table of promises, followed by the reasons for any unknown time.
fn promises(rows: &[PromiseReport], losses: &[Loss]) -> Vec<String> {
    if rows.is_empty() {
        return Vec::new();
    }
    let cells = |(row, loss): (&PromiseReport, &Loss)| {
        let time = row.seconds;
        let is_known = !loss.watched.is_zero() || !loss.lost.is_zero();
        let worst = loss.worst.as_ref().map(agent_text::brief_stall).unwrap_or_default();
        [
            row.subject.to_string(),
            if row.cpus.is_empty() { "none".to_owned() } else { row.cpus.to_string() },
            format!("{:.0}", row.from),
            row.to.map_or("-".to_owned(), |to| format!("{to:.0}")),
            format_duration(time.held),
            format_duration(time.settling),
            format_duration(time.broken),
            format_duration(time.unknown),
            if is_known { format_duration(loss.lost) } else { "not watched".to_owned() },
            worst,
        ]
    };
    let header = ["CONTAINER", "CPUS", "FROM", "TO", "HELD", "SETTLING", "BROKEN", "UNKNOWN", "LOST", "WORST STALL"]
        .map(String::from);
    let aligned = table([header].into_iter().chain(rows.iter().zip(losses).map(cells))).into_iter();
    let reasons: std::collections::BTreeSet<_> = rows.iter().flat_map(|row| &row.unknown_because).collect();
    aligned.chain(reasons.iter().map(|reason| format!("unknown: {reason}"))).collect()
}

/// The lines for one incident: when it was, its findings and their causes.
fn incident(incident: &Incident) -> Vec<String> {
    let end = incident
        .closed
        .map_or("still open".to_owned(), |at| format!("for {}", format_duration(between(incident.opened, at))));
    let mut lines = vec![format!("{:.0}, {end}", incident.opened)];
    let mut causes = Vec::new();
    for finding in &incident.findings {
        lines.push(format!("  {} {}: {}", finding.kind, finding.subject, finding.message));
        for cause in finding.cause.iter().chain(&finding.other_causes) {
            if !causes.contains(&cause) {
                causes.push(cause);
            }
        }
    }
    lines.extend(causes.iter().map(|cause| format!("  cause: {cause}")));
    lines
}

#[cfg(test)]
mod tests {
    use agent_engine::journal::{Record, Recorder};
    use agent_engine::status::{ContainerStatus, Status, Subject, Verdict};

    use super::*;

    #[test]
    fn a_dead_agent_is_pointed_out_and_names_stay_text() {
        let at = |second| Timestamp::from_second(second).unwrap();
        let subject = Subject { namespace: "ran".into(), pod: "\x1b[2J".into(), ..Subject::default() };
        let promise = "2-3".parse().unwrap();
        let container = ContainerStatus { subject, promise, verdict: Verdict::Held, ..ContainerStatus::default() };
        let records = Recorder::default().advance(&Status { containers: vec![container], ..Status::default() }, &[]);
        let mut history = History::default();
        history.read(records.iter().map(Record::line).collect::<String>().as_bytes());

        let until =
            |end| as_text(&NodeReport::new(&history, &WatchRecords::default(), Period { from: at(0), to: at(end) }));
        let text = until(90);
        assert!(text.contains("recorded nothing since 1970-01-01T00:00:00Z"), "{text}");
        assert!(text.contains("ran/\\u{1b}[2J/  2-3") && text.contains("1 min 30 s"), "{text}");
        assert!(!until(1).contains("recorded nothing") && text.contains("not watched"));
    }
}
