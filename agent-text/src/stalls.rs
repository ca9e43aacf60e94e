//! A pod's stalls: the list, the totals by culprit, the timeline, and the words of an acquittal.

use std::collections::BTreeSet;

use agent_engine::explain::Explanation;
use agent_engine::stalls::{
    Acquittal, ContainerStall, CulpritTotal, NotSeen, Period, Sent, SentKind, Stall, StallReport,
};
use agent_engine::time::{Duration, after, between, format_duration};

use crate::findings::{blindness, field, first_few};
use crate::table::table;
use crate::times;
use crate::{Zone, account};

const STALLS_SHOWN: usize = 30;
const NAMES_SHOWN: usize = 8;
const PERIODS_SHOWN: usize = 3;
/// How many entries of each list `explain` shows.
const SUMMARY_SHOWN: usize = 3;
const COLUMNS: u32 = 60;
/// The timeline's bars. Each is for stalls ten times as long as the one before, from the threshold up.
const BARS: [char; 4] = ['▂', '▄', '▆', '█'];

/// The text that `stalls` prints.
pub fn stalls_text(explanation: &Explanation, zone: &Zone) -> String {
    let report = &explanation.stalls;
    let mut lines: Vec<String> = blindness(&explanation.blind).collect();
    lines.extend(explanation.journal_error.iter().map(|error| format!("The journal cannot be read: {error}")));
    let headline = match &explanation.acquittal {
        Some(cleared) => acquittal(cleared, zone),
        None if report.stalled.count == 0 && !report.watched.is_empty() => {
            format!("{}\nThat does not clear the CPUs; see `pinwarden explain`.", total(report, zone))
        }
        None => total(report, zone),
    };
    lines.push(format!("{}/{}: {headline}", explanation.namespace, explanation.pod));
    lines.extend(not_timed(explanation));
    lines.extend(
        (report.skipped_records > 0).then(|| format!("Records that cannot be read: {}", report.skipped_records)),
    );
    let mut section = |title: &str, body: Vec<String>, count: usize, limit: usize| {
        lines.extend((count > 0).then(|| format!("\n{title}")));
        lines.extend(body.iter().filter(|_| count > 0).map(|line| format!("  {line}")));
        lines.extend((count > limit).then(|| format!("  and {} more, in --output json", count - limit)));
    };

    let header = ["AT", "LENGTH", "CPU", "CONTAINER", "CULPRIT"].map(String::from);
    let rows = report.stalls.iter().take(STALLS_SHOWN).map(|ContainerStall { container, stall, .. }| {
        let cpu = stall.cpu.map_or("-".into(), |cpu| cpu.to_string());
        [format!("{:.6}", zone.at(stall.at)), length(stall), cpu, container.to_string(), stall.culprit.to_string()]
    });
    section("Stalls, worst first", table([header].into_iter().chain(rows)), report.stalls.len(), STALLS_SHOWN);
    let header = ["LOST", "STALLS", "LONGEST", "CULPRIT"].map(String::from);
    let rows = report.culprits.iter().take(NAMES_SHOWN).map(|CulpritTotal { culprit, tally, .. }| {
        [format_duration(tally.time), tally.count.to_string(), format_duration(tally.longest), culprit.to_string()]
    });
    section("By culprit", table([header].into_iter().chain(rows)), report.culprits.len(), NAMES_SHOWN);
    let described = account::summary(report, NAMES_SHOWN, zone);
    section(
        "Account",
        described.iter().map(|line| line.strip_prefix("  ").unwrap_or(line).to_owned()).collect(),
        described.len().min(1),
        1,
    );
    section("Timeline", timeline(report, zone), report.stalls.len().min(1), 1);
    section(
        "Sent to its CPUs",
        report.senders.iter().take(NAMES_SHOWN).map(sent).collect(),
        report.senders.len(),
        NAMES_SHOWN,
    );
    let counts = interrupts(report);
    section("Interrupts on its CPUs", counts.iter().take(NAMES_SHOWN).cloned().collect(), counts.len(), NAMES_SHOWN);
    let advisories = report.advisories.iter().map(|(kind, message)| format!("{kind}: {message}"));
    section("Advisories", advisories.collect(), report.advisories.len(), usize::MAX);
    lines.join("\n")
}

