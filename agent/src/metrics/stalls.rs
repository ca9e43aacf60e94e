//! The histogram of stalls. The library's takes one observation at a time, and a storm's come as a count.

use std::collections::BTreeMap;

use agent_engine::stalls::{CulpritClass, Disturbances};
use agent_engine::status::Tally;
use strum::IntoEnumIterator;

use super::catalog;
use super::scrape::{Scrape, Value};

const BOUNDS: [f64; 7] = [0.000_02, 0.000_1, 0.001, 0.01, 0.1, 1.0, f64::INFINITY];

#[derive(Clone, Debug, Default)]
pub(super) struct StallLengths(BTreeMap<CulpritClass, (Tally, [u64; BOUNDS.len()])>);

impl StallLengths {
    /// Adds finished stalls to the histogram of their lengths, by class of culprit.
    pub(super) fn record(&mut self, seen: &Disturbances) {
        let ended = seen
            .stalls
            .iter()
            .filter(|stall| !stall.ongoing)
            .map(|stall| (stall.culprit.class, Tally::of(stall.length)));
        for (class, tally) in ended.chain(seen.unlisted.iter().map(|total| (total.culprit.class, total.tally))) {
            let mean = (tally.time / u32::try_from(tally.count).unwrap_or(u32::MAX).max(1)).as_secs_f64();
            let (total, counts) = self.0.entry(class).or_default();
            total.add(tally);
            counts[BOUNDS.partition_point(|&bound| bound < mean)] += tally.count;
        }
    }

    /// Adds the histogram of stall lengths to a scrape.
    pub(super) fn export(&self, scrape: &mut Scrape) {
        for class in CulpritClass::iter().filter(|class| class.can_stall()) {
            let (total, counts) = self.0.get(&class).copied().unwrap_or_default();
            scrape.set(
                catalog::STALL_LENGTHS,
                &[class.into()],
                Value::Buckets(total, BOUNDS.into_iter().zip(counts).collect()),
            );
        }
    }
}
