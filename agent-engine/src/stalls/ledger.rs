//! A record's figures in rows of about two seconds, so that any period can be summed from it.
//!
//! A row never changes once it is added. Rows are arrays of numbers that refer to the record's list of keys, because a
//! day has 43,200 of them.

use serde::{Deserialize, Serialize};

use super::report::Period;
use crate::account::share;
use crate::model::{Account, Culprit, CulpritClass, FindingKind, NotSeen, Sent, Tally};
use crate::text::Text;
use crate::time::{Duration, Timestamp, between};

/// Past this many keys in one record, a new culprit goes by its class alone.
const NAMED_KEYS: usize = 96;

/// What a figure is of.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Key {
    /// Stalls that are not listed one by one.
    Stalls(Culprit),
    /// Time lost in stretches no longer than the threshold.
    Shorter,
    /// Its `count` is zero.
    Sent(Sent),
    Interrupts(Text),
    Wait {
        culprit: Culprit,
        matters: bool,
    },
    Slowdown {
        culprit: Culprit,
        matters: bool,
    },
    Migrations,
    Advisory(FindingKind, Text),
    NotSeen(NotSeen),
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Ledger {
    keys: Vec<Key>,
    rows: Vec<Row>,
}

/// Its start and end in milliseconds from the record's `opened`, its account, and its other figures.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Row(i64, i64, Option<Times>, Vec<Figure>);

/// The promised, idle and taken time, in microseconds.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
struct Times(u64, u64, u64);

/// A key's index, its time in microseconds, its count, and its longest stretch.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
struct Figure(usize, u64, u64, u64);

/// The part of one row that lies in a period.
pub(super) struct RowPart<'a> {
    pub period: Period,
    /// `None` if no sample covers it. It has no waits, which are among the figures.
    pub account: Option<Account>,
    pub figures: Vec<(&'a Key, Tally)>,
}

impl Ledger {
    pub(super) fn is_empty(&self) -> bool {
        self.rows.is_empty()
    }

    /// Appends one interval's account and figures to a stall record's ledger, in compact form.
    pub(super) fn add_row(
        &mut self,
        opened: Timestamp,
        period: Period,
        account: Option<&Account>,
        figures: Vec<(Key, Tally)>,
    ) {
        if account.is_none() && figures.is_empty() {
            return;
        }
        let offset = |time: Timestamp| time.duration_since(opened).as_millis().try_into().unwrap_or(i64::MAX);
        let times = account.map(|account| Times(micros(account.promised), micros(account.idle), micros(account.taken)));
        let figures = figures
            .into_iter()
            .map(|(key, tally)| Figure(self.index(key), micros(tally.time), tally.count, micros(tally.longest)));
        let row = Row(offset(period.from), offset(period.to), times, figures.collect());
        self.rows.push(row);
    }

    /// The position of `key` in the ledger's table of names, adding it if needed. A full table takes it without its
    /// name.
    fn index(&mut self, key: Key) -> usize {
        let find = |keys: &[Key], key: &Key| keys.iter().position(|known| known.is_same(key));
        let is_full = self.keys.len() >= NAMED_KEYS && find(&self.keys, &key).is_none();
        let key = if is_full { key.unnamed() } else { key };
        find(&self.keys, &key).unwrap_or_else(|| {
            self.keys.push(key);
            self.keys.len() - 1
        })
    }

    /// The ledger's rows that overlap `period`. One that crosses an end of it is scaled to the part inside.
    pub(super) fn within(&self, opened: Timestamp, period: Period) -> impl Iterator<Item = RowPart<'_>> {
        self.rows.iter().filter_map(move |Row(from, to, times, figures)| {
            let time = |offset| opened.checked_add(jiff::SignedDuration::from_millis(offset)).ok();
            let whole = Period { from: time(*from)?, to: time(*to)? };
            let is_instant_inside = whole.from >= whole.to && period.touches(whole.from, whole.from);
            let part = whole.within(period).or(is_instant_inside.then_some(whole))?;
            let scale = |span| share(span, between(part.from, part.to), whole.length());
            let scaled = |micros| scale(Duration::from_micros(micros));
            let figure = |&Figure(key, time, count, longest): &Figure| {
                let count = scale(Duration::from_nanos(count)).as_nanos().try_into().unwrap_or(count).max(count.min(1));
                Some((
                    self.keys.get(key)?,
                    Tally { time: scaled(time), count, longest: Duration::from_micros(longest) },
                ))
            };
            Some(RowPart {
                period: part,
                account: times
                    .map(|Times(promised, idle, taken)| Account::divide(scaled(promised), scaled(idle), scaled(taken))),
                figures: figures.iter().filter_map(figure).collect(),
            })
        })
    }

    /// Merges adjoining rows, for a reader that needs only the record's totals.
    pub(super) fn merge_rows(&mut self) {
        self.rows.dedup_by(|later, kept| {
            if later.0 != kept.1 || later.2.is_some() != kept.2.is_some() {
                return false;
            }
            kept.1 = later.1;
            if let Some((total, more)) = kept.2.as_mut().zip(later.2) {
                *total = Times(
                    total.0.saturating_add(more.0),
                    total.1.saturating_add(more.1),
                    total.2.saturating_add(more.2),
                );
            }
            for &more in &later.3 {
                match kept.3.iter_mut().find(|total| total.0 == more.0) {
                    Some(total) => {
                        *total = Figure(
                            more.0,
                            total.1.saturating_add(more.1),
                            total.2.saturating_add(more.2),
                            total.3.max(more.3),
                        );
                    }
                    None => kept.3.push(more),
                }
            }
            true
        });
        self.rows.shrink_to_fit();
    }
}

impl Key {
    /// Whether two ledger keys count the same thing. Process IDs and an advisory's message are ignored.
    fn is_same(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Stalls(left), Self::Stalls(right)) => left.is_same(right),
            (Self::Sent(left), Self::Sent(right)) => left.is_same(right),
            (Self::Wait { culprit: left, matters }, Self::Wait { culprit: right, matters: also })
            | (Self::Slowdown { culprit: left, matters }, Self::Slowdown { culprit: right, matters: also }) => {
                matters == also && left.is_same(right)
            }
            (Self::Advisory(left, _), Self::Advisory(right, _)) => left == right,
            _ => self == other,
        }
    }

    /// This ledger key without the names of tasks, for when the table of names is full.
    fn unnamed(self) -> Self {
        let by_kind = |named: Culprit| Culprit { mechanism: named.mechanism, ..Culprit::of_class(named.class) };
        match self {
            Self::Stalls(_) => Self::Stalls(Culprit::of_class(CulpritClass::Unlisted)),
            Self::Sent(_) => Self::Sent(Sent::default()),
            Self::Interrupts(_) => Self::Interrupts("others".into()),
            Self::Wait { culprit, matters } => Self::Wait { culprit: by_kind(culprit), matters },
            Self::Slowdown { culprit, matters } => Self::Slowdown { culprit: by_kind(culprit), matters },
            Self::Shorter | Self::Migrations | Self::Advisory(..) | Self::NotSeen(_) => self,
        }
    }
}

/// A duration in whole microseconds.
fn micros(span: Duration) -> u64 {
    (span.as_nanos().saturating_add(500) / 1000).try_into().unwrap_or(u64::MAX)
}
