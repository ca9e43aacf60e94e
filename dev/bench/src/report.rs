//! The figures, with their spread and their targets.

use std::fmt;

use anyhow::Result;
use serde_json::{Map, Value, json};

/// The upper limit for each figure that has a target.
const TARGETS: [(&str, f64); 18] = [
    ("switch_vs_empty", 1.2),
    ("unpromised_switch_vs_empty", 1.1),
    ("offence_vs_empty", 2.0),
    ("switch_vs_bpftrace", 0.2),
    ("pipe_vs_empty", 1.02),
    ("write_to_finding_p99_ms", 10.0),
    ("nri_answer_p99_ms", 15.0),
    ("idle_cpu_percent", 0.25),
    ("resident_mib", 20.0),
    ("peak_resident_mib", 36.0),
    ("maps_mib", 12.0),
    ("mass_drift_vs_held", 2.0),
    ("ten_times_start", 10.0),
    ("ten_times_idle_cpu", 10.0),
    ("ten_times_resident", 10.0),
    ("ten_times_cpu_per_change", 10.0),
    ("ten_times_reads_per_change", 2.0),
    ("ten_times_replay", 10.0),
];

pub struct Report {
    figures: Vec<Figure>,
    notes: Vec<(&'static str, String)>,
}

struct Figure {
    key: String,
    median: f64,
    quartiles: [f64; 2],
    interval: Option<[f64; 2]>,
    samples: usize,
}

/// A percentile of `samples`, by the nearest-rank method.
pub fn percentile(samples: &[f64], percent: usize) -> f64 {
    let mut sorted = samples.to_vec();
    sorted.sort_by(f64::total_cmp);
    sorted.get((sorted.len() * percent).div_ceil(100).saturating_sub(1)).copied().unwrap_or(f64::NAN)
}

/// The distribution-free 95% confidence interval of a percentile, from binomial ranks. `None` with too few samples.
#[expect(clippy::cast_possible_truncation, clippy::cast_sign_loss, reason = "ranks among the samples")]
fn interval(samples: &[f64], percent: usize) -> Option<[f64; 2]> {
    let mut sorted = samples.to_vec();
    sorted.sort_by(f64::total_cmp);
    let (count, share) = (real(sorted.len() as u64), real(percent as u64) / 100.0);
    let reach = 1.96 * (count * share * (1.0 - share)).sqrt();
    let at_rank = |rank: f64| sorted.get((rank.round() as usize).checked_sub(1)?).copied();
    Some([at_rank(count * share - reach)?, at_rank(count * share + reach + 1.0)?])
}

/// Samples each contender once a round, rotating which goes first. Returns each contender's samples.
pub fn in_turns<const COUNT: usize>(
    rounds: usize,
    contenders: [&dyn Fn() -> Result<f64>; COUNT],
) -> Result<[Vec<f64>; COUNT]> {
    let mut samples = [const { Vec::new() }; COUNT];
    for round in 0..rounds {
        for which in (0..COUNT).map(|turn| (turn + round) % COUNT) {
            samples[which].push(contenders[which]()?);
        }
    }
    Ok(samples)
}

/// Divides `above` by `below` sample by sample, since each pair was measured together.
pub fn ratios(above: &[f64], below: &[f64]) -> Vec<f64> {
    above.iter().zip(below).map(|(above, below)| above / below).collect()
}

/// Converts a count to `f64`.
#[expect(clippy::cast_precision_loss, reason = "no count here comes near 2^53")]
pub fn real(count: u64) -> f64 {
    count as f64
}

impl Report {
    pub fn new() -> Self {
        let kernel = rustix::system::uname().release().to_string_lossy().into_owned();
        Self { figures: Vec::new(), notes: vec![("kernel", kernel)] }
    }

    /// Adds a figure: the median of `samples`, with quartiles and a confidence interval.
    pub fn add(&mut self, key: &str, samples: &[f64]) {
        let [low, median, high] = [25, 50, 75].map(|percent| percentile(samples, percent));
        let interval = interval(samples, 50);
        self.figures.push(Figure { key: key.into(), median, quartiles: [low, high], interval, samples: samples.len() });
    }

    /// Adds a figure: the 99th percentile of `samples`, with a confidence interval.
    pub fn add_p99(&mut self, key: &str, samples: &[f64]) {
        let (median, interval) = (percentile(samples, 99), interval(samples, 99));
        self.figures.push(Figure { key: key.into(), median, quartiles: [median; 2], interval, samples: samples.len() });
    }

    /// Adds a line of text that is not a measurement.
    pub fn note(&mut self, key: &'static str, text: &str) {
        self.notes.push((key, text.into()));
    }

    /// All the figures, as JSON.
    pub fn json(&self) -> Value {
        let mut object: Map<_, _> = self.notes.iter().map(|(key, text)| ((*key).to_owned(), json!(text))).collect();
        let mut spread = Map::new();
        for Figure { key, median, quartiles, interval, samples } in &self.figures {
            object.insert(key.clone(), json!(median));
            spread.insert(key.clone(), json!({"quartiles": quartiles, "interval": interval, "samples": samples}));
        }
        object.insert("spread".into(), spread.into());
        object.into()
    }
}

impl fmt::Display for Report {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(out, "{:32} {:>9} {:>21} {:>7}  at most", "", "median", "95% interval", "samples")?;
        for Figure { key, median, interval, samples, .. } in &self.figures {
            let spread = interval.map(|[low, high]| format!("{low:.3} to {high:.3}")).unwrap_or_default();
            write!(out, "{key:32} {median:9.3} {spread:>21} {samples:7}")?;
            let is_close = |target: &f64| interval.is_some_and(|[low, high]| low <= *target && *target < high);
            match TARGETS.iter().find(|(name, _)| name == key) {
                Some((_, target)) if is_close(target) => writeln!(out, "  {target}  TOO CLOSE TO TELL"),
                Some((_, target)) if median <= target => writeln!(out, "  {target}"),
                Some((_, target)) => writeln!(out, "  {target}  MISSED"),
                None => writeln!(out),
            }?;
        }
        self.notes.iter().try_for_each(|(key, text)| writeln!(out, "{key}: {text}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_percentile_is_the_sample_at_the_nearest_rank() {
        let samples: Vec<f64> = (1..=200).rev().map(f64::from).collect();
        assert_eq!(
            [0, 50, 99, 100].map(|percent| percentile(&samples, percent).to_string()),
            ["1", "100", "198", "200"]
        );
    }

    #[test]
    fn the_interval_of_a_median_has_the_ranks_of_the_binomial_table() {
        let up_to = |count| (1..=count).map(f64::from).collect::<Vec<_>>();
        let found = [3, 10, 100].map(|count| interval(&up_to(count), 50));
        assert_eq!(found, [None, Some([2.0, 9.0]), Some([40.0, 61.0])]);
    }

    #[test]
    fn only_a_figure_past_its_target_is_marked() {
        for (mib, missed) in [(12.0, false), (12.1, true)] {
            let mut report = Report::new();
            report.add("maps_mib", &[mib]);
            assert_eq!(report.to_string().contains("MISSED"), missed);
        }
    }
}
