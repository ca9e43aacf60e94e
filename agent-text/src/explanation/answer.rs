//! The first three lines of `explain`: whether it was the CPUs, the cause, and what to do next.

use agent_engine::explain::{Conclusion, Explanation};
use agent_engine::time::{Duration, between, format_duration};
use textwrap::core::display_width;

use super::events::{Event, Weight};
use super::{COLUMNS, ITEM_ROWS, wrap};
use crate::Zone;

/// A gap shorter than this is rounding.
const SMALLEST_GAP: Duration = Duration::from_secs(1);
const ASK_DOCTOR: &str = "`pinwarden doctor` says what cannot be seen, and how to mend that.";

/// The verdict, cause and next step at the top of `explain`. The first two take one row each.
pub(super) fn lines(explanation: &Explanation, events: &[Event], zone: &Zone) -> Vec<String> {
    let (verdict, cause, next_step) = match (events.first(), &explanation.acquittal) {
        (_, Some(cleared)) => {
            let [threshold, watched] = [cleared.threshold, explanation.stalls.accounted_time()].map(format_duration);
            let cause = format!("none; no stall over {threshold} in the {watched} that were watched");
            let step = "Look at I/O, the network or the workload itself.";
            if is_mostly_watched(explanation) {
                ("no, it was not the CPUs.".into(), cause, step.into())
            } else {
                let verdict = format!("no, it was not the CPUs in the {watched} watched.");
                (verdict, cause, format!("{step} For trouble at another time, ask with --at."))
            }
        }
        (Some(event), None) if event.weight != Weight::Hint => {
            let verdict = format!("yes, it was the CPUs; {}.", promise_outcome(explanation, event));
            (verdict, event.summary(explanation, zone), event.next_step.clone())
        }
        (hint, None) => {
            let (why, step) = why_undecided(explanation);
            let hint = hint.filter(|_| matches!(explanation.conclusion, Conclusion::Hindered | Conclusion::NoPromise));
            let (cause, step) = hint.map_or((why, step.into()), |hint| {
                (format!("perhaps {}", hint.summary(explanation, zone)), hint.next_step.clone())
            });
            ("it is not known whether it was the CPUs.".into(), cause, step)
        }
    };
    let mut pod = format!("{}/{}", explanation.namespace, explanation.pod);
    // A long name loses its start, since its end tells replicas apart.
    let room = COLUMNS - display_width(&verdict) - ": ".len();
    if display_width(&pod) > room {
        while display_width(&pod) >= room {
            pod.remove(0);
        }
        pod.insert(0, '…');
    }
    [vec![format!("{pod}: {verdict}")], wrap("Cause: ", &cause, 1), wrap("Next: ", &next_step, ITEM_ROWS)].concat()
}

/// Whether the account covers the period asked about, but for a few seconds at its ends.
fn is_mostly_watched(explanation: &Explanation) -> bool {
    explanation.stalls.period.length().saturating_sub(explanation.stalls.accounted_time()) <= 4 * SMALLEST_GAP
}

/// The words for what became of the promise, given that the event `lead` is to blame.
fn promise_outcome(explanation: &Explanation, lead: &Event) -> &'static str {
    match (lead.weight, explanation.conclusion) {
        (Weight::Incident, Conclusion::Broken) if lead.until.is_none() => "its promise is broken",
        (Weight::Incident, _) => "its promise was broken",
        (_, Conclusion::NoRoom) => "it cannot start",
        _ => "it lost time on them",
    }
}

/// Why `explain` neither blames nor clears the CPUs, and what to do about that.
fn why_undecided(explanation: &Explanation) -> (String, &'static str) {
    let reason = explanation.containers.iter().find_map(|container| container.reason.as_ref());
    let (why, step) = match explanation.conclusion {
        Conclusion::Unknown if explanation.is_past => {
            ("its CPUs were not watched then", "Ask about a time in which the agent and the pod both ran.")
        }
        Conclusion::Settling => {
            ("its CPUs are changing hands, and the node still has time to follow", "Ask again in half a minute.")
        }
        Conclusion::Exempt => {
            ("the operator has exempted it, so its CPUs are not judged", "Take it out of --exempt to have it judged.")
        }
        Conclusion::NoPromise => (
            "no running container of it has exclusive CPUs, so it has no promise",
            "For exclusive CPUs, give it requests equal to its limits, with a whole number of CPUs.",
        ),
        Conclusion::Gone => ("it is no longer on this node", "Ask about a time in which it ran, with --at."),
        _ => {
            return match explanation
                .blind
                .first()
                .or(reason)
                .map(ToString::to_string)
                .or(gaps(explanation).into_iter().next())
            {
                Some(gap) => (format!("not seen: {gap}"), ASK_DOCTOR),
                None => (
                    "none seen, but too little of that time was watched".into(),
                    "Ask again in a few seconds, or about a longer time.",
                ),
            };
        }
    };
    (why.into(), step)
}

/// Describes what the agent should have seen and did not. Each gap bars an acquittal, except for watched time that
/// lacks the kernel's count of waits, which is listed only if there is no acquittal.
pub(super) fn gaps(explanation: &Explanation) -> Vec<String> {
    let report = &explanation.stalls;
    let journal = explanation.journal_error.iter().map(|error| format!("earlier incidents ({error})"));
    let records = (explanation.missing_records > 0).then(|| {
        format!("{} records that the journal lacks, any of which could be an incident", explanation.missing_records)
    });
    let sources = explanation.unseen.iter().map(ToString::to_string);
    let missing = report.not_seen.iter().filter(|what| what.bars_acquittal()).map(ToString::to_string);
    let uncounted = report.watched_time().saturating_sub(report.accounted_time());
    let uncounted = (uncounted >= SMALLEST_GAP && explanation.acquittal.is_none())
        .then(|| format!("the kernel's count of waits, for {}", format_duration(uncounted)));
    journal.chain(records).chain(sources).chain(missing).chain(uncounted).collect()
}

/// Formats how much of the period was watched.
pub(super) fn watched(explanation: &Explanation) -> String {
    let report = &explanation.stalls;
    // An acquittal gives the time that it rests on, and one figure is enough.
    match if explanation.acquittal.is_some() && !is_mostly_watched(explanation) {
        report.accounted_time()
    } else {
        report.watched_time()
    } {
        Duration::ZERO => "not watched for stalls".into(),
        watched if watched + SMALLEST_GAP > between(report.period.from, report.period.to) => "all of it watched".into(),
        watched => format!("{} of it watched", format_duration(watched)),
    }
}
