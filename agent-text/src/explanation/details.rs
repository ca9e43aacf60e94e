//! The rest of a pod's story, for `--verbose`.

use agent_engine::explain::{Conclusion, Explanation};
use agent_engine::journal::PromiseReport;
use agent_engine::stalls::ContainerResize;
use agent_engine::status::{
    ContainerStatus, Effect, Finding, FindingKind, MigrationScope, NoiseKind, NoiseShare, Resize, Tally,
};
use agent_engine::time::{between, format_duration};

use super::answer::gaps;
use crate::findings::{blindness, cpus, field, first_few, lasted, stories, story};
use crate::times;
use crate::{Zone, stalls};

const NOISE_SHOWN: usize = 4;
const RESIZES_SHOWN: usize = 3;
const INCIDENTS_SHOWN: usize = 3;

/// The lines that `explain --verbose` adds.
pub(super) fn lines(explanation: &Explanation, zone: &Zone) -> Vec<String> {
    let mut lines: Vec<String> = blindness(&explanation.blind).collect();
    lines.extend(gaps(explanation).into_iter().map(|gap| format!("Not seen: {gap}")));
    lines.extend(explanation.acquittal.iter().map(|cleared| format!("Cleared: {}", stalls::acquittal(cleared, zone))));
    lines.extend(explanation.journal_error.iter().map(|error| format!("Earlier incidents are not known: {error}")));
    if explanation.missing_records > 0 {
        let count = explanation.missing_records;
        lines.push(format!("Records missing from the journal, any of which could be an incident: {count}"));
    }
    let report = &explanation.stalls;
    if explanation.is_past || explanation.around.is_some() || !report.cpus.is_empty() {
        let mut looked_back = stalls::summary(explanation, zone);
        let is_shown = |one: &&ContainerResize| {
            explanation.containers.iter().any(|running| {
                running.resizes.iter().any(|shown| {
                    shown.stages.len() == one.resize.stages.len()
                        && (shown.from, shown.to) == (one.resize.from, one.resize.to)
                })
            })
        };
        let earlier: Vec<_> = report.resizes.iter().filter(|one| !is_shown(one)).collect();
        looked_back.extend(earlier.iter().rev().take(RESIZES_SHOWN).rev().flat_map(|one| resize(&one.resize, zone)));
        lines.extend(
            (!looked_back.is_empty())
                .then(|| format!("\nFrom {:.0} to {:.0}", zone.at(report.period.from), zone.at(report.period.to))),
        );
        lines.extend(looked_back);
    }
    lines.extend(explanation.containers.iter().flat_map(|one| container(one, zone)));
    // Noise is broken down above. Its advice would be a second next step, so it is given only where it is the point.
    let is_aside = |finding: &Finding| {
        finding.kind == FindingKind::Noise && finding.incident.is_none() && explanation.conclusion != Conclusion::Noisy
    };
    lines.extend(stories(
        explanation.findings.iter().filter(|finding| !is_aside(finding)),
        &explanation.incidents_opened,
        explanation.judged,
        zone,
    ));

    for incident in explanation.past_incidents.iter().rev().take(INCIDENTS_SHOWN) {
        lines.push(format!("\nEarlier incident at {:.0}, {}", zone.at(incident.opened), lasted(incident)));
        let mut findings: Vec<&Finding> = incident.findings.iter().collect();
        findings.sort_by_key(|finding| finding.kind);
        lines.extend(story(&findings, zone));
    }
    if explanation.past_incidents.len() > INCIDENTS_SHOWN {
        lines.push(format!("\n`pinwarden report` has all {} earlier incidents.", explanation.past_incidents.len()));
    }
    if !explanation.promises.is_empty() {
        lines.push("\nOn record".into());
        lines.extend(first_few(
            "promises",
            explanation.promises.iter().rev().map(|one| record(one, zone)),
            RESIZES_SHOWN,
        ));
    }
    lines
}

