//! Sample statuses and findings for the tests of text output.

use agent_engine::status::{Finding, Status};
use serde_json::{Value, json};

/// The status of an 8-CPU node with one container, whose promise of CPUs 2-3 is held.
pub(crate) fn held() -> Status {
    let cpus: Vec<Value> =
        (0..8).map(|cpu| json!({"cpu": cpu, "core": cpu & !1, "socket": 0, "numa": 0, "uncore": 0})).collect();
    let container = json!({"namespace": "ran", "pod": "du-7", "container": "l1", "verdict": "held",
                           "promise": "2-3", "baseline": "2-3", "effective": "2-3", "granted": "2"});
    let status = json!({"node": "node1", "at": "2026-01-05T03:08:15Z", "policy": "static", "shared": "0-1,4-7",
                        "reserved": "0", "topology": {"cpus": cpus}, "containers": [container]});
    serde_json::from_value(status).unwrap()
}

/// A sample finding: a violation with a cause if it has an `incident`, and otherwise an advisory.
pub(crate) fn finding(kind: &str, pod: &str, incident: Option<u64>) -> Finding {
    let severity = if incident.is_some() { "violation" } else { "advisory" };
    let cause = json!({"pid": 812, "comm": "tuned\x1b[2J", "cgroup": "/system.slice/tuned.service", "value": "0-7"});
    let finding = json!({"kind": kind, "severity": severity, "namespace": "ran", "pod": pod, "container": "l1",
                         "cpus": "0-1", "since": "2026-01-05T03:02:11Z", "message": format!("evidence of {kind}"),
                         "next_step": format!("mend {kind}"), "incident": incident, "cause": incident.map(|_| cause)});
    serde_json::from_value(finding).unwrap()
}
