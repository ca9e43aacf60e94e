//! A period's account in words: where the time went, what is to blame, and how the threads moved.

use agent_engine::account::{Account, Migration};
use agent_engine::stalls::{CauseTotal, CulpritClass, StallReport};
use agent_engine::time::format_duration;

use crate::Zone;
use crate::findings::{field, first_few};
use crate::times;

/// The account's figures, each with its label, and with why one differs from another.
pub(crate) fn figures(report: &StallReport) -> Vec<(&'static str, String)> {
    let Account { promised, used, idle, taken, waited, unexplained } = report.account;
    let mut rows = Vec::new();
    if !promised.is_zero() {
        let [promised, used, idle, taken] = [promised, used, idle, taken].map(format_duration);
        rows.push(("CPU time", format!("{promised} promised: {used} used, {idle} idle, {taken} taken by others")));
    }
    if !waited.is_zero() {
        let why = if taken > waited + waited / 4 {
            "; less than was taken, since a sleeping thread does not wait"
        } else if waited > taken + taken / 4 {
            "; more than was taken, since each thread counts, also while it waits for another of the pod's"
        } else {
            ""
        };
        let unknown =
            (!unexplained.is_zero()).then(|| format!(", {} of it with no known cause", format_duration(unexplained)));
        let waited = format_duration(waited);
        rows.push(("waited", format!("{waited} for a CPU, by the kernel's count{}{why}", unknown.unwrap_or_default())));
    }
    rows
}

/// Formats where a container's CPU time went, with at most `limit` items of each list.
pub(crate) fn summary(report: &StallReport, limit: usize, zone: &Zone) -> Vec<String> {
    let mut lines: Vec<_> = figures(report).into_iter().map(|(label, text)| field(label, text)).collect();
    let dated = |cause: &CauseTotal| {
        format!("{:.0} to {:.0}, {}", zone.at(cause.period.from), zone.at(cause.period.to), cause_with_amount(cause))
    };
    lines.extend(first_few("causes", report.causes.iter().map(dated), limit));
    lines.extend(report.causes.first().and_then(|cause| cause.next_step).map(|step| field("next step", step)));
    let also_seen: Vec<_> =
        report.also_seen.iter().filter(|cause| cause.culprit.class != CulpritClass::Unexplained).collect();
    lines.extend(first_few("also seen", also_seen.into_iter().map(cause_with_amount), limit));
    if report.migration_count > 0 {
        lines.push(field("migrations", format!("{}, the latest first:", report.migration_count)));
        lines.extend(first_few("", report.migrations.iter().rev().map(|one| migration(one, zone)), limit));
    }
    lines
}

/// Formats a cause with its time or count, such as `1.2 s: steal` or `4100 times: NMIs`.
fn cause_with_amount(cause: &CauseTotal) -> String {
    match cause.culprit.class {
        CulpritClass::Unexplained => format!("waited {}, cause unknown", format_duration(cause.time)),
        _ if cause.time.is_zero() && cause.count > 0 => format!("{}: {}", times(cause.count), cause.culprit),
        _ => format!("{}: {}", format_duration(cause.time), cause.culprit),
    }
}

/// Formats one migration of a thread, with its time, CPUs and reason.
fn migration(Migration { at, tid, comm, from, to, reason }: &Migration, zone: &Zone) -> String {
    format!("{:.3}, {comm} (tid {tid}) from CPU {from} to {to}, by {reason}", zone.at(*at))
}