/// A pod's stalls in a few lines, for `explain`. When asked about a moment, it lists the nearest stalls first.
pub(crate) fn summary(explanation: &Explanation, zone: &Zone) -> Vec<String> {
    let report = &explanation.stalls;
    let mut lines = Vec::new();
    if explanation.acquittal.is_none() {
        lines.push(field("stalls", total(report, zone)));
    }
    lines.extend(account::summary(report, SUMMARY_SHOWN, zone));
    let mut stalls: Vec<&Stall> = report.stalls.iter().map(|one| &one.stall).collect();
    if let Some(moment) = explanation.around {
        stalls.sort_by_key(|stall| between(moment, stall.at).max(between(stall.end(), moment)));
    }
    let described = stalls.into_iter().map(|stall| {
        let cpu = stall.cpu.map(|cpu| format!(" on CPU {cpu}")).unwrap_or_default();
        format!("{:.3}, {}{cpu}: {}", zone.at(stall.at), length(stall), stall.culprit)
    });
    lines.extend(first_few(if explanation.around.is_some() { "nearest" } else { "worst" }, described, SUMMARY_SHOWN));
    lines.extend(first_few("sent", report.senders.iter().map(sent), SUMMARY_SHOWN));
    lines.extend(first_few("interrupts", interrupts(report).into_iter(), SUMMARY_SHOWN));
    let is_over = |kind| !explanation.findings.iter().any(|finding| finding.kind == kind);
    lines.extend(
        report
            .advisories
            .iter()
            .filter(|&(&kind, _)| is_over(kind))
            .map(|(&kind, message)| field(kind.into(), message)),
    );
    lines.extend(not_timed(explanation).map(|why| field("", why)));
    lines
}

/// An acquittal as text, such as `no stall over 20 µs from … to …; not seen: time in firmware`.
pub(crate) fn acquittal(cleared: &Acquittal, zone: &Zone) -> String {
    format!(
        "no stall over {} {}{}",
        format_duration(cleared.threshold),
        periods(&cleared.watched, zone),
        not_seen(&cleared.not_seen)
    )
}

/// A stall's length and culprit, short enough for a table's column.
pub fn brief_stall(stall: &Stall) -> String {
    let culprit = &stall.culprit;
    let name = culprit.name.as_ref().or(culprit.function.as_ref()).or(culprit.task.comm.as_ref());
    format!("{} ({}{})", length(stall), culprit.class, name.map(|name| format!(" {name}")).unwrap_or_default())
}

/// One line with the number of stalls, the time watched and the time lost.
fn total(report: &StallReport, zone: &Zone) -> String {
    let [from, to] = [report.period.from, report.period.to].map(|time| zone.at(time));
    let count = match report.stalled.count {
        0 if report.watched.is_empty() => return format!("not watched for stalls from {from:.0} to {to:.0}"),
        0 => "no stall".to_owned(),
        1 => "1 stall".to_owned(),
        count => format!("{count} stalls"),
    };
    let shorter = (!report.shorter.is_zero())
        .then(|| format!(", {} of it in shorter stretches", format_duration(report.shorter)));
    let watched =
        if report.watched.is_empty() { format!("from {from:.0} to {to:.0}") } else { periods(&report.watched, zone) };
    format!(
        "{count} over {} {watched}; {} lost while it was runnable{}{}",
        format_duration(if report.stalled.count == 0 { report.threshold } else { report.lowest_threshold }),
        format_duration(report.lost()),
        shorter.unwrap_or_default(),
        not_seen(&report.not_seen)
    )
}

/// The latest watched periods as text, with a count of the earlier ones.
fn periods(watched: &[Period], zone: &Zone) -> String {
    let (earlier, latest) = watched.split_at(watched.len().saturating_sub(PERIODS_SHOWN));
    // In whole seconds, rounded inward so that no more is claimed than was watched.
    let described = |&Period { from, to }: &Period| match after(from, Duration::from_nanos(999_999_999)) {
        start if start.as_second() < to.as_second() => format!("from {:.0} to {:.0}", zone.at(start), zone.at(to)),
        _ => format!("from {:.3} to {:.3}", zone.at(from), zone.at(to)),
    };
    let latest: Vec<_> = latest.iter().map(described).collect();
    let earlier = (!earlier.is_empty()).then(|| format!(" and in {} earlier periods", earlier.len()));
    latest.join(" and ") + &earlier.unwrap_or_default()
}

