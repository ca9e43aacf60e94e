//! Encodes checkpoints as kubelet does, for fake kubelets and benchmarks. The agent never writes kubelet's files.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use crate::kubelet::checksum::{self, TYPE_NAME};
use crate::kubelet::config::CpuPolicy;
use crate::model::Assignments;

/// Encodes in the format of kubelet 1.18 to 1.36, which has no baselines or pod-level sets.
pub fn encode_v2(policy: CpuPolicy, assignments: &Assignments) -> String {
    object(&v2_fields(policy, assignments))
}

/// Encodes in the format of kubelet 1.37 and later.
pub fn encode_v4(policy: CpuPolicy, assignments: &Assignments) -> String {
    let pod_sets: BTreeMap<_, _> =
        assignments.pod_sets.iter().map(|(pod, cpus)| (pod.raw(), json!({"cpuSet": cpus}))).collect();
    let mut baselines = BTreeMap::<_, BTreeMap<_, _>>::new();
    for (key, entry) in assignments.iter() {
        if let Some(baseline) = &entry.baseline {
            baselines.entry(key.pod).or_default().insert(key.container, json!({"baseline": baseline}));
        }
    }
    let [name, shared, entries, sum] = v2_fields(policy, assignments);
    let extras = [("podEntries", json!(pod_sets)), ("baselines", json!(baselines))];
    let data = object(&[&[name.clone(), shared.clone(), entries.clone()], &extras[..]].concat());
    let data_sum = checksum::of_string(&data);
    object(&[name, shared, entries, sum, ("data", json!(data)), ("dataChecksum", json!(data_sum))])
}

/// The four fields of a v2 checkpoint, in kubelet's order.
fn v2_fields(policy: CpuPolicy, assignments: &Assignments) -> [(&'static str, Value); 4] {
    let (policy, shared) = (policy.to_string(), assignments.shared.to_string());
    let mut entries = BTreeMap::<String, BTreeMap<String, String>>::new();
    for (key, entry) in assignments.iter() {
        entries.entry(key.pod.raw().into()).or_default().insert(key.container.raw().into(), entry.cpus.to_string());
    }
    let sum = checksum::of_struct(TYPE_NAME, &policy, &shared, checksum::nested_entries(entries.iter()));
    [
        ("policyName", json!(policy)),
        ("defaultCpuSet", json!(shared)),
        ("entries", json!(entries)),
        ("checksum", json!(sum)),
    ]
}

/// Formats a JSON object, keeping the fields in order and omitting empty maps.
fn object(fields: &[(&str, Value)]) -> String {
    let kept = fields.iter().filter(|(_, value)| !value.as_object().is_some_and(serde_json::Map::is_empty));
    format!("{{{}}}", kept.map(|(name, value)| format!("\"{name}\":{value}")).collect::<Vec<_>>().join(","))
}
