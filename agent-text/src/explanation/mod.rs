//! One pod's story on one screen, with the answer first.

#[cfg(test)]
mod tests;

use agent_engine::explain::{Conclusion, Explanation};
use agent_engine::journal::PromiseReport;
use agent_engine::stalls::ContainerResize;
use agent_engine::status::{
    ContainerStatus, Effect, Finding, FindingKind, MigrationScope, NoiseKind, NoiseShare, Resize, Tally,
};
use agent_engine::time::{Duration, between, format_duration};

use crate::findings::{blindness, cpus, field, first_few, period, stories, story};
use crate::{account, stalls};

const NOISE_SHOWN: usize = 4;
const RESIZES_SHOWN: usize = 3;
const INCIDENTS_SHOWN: usize = 3;

pub fn explanation_text(explanation: &Explanation) -> String {
    let mut lines: Vec<String> = blindness(&explanation.blind).collect();
    lines.push(format!("{}/{}: {}", explanation.namespace, explanation.pod, headline(explanation)));
    lines.extend(explanation.journal_error.iter().map(|error| format!("Earlier incidents are not known: {error}")));
    if explanation.missing_records > 0 {
        let count = explanation.missing_records;
        lines.push(format!("Records missing from the journal, any of which could be an incident: {count}"));
    }
    let report = &explanation.stalls;
    if explanation.is_past || explanation.around.is_some() || !report.cpus.is_empty() {
        let mut looked_back = stalls::summary(explanation);
        let is_shown = |one: &&ContainerResize| {
            explanation.containers.iter().any(|running| {
                running.resizes.iter().any(|shown| {
                    shown.stages.len() == one.resize.stages.len()
                        && (shown.from, shown.to) == (one.resize.from, one.resize.to)
                })
            })
        };
        let earlier: Vec<_> = report.resizes.iter().filter(|one| !is_shown(one)).collect();
        looked_back.extend(earlier.iter().rev().take(RESIZES_SHOWN).rev().flat_map(|one| resize(&one.resize)));
        lines.extend(
            (!looked_back.is_empty()).then(|| format!("\nFrom {:.0} to {:.0}", report.period.from, report.period.to)),
        );
        lines.extend(looked_back);
    }
    lines.extend(explanation.containers.iter().flat_map(container));
    // Noise is broken down above. Its advice would be a second next step, so it is given only where it is the point.
    let is_aside = |finding: &Finding| {
        finding.kind == FindingKind::Noise && finding.incident.is_none() && explanation.conclusion != Conclusion::Noisy
    };
    lines.extend(stories(
        explanation.findings.iter().filter(|finding| !is_aside(finding)),
        &explanation.incidents_opened,
        explanation.at,
    ));

    for incident in explanation.past_incidents.iter().rev().take(INCIDENTS_SHOWN) {
        lines.push(format!("\nEarlier incident {}", period(incident.opened, incident.closed, explanation.at)));
        let mut findings: Vec<&Finding> = incident.findings.iter().collect();
        findings.sort_by_key(|finding| finding.kind);
        lines.extend(story(&findings));
    }
    if explanation.past_incidents.len() > INCIDENTS_SHOWN {
        lines.push(format!("\n`pinwarden report` has all {} earlier incidents.", explanation.past_incidents.len()));
    }
    if !explanation.promises.is_empty() {
        lines.push("\nOn record".into());
        lines.extend(first_few("promises", explanation.promises.iter().rev().map(record), RESIZES_SHOWN));
    }
    lines.join("\n")
}

fn headline(explanation: &Explanation) -> String {
    let (is_past, report) = (explanation.is_past || explanation.containers.is_empty(), &explanation.stalls);
    let held = if is_past { "held" } else { "holds" };
    if let (Conclusion::Noisy | Conclusion::Hindered, Some(cause)) =
        (explanation.conclusion, account::main_cause(report))
    {
        return format!("its CPU promise {held}, but {cause}.");
    }
    match explanation.conclusion {
        Conclusion::Unknown if explanation.is_past => "it is not known what happened then: its CPUs were not watched.",
        Conclusion::Healed if is_past => "its CPU promise was broken in that time.",
        Conclusion::Hindered if is_past => "its CPU promise held, but it was slowed in that time.",
        Conclusion::Noisy if report.stalled.count > 0 => {
            let longest = format_duration(report.stalled.longest);
            return format!(
                "its CPU promise {held}, but it was stalled, for {longest} at the longest; see `pinwarden stalls`."
            );
        }
        Conclusion::Noisy if is_past => "its CPU promise held, but others used its CPUs enough to matter.",
        Conclusion::NoRoom => "it cannot start, because this node has no exclusive CPUs for it.",
        Conclusion::Broken => "its CPU promise is broken.",
        Conclusion::Unknown => "it is not known whether its CPU promise holds.",
        Conclusion::Settling => "its CPUs are changing hands, and the node still has time to follow.",
        Conclusion::Exempt => "the operator has exempted it, so its CPUs are not judged.",
        Conclusion::Healed => "its CPU promise holds now, but was broken earlier.",
        Conclusion::Hindered => "its CPU promise holds, but it does not get all that it asked for; see the advisories.",
        Conclusion::Noisy => "its CPU promise holds, but the host uses its CPUs enough to matter; see the noise.",
        Conclusion::NoPromise => "no running container of it has exclusive CPUs, so there is no promise to break.",
        Conclusion::Gone => "it is no longer on this node.",
        Conclusion::Held => return all_clear(explanation),
    }
    .into()
}

