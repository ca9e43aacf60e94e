//! The pieces of text that `status` and `explain` share.

use std::collections::BTreeMap;

use agent_engine::cpuset::CpuSet;
use agent_engine::status::{Cause, Finding, IncidentId};
use agent_engine::text::Text;
use agent_engine::time::{Timestamp, between, spoken};

/// More would push the rest off the screen; JSON has them all.
const SHOWN_PER_KIND: usize = 3;
const CAUSES_SHOWN: usize = 3;

pub fn cpus(set: &CpuSet) -> String {
    if set.is_empty() { "none".into() } else { set.to_string() }
}

/// Printed before anything else, so that no verdict is read without it.
pub fn blindness(reasons: &[Text]) -> impl Iterator<Item = String> {
    reasons.iter().map(|reason| format!("CANNOT VERIFY: {reason}"))
}

/// One story for each incident and then one for the advisories outside any, each after a blank line.
pub(crate) fn stories<'a>(
    findings: impl IntoIterator<Item = &'a Finding>,
    opened: &BTreeMap<IncidentId, Timestamp>,
    now: Timestamp,
) -> Vec<String> {
    let mut findings: Vec<&Finding> = findings.into_iter().collect();
    findings.sort_by_key(|finding| (finding.incident.is_none(), finding.incident, finding.kind));
    let mut lines = Vec::new();
    for group in findings.chunk_by(|a, b| a.incident == b.incident) {
        lines.push(String::new());
        if let Some(id) = group[0].incident {
            // An older agent does not say.
            let opened = opened.get(&id).copied().or(group.iter().map(|finding| finding.since).min()).unwrap_or(now);
            lines.push(format!("Incident {}", period(opened, None, now)));
            lines.extend(story(group));
        } else {
            lines.push("Advisories".into());
            lines.extend(group.chunk_by(|a, b| a.kind == b.kind).flat_map(story));
        }
    }
    lines
}

pub(crate) fn period(opened: Timestamp, closed: Option<Timestamp>, now: Timestamp) -> String {
    match closed {
        Some(closed) => format!("at {opened:.0}, over after {}", spoken(between(opened, closed))),
        None => format!("since {opened:.0} ({})", spoken(between(opened, now))),
    }
}

/// Cause, evidence and next step for findings that belong together, given in the order of their kinds.
pub(crate) fn story(findings: &[&Finding]) -> Vec<String> {
    let mut causes: Vec<String> = Vec::new();
    for cause in findings.iter().flat_map(|finding| finding.cause.iter().chain(&finding.other_causes)).map(act) {
        if !causes.contains(&cause) {
            causes.push(cause);
        }
    }
    let mut lines = first_few("cause", causes.into_iter(), CAUSES_SHOWN);
    for alike in findings.chunk_by(|a, b| a.kind == b.kind) {
        let evidence = alike.iter().map(|finding| format!("{}: {}", finding.subject, finding.message));
        lines.extend(first_few(alike[0].kind.into(), evidence, SHOWN_PER_KIND));
    }
    // Mending the first link mends those that follow from it.
    lines.extend(findings.first().map(|first| field("next step", &first.next_step)));
    lines
}

pub(crate) fn field(label: &str, value: impl std::fmt::Display) -> String {
    format!("  {label:<13}  {value}")
}

/// The label stands on the first line only.
pub(crate) fn first_few(label: &str, values: impl ExactSizeIterator<Item = String>, limit: usize) -> Vec<String> {
    let more = (values.len() > limit).then(|| format!("and {} more, in --output json", values.len() - limit));
    let labels = std::iter::once(label).chain(std::iter::repeat(""));
    labels.zip(values.take(limit).chain(more)).map(|(label, value)| field(label, value)).collect()
}

fn act(cause: &Cause) -> String {
    let value = cause.value.as_ref().map(|value| format!(" wrote \"{}\"", Text::excerpt(value.raw())));
    let time = cause.at.map(|at| format!(" at {at:.0}"));
    format!("{cause}{}{}", value.unwrap_or_default(), time.unwrap_or_default())
}
