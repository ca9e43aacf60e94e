//! Gathers what the status and the journal know about one pod, and concludes whether it was the CPUs.

use std::collections::BTreeMap;

use serde::Serialize;

use crate::account::{Account, Migration};
use crate::ids::{Namespace, PodName, PodRef};
use crate::journal::{History, PromiseReport, Report};
use crate::model::{FindingKind, Source, SourceState, Subject, Tally};
use crate::stalls::{Acquittal, CulpritClass, EDGE, Period, StallReport, WatchRecords};
use crate::status::{ContainerStatus, Finding, ForeignClass, Incident, IncidentId, Status, Verdict};
use crate::text::Text;
use crate::time::{Duration, Timestamp, after};
use crate::view::NodeView;

/// For an agent that does not watch for stalls: past noise this long, or one part in this many of the promised CPUs'
/// time, it could be the trouble.
const NOISY_STALL: Duration = Duration::from_millis(10);
const NOISY_PART: u128 = 100;
/// How far to either side of a moment to look.
const AROUND: Duration = Duration::from_mins(1);
/// People give a moment to the second, so this much on either side must have been watched.
const MARGIN: Duration = Duration::from_secs(1);
/// These show waits, interrupts, throttling and idle CPUs, which slow a pod whose promise holds.
const NEEDED_TO_CLEAR: [Source; 4] =
    [Source::CpuTimes, Source::Interrupts, Source::OwnerCounters, Source::ThreadProbes];

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Conclusion {
    /// It cannot start, because the node has no CPUs for it.
    NoRoom,
    Broken,
    Unknown,
    Settling,
    Exempt,
    /// Held now, and broken within the period.
    Healed,
    /// Held, but slowed by its own tasks, or by something that an advisory names.
    Hindered,
    /// Held, but stalled, or with enough noise to matter.
    Noisy,
    Held,
    /// On the node, with no running container that has a promise.
    NoPromise,
    Gone,
}

#[derive(Debug, Serialize)]
pub struct Explanation {
    pub namespace: Namespace,
    pub pod: PodName,
    pub conclusion: Conclusion,
    pub at: Timestamp,
    /// When the agent last judged, past which no incident is known to have gone on. Earlier than `at` if it is stuck.
    #[serde(skip)]
    pub judged: Timestamp,
    /// These three are as in the node's status, cut down to this pod.
    pub blind: Vec<Text>,
    pub containers: Vec<ContainerStatus>,
    pub findings: Vec<Finding>,
    #[serde(skip)]
    pub incidents_opened: BTreeMap<IncidentId, Timestamp>,
    /// From the journal, within the period, oldest first; cut down to this pod's findings.
    pub past_incidents: Vec<Incident>,
    pub promises: Vec<PromiseReport>,
    /// Records that are damaged, lost or from a newer pinwarden. Any of them could have been an incident.
    pub missing_records: usize,
    /// Sources that are down, and without which the CPUs cannot be cleared though the promise holds.
    pub unseen: Vec<Text>,
    /// Why the journal could not be read.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub journal_error: Option<Text>,
    /// The moment that was asked about.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub around: Option<Timestamp>,
    /// Whether the period is over. The conclusion is then about it alone, and not about the present.
    pub is_past: bool,
    /// For the period.
    pub stalls: StallReport,
    /// These two are as in `stalls`.
    pub account: Account,
    pub migrations: Vec<Migration>,
    /// Only if the CPUs are cleared.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub acquittal: Option<Acquittal>,
}

/// The time that is asked about.
#[derive(Clone, Copy, Debug)]
pub enum When {
    /// Up to the present.
    Since(Timestamp),
    Between(Period),
    Around(Timestamp),
}

impl When {
    /// The period that was asked about, cut off at `now`.
    pub fn period(self, now: Timestamp) -> Period {
        let (from, to) = match self {
            Self::Since(from) => (from, now),
            Self::Between(Period { from, to }) => (from, to),
            Self::Around(moment) => (moment.checked_sub(AROUND).unwrap_or(moment), after(moment, AROUND)),
        };
        Period { from: from.min(now), to: to.min(now) }
    }
}

