//! `report` as text, as a page and as a spreadsheet, for one node or a fleet.

mod csv;
mod html;
#[cfg(test)]
mod tests;
mod text;

use agent_engine::report::{Answer, Case, NodeReport, Summary};
use agent_engine::text::Text;
use agent_engine::time::format_duration;

use crate::Zone;
use crate::findings::lasted;

pub struct Fleet<'a> {
    nodes: &'a [NodeReport],
    /// The nodes that gave no report, each with the reason.
    silent: &'a [(Text, Text)],
    zone: &'a Zone,
    pub summary: Summary,
}

impl<'a> Fleet<'a> {
    /// Gathers the nodes' reports for printing. `silent` has the nodes that gave none, each with the reason.
    pub fn new(nodes: &'a [NodeReport], silent: &'a [(Text, Text)], zone: &'a Zone) -> Self {
        let mut summary = Summary::of(nodes);
        if !silent.is_empty() && summary.answer != Answer::No {
            summary.answer = Answer::Unknown;
        }
        Self { nodes, silent, zone, summary }
    }

    /// Whether the promises were kept, in a sentence.
    fn answer(&self) -> String {
        let Summary { answer, promises, broken_promises, missing_records, watched, .. } = self.summary;
        match answer {
            Answer::No if promises == 1 => "No: the promise was broken.".into(),
            Answer::No if broken_promises == 1 => format!("No: 1 of {promises} promises was broken."),
            Answer::No => format!("No: {broken_promises} of {promises} promises were broken."),
            Answer::Yes if watched < Some(1.0) => "Yes: no promise was broken, as far as they were watched.".into(),
            Answer::Yes => "Yes: every promise was held.".into(),
            Answer::Unknown if !self.silent.is_empty() => {
                let (silent, all) = (self.silent.len(), self.silent.len() + self.nodes.len());
                format!(
                    "Not known: {silent} of {all} nodes did not answer, and no promise was seen broken on the others."
                )
            }
            Answer::Unknown if missing_records > 0 => {
                "Not known: no promise was seen broken, but records are missing.".into()
            }
            Answer::Unknown => "Not known: no promise was watched in that time.".into(),
            Answer::NoPromise => "No container had exclusive CPUs in that time.".into(),
        }
    }

    /// The report's headline figures as sentences, such as the share of time held and the time lost.
    fn facts(&self) -> Vec<String> {
        let Summary { held, watched, lost, unlabelled, promises, .. } = self.summary;
        let mut facts = Vec::new();
        facts.extend(held.zip(watched).map(|(held, watched)| {
            format!(
                "Held for {} of the watched time; {} of the promised time was watched.",
                percent(held),
                percent(watched)
            )
        }));
        facts.extend(
            (!lost.is_zero())
                .then(|| format!("Others took {} in all from containers that wanted to run.", format_duration(lost))),
        );
        let (from, to) =
            (self.nodes.iter().map(|node| node.report.from).min(), self.nodes.iter().map(|node| node.report.to).max());
        if let Some((from, to)) = from.zip(to) {
            let scope = self.nodes.iter().find_map(|node| node.scope.as_ref()).map(|scope| format!(" to {scope}"));
            let counted = |count, noun| format!("{count} {noun}{}", if count == 1 { "" } else { "s" });
            let (promises, nodes) = (counted(promises, "promise"), counted(self.nodes.len(), "node"));
            facts.push(format!(
                "{promises}{} on {nodes}, from {}.",
                scope.unwrap_or_default(),
                self.zone.period(from, to)
            ));
        }
        facts.extend(
            (unlabelled > 0)
                .then(|| format!("Promises left out because their pods' labels are not on record: {unlabelled}.")),
        );
        facts
    }
}

/// Formats a share as a percentage, rounded down so that only all of the time is 100%.
fn percent(share: f64) -> String {
    format!("{}%", (share * 100_000.0).floor() / 1000.0)
}

/// Formats how long one of the worst cases was broken, and how much time it lost.
fn case_size(case: &Case) -> String {
    let broken = (case.incident.is_some() || !case.broken.is_zero())
        .then(|| format!("broken for {} in all", format_duration(case.broken)));
    let lost = (!case.lost.is_zero()).then(|| format!("{} lost to others", format_duration(case.lost)));
    broken.into_iter().chain(lost).collect::<Vec<_>>().join(", ")
}

/// Formats the incident or the culprit behind one of the worst cases.
fn case_cause(case: &Case, zone: &Zone) -> String {
    let by_incident = case.incident.as_ref().map(|incident| incident_text(incident, zone));
    by_incident
        .or(case.culprit.as_ref().map(|culprit| format!("most of it to {culprit}")))
        .unwrap_or("its cause is no longer on record".into())
}

/// Formats an incident on one line, such as `cpuset_drift by tuned (pid 812, /tuned.service), at 2026-01-05 02:14:07,
/// over after 6 min 4 s`.
fn incident_text(incident: &agent_engine::status::Incident, zone: &Zone) -> String {
    let kind = incident.root().map(|finding| finding.kind.to_string()).unwrap_or_default();
    let cause = incident.cause().map(|cause| format!(" by {cause}")).unwrap_or_default();
    format!("{kind}{cause}, at {}, {}", zone.dated(incident.opened), lasted(incident))
}
