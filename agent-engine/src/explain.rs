//! Gathers what the status and the journal know about one pod, and concludes whether it was the CPUs.

use std::collections::BTreeMap;

use serde::Serialize;

use crate::ids::{Namespace, PodName};
use crate::journal::{History, PromiseReport};
use crate::model::{FindingKind, Source, SourceState, Subject, Tally};
use crate::status::{ContainerStatus, Finding, ForeignClass, Incident, IncidentId, Status, Verdict};
use crate::text::Text;
use crate::time::{Duration, Timestamp};
use crate::view::NodeView;

/// Every untuned node has some noise. Past a stall this long, or one part in this many of the promised CPUs' time,
/// it could be the trouble, and the CPUs are not cleared.
const NOISY_STALL: Duration = Duration::from_millis(10);
const NOISY_PART: u128 = 100;
/// These show interrupts, throttling and idle CPUs, which slow a pod whose promise holds.
const NEEDED_TO_CLEAR: [Source; 3] = [Source::CpuTimes, Source::Interrupts, Source::OwnerCounters];

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Conclusion {
    Broken,
    Unknown,
    Settling,
    Exempt,
    /// Held now, and broken within the period.
    Healed,
    /// Held, but throttled or with CPUs that its threads do not reach.
    Hindered,
    /// Held, with enough noise to matter.
    Noisy,
    Held,
    /// On the node, with no running container that has a promise.
    NoPromise,
    Gone,
}

#[derive(Debug, Serialize)]
#[non_exhaustive]
pub struct Explanation {
    pub namespace: Namespace,
    pub pod: PodName,
    pub conclusion: Conclusion,
    pub at: Timestamp,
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
}

/// Neither the status, the view nor the journal has the pod.
#[derive(Debug, thiserror::Error)]
#[error("no pod {namespace}/{pod} is known on this node or in its journal{because}; ask on the pod's own node")]
pub struct UnknownPod {
    namespace: Namespace,
    pod: PodName,
    because: String,
}

/// `history` is the journal, or why it cannot be read. `period` is how far back to look in it.
pub fn explain(
    (namespace, pod): (Namespace, PodName),
    mut status: Status,
    view: &NodeView,
    history: Result<History, Text>,
    period: Duration,
) -> Result<Explanation, UnknownPod> {
    let is_ours = |subject: &Subject| subject.namespace == namespace && subject.pod == pod;
    status.containers.retain(|container| is_ours(&container.subject));
    status.findings.retain(|finding| is_ours(&finding.subject));

    let journal_error = history.as_ref().err().cloned();
    let (history, since) = (history.unwrap_or_default(), status.at.checked_sub(period).unwrap_or_default());
    let mut report = history.report(since, status.at);
    let missing_records = history.lost_records(since).saturating_add(report.damaged_records + report.newer_records);
    report.promises.retain(|promise| is_ours(&promise.subject));
    report.incidents.retain_mut(|incident| {
        incident.findings.retain(|finding| is_ours(&finding.subject));
        !incident.findings.is_empty() && !status.findings.iter().any(|active| active.incident == Some(incident.id))
    });

    let is_here = view.pods.values().any(|here| here.metadata.namespace == namespace && here.metadata.name == pod)
        || view.containers.values().filter_map(|container| container.subject()).any(is_ours)
        || !status.findings.is_empty();
    // An incident's own records can be gone while the time that it broke is still on record.
    let was_broken =
        !report.incidents.is_empty() || report.promises.iter().any(|promise| !promise.seconds.broken.is_zero());
    let conclusion = match conclude(&status.containers, &status.findings) {
        Some(Conclusion::Held) if was_broken => Conclusion::Healed,
        Some(Conclusion::Held) if status.containers.iter().any(|one| is_noisy(one, &report.promises)) => {
            Conclusion::Noisy
        }
        Some(conclusion) => conclusion,
        None if !is_here && report.promises.is_empty() && report.incidents.is_empty() => {
            let because = status.blind.first().map(|reason| format!(" ({reason})")).unwrap_or_default();
            return Err(UnknownPod { namespace, pod, because });
        }
        None if !status.blind.is_empty() => Conclusion::Unknown,
        None if is_here => Conclusion::NoPromise,
        None => Conclusion::Gone,
    };
    let (past_incidents, promises) = (report.incidents, report.promises);
    let down = |source| match status.sources.get(&source)? {
        SourceState::Down(why) => Some(format!("{source}: {}", why.raw()).into()),
        SourceState::Up => None,
    };
    let unseen = NEEDED_TO_CLEAR.into_iter().filter_map(down).collect();
    let Status { at, blind, containers, findings, incidents_opened, .. } = status;
    Ok(Explanation {
        namespace,
        pod,
        conclusion,
        at,
        blind,
        containers,
        findings,
        incidents_opened,
        past_incidents,
        promises,
        missing_records,
        unseen,
        journal_error,
    })
}

fn is_noisy(container: &ContainerStatus, promises: &[PromiseReport]) -> bool {
    let mut noise = Tally::default();
    let classes = container.effect.foreign.iter().filter(|(class, _)| **class != ForeignClass::Container);
    classes.for_each(|(_, &tally)| noise.add(tally));
    let own = promises.iter().filter(|promise| promise.subject == container.subject);
    let held: u128 = own.map(|promise| promise.seconds.held.as_micros() * promise.cpus.len() as u128).sum();
    noise.longest >= NOISY_STALL || (held > 0 && noise.time.as_micros() * NOISY_PART >= held)
}

/// The worst that can be said of the pod's running containers; `None` if none has a verdict.
fn conclude(containers: &[ContainerStatus], findings: &[Finding]) -> Option<Conclusion> {
    let is_hindered = findings.iter().any(|finding| {
        matches!(finding.kind, FindingKind::Throttled | FindingKind::IdleCpus | FindingKind::ResizeRefused)
    });
    let worst_first = [
        (Verdict::Broken, Conclusion::Broken),
        (Verdict::Unknown, Conclusion::Unknown),
        (Verdict::Settling, Conclusion::Settling),
        (Verdict::Exempt, Conclusion::Exempt),
        (Verdict::Held, if is_hindered { Conclusion::Hindered } else { Conclusion::Held }),
    ];
    let mut present =
        worst_first.into_iter().filter(|(verdict, _)| containers.iter().any(|one| one.verdict == *verdict));
    present.next().map(|(_, conclusion)| conclusion)
}