/// Neither the status, the view nor the journal has the pod.
#[derive(Debug, thiserror::Error)]
#[error("no pod {namespace}/{pod} is known on this node or in its journal{because}; ask on the pod's own node")]
pub struct UnknownPod {
    namespace: Namespace,
    pod: PodName,
    because: String,
}

/// Explains one pod's CPUs over the time asked about. `history` is the journal, or why it cannot be read.
pub fn explain(
    PodRef { namespace, name: pod }: PodRef,
    mut status: Status,
    view: &NodeView,
    history: Result<History, Text>,
    watches: &WatchRecords,
    when: When,
) -> Result<Explanation, UnknownPod> {
    let is_named = |subject: &Subject| subject.namespace == namespace && subject.pod == pod;
    // The records under the name of a pod that has yet to start are an earlier pod's.
    let held_back = status.findings.iter().find(|one| one.kind == FindingKind::NoRoom && is_named(&one.subject));
    let held_back = held_back.filter(|_| when.period(status.at).to == status.at).map(|one| one.subject.pod_uid.clone());
    let is_ours = |subject: &Subject| is_named(subject) && held_back.as_ref().is_none_or(|uid| subject.pod_uid == *uid);
    status.containers.retain(|container| is_ours(&container.subject));
    status.findings.retain(|finding| is_ours(&finding.subject));

    let journal_error = history.as_ref().err().cloned();
    let (history, period) = (history.unwrap_or_default(), when.period(status.at));
    let around = if let When::Around(moment) = when { Some(moment) } else { None };
    let is_past = period.to < status.at;
    let is_known = !status.containers.is_empty() || watches.iter().any(|record| is_ours(&record.subject));
    let is_here = view.pods.values().any(|here| here.metadata.namespace == namespace && here.metadata.name == pod)
        || view.containers.values().filter_map(|container| container.subject()).any(is_ours)
        || !status.findings.is_empty();
    let mut report = history.report(period.from, period.to);
    if is_past {
        report = report.ending_at(period.to);
        (status.containers, status.findings, status.blind, status.sources) = Default::default();
    }
    let missing_records =
        history.lost_records(period.from).saturating_add(report.damaged_records + report.newer_records);
    report.promises.retain(|promise| is_ours(&promise.subject));
    report.incidents.retain_mut(|incident| {
        incident.findings.retain(|finding| is_ours(&finding.subject));
        !incident.findings.is_empty() && !status.findings.iter().any(|active| active.incident == Some(incident.id))
    });
    let stalls = StallReport::new(watches, period, |record| is_ours(&record.subject));

    let present = if is_past { None } else { conclude(&status.containers, &status.findings) };
    let conclusion = match present {
        _ if held_back.is_some() && present != Some(Conclusion::Broken) => Conclusion::NoRoom,
        Some(held @ (Conclusion::Held | Conclusion::Hindered)) => from_records(held, &report, &stalls, &status),
        Some(conclusion) => conclusion,
        None if !is_here && !is_known && report.promises.is_empty() && report.incidents.is_empty() => {
            let because = status.blind.first().map(|reason| format!(" ({reason})")).unwrap_or_default();
            return Err(UnknownPod { namespace, pod, because });
        }
        None if is_past || around.is_some() => match from_records(Conclusion::Held, &report, &stalls, &status) {
            Conclusion::Held if stalls.watched.is_empty() => Conclusion::Unknown,
            conclusion => conclusion,
        },
        None if !status.blind.is_empty() => Conclusion::Unknown,
        None if is_here => Conclusion::NoPromise,
        None => Conclusion::Gone,
    };
    let down = |source| match status.sources.get(&source)? {
        SourceState::Down(why) => Some(format!("{source}: {}", why.raw()).into()),
        SourceState::Up => None,
    };
    let unseen: Vec<Text> = NEEDED_TO_CLEAR.into_iter().filter_map(down).collect();
    let was_held = report.promises.iter().any(|promise| !promise.seconds.held.is_zero());
    let covers = |moment| {
        stalls.accounted.iter().any(|part| after(part.from, MARGIN) <= moment && after(moment, MARGIN) <= part.to)
    };
    let may_clear = conclusion == Conclusion::Held
        && was_held
        && unseen.is_empty()
        && missing_records + stalls.skipped_records == 0;
    let is_covered = match when {
        When::Since(_) => true,
        When::Between(_) => !is_past || period.length().saturating_sub(stalls.accounted_time()) <= EDGE,
        When::Around(moment) => covers(moment),
    };
    let acquittal = stalls.acquittal().filter(|_| may_clear && is_covered);
    let Status { at, blind, containers, findings, incidents_opened, .. } = status;
    Ok(Explanation {
        namespace,
        pod,
        conclusion,
        at,
        judged: at,
        blind,
        containers,
        findings,
        incidents_opened,
        past_incidents: report.incidents,
        promises: report.promises,
        missing_records,
        unseen,
        journal_error,
        around,
        is_past,
        account: stalls.account,
        migrations: stalls.migrations.clone(),
        stalls,
        acquittal,
    })
}

