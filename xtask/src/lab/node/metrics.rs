//! One scrape of the agent.

use anyhow::{Context, Result, ensure};

/// The agent's metrics, in Prometheus's text format.
pub struct Metrics(pub String);

impl Metrics {
    /// The sum of the series that have this name and these labels. It is an error if there is none.
    pub fn sum(&self, name: &str, labels: &[(&str, &str)]) -> Result<f64> {
        let values = self.series(name, labels).map(|line| {
            line.rsplit(' ').next().and_then(|value| value.parse().ok()).with_context(|| format!("bad sample: {line}"))
        });
        let values = values.collect::<Result<Vec<f64>>>()?;
        ensure!(!values.is_empty(), "the agent exports no {name} with {labels:?}");
        Ok(values.iter().sum())
    }

    /// The lines of the series that have this name and these labels.
    pub fn series(&self, name: &str, labels: &[(&str, &str)]) -> impl Iterator<Item = &str> {
        let labels: Vec<_> = labels.iter().map(|(label, value)| format!("{label}=\"{value}\"")).collect();
        self.0.lines().filter(move |line| {
            let mut parts = line.split(['{', ',', '}', ' ']);
            parts.next() == Some(name) && labels.iter().all(|label| parts.clone().any(|part| part == label))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sums_only_whole_matches() {
        let metrics = Metrics("# TYPE a counter\na{pod=\"x\",k=\"1\"} 2\na{pod=\"xy\"} 3\nab{pod=\"x\"} 7\n".into());
        assert_eq!(metrics.sum("a", &[]).ok(), Some(5.0));
        assert_eq!(metrics.sum("a", &[("pod", "x")]).ok(), Some(2.0));
        assert_eq!(metrics.sum("a", &[("od", "x")]).ok(), None);
    }
}
