//! The answer to "did we get what was promised?", for any number of nodes.

use std::cmp::Reverse;

use serde::Serialize;

use super::NodeReport;
use crate::ids::NodeName;
use crate::journal::Seconds;
use crate::model::{Culprit, Subject};
use crate::status::{Incident, Verdict};
use crate::time::{Duration, seconds};

const CASES_LISTED: usize = 5;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Answer {
    /// No promise was broken in the time that was watched.
    Yes,
    No,
    /// Nothing was watched, or records that could be incidents are missing.
    Unknown,
    NoPromise,
}

#[derive(Clone, Debug, Serialize)]
pub struct Summary {
    pub answer: Answer,
    pub promises: usize,
    pub broken_promises: usize,
    /// Summed over the promises.
    pub seconds: Seconds,
    /// The share of the watched time in which promises were held, from 0 to 1.
    pub held: Option<f64>,
    /// The share of the promised time that was watched. Exempt time counts for neither.
    pub watched: Option<f64>,
    #[serde(rename = "lost_seconds", with = "seconds")]
    pub lost: Duration,
    pub missing_records: usize,
    pub unlabelled: usize,
    /// Broken promises by their broken time, and then stalled ones by their lost time.
    pub worst: Vec<Case>,
}

/// A promise that was broken or stalled.
#[derive(Clone, Debug, Serialize)]
pub struct Case {
    pub node: Option<NodeName>,
    #[serde(flatten)]
    pub subject: Subject,
    #[serde(rename = "broken_seconds", with = "seconds")]
    pub broken: Duration,
    #[serde(rename = "lost_seconds", with = "seconds")]
    pub lost: Duration,
    /// Its longest incident.
    pub incident: Option<Incident>,
    pub culprit: Option<Culprit>,
}

impl Summary {
    /// Sums the reports of several nodes, and picks the worst cases.
    pub fn of(nodes: &[NodeReport]) -> Self {
        let (mut seconds, mut lost, mut cases, mut broken_promises) =
            (Seconds::default(), Duration::ZERO, Vec::new(), 0);
        for node in nodes {
            for (promise, loss) in node.rows() {
                for verdict in Verdict::WORST_FIRST {
                    seconds.add(verdict, promise.seconds.of(verdict));
                }
                lost = lost.saturating_add(loss.lost);
                let incident = node.incidents_of(promise).max_by_key(|incident| incident.length(node.report.to));
                let is_broken = incident.is_some() || !promise.seconds.broken.is_zero();
                broken_promises += usize::from(is_broken);
                cases.extend(
                    (is_broken || loss.stalled.count > 0).then_some((is_broken, node, promise, loss, incident)),
                );
            }
        }
        cases.sort_by_key(|&(is_broken, _, promise, loss, _)| Reverse((is_broken, promise.seconds.broken, loss.lost)));
        let worst = cases.into_iter().take(CASES_LISTED).map(|(_, node, promise, loss, incident)| Case {
            node: node.node.clone(),
            subject: promise.subject.clone(),
            broken: promise.seconds.broken,
            lost: loss.lost,
            incident: incident.cloned(),
            culprit: loss.culprit.clone().or_else(|| Some(loss.worst.as_ref()?.culprit.clone())),
        });
        let sum = |count: fn(&NodeReport) -> usize| nodes.iter().map(count).fold(0, usize::saturating_add);
        let missing_records = sum(|node| {
            node.lost_records.saturating_add(node.report.damaged_records).saturating_add(node.report.newer_records)
        });
        let (promises, unlabelled) = (sum(|node| node.report.promises.len()), sum(|node| node.unlabelled));
        let answer = if broken_promises > 0 {
            Answer::No
        } else if promises + unlabelled + missing_records == 0 {
            Answer::NoPromise
        } else if seconds.held.is_zero() || missing_records > 0 {
            Answer::Unknown
        } else {
            Answer::Yes
        };
        let (held, watched, worst) = (seconds.held_share(), seconds.watched_share(), worst.collect());
        Self { answer, promises, broken_promises, seconds, held, watched, lost, missing_records, unlabelled, worst }
    }
}

impl Seconds {
    /// The share of the watched time in which the promise was held.
    pub fn held_share(&self) -> Option<f64> {
        share(self.held, self.watched())
    }

    /// The share of the promised time in which the verdict was not `unknown`. Exempt time is left out.
    pub fn watched_share(&self) -> Option<f64> {
        share(self.watched(), self.watched().saturating_add(self.unknown))
    }

    /// The time in which the promise was held, settling or broken.
    fn watched(&self) -> Duration {
        self.held.saturating_add(self.settling).saturating_add(self.broken)
    }
}

/// `part` as a fraction of `whole`; `None` if that is zero.
fn share(part: Duration, whole: Duration) -> Option<f64> {
    (!whole.is_zero()).then(|| part.div_duration_f64(whole))
}