/// The verbose lines about one container: its verdict, promise and effective cpuset, its escaped and foreign time, its
/// noise and its latest resizes.
fn container(container: &ContainerStatus, zone: &Zone) -> Vec<String> {
    let reason = container.reason.as_ref().map(|reason| format!(" ({reason})")).unwrap_or_default();
    let by = container.authority.map(|authority| format!(", by {authority}")).unwrap_or_default();
    let mut promise = vec![format!("{}{by}", cpus(&container.promise))];
    if !container.baseline.is_empty() && container.baseline != container.promise {
        promise.push(format!("baseline {}", container.baseline));
    }
    promise.extend(container.granted.map(|granted| format!("kubelet granted {granted}")));
    let mut lines = vec![
        format!("\nContainer {}: {}{reason}", container.subject.container, container.verdict),
        field("promise", promise.join("; ")),
        field("effective", cpus(&container.effective)),
    ];
    let effect = &container.effect;
    lines.extend(first_few("effect", effects(effect).into_iter(), usize::MAX));
    lines.extend(first_few("noise", effect.noise.iter().map(noise), NOISE_SHOWN));
    lines.extend(container.resizes.iter().rev().take(RESIZES_SHOWN).rev().flat_map(|one| resize(one, zone)));
    lines
}

/// The total of every class of foreign time on a container's CPUs.
fn others(effect: &Effect) -> Tally {
    let mut total = Tally::default();
    effect.foreign.values().for_each(|&tally| total.add(tally));
    total
}

/// Formats a container's totals of escaped time, foreign time, and migrations across NUMA nodes or off its CPUs.
fn effects(effect: &Effect) -> Vec<String> {
    let mut lines = Vec::new();
    if !effect.escaped.time.is_zero() {
        let Tally { time, longest, .. } = effect.escaped;
        lines.push(format!(
            "it ran outside its promise for {} in all, {} at the longest",
            format_duration(time),
            format_duration(longest)
        ));
    }
    let Tally { time, longest, .. } = others(effect);
    if !time.is_zero() {
        let classes = effect.foreign.iter().filter(|(_, tally)| !tally.time.is_zero());
        let classes =
            classes.map(|(class, tally)| format!("{class} {}", format_duration(tally.time))).collect::<Vec<_>>();
        lines.push(format!(
            "others ran on its CPUs for {} ({}) since the agent first saw it, also while it slept; longest turn {}",
            format_duration(time),
            classes.join(", "),
            format_duration(longest)
        ));
    }
    for (scope, how) in [(MigrationScope::CrossNuma, "across NUMA nodes"), (MigrationScope::Outside, "off its CPUs")] {
        let count = effect.migrations.get(&scope).filter(|&&count| count > 0);
        lines.extend(count.map(|count| format!("migrations {how}: {count}")));
    }
    if lines.is_empty() {
        lines.push("none seen".into());
    }
    lines
}

/// Formats one source of noise, with its time or count.
fn noise(share: &NoiseShare) -> String {
    let Tally { time, count, longest } = share.tally;
    let source = format!("{} {}", share.kind.to_string().replace('_', " "), share.name);
    if time.is_zero() {
        format!("{source}: {}", times(count))
    } else if share.kind == NoiseKind::Interrupt {
        // The kernel times interrupts only in total.
        format!("{}: {}", share.name, format_duration(time))
    } else {
        format!("{source}: {}, longest {}", format_duration(time), format_duration(longest))
    }
}

/// Formats one resize, with the time of each stage.
fn resize(resize: &Resize, zone: &Zone) -> Vec<String> {
    let reason = resize.reason.as_ref().map(|reason| format!(": {reason}")).unwrap_or_default();
    let mut lines = vec![field("resize", format!("{} → {} CPUs, {}{reason}", resize.from, resize.to, resize.state))];
    if let Some((first, later)) = resize.stages.split_first() {
        let later =
            later.iter().map(|next| format!(", {} +{}", next.stage, format_duration(between(first.at, next.at))));
        lines
            .push(field("", format!("{} {:.0}{}", first.stage, zone.at(first.at), later.collect::<Vec<_>>().concat())));
    }
    lines
}

/// Formats one promise from the journal, with its time under each verdict.
fn record(promise: &PromiseReport, zone: &Zone) -> String {
    let time = promise.seconds;
    let parts = [
        ("held", time.held),
        ("settling", time.settling),
        ("broken", time.broken),
        ("unknown", time.unknown),
        ("exempt", time.exempt),
    ];
    let parts = parts
        .iter()
        .filter(|(_, span)| !span.is_zero())
        .map(|(verdict, span)| format!(", {verdict} {}", format_duration(*span)));
    format!(
        "{} on {} from {:.0}{}",
        promise.subject.container,
        cpus(&promise.cpus),
        zone.at(promise.from),
        parts.collect::<Vec<_>>().concat()
    )
}
