//! `pinwarden replay` on snapshots that the agent saved in the lab. They are of version 1 and must never be
//! regenerated: every later release has to open them.

use std::io::{Seek, Write};
use std::process::{Command, Output};

use serde_json::{Value, json};

const HELD: &str = include_str!("snapshots/held.json");
const WIDENED_NEIGHBOUR: &str = include_str!("snapshots/widened-neighbour.json");

/// Runs `pinwarden replay` with `snapshot` on standard input.
fn replay(snapshot: &str) -> std::io::Result<Output> {
    let mut input = tempfile::tempfile()?;
    input.write_all(snapshot.as_bytes())?;
    input.rewind()?;
    Command::new(env!("CARGO_BIN_EXE_pinwarden")).args(["replay", "-", "--output", "json"]).stdin(input).output()
}

/// Replays `snapshot`, and returns the exit status, the first container's verdict and the kinds of the violations.
fn outcome(snapshot: &str) -> anyhow::Result<Value> {
    let output = replay(snapshot)?;
    let status: Value = serde_json::from_slice(&output.stdout)?;
    let findings = status["findings"].as_array().into_iter().flatten();
    let violations: Vec<_> =
        findings.filter(|found| found["severity"] == "violation").map(|found| &found["kind"]).collect();
    Ok(json!([output.status.code(), status["containers"][0]["verdict"], violations]))
}

#[test]
fn saved_snapshots_give_the_verdicts_that_the_agent_gave() {
    assert_eq!(outcome(HELD).unwrap(), json!([0, "held", []]));
    assert_eq!(outcome(WIDENED_NEIGHBOUR).unwrap(), json!([1, "broken", ["overlap"]]));
}

#[test]
fn a_byte_order_mark_and_crlf_change_nothing() {
    let indented = serde_json::to_string_pretty(&serde_json::from_str::<Value>(HELD).unwrap()).unwrap();
    assert_eq!(outcome(&format!("\u{feff}{}", indented.replace('\n', "\r\n"))).unwrap(), json!([0, "held", []]));
}

/// No kernel in the lab has this fault, so the worker's run is injected into a real snapshot.
#[test]
fn a_kernel_made_worker_that_ignores_a_right_cpuset_is_an_escape() {
    let mut snapshot: Value = serde_json::from_str(HELD).unwrap();
    let mut containers = snapshot["view"]["containers"].as_object().unwrap().iter();
    let (owner, _) = containers.find(|(_, container)| container["identity"]["named"]["pod"] == "owner").unwrap();
    let tally = json!({"seconds": 0.5, "count": 3, "longest_seconds": 0.2});
    let run = json!({"cpu": 7, "occupant": {"container": owner}, "pid": 77, "comm": "iou-wrk-76", "tally": tally});
    snapshot["view"]["activity"]["runs"] = json!([run]);
    assert_eq!(outcome(&snapshot.to_string()).unwrap(), json!([3, "settling", []]));

    // The run is an escape once it has waited in vain for a cgroup join that would explain it.
    snapshot["judge"]["runs"]["unexplained"] = json!([["2026-12-25T09:00:00Z", run]]);
    assert_eq!(outcome(&snapshot.to_string()).unwrap(), json!([1, "broken", ["escape"]]));
}

#[test]
fn a_snapshot_without_its_probes_is_unknown() {
    let mut snapshot: Value = serde_json::from_str(HELD).unwrap();
    snapshot["view"]["sources"]["scheduler_probes"] = json!({"state": "down", "reason": "no BTF"});
    assert_eq!(outcome(&snapshot.to_string()).unwrap(), json!([3, "unknown", []]));
}

#[test]
fn what_is_not_a_known_snapshot_is_refused_with_the_cause() {
    for (text, cause) in
        [(&HELD[..100], "not a snapshot"), ("{}", "not a snapshot"), (r#"{"version": 9}"#, "version 9")]
    {
        let output = replay(text).unwrap();
        assert_eq!(output.status.code(), Some(2));
        assert!(String::from_utf8_lossy(&output.stderr).contains(cause), "{output:?}");
    }
}