/// Clears the CPUs only for the time that was watched, and says what was not looked at.
fn all_clear(explanation: &Explanation) -> String {
    let Some(cleared) = &explanation.acquittal else {
        if explanation.promises.iter().all(|promise| promise.seconds.held.is_zero()) && !explanation.is_past {
            return "its CPU promise holds now. Nothing earlier is on record.".into();
        }
        let state = if explanation.is_past { "was not seen broken" } else { "holds" };
        let report = &explanation.stalls;
        let missing = report.not_seen.iter().filter(|what| what.bars_acquittal()).map(ToString::to_string);
        let asked = if explanation.is_past { report.period.length() } else { report.watched_time() };
        let uncounted = asked.saturating_sub(report.accounted_time());
        let uncounted = (uncounted >= Duration::from_secs(1))
            .then(|| format!("the kernel's count of waits, for {}", format_duration(uncounted)));
        let unseen = explanation
            .unseen
            .iter()
            .map(ToString::to_string)
            .chain(missing)
            .chain(uncounted)
            .map(|what| format!("\nNot seen: {what}"));
        return unseen
            .fold(format!("its CPU promise {state}, but too much is missing to clear the CPUs."), |all, line| {
                all + &line
            });
    };
    let gaps = cleared.watched.array_windows().map(|[earlier, later]| between(earlier.to, later.from));
    let unknown = explanation.promises.iter().map(|promise| promise.seconds.unknown);
    let total = |spans: &mut dyn Iterator<Item = Duration>| spans.fold(Duration::ZERO, Duration::saturating_add);
    // A period that ends now mostly begins before the pod did.
    let asked = if explanation.is_past { explanation.stalls.period.length() } else { Duration::ZERO };
    let unwatched = total(&mut { gaps })
        .max(total(&mut { unknown }))
        .max(asked.saturating_sub(explanation.stalls.accounted_time()));
    let limit = (unwatched >= Duration::from_secs(1))
        .then(|| format!("\nNothing is known of {} that went unwatched.", format_duration(unwatched)));
    format!(
        "it was not the CPUs, as far as they were watched: {}.{}\nIf it is slow, look at I/O, the network or the workload itself.",
        stalls::acquittal(cleared),
        limit.unwrap_or_default()
    )
}

fn container(container: &ContainerStatus) -> Vec<String> {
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
    lines.extend(container.resizes.iter().rev().take(RESIZES_SHOWN).rev().flat_map(resize));
    lines
}

fn others(effect: &Effect) -> Tally {
    let mut total = Tally::default();
    effect.foreign.values().for_each(|&tally| total.add(tally));
    total
}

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
            "others took {} ({}); longest turn {}",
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

fn noise(share: &NoiseShare) -> String {
    let Tally { time, count, longest } = share.tally;
    let source = format!("{} {}", share.kind.to_string().replace('_', " "), share.name);
    if time.is_zero() {
        format!("{source}: {count} times")
    } else if share.kind == NoiseKind::Interrupt {
        // The kernel times interrupts only in total.
        format!("{}: {}", share.name, format_duration(time))
    } else {
        format!("{source}: {}, longest {}", format_duration(time), format_duration(longest))
    }
}

fn resize(resize: &Resize) -> Vec<String> {
    let reason = resize.reason.as_ref().map(|reason| format!(": {reason}")).unwrap_or_default();
    let mut lines = vec![field("resize", format!("{} → {} CPUs, {}{reason}", resize.from, resize.to, resize.state))];
    if let Some((first, later)) = resize.stages.split_first() {
        let later =
            later.iter().map(|next| format!(", {} +{}", next.stage, format_duration(between(first.at, next.at))));
        lines.push(field("", format!("{} {:.0}{}", first.stage, first.at, later.collect::<Vec<_>>().concat())));
    }
    lines
}

fn record(promise: &PromiseReport) -> String {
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
        promise.from,
        parts.collect::<Vec<_>>().concat()
    )
}