/// The conclusion of `explain` for a promise that is not broken now: `otherwise`, unless the period had an incident,
/// stalls, noise or advisories. An `otherwise` of `Hindered` always stands.
fn from_records(otherwise: Conclusion, report: &Report, stalls: &StallReport, status: &Status) -> Conclusion {
    // An incident's own records can be gone while the time that it broke is still on record.
    let was_broken =
        !report.incidents.is_empty() || report.promises.iter().any(|promise| !promise.seconds.broken.is_zero());
    let has_noise = |container: &ContainerStatus| container.stalls.is_none() && is_noisy(container, &report.promises);
    if otherwise == Conclusion::Hindered {
        otherwise
    } else if was_broken {
        Conclusion::Healed
    } else if !stalls.causes.is_empty() && stalls.causes.iter().all(|cause| cause.culprit.class == CulpritClass::Own) {
        Conclusion::Hindered
    } else if stalls.is_disturbed() || status.containers.iter().any(has_noise) {
        Conclusion::Noisy
    } else if stalls.advisories.is_empty() {
        otherwise
    } else {
        Conclusion::Hindered
    }
}

/// Whether host, kernel and sandbox tasks have taken enough of the container's CPUs for `explain` to call it noisy.
fn is_noisy(container: &ContainerStatus, promises: &[PromiseReport]) -> bool {
    let mut noise = Tally::default();
    let classes = container.effect.foreign.iter().filter(|(class, _)| **class != ForeignClass::Container);
    classes.for_each(|(_, &tally)| noise.add(tally));
    let own = promises.iter().filter(|promise| promise.subject == container.subject);
    let held: u128 = own.map(|promise| promise.seconds.held.as_micros() * promise.cpus.len() as u128).sum();
    noise.longest >= NOISY_STALL || (held > 0 && noise.time.as_micros() * NOISY_PART >= held)
}

/// The conclusion of `explain` from the worst verdict of the pod's running containers; `None` if none has a verdict.
fn conclude(containers: &[ContainerStatus], findings: &[Finding]) -> Option<Conclusion> {
    let is_hindered =
        findings.iter().any(|finding| finding.kind.hinders() || finding.kind == FindingKind::ResizeRefused);
    Some(match Verdict::worst(containers.iter().map(|container| container.verdict))? {
        Verdict::Broken => Conclusion::Broken,
        Verdict::Unknown => Conclusion::Unknown,
        Verdict::Settling => Conclusion::Settling,
        Verdict::Exempt => Conclusion::Exempt,
        Verdict::Held if is_hindered => Conclusion::Hindered,
        Verdict::Held => Conclusion::Held,
    })
}
