//! Sums a period's charges by culprit, and parts those to blame from those that were only seen.

use std::cmp::Reverse;

use serde::Serialize;

use super::report::Period;
use crate::account::next_step;
use crate::model::{Culprit, Tally};
use crate::time::{Duration, seconds};

/// What one culprit cost in a period.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct CauseTotal {
    pub culprit: Culprit,
    /// Zero where the kernel only counts.
    #[serde(rename = "seconds", with = "seconds")]
    pub time: Duration,
    #[serde(skip_serializing_if = "is_zero")]
    pub count: u64,
    /// From when it was first seen to when it was last seen.
    #[serde(flatten)]
    pub period: Period,
    /// Only for a cause that is blamed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub next_step: Option<&'static str>,
}

/// Whether a count is zero, and so is left out of JSON.
#[expect(clippy::trivially_copy_pass_by_ref, reason = "serde passes a reference")]
fn is_zero(count: &u64) -> bool {
    *count == 0
}

#[derive(Default)]
pub(super) struct CauseTotals(Vec<CauseTotal>);

impl CauseTotals {
    /// Adds lost time to its culprit's total. A culprit that `matters` gets advice.
    pub(super) fn add(&mut self, culprit: &Culprit, tally: Tally, period: Period, matters: bool) {
        let next_step = matters.then(|| next_step(culprit));
        let Some(total) = self.0.iter_mut().find(|total| total.culprit.is_same(culprit)) else {
            return self.0.push(CauseTotal {
                culprit: culprit.clone(),
                time: tally.time,
                count: tally.count,
                period,
                next_step,
            });
        };
        (total.time, total.count) = (total.time.saturating_add(tally.time), total.count.saturating_add(tally.count));
        // A blamed cause is dated by the times at which it mattered.
        total.period = match (total.next_step, next_step) {
            (None, Some(_)) => period,
            (Some(_), None) => total.period,
            _ => Period { from: total.period.from.min(period.from), to: total.period.to.max(period.to) },
        };
        total.next_step = total.next_step.or(next_step);
    }

    /// Merges in other totals for the same period. A culprit that both have keeps its larger figure.
    pub(super) fn merge(&mut self, other: Self) {
        for theirs in other.0 {
            match self.0.iter_mut().find(|ours| ours.culprit.is_same(&theirs.culprit)) {
                Some(ours) => {
                    if ours.next_step.is_none() && theirs.next_step.is_some() {
                        (ours.period, ours.next_step) = (theirs.period, theirs.next_step);
                    } else if theirs.time > ours.time.saturating_mul(2) {
                        // Most of the time was in stretches too short to be stalls, whose times alone would mislead.
                        ours.period = Period {
                            from: ours.period.from.min(theirs.period.from),
                            to: ours.period.to.max(theirs.period.to),
                        };
                    }
                    (ours.time, ours.count) = (ours.time.max(theirs.time), ours.count.max(theirs.count));
                }
                None => self.0.push(theirs),
            }
        }
    }

    /// The totals of lost time by culprit, worst first.
    pub(super) fn sorted(&self) -> Vec<CauseTotal> {
        let mut totals = self.0.clone();
        totals.sort_by_key(|total| Reverse((total.time, total.count)));
        totals
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::time::Timestamp;

    #[test]
    fn one_stall_does_not_date_a_cause_that_went_on_in_shorter_stretches() {
        let totals = |millis, from, to| {
            let [from, to] = [from, to].map(|second| Timestamp::from_second(second).unwrap());
            let (mut totals, tally) =
                (CauseTotals::default(), Tally { time: Duration::from_millis(millis), ..Tally::default() });
            totals.add(&Culprit::default(), tally, Period { from, to }, true);
            totals
        };
        for (waited, seconds) in [(2800, 6), (190, 0)] {
            let mut stalls = totals(180, 5, 5);
            stalls.merge(totals(waited, 4, 10));
            assert_eq!(stalls.sorted()[0].period.length().as_secs(), seconds);
        }
    }
}
