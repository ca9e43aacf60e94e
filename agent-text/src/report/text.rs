//! The report for a terminal.

use agent_engine::journal::PromiseReport;
use agent_engine::report::{Loss, NodeReport};
use agent_engine::status::Incident;
use agent_engine::time::format_duration;

use super::{Fleet, case_cause, case_size};
use crate::findings::lasted;
use crate::{Zone, brief_stall, table};

/// How many of the latest writes the text shows; JSON has them all.
const WRITES_SHOWN: usize = 20;
const STEPS_SHOWN: usize = 5;
const SILENT_SHOWN: usize = 10;

impl Fleet<'_> {
    /// The report as text: the summary and, for a single node, all the rest.
    pub fn text(&self) -> String {
        let mut lines = vec![self.answer()];
        lines.extend(self.facts());
        if !self.summary.worst.is_empty() {
            lines.push("\nWorst cases".into());
        }
        for case in &self.summary.worst {
            let node = case.node.as_ref().map(|node| format!(" on {node}")).unwrap_or_default();
            lines.push(format!("  {}{node}: {}\n    {}", case.subject, case_size(case), case_cause(case, self.zone)));
        }
        lines.extend((!self.silent.is_empty()).then(String::new));
        lines.extend(self.silent.iter().take(SILENT_SHOWN).map(|(node, why)| format!("{node} is unknown: {why}")));
        lines.extend(
            (self.silent.len() > SILENT_SHOWN).then(|| format!("and {} more", self.silent.len() - SILENT_SHOWN)),
        );
        match self.nodes {
            [] => {}
            [only] => lines.push(format!("\n{}", details(only, self.zone))),
            _ => lines.push("\nFor each promise, give --node NAME, --output html or --output csv.".into()),
        }
        lines.join("\n")
    }
}

/// The report of one node, after the summary.
fn details(NodeReport { node, report, losses, clock_steps, lost_records, .. }: &NodeReport, zone: &Zone) -> String {
    let start = node.as_ref().map_or("From".to_owned(), |node| format!("{node} from"));
    let mut lines = vec![format!("{start} {:.0} to {:.0}", zone.at(report.from), zone.at(report.to))];
    if let Some(last) = report.last_record.filter(|&last| last < report.to) {
        lines.push(format!(
            "The agent has recorded nothing since {:.0}; the time since then is unknown.",
            zone.at(last)
        ));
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
    section("Promises", promises(&report.promises, losses, zone));
    section("Incidents", report.incidents.iter().flat_map(|one| incident(one, zone)).collect());
    let exemptions = report.exemptions.iter().map(|exemption| {
        let reason = exemption.reason.as_ref().map(|reason| format!(": {reason}")).unwrap_or_default();
        format!("{} was not judged for {}{reason}", exemption.subject, format_duration(exemption.seconds))
    });
    section("Exemptions", exemptions.collect());
    let (earlier, latest) = report.writes.split_at(report.writes.len().saturating_sub(WRITES_SHOWN));
    let more = (!earlier.is_empty()).then(|| format!("{} earlier ones are in --output json", earlier.len()));
    let writes = latest.iter().map(|write| format!("{:.0}  {write}", zone.at(write.at)));
    section("Writes by repair and manage", more.into_iter().chain(writes).collect());
    section("What \"held\" does not cover", report.not_covered.map(String::from).into());
    lines.join("\n")
}

/// The table of promises, followed by the reasons for any unknown time.
fn promises(rows: &[PromiseReport], losses: &[Loss], zone: &Zone) -> Vec<String> {
    if rows.is_empty() {
        return Vec::new();
    }
    let cells = |(row, loss): (&PromiseReport, &Loss)| {
        let time = row.seconds;
        let is_known = !loss.watched.is_zero() || !loss.lost.is_zero();
        let worst = loss.worst.as_ref().map(brief_stall).unwrap_or_default();
        [
            row.subject.to_string(),
            if row.cpus.is_empty() { "none".to_owned() } else { row.cpus.to_string() },
            format!("{:.0}", zone.at(row.from)),
            row.to.map_or("-".to_owned(), |to| format!("{:.0}", zone.at(to))),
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
fn incident(incident: &Incident, zone: &Zone) -> Vec<String> {
    let mut lines = vec![format!("{:.0}, {}", zone.at(incident.opened), lasted(incident))];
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