/// The `; not seen: …` suffix, or nothing if all was seen.
fn not_seen(unseen: &BTreeSet<NotSeen>) -> String {
    let names: Vec<_> = unseen.iter().map(ToString::to_string).collect();
    if names.is_empty() { String::new() } else { format!("; not seen: {}", names.join(", ")) }
}

/// The sentence on why a pod's interrupts are not timed, if timing was refused.
pub(crate) fn not_timed(explanation: &Explanation) -> Option<String> {
    let why = explanation.containers.iter().find_map(|one| one.stalls.as_ref()?.not_timed_because.as_ref())?;
    Some(format!("Its interrupts are not timed: {why}."))
}

/// Formats a stall's length, with `or more` if it goes on.
fn length(stall: &Stall) -> String {
    format!("{}{}", format_duration(stall.length), if stall.ongoing { " or more" } else { "" })
}

/// One line on the IPIs or work items from one sender.
fn sent(sent: &Sent) -> String {
    let what = match sent.kind {
        SentKind::Ipi => "IPI",
        SentKind::Work => "work",
        SentKind::Other => return format!("IPIs or work from others: {}", times(sent.count)),
    };
    let function = sent.function.as_ref().map(|function| format!(" {function}")).unwrap_or_default();
    let sender = sent.sender.as_ref().map_or("a timer or an interrupt".into(), ToString::to_string);
    format!("{what}{function}, from {sender}: {}", times(sent.count))
}

/// A line for each interrupt source, most frequent first.
fn interrupts(report: &StallReport) -> Vec<String> {
    let mut counts: Vec<_> = report.interrupts.iter().collect();
    counts.sort_by_key(|(_, count)| std::cmp::Reverse(**count));
    let described = counts.into_iter().map(|(name, count)| match name.raw() {
        "TLB" => format!("TLB shootdown: {}", times(*count)),
        "CAL" | "IPI1" => format!("function call IPI: {}", times(*count)),
        _ => match name.to_string().split_once(' ') {
            Some((line, device)) if line.parse::<u32>().is_ok() => format!("{device} (IRQ {line}): {}", times(*count)),
            _ => format!("{name}: {}", times(*count)),
        },
    });
    described.collect()
}

/// Draws the stalls over time, with a row for each CPU, from the first watch or stall in the period.
fn timeline(report: &StallReport, zone: &Zone) -> Vec<String> {
    let starts = report.watched.iter().map(|part| part.from).chain(report.stalls.iter().map(|one| one.stall.at));
    let whole = Period { from: starts.min().unwrap_or(report.period.from).max(report.period.from), ..report.period };
    let step = whole.length() / COLUMNS;
    let cell = |cpu, column: u32| {
        let cell = Period { from: after(whole.from, step * column), to: after(whole.from, step * (column + 1)) };
        let stalls = report.stalls.iter().map(|one| &one.stall).filter(|stall| stall.cpu.is_none_or(|its| its == cpu));
        match stalls.filter(|stall| cell.touches(stall.at, stall.end())).map(|stall| stall.length).max() {
            Some(longest) => BARS[(1..).take(BARS.len() - 1).filter(|&power| longest >= scale(report, power)).count()],
            None if report.watched.iter().any(|part| part.from <= cell.from && cell.to <= part.to) => '·',
            None => ' ',
        }
    };
    let rows = report.cpus.iter().map(|cpu| {
        [format!("CPU {cpu}"), format!("|{}|", (0..COLUMNS).map(|column| cell(cpu, column)).collect::<String>())]
    });
    let axis = [
        String::new(),
        format!("{:<31}{:>31}", format!("{:.0}", zone.at(whole.from)), format!("{:.0}", zone.at(whole.to))),
    ];
    let key: Vec<_> =
        (0..).zip(BARS).map(|(power, bar)| format!("{bar} {}", format_duration(scale(report, power)))).collect();
    table(rows.chain([axis, [String::new(), format!("over {}; · none; blank: not watched", key.join(", "))]]))
}

/// The stall length at which the bar with index `power` starts.
fn scale(report: &StallReport, power: u32) -> Duration {
    report.lowest_threshold.saturating_mul(10_u32.pow(power))
}
