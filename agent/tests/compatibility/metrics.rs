//! Metrics keep their names, types and labels. They are read from `dashboards/sample.prom`, which has every metric
//! and which a unit test keeps current.

use std::collections::{BTreeMap, BTreeSet};

use crate::release;

/// Labels whose values come from the node or the build. Queries may rely on the values of all others.
const UNSTABLE_LABELS: [&str; 4] = ["namespace", "pod", "container", "version"];

#[derive(Debug, Default)]
struct Page {
    types: BTreeSet<String>,
    /// Each series' labels with their values, by the metric's name.
    labels: BTreeMap<String, BTreeMap<String, BTreeSet<String>>>,
}

/// Collects the metric types, labels and label values from Prometheus text.
fn parse(text: &str) -> Page {
    let mut page = Page::default();
    page.types.extend(text.lines().filter_map(|line| line.strip_prefix("# TYPE ")).map(String::from));
    for line in text.lines().filter(|line| !line.starts_with('#')) {
        let (name, rest) = line.split_once(['{', ' ']).unwrap();
        let labels = page.labels.entry(name.into()).or_default();
        let pairs = rest.rsplit_once("\"}").map_or("", |(pairs, _)| pairs);
        for (label, value) in pairs.split("\",").filter_map(|pair| pair.split_once("=\"")) {
            labels.entry(label.into()).or_default().extend((!UNSTABLE_LABELS.contains(&label)).then(|| value.into()));
        }
    }
    page
}

#[test]
fn every_metric_still_exists_with_its_labels() {
    let today = parse(&release::text(&release::in_checkout("dashboards/sample.prom")));
    for folder in release::folders() {
        let released = parse(&release::text(&folder.join("sample.prom")));
        assert!(released.labels["pinwarden_container_verdict"]["verdict"].contains("held"));
        let lost: Vec<_> = released.types.difference(&today.types).collect();
        assert!(lost.is_empty(), "gone, or of another type: {lost:?}");
        for (name, labels) in &released.labels {
            let found = today.labels.get(name).unwrap_or_else(|| panic!("{name} is gone"));
            for (label, values) in labels {
                let found = found.get(label).unwrap_or_else(|| panic!("{name} has lost the label {label}"));
                assert!(values.is_subset(found), "{name} had {label} {values:?} and has {found:?}");
            }
        }
    }
}
