//! The incidents, losses and advisories of one pod, with the one that answers the question first.

use std::cmp::Reverse;

use agent_engine::account::Mechanism;
use agent_engine::explain::{Conclusion, Explanation};
use agent_engine::judge::usual_step;
use agent_engine::stalls::{CauseTotal, Culprit, CulpritClass, Period, Stall, StallReport};
use agent_engine::status::{Finding, FindingKind, Incident};
use agent_engine::text::Text;
use agent_engine::time::{Duration, Timestamp, between, format_duration};

use crate::Zone;
use crate::findings::cause_text;
use crate::times;

/// Stalls by one culprit that are further apart than this are two events.
const EPISODE_GAP: Duration = Duration::from_secs(2);
/// People give a moment to the second.
const SAME_MOMENT: Duration = Duration::from_secs(1);
const FINDINGS_SHOWN: usize = 2;

/// In the order in which they lead an answer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Weight {
    NoRoom,
    Incident,
    Loss,
    /// An advisory, which may or may not have slowed the pod.
    Hint,
}

pub(super) struct Event {
    pub weight: Weight,
    /// `None` for a state that has no time.
    at: Option<Timestamp>,
    /// `None` while it lasts.
    pub until: Option<Timestamp>,
    size: Duration,
    /// Its size and its cause, in a few words.
    what: String,
    pub evidence: Vec<String>,
    pub next_step: String,
}

/// The incidents, lost time and advisories that `explain` lists. A `no_room` comes first, then the nearest if a moment
/// was asked about, and otherwise the worst.
pub(super) fn ranked(explanation: &Explanation, zone: &Zone) -> Vec<Event> {
    let (report, now) = (&explanation.stalls, explanation.at);
    let mut events = Vec::new();
    for (&id, &opened) in &explanation.incidents_opened {
        let findings = explanation.findings.iter().filter(|finding| finding.incident == Some(id)).cloned().collect();
        let incident = Incident { id, opened, closed: None, findings };
        let length = format!("{} so far", format_duration(incident.length(explanation.judged)));
        events.extend(Event::of_incident(&incident, &length, now, zone));
    }
    for incident in &explanation.past_incidents {
        let length = incident
            .closed
            .map_or("not over then".into(), |_| format!("for {}", format_duration(incident.length(now))));
        let outlasts = incident.opened < report.period.from || incident.closed.is_none_or(|end| end > report.period.to);
        events.extend(Event::of_incident(incident, &length, now, zone).map(|mut event| {
            event
                .evidence
                .extend(outlasts.then(|| "those figures are of the whole incident, which outlasts the period".into()));
            event
        }));
    }
    events.extend(report.causes.iter().flat_map(|cause| episodes(cause, report, explanation.around.is_some())));
    if events.is_empty() && explanation.conclusion == Conclusion::Noisy {
        events.push(Event::of_noise(explanation));
    }
    let advisories = explanation.findings.iter().filter(|one| one.incident.is_none() && one.kind != FindingKind::Noise);
    events.extend(advisories.map(|one| Event::of_advisory(one.kind, &one.message, one.next_step.to_string())));
    let is_over = |kind| kind != FindingKind::Noise && !explanation.findings.iter().any(|finding| finding.kind == kind);
    let earlier = report.advisories.iter().filter(|&(&kind, _)| is_over(kind));
    events.extend(earlier.map(|(&kind, message)| Event::of_advisory(kind, message, usual_step(kind).into())));

    events.sort_by_key(|event| {
        let distance = explanation.around.map(|moment| event.distance(moment).saturating_sub(SAME_MOMENT));
        (event.weight != Weight::NoRoom, distance, event.weight, event.until.is_some(), Reverse(event.size))
    });
    events
}

/// The events to list for one cause of lost time: a single one or, if `by_time`, one for each burst of its stalls.
fn episodes(cause: &CauseTotal, report: &StallReport, by_time: bool) -> Vec<Event> {
    let own = report.stalls.iter().map(|one| &one.stall).filter(|stall| stall.culprit.is_same(&cause.culprit));
    let mut stalls: Vec<&Stall> = own.collect();
    stalls.sort_by_key(|stall| stall.at);
    let bursts: Vec<_> = stalls.chunk_by(|earlier, later| between(earlier.end(), later.at) <= EPISODE_GAP).collect();
    let total =
        |stalls: &[&Stall]| stalls.iter().map(|stall| stall.length).fold(Duration::ZERO, Duration::saturating_add);
    // Where most of the time was in stretches too short to be stalls, the stalls do not show when it was.
    if !by_time || bursts.len() < 2 || total(&stalls) < cause.time / 2 {
        return vec![Event::of_loss(cause)];
    }
    let event = |burst: &[&Stall]| {
        let period = Period { from: burst[0].at, to: burst[burst.len() - 1].end() };
        Event::of_loss(&CauseTotal { culprit: burst[0].culprit.clone(), time: total(burst), period, ..cause.clone() })
    };
    bursts.into_iter().map(event).collect()
}

