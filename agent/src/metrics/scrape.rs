//! The series of one scrape, and their encoding.

use std::collections::BTreeMap;
use std::fmt;

use agent_engine::status::Tally;
use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, EncodeMetric, MetricEncoder, NoLabelSet, prometheus_text, text};
use prometheus_client::metrics::MetricType;
use prometheus_client::metrics::counter::ConstCounter;
use prometheus_client::metrics::gauge::ConstGauge;
use prometheus_client::metrics::histogram::Histogram;
use prometheus_client::registry::Registry;

use super::catalog::{self, Metric};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Format {
    Classic,
    OpenMetrics,
}

impl Format {
    /// Picks the format for an `Accept` header: OpenMetrics only if it is named, and ranked no lower than plain text.
    pub(crate) fn accepted(header: &str) -> Self {
        let quality = |media_type: &str| {
            let offers = header.split(',').map(|offer| offer.split(';').map(str::trim));
            offers
                .filter_map(|mut parts| parts.next()?.eq_ignore_ascii_case(media_type).then_some(parts))
                .map(|mut parameters| parameters.find_map(|it| it.strip_prefix("q=")?.parse().ok()).unwrap_or(1.0))
                .fold(0.0, f32::max)
        };
        let open_metrics = quality("application/openmetrics-text");
        if open_metrics > 0.0 && open_metrics >= quality("text/plain") { Self::OpenMetrics } else { Self::Classic }
    }

    /// The `Content-Type` of a scrape in this format.
    pub(crate) fn content_type(self) -> &'static str {
        match self {
            Self::Classic => prometheus_text::CONTENT_TYPE,
            Self::OpenMetrics => "application/openmetrics-text; version=1.0.0; charset=utf-8",
        }
    }
}

#[derive(Debug)]
pub(super) enum Value {
    Whole(u64),
    Real(f64),
    Histogram(Histogram),
    /// Spans of time, with each bucket's upper bound and its own count.
    Buckets(Tally, Vec<(f64, u64)>),
}

impl From<u64> for Value {
    fn from(count: u64) -> Self {
        Self::Whole(count)
    }
}

impl From<usize> for Value {
    fn from(count: usize) -> Self {
        Self::Whole(count as u64)
    }
}

impl From<bool> for Value {
    fn from(holds: bool) -> Self {
        Self::Whole(holds.into())
    }
}

impl From<f64> for Value {
    fn from(number: f64) -> Self {
        Self::Real(number)
    }
}

impl Value {
    /// Writes one series's value as a gauge, a counter or a histogram.
    fn encode(&self, kind: MetricType, mut encoder: MetricEncoder<'_>) -> fmt::Result {
        match (self, kind) {
            (Self::Whole(count), MetricType::Counter) => ConstCounter::new(*count).encode(encoder),
            (Self::Real(number), MetricType::Counter) => ConstCounter::new(*number).encode(encoder),
            (Self::Whole(count), _) => ConstGauge::new(i64::try_from(*count).unwrap_or(i64::MAX)).encode(encoder),
            (Self::Real(number), _) => ConstGauge::new(*number).encode(encoder),
            (Self::Histogram(histogram), _) => histogram.encode(encoder),
            (Self::Buckets(total, buckets), _) => {
                encoder.encode_histogram::<NoLabelSet>(total.time.as_secs_f64(), total.count, buckets, None)
            }
        }
    }
}

/// The series of one scrape, by metric and then by label values, so that none can appear twice.
#[derive(Debug, Default)]
pub(super) struct Scrape(BTreeMap<&'static str, BTreeMap<Vec<String>, Value>>);

impl Scrape {
    /// Sets one series. `labels` holds a value for each of the metric's labels, in their order.
    pub(super) fn set(&mut self, metric: &Metric, labels: &[&str], value: impl Into<Value>) {
        debug_assert_eq!(labels.len(), metric.labels.len(), "{}", metric.name);
        let labels = labels.iter().map(|&label| label.to_owned()).collect();
        self.0.entry(metric.name).or_default().insert(labels, value.into());
    }

    /// Renders the scrape in the Prometheus or OpenMetrics text format.
    pub(super) fn encode(self, format: Format) -> String {
        let mut registry = Registry::with_prefix(catalog::PREFIX);
        registry.register_collector(Box::new(self));
        let mut page = String::new();
        let written = match format {
            Format::Classic => prometheus_text::encode(&mut page, &registry),
            Format::OpenMetrics => text::encode(&mut page, &registry),
        };
        written.expect("writing to a string does not fail");
        page
    }
}

impl Collector for Scrape {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        for metric in catalog::ALL {
            let Some(series) = self.0.get(metric.name) else { continue };
            let mut family = encoder.encode_descriptor(metric.name, metric.help, None, metric.kind)?;
            for (values, value) in series {
                let labels: Vec<_> = metric.labels.iter().copied().zip(values).collect();
                value.encode(metric.kind, family.encode_family(&labels)?)?;
            }
        }
        Ok(())
    }
}
