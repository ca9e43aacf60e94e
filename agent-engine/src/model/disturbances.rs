//! All that disturbed one owner's CPUs in some time. It stays small: the worst is listed, and the rest is counted.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use strum::Display;

use super::stall::{Culprit, CulpritClass, Stall, Task, is_same_sender};
use super::tally::Tally;
use crate::text::Text;
use crate::time::{Duration, seconds};

/// The most culprits, senders or interrupt sources that are listed by name.
const NAMES_LISTED: usize = 8;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Disturbances {
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub stalls: Vec<Stall>,
    /// The stalls that are not in that list.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub unlisted: Vec<CulpritTotal>,
    /// Time taken from the runnable owner in stretches no longer than its threshold.
    #[serde(rename = "shorter_seconds", with = "seconds", skip_serializing_if = "Duration::is_zero")]
    pub shorter: Duration,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub senders: Vec<Sent>,
    /// Counts by source, without the tick and the scheduler's own.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub interrupts: BTreeMap<Text, u64>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct CulpritTotal {
    pub culprit: Culprit,
    #[serde(flatten)]
    pub tally: Tally,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, Display)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum SentKind {
    Ipi,
    Work,
    /// Those for which there was no room, and any kind that only a newer pinwarden knows.
    #[default]
    #[serde(other)]
    Other,
}

/// IPIs or work items that were sent to the owner's CPUs.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Sent {
    pub kind: SentKind,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub function: Option<Text>,
    /// `None` where a timer or an interrupt may have sent them.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sender: Option<Task>,
    pub count: u64,
}

impl Sent {
    /// Whether both count the same kind of IPI or work item, with the same function and sender.
    pub(crate) fn is_same(&self, other: &Self) -> bool {
        (self.kind, &self.function) == (other.kind, &other.function)
            && is_same_sender(self.sender.as_ref(), other.sender.as_ref())
    }
}

impl Disturbances {
    /// Lists a stall, replacing any earlier report of it as ongoing.
    pub fn add_stall(&mut self, stall: Stall) {
        match self.stalls.iter_mut().find(|known| known.ongoing && known.is_same(&stall)) {
            Some(known) => *known = stall,
            None => self.stalls.push(stall),
        }
    }

    /// Adds stalls that are only counted, and not listed one by one, to their culprit's total.
    pub fn add_unlisted(&mut self, culprit: &Culprit, tally: Tally) {
        add_to(&mut self.unlisted, culprit, tally);
    }

    /// Adds a count of IPIs or work items to that of the same sender and function.
    pub fn add_sent(&mut self, sent: Sent) {
        match self.senders.iter_mut().find(|known| known.is_same(&sent)) {
            Some(known) => *known = Sent { count: known.count.saturating_add(sent.count), ..sent },
            None => self.senders.push(sent),
        }
    }

    /// Adds to the count of the interrupt called `name`.
    pub(crate) fn add_interrupts(&mut self, name: &Text, count: u64) {
        let total = self.interrupts.entry(name.clone()).or_default();
        *total = total.saturating_add(count);
    }

    /// Adds another interval's totals to these, but not its list of stalls.
    pub(crate) fn add_counts(&mut self, later: &Self) {
        later.unlisted.iter().for_each(|total| self.add_unlisted(&total.culprit, total.tally));
        later.senders.iter().for_each(|sent| self.add_sent(sent.clone()));
        later.interrupts.iter().for_each(|(name, &count)| self.add_interrupts(name, count));
        self.shorter = self.shorter.saturating_add(later.shorter);
    }

    /// Cuts the lists of culprits, senders and interrupts to their limits, worst first. No total changes.
    pub(crate) fn trim(&mut self) {
        self.unlisted.sort_by_key(|total| Reverse(total.tally.time));
        for total in cut(&mut self.unlisted, NAMES_LISTED) {
            self.add_unlisted(&Culprit::of_class(CulpritClass::Unlisted), total.tally);
        }
        self.senders.sort_by_key(|sent| Reverse(sent.count));
        for sent in cut(&mut self.senders, NAMES_LISTED) {
            self.add_sent(Sent { count: sent.count, ..Sent::default() });
        }
        if self.interrupts.len() > NAMES_LISTED + 1 {
            let mut sources: Vec<_> = std::mem::take(&mut self.interrupts).into_iter().collect();
            sources.sort_by_key(|(_, count)| Reverse(*count));
            for (rank, (name, count)) in sources.into_iter().enumerate() {
                self.add_interrupts(&if rank < NAMES_LISTED { name } else { "others".into() }, count);
            }
        }
    }

    /// The count and total time of all stalls, listed or not.
    pub(crate) fn stalled(&self) -> Tally {
        let mut total = Tally::default();
        self.stalls.iter().for_each(|stall| total.add(Tally::of(stall.length)));
        self.unlisted.iter().for_each(|unlisted| total.add(unlisted.tally));
        total
    }

    /// The totals of all stalls by culprit, worst first.
    pub(crate) fn culprits(&self) -> Vec<CulpritTotal> {
        let mut totals = self.unlisted.clone();
        self.stalls.iter().for_each(|stall| add_to(&mut totals, &stall.culprit, Tally::of(stall.length)));
        totals.sort_by_key(|total| Reverse(total.tally.time));
        totals
    }
}

/// Truncates `list` to `limit`, and returns the rest.
fn cut<T>(list: &mut Vec<T>, limit: usize) -> Vec<T> {
    list.split_off(limit.min(list.len()))
}

/// Adds `tally` to this culprit's total.
fn add_to(totals: &mut Vec<CulpritTotal>, culprit: &Culprit, tally: Tally) {
    match totals.iter_mut().find(|total| total.culprit.is_same(culprit)) {
        Some(total) => total.tally.add(tally),
        None => totals.push(CulpritTotal { culprit: culprit.clone(), tally }),
    }
}
