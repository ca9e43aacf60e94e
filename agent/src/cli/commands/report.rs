//! `report`: the journal, summed over a period.

use std::process::ExitCode;

use agent_engine::journal::{ClockStep, History, PromiseReport, Report};
use agent_engine::status::Incident;
use agent_engine::time::{Duration, Timestamp, between, spoken};
use agent_text::table;

use crate::cli::output::Output;
use crate::config::{StateDir, parse_span};
use crate::journal;

/// The text shows only the latest; JSON has them all.
const WRITES_SHOWN: usize = 20;
const STEPS_SHOWN: usize = 5;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// How far to look back, such as 90m or 7d
    #[arg(long, env = "PINWARDEN_SINCE", value_name = "SPAN", default_value = "24h", value_parser = parse_span)]
    since: Duration,
    #[command(flatten)]
    state_dir: StateDir,
    #[command(flatten)]
    output: Output,
}

#[derive(serde::Serialize)]
struct Answer {
    #[serde(flatten)]
    report: Report,
    clock_steps: Vec<ClockStep>,
    lost_records: usize,
}

impl Answer {
    fn new(history: &History, since: Timestamp, now: Timestamp) -> Self {
        let (clock_steps, lost_records) = (history.clock_steps(since), history.lost_records(since));
        Self { report: history.report(since, now), clock_steps, lost_records }
    }
}

impl Args {
    pub(crate) fn run(self) -> anyhow::Result<ExitCode> {
        let history = journal::read(&self.state_dir.path)?;
        let now = Timestamp::now();
        let since = now.checked_sub(self.since).unwrap_or_default().max(Timestamp::UNIX_EPOCH);
        self.output.show(&Answer::new(&history, since, now), as_text)?;
        Ok(ExitCode::SUCCESS)
    }
}

fn as_text(Answer { report, clock_steps, lost_records }: &Answer) -> String {
    let mut lines = vec![format!("From {:.0} to {:.0}", report.from, report.to)];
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
    section("Promises", promises(&report.promises));
    section("Incidents", report.incidents.iter().flat_map(incident).collect());
    let exemptions = report.exemptions.iter().map(|exemption| {
        let reason = exemption.reason.as_ref().map(|reason| format!(": {reason}")).unwrap_or_default();
        format!("{} was not judged for {}{reason}", exemption.subject, spoken(exemption.seconds))
    });
    section("Exemptions", exemptions.collect());
    let (earlier, latest) = report.writes.split_at(report.writes.len().saturating_sub(WRITES_SHOWN));
    let more = (!earlier.is_empty()).then(|| format!("{} earlier ones are in --output json", earlier.len()));
    let writes = latest.iter().map(|write| format!("{:.0}  {write}", write.at));
    section("Writes by repair and manage", more.into_iter().chain(writes).collect());
    section("What \"held\" does not cover", report.not_covered.map(String::from).into());
    lines.join("\n")
}

fn promises(rows: &[PromiseReport]) -> Vec<String> {
    if rows.is_empty() {
        return Vec::new();
    }
    let cells = |row: &PromiseReport| {
        let time = row.seconds;
        [
            row.subject.to_string(),
            if row.cpus.is_empty() { "none".to_owned() } else { row.cpus.to_string() },
            format!("{:.0}", row.from),
            row.to.map_or("-".to_owned(), |to| format!("{to:.0}")),
            spoken(time.held),
            spoken(time.settling),
            spoken(time.broken),
            spoken(time.unknown),
        ]
    };
    let header = ["CONTAINER", "CPUS", "FROM", "TO", "HELD", "SETTLING", "BROKEN", "UNKNOWN"].map(String::from);
    let aligned = table([header].into_iter().chain(rows.iter().map(cells))).into_iter();
    let reasons: std::collections::BTreeSet<_> = rows.iter().flat_map(|row| &row.unknown_because).collect();
    aligned.chain(reasons.iter().map(|reason| format!("unknown: {reason}"))).collect()
}

fn incident(incident: &Incident) -> Vec<String> {
    let end =
        incident.closed.map_or("still open".to_owned(), |at| format!("for {}", spoken(between(incident.opened, at))));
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

        let text = as_text(&Answer::new(&history, at(0), at(90)));
        assert!(text.contains("recorded nothing since 1970-01-01T00:00:00Z"), "{text}");
        assert!(text.contains("ran/\\u{1b}[2J/  2-3") && text.contains("1 min 30 s"), "{text}");
        assert!(!as_text(&Answer::new(&history, at(0), at(1))).contains("recorded nothing"));
    }
}
