//! One pod's story: whether it was the CPUs, the cause and the next step, and then what fits one screen.

mod answer;
mod details;
mod events;
#[cfg(test)]
mod tests;

use agent_engine::explain::Explanation;
use agent_engine::status::{ContainerStatus, ResizeState};
use agent_engine::time::format_duration;

use self::answer::{gaps, watched};
use self::events::Event;
use crate::findings::{blindness, cpus};
use crate::{Zone, account};

const COLUMNS: usize = 80;
/// A terminal's 24 rows, less the command and the next prompt.
const ROWS: usize = 22;
const LABEL_WIDTH: usize = 10;
/// The most rows that one item takes, so that no long name can push the others off the screen.
const ITEM_ROWS: usize = 3;
const EVENTS_SHOWN: usize = 3;
const CONTAINERS_SHOWN: usize = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Detail {
    OneScreen,
    Verbose,
}

/// The text that `explain` prints.
pub fn explanation_text(explanation: &Explanation, detail: Detail, zone: &Zone) -> String {
    let events = events::ranked(explanation, zone);
    let mut lines = answer::lines(explanation, &events, zone);
    lines.push(String::new());
    if detail == Detail::Verbose {
        lines.extend(details::lines(explanation, zone).join("\n").trim_start().lines().map(String::from));
        return lines.join("\n");
    }
    let mut last_label = "";
    for (label, text) in items(explanation, &events, zone) {
        let rows = wrap(&format!("{:LABEL_WIDTH$}", if label == last_label { "" } else { label }), &text, ITEM_ROWS);
        if lines.len() + rows.len() < ROWS {
            lines.extend(rows);
            last_label = label;
        }
    }
    lines.push(format!("{:LABEL_WIDTH$}--verbose has the rest", "more"));
    lines.join("\n")
}

/// The labelled items of the screen, most important first.
fn items(explanation: &Explanation, events: &[Event], zone: &Zone) -> Vec<(&'static str, String)> {
    let (report, mut items) = (&explanation.stalls, Vec::new());
    items.extend(blindness(&explanation.blind).take(1).map(|line| ("blind", line)));
    items.extend(events.first().into_iter().flat_map(|event| &event.evidence).map(|line| ("evidence", line.clone())));
    let period = zone.period(report.period.from, report.period.to);
    items.push(("period", format!("{period}; {}", watched(explanation))));
    items.extend(explanation.containers.iter().take(CONTAINERS_SHOWN).map(|one| ("promise", promise(one))));
    let resizes = explanation.containers.iter().filter_map(|container| container.resizes.last());
    items.extend(resizes.filter(|resize| resize.state != ResizeState::Replaced).take(1).map(|resize| {
        let reason = resize.reason.as_ref().map(|reason| format!(": {reason}")).unwrap_or_default();
        ("resize", format!("from {} to {} CPUs, {}{reason}", resize.from, resize.to, resize.state))
    }));
    items.extend(events.iter().skip(1).take(EVENTS_SHOWN).map(|event| ("also", event.summary(explanation, zone))));
    items.extend(
        (events.len() > EVENTS_SHOWN + 1).then(|| ("also", format!("and {} more", events.len() - EVENTS_SHOWN - 1))),
    );
    items.extend(account::figures(report));
    if report.stalled.count > 0 {
        let [threshold, longest] = [report.lowest_threshold, report.stalled.longest].map(format_duration);
        items.push(("stalls", format!("{} over {threshold}; the longest took {longest}", report.stalled.count)));
    }
    let harmless = report.not_seen.iter().filter(|what| !what.bars_acquittal()).map(ToString::to_string);
    let unseen: Vec<_> = gaps(explanation).into_iter().chain(harmless).collect();
    items.extend((!unseen.is_empty()).then(|| ("not seen", unseen.join("; "))));
    items
}

/// Formats a container's promise and verdict on one line.
fn promise(container: &ContainerStatus) -> String {
    let ContainerStatus { subject, promise, effective, verdict, reason, .. } = container;
    let differs = (effective != promise).then(|| format!("; it may run on {}", cpus(effective)));
    let reason = reason.as_ref().map(|reason| format!(" ({reason})")).unwrap_or_default();
    format!("{} has CPUs {}: {verdict} now{reason}{}", subject.container, cpus(promise), differs.unwrap_or_default())
}

/// Wraps `text` to the screen after `label`, and cuts it to `rows`.
fn wrap(label: &str, text: &str, rows: usize) -> Vec<String> {
    let indent = " ".repeat(label.len());
    let options = textwrap::Options::new(COLUMNS).word_splitter(textwrap::WordSplitter::NoHyphenation);
    let mut lines = textwrap::wrap(text, options.initial_indent(label).subsequent_indent(&indent));
    if lines.len() > rows {
        lines.truncate(rows);
        let last = lines[rows - 1].to_mut();
        last.pop();
        last.push('…');
    }
    lines.into_iter().map(String::from).collect()
}
