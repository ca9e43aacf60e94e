//! The pieces of text that `status` and `explain` share.

use std::collections::BTreeMap;

use agent_engine::cpuset::CpuSet;
use agent_engine::status::{Cause, Finding, Incident, IncidentId};
use agent_engine::text::Text;
use agent_engine::time::{Timestamp, between, format_duration};

use crate::Zone;

/// Findings shown of each kind. More would push the rest off the screen; the JSON output has them all.
const SHOWN_PER_KIND: usize = 3;
const CAUSES_SHOWN: usize = 3;

/// Formats a CPU list, with `none` for the empty set.
pub fn cpus(set: &CpuSet) -> String {
    if set.is_empty() { "none".into() } else { set.to_string() }
}

/// The `CANNOT VERIFY` lines. They are printed first, so that no verdict is read without them.
pub fn blindness(reasons: &[Text]) -> impl Iterator<Item = String> {
    reasons.iter().map(|reason| format!("CANNOT VERIFY: {reason}"))
}

/// Formats findings as one paragraph for each incident, then one for the advisories outside any incident.
pub(crate) fn stories<'a>(
    findings: impl IntoIterator<Item = &'a Finding>,
    opened: &BTreeMap<IncidentId, Timestamp>,
    now: Timestamp,
    zone: &Zone,
) -> Vec<String> {
    let mut findings: Vec<&Finding> = findings.into_iter().collect();
    findings.sort_by_key(|finding| (finding.incident.is_none(), finding.incident, finding.kind));
    let mut lines = Vec::new();
    for group in findings.chunk_by(|a, b| a.incident == b.incident) {
        lines.push(String::new());
        if let Some(id) = group[0].incident {
            // An older agent does not report when an incident opened.
            let opened = opened.get(&id).copied().or(group.iter().map(|finding| finding.since).min()).unwrap_or(now);
            lines.push(format!(
                "Incident since {:.0}, {} so far",
                zone.at(opened),
                format_duration(between(opened, now))
            ));
            lines.extend(story(group, zone));
        } else {
            lines.push("Advisories".into());
            lines.extend(group.chunk_by(|a, b| a.kind == b.kind).flat_map(|alike| story(alike, zone)));
        }
    }
    lines
}

/// Formats the length of an incident from the journal. One that is open may be over already, so it has none yet.
pub(crate) fn lasted(incident: &Incident) -> String {
    incident
        .closed
        .map_or("still open".into(), |closed| format!("over after {}", format_duration(incident.length(closed))))
}

/// Formats the causes, evidence and next step of related findings, which must be sorted by kind.
pub(crate) fn story(findings: &[&Finding], zone: &Zone) -> Vec<String> {
    let mut causes: Vec<String> = Vec::new();
    for cause in findings
        .iter()
        .flat_map(|finding| finding.cause.iter().chain(&finding.other_causes))
        .map(|cause| cause_text(cause, zone))
    {
        if !causes.contains(&cause) {
            causes.push(cause);
        }
    }
    let mut lines = first_few("cause", causes.into_iter(), CAUSES_SHOWN);
    for alike in findings.chunk_by(|a, b| a.kind == b.kind) {
        let evidence = alike.iter().map(|finding| format!("{}: {}", finding.subject, finding.message));
        lines.extend(first_few(alike[0].kind.into(), evidence, SHOWN_PER_KIND));
    }
    // The first finding is the root cause: fixing it fixes the findings that follow from it.
    lines.extend(findings.first().map(|first| field("next step", &first.next_step)));
    lines
}

/// Formats an indented `label  value` line, with the values aligned.
pub(crate) fn field(label: &str, value: impl std::fmt::Display) -> String {
    format!("  {label:<13}  {value}")
}

/// Formats up to `limit` values, one a line, then a count of the rest. Only the first line has the label.
pub(crate) fn first_few(label: &str, values: impl ExactSizeIterator<Item = String>, limit: usize) -> Vec<String> {
    let more = (values.len() > limit).then(|| format!("and {} more, in --output json", values.len() - limit));
    let labels = std::iter::once(label).chain(std::iter::repeat(""));
    labels.zip(values.take(limit).chain(more)).map(|(label, value)| field(label, value)).collect()
}

/// Formats a cause: the process, the value that it wrote, and when.
pub(crate) fn cause_text(cause: &Cause, zone: &Zone) -> String {
    let value = cause.value.as_ref().map(|value| format!(" wrote \"{}\"", Text::excerpt(value.raw())));
    let time = cause.at.map(|at| format!(" at {:.0}", zone.at(at)));
    format!("{cause}{}{}", value.unwrap_or_default(), time.unwrap_or_default())
}
