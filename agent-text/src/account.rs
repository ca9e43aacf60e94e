//! A period's account in words: where the time went, what is to blame, and how the threads moved.

use agent_engine::account::{Account, Migration};
use agent_engine::stalls::{CauseTotal, CulpritClass, StallReport};
use agent_engine::time::format_duration;

use crate::findings::{field, first_few};

/// The account's lines, with at most `limit` items of each list.
pub(crate) fn summary(report: &StallReport, limit: usize) -> Vec<String> {
    let Account { promised, used, idle, taken, waited, unexplained } = report.account;
    let [used, idle, taken, waited, unexplained] = [used, idle, taken, waited, unexplained].map(format_duration);
    let mut lines = Vec::new();
    if !promised.is_zero() {
        lines.push(field(
            "CPU time",
            format!("{} promised: {used} used, {idle} idle, {taken} taken", format_duration(promised)),
        ));
    }
    if !report.account.waited.is_zero() {
        lines.push(field("waited", format!("{waited} by the kernel's count, {unexplained} of it unexplained")));
    }
    let dated = |cause: &CauseTotal| format!("{:.0} to {:.0}, {}", cause.period.from, cause.period.to, sized(cause));
    lines.extend(first_few("causes", report.causes.iter().map(dated), limit));
    lines.extend(report.causes.first().and_then(|cause| cause.next_step).map(|step| field("next step", step)));
    let also_seen: Vec<_> =
        report.also_seen.iter().filter(|cause| cause.culprit.class != CulpritClass::Unexplained).collect();
    lines.extend(first_few("also seen", also_seen.into_iter().map(sized), limit));
    if report.migration_count > 0 {
        lines.push(field("migrations", format!("{}, the latest first:", report.migration_count)));
        lines.extend(first_few("", report.migrations.iter().rev().map(migration), limit));
    }
    lines
}

/// The worst cause, to follow "its CPU promise held, but". `None` if there is none, or it is a plain stall.
pub(crate) fn main_cause(report: &StallReport) -> Option<String> {
    let cause = report.causes.first()?;
    let (culprit, time) = (&cause.culprit, format_duration(cause.time));
    let by = culprit.sender.as_ref().map(|sender| format!(" by {sender}")).unwrap_or_default();
    Some(match culprit.class {
        CulpritClass::Unexplained => format!("it waited {time}, cause unknown"),
        CulpritClass::Frozen | CulpritClass::Stopped => format!("it was {} for {time}{by}", culprit.class),
        CulpritClass::Own => format!("its threads waited {time} because of {culprit}"),
        CulpritClass::Throttling | CulpritClass::Steal => format!("it lost {time} to {culprit}"),
        _ if report.culprits.iter().any(|total| total.culprit.class == culprit.class) => return None,
        _ if cause.time.is_zero() => format!("it was slowed by {}", sized(cause)),
        _ => format!("it lost {time} to {culprit}"),
    })
}

/// Such as `1.2 s: steal` or `4100 × NMIs`.
fn sized(cause: &CauseTotal) -> String {
    match cause.culprit.class {
        CulpritClass::Unexplained => format!("waited {}, cause unknown", format_duration(cause.time)),
        _ if cause.time.is_zero() && cause.count > 0 => format!("{} × {}", cause.count, cause.culprit),
        _ => format!("{}: {}", format_duration(cause.time), cause.culprit),
    }
}

fn migration(Migration { at, tid, comm, from, to, reason }: &Migration) -> String {
    format!("{at:.3}, {comm} (tid {tid}) from CPU {from} to {to}, by {reason}")
}
