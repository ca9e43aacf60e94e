//! Says when `manage` lifts an owner's CFS quota.
//!
//! Kubelet writes the pod's quota again at each retry of a refused shrink, and two retries can be milliseconds apart. So
//! a new quota is lifted at once, and only one that stays is tried with backoff.

use std::collections::BTreeMap;

use agent_engine::ids::CgroupPath;
use agent_engine::time::{Duration, Timestamp, after};

const FIRST_BACKOFF: Duration = Duration::from_millis(5);
const MAX_BACKOFF: Duration = Duration::from_secs(1);
const BACKOFF_AFTER_FAILURE: Duration = Duration::from_secs(16);

/// The next attempt for each owner that still has a quota.
#[derive(Default)]
pub(super) struct QuotaLifts(BTreeMap<CgroupPath, Attempt>);

struct Attempt {
    at: Timestamp,
    /// The wait that follows this attempt.
    backoff: Duration,
}

impl QuotaLifts {
    /// Which of the `limited` owners to lift now. Forgets the backoff of every owner that is not among them.
    pub(super) fn take_due<'a>(
        &mut self,
        limited: impl Iterator<Item = &'a CgroupPath>,
        now: Timestamp,
    ) -> Vec<CgroupPath> {
        let (mut earlier, mut due) = (std::mem::take(&mut self.0), Vec::new());
        for owner in limited {
            let mut attempt = earlier.remove(owner).unwrap_or(Attempt { at: now, backoff: FIRST_BACKOFF });
            if attempt.at <= now {
                attempt = Attempt { at: after(now, attempt.backoff), backoff: (attempt.backoff * 2).min(MAX_BACKOFF) };
                due.push(owner.clone());
            }
            self.0.insert(owner.clone(), attempt);
        }
        due
    }

    /// Puts off the next attempt for an owner whose quota could not be lifted.
    pub(super) fn failed(&mut self, owner: CgroupPath, now: Timestamp) {
        self.0.insert(owner, Attempt { at: after(now, BACKOFF_AFTER_FAILURE), backoff: FIRST_BACKOFF });
    }

    /// When the next attempt is due, if any owner still has a quota.
    pub(super) fn next(&self) -> Option<Timestamp> {
        self.0.values().map(|attempt| attempt.at).min()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(millis: u64) -> Timestamp {
        after(Timestamp::UNIX_EPOCH, Duration::from_millis(millis))
    }

    #[test]
    fn a_quota_that_comes_back_is_lifted_at_once() {
        let (mut lifts, owners) = (QuotaLifts::default(), [CgroupPath::from("/du")]);
        for millis in 0..10 {
            assert_eq!(lifts.take_due(owners.iter(), at(millis)), owners);
            assert_eq!(lifts.take_due([].iter(), at(millis)), []);
            assert_eq!(lifts.next(), None);
        }
    }

    #[test]
    fn a_quota_that_stays_is_tried_with_backoff_and_a_failure_waits_longer() {
        let (mut lifts, owners) = (QuotaLifts::default(), [CgroupPath::from("/du")]);
        let tries: Vec<_> = (0..3000).filter(|&millis| lifts.take_due(owners.iter(), at(millis)) == owners).collect();
        assert_eq!(tries, [0, 5, 15, 35, 75, 155, 315, 635, 1275, 2275]);
        assert_eq!(lifts.next(), Some(at(3275)));
        lifts.failed(owners[0].clone(), at(3000));
        assert_eq!(lifts.take_due(owners.iter(), at(18_999)), []);
        assert_eq!(lifts.take_due(owners.iter(), at(19_000)), owners);
    }
}
