//! Reconstructs a partial status from the metrics of an agent that has no query port.

use std::collections::BTreeMap;

use agent_engine::status::Status;
use agent_engine::time::Timestamp;
use serde_json::{Value, json};

struct Sample<'a> {
    name: &'a str,
    labels: BTreeMap<&'a str, &'a str>,
    value: &'a str,
}

/// Parses a `pinwarden_` sample. Label values are Kubernetes names and CPU lists, so none has a quotation mark.
fn sample(line: &str) -> Option<Sample<'_>> {
    let (series, value) = line.strip_prefix("pinwarden_")?.rsplit_once(' ')?;
    let (name, labels) = series.split_once('{').unwrap_or((series, ""));
    let pairs = labels.trim_end_matches("\"}").split("\",").filter_map(|pair| pair.split_once("=\""));
    Some(Sample { name, labels: pairs.collect(), value })
}

/// Builds the status of `node` from a `/metrics` page.
pub(crate) fn status(node: &str, page: &str) -> Result<Status, String> {
    let samples: Vec<_> = page.lines().filter_map(sample).collect();
    let named = |name| samples.iter().filter(move |sample| sample.name == name);
    let set = |name| named(name).filter(|sample| sample.value == "1");
    let blind = named("blind").next().ok_or("its agent's metrics do not say whether it can see")?;
    let seconds = named("last_judgement_timestamp_seconds").find_map(|sample| sample.value.parse().ok());
    let at = seconds.and_then(|seconds| std::time::Duration::try_from_secs_f64(seconds).ok());
    let at = agent_engine::time::after(Timestamp::UNIX_EPOCH, at.unwrap_or_default());

    let container = |verdict: &Sample| {
        let is_same_container = |info: &&Sample| {
            ["namespace", "pod", "container"].iter().all(|key| info.labels.get(key) == verdict.labels.get(key))
        };
        let mut labels = verdict.labels.clone();
        labels.extend(set("container_cpuset_info").filter(is_same_container).flat_map(|info| info.labels.clone()));
        json!(labels)
    };
    let finding = |active: &Sample| {
        let mut finding =
            json!({"cpus": "", "since": at, "message": "active", "next_step": "On the node, run `pinwarden status`."});
        active.labels.iter().for_each(|(&name, &value)| finding[name] = value.into());
        finding
    };
    let mut status = json!({
        "node": node, "at": at,
        "containers": set("container_verdict").map(container).collect::<Value>(),
        "findings": set("finding_active").map(finding).collect::<Value>(),
        "blind": if blind.value == "0" { json!([]) } else { json!(["its metrics say that it is blind; on the node, run `pinwarden doctor`"]) },
    });
    for (metric, label) in [("mode", "mode"), ("kubelet_cpu_policy", "policy")] {
        set(metric).filter_map(|sample| sample.labels.get(label)).for_each(|&value| status[label] = value.into());
    }
    serde_json::from_value(status).map_err(|error| format!("its agent's metrics cannot be read: {error}"))
}