impl Event {
    /// The event that `explain` lists for an incident.
    fn of_incident(incident: &Incident, length: &str, now: Timestamp, zone: &Zone) -> Option<Self> {
        let (root, cause) = (incident.root()?, incident.cause());
        let mut findings: Vec<&Finding> = incident.findings.iter().collect();
        findings.sort_by_key(|finding| finding.kind);
        let findings = findings.iter().take(FINDINGS_SHOWN).map(|one| format!("{}: {}", one.kind, one.message));
        Some(Self {
            weight: Weight::Incident,
            at: Some(incident.opened),
            until: incident.closed,
            size: incident.length(now),
            what: format!(
                "{length}: {}{}",
                root.kind,
                cause.map(|cause| format!(" by {}", cause.comm)).unwrap_or_default()
            ),
            evidence: cause.map(|cause| cause_text(cause, zone)).into_iter().chain(findings).collect(),
            next_step: match (incident.closed, cause) {
                (None, _) => root.next_step.to_string(),
                (Some(_), Some(cause)) => {
                    format!("It is over. Stop {} in {} from doing it again.", cause.comm, cause.cgroup)
                }
                (Some(_), None) => format!("It is over. If it comes back: {}", root.next_step),
            },
        })
    }

    /// The event that `explain` lists for the time lost to one culprit.
    fn of_loss(CauseTotal { culprit, time, count, period, next_step }: &CauseTotal) -> Self {
        let (size, name) = (format_duration(*time), short_name(culprit));
        let what = match culprit.class {
            CulpritClass::Unexplained => format!("waited {size}, cause unknown"),
            CulpritClass::Frozen | CulpritClass::Stopped => format!("{} for {size}{name}", culprit.class),
            _ if time.is_zero() => format!("slowed {} by {name}", times(*count)),
            _ => format!("{size} lost to {name}"),
        };
        let until = format_duration(period.length());
        let spread =
            (period.length() > time.saturating_add(EPISODE_GAP)).then(|| format!("; that was spread over {until}"));
        let evidence =
            (culprit.class != CulpritClass::Unexplained).then(|| format!("{culprit}{}", spread.unwrap_or_default()));
        Self {
            weight: Weight::Loss,
            at: Some(period.from),
            until: Some(period.to),
            size: *time,
            what,
            evidence: Vec::from_iter(evidence),
            next_step: next_step.unwrap_or_default().into(),
        }
    }

    /// The event for time that was taken in stretches too short to be stalls, and with no one culprit to blame.
    fn of_noise(explanation: &Explanation) -> Self {
        let noise = explanation.findings.iter().find(|finding| finding.kind == FindingKind::Noise);
        let what = match explanation.stalls.lost() {
            Duration::ZERO => "the host uses its CPUs enough to matter".into(),
            lost => format!("{} lost to others, in stretches too short to be stalls", format_duration(lost)),
        };
        let (evidence, next_step) =
            (Vec::from_iter(noise.map(|one| one.message.to_string())), usual_step(FindingKind::Noise).into());
        Self { weight: Weight::Loss, at: None, until: None, size: Duration::ZERO, what, evidence, next_step }
    }

    /// The event that `explain` lists for an advisory.
    fn of_advisory(kind: FindingKind, message: &Text, next_step: String) -> Self {
        let weight = match kind {
            FindingKind::NoRoom => Weight::NoRoom,
            FindingKind::Throttled | FindingKind::IdleCpus => Weight::Loss,
            _ => Weight::Hint,
        };
        let what = format!("{kind}: {message}");
        Self { weight, at: None, until: None, size: Duration::ZERO, evidence: vec![what.clone()], what, next_step }
    }

    /// How far the event is from `moment`. A state that has no time is furthest.
    fn distance(&self, moment: Timestamp) -> Duration {
        let since_end = self.until.map(|until| between(until, moment)).unwrap_or_default();
        self.at.map_or(Duration::MAX, |at| between(moment, at).max(since_end))
    }

    /// Formats the event on one line, such as `02:14:07 UTC, 4.0 s lost to host process logrotate`.
    pub(super) fn summary(&self, explanation: &Explanation, zone: &Zone) -> String {
        let Some(at) = self.at else { return self.what.clone() };
        let offset = explanation.around.filter(|&moment| self.distance(moment) > SAME_MOMENT).map(|moment| {
            format!(" ({} s {})", self.distance(moment).as_secs(), if at > moment { "later" } else { "before" })
        });
        let clock = zone.clock(at, explanation.around.unwrap_or(explanation.stalls.period.to));
        format!("{clock} {}{}, {}", zone.name(at), offset.unwrap_or_default(), self.what)
    }
}

/// The culprit in a few words. For a freeze or a stop, who did it.
fn short_name(culprit: &Culprit) -> String {
    let comm = culprit.task.comm.as_ref().map(|comm| format!(" {comm}")).unwrap_or_default();
    let name = culprit.name.as_ref().or(culprit.function.as_ref()).map(|name| format!(" {name}"));
    match (culprit.mechanism, culprit.class) {
        (Some(Mechanism::Exec), _) => format!("its own exec'd task{comm}"),
        (Some(Mechanism::Stacked), _) => format!("its threads sharing a CPU:{comm}"),
        (Some(mechanism), _) => mechanism.to_string(),
        (None, CulpritClass::Frozen | CulpritClass::Stopped) => culprit
            .sender
            .iter()
            .filter_map(|sender| sender.comm.as_ref())
            .map(|comm| format!(" by {comm}"))
            .next()
            .unwrap_or_default(),
        (None, CulpritClass::Host) => format!("host process{comm}"),
        (None, CulpritClass::Container) => culprit
            .task
            .pod
            .as_ref()
            .map_or(format!("another pod's{comm}"), |pod| format!("pod {}/{}", pod.namespace, pod.pod)),
        (None, CulpritClass::Kernel) => {
            name.map_or(format!("kernel thread{comm}"), |name| format!("kernel work{name}"))
        }
        (None, CulpritClass::Steal) => "the hypervisor (steal)".into(),
        (None, CulpritClass::Unlisted) => "a storm of stalls".into(),
        (None, class) => format!("{class}{}", name.unwrap_or(comm)),
    }
}
