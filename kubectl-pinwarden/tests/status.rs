//! Tests the plugin against a simulated cluster. The lab tests it against a real one.

mod cluster;

use std::time::Duration;

use serde_json::Value;

use self::cluster::{Agent, Cluster, status};

/// The metrics that the first release serves for a broken container.
const OLDER: &str = include_str!("../../agent/tests/compatibility/9205618/sample.prom");

/// A mock agent that answers at once, with one container that has `verdict`.
fn answering(verdict: &str) -> Agent {
    Agent::Answering(status(1, verdict), Duration::ZERO)
}

#[test]
fn the_exit_status_is_the_worst_of_any_node() {
    for (second, code) in
        [(answering("held"), 0), (answering("settling"), 3), (answering("broken"), 1), (Agent::Absent, 3)]
    {
        assert_eq!(Cluster::start(vec![answering("held"), second]).run("status").status.code(), Some(code));
    }
}

#[test]
fn a_node_that_is_silent_or_has_no_agent_is_unknown_by_name() {
    let output = Cluster::start(vec![Agent::Silent, Agent::Absent]).run("status --request-timeout 100ms -o json");
    let nodes = &serde_json::from_slice::<Value>(&output.stdout).unwrap()["nodes"];
    for (index, (name, why)) in [("n0", "did not answer"), ("n1", "no agent")].into_iter().enumerate() {
        let node = &nodes[index];
        assert!(
            node["node"] == name && node["verdict"] == "unknown" && node["note"].to_string().contains(why),
            "{node}"
        );
    }
    assert_eq!(output.status.code(), Some(3));
}

#[test]
fn an_older_agent_gives_its_verdicts_and_names_stay_text() {
    let cluster = Cluster::start(vec![Agent::Older(OLDER.into()), answering("broken")]);
    let text = String::from_utf8(cluster.run("status").stdout).unwrap();
    let row = text.lines().find(|line| line.starts_with("  n0") && line.contains("ran/du-0/l1")).unwrap_or_default();
    assert!(["broken", "2-3", "0-7", "cpuset_drift"].iter().all(|word| row.contains(word)), "{text}");
    assert!(text.contains("only its metrics") && text.contains(r"du-0\u{1b}[2J") && !text.contains('\x1b'), "{text}");
    assert_eq!(cluster.run("status -n other").status.code(), Some(0));
}

#[test]
fn a_user_without_the_role_is_told_what_to_ask_for() {
    let output = Cluster::start(vec![Agent::Forbidden]).run("status");
    let stderr = String::from_utf8(output.stderr).unwrap();
    assert!(output.status.code() == Some(2) && stderr.contains("Role pinwarden-reader"), "{stderr}");
}

#[test]
fn commands_flags_and_nodes_are_completed() {
    let cluster = Cluster::start(vec![Agent::Absent]);
    for (typed, expected) in [
        ("sta", "status\nstalls\n:4\n"),
        ("fit --fi", "--filename\n:4\n"),
        ("status --node ", "n0\n:4\n"),
        ("replay ", ":0\n"),
    ] {
        assert_eq!(String::from_utf8(cluster.run(&format!("__complete -- {typed}")).stdout).unwrap(), expected);
    }
}

#[test]
fn what_needs_a_person_comes_first_and_a_healthy_fleet_is_two_lines() {
    let text = |agents| String::from_utf8(Cluster::start(agents).run("status").stdout).unwrap();
    assert_eq!(text(vec![answering("held"); 50]), "Nodes: 50. Promises: 50 held.\nNothing needs a person.\n");

    let stalled =
        |pod, at| serde_json::json!({"pod": pod, "verdict": "held", "stalls": {"last": {"at": at, "seconds": 0.2}}});
    let no_room = serde_json::json!({"kind": "no_room", "severity": "advisory", "pod": "big", "cpus": "", "since": "2026-01-05T03:00:00Z", "message": "", "next_step": ""});
    let containers = [stalled("recent", "2026-01-05T02:30:00Z"), stalled("old", "2026-01-05T01:30:00Z")];
    let status = serde_json::json!({"at": "2026-01-05T03:00:00Z", "containers": containers, "findings": [no_room]});
    let text = text(vec![Agent::Absent, Agent::Answering(status.to_string(), Duration::ZERO), answering("broken")]);
    let places = ["cpuset_drift", "big", "recent", "it has no agent"].map(|word| text.find(word).unwrap());
    assert!(places.is_sorted() && !text.contains("old"), "{text}");
}

#[test]
fn a_cluster_of_several_pages_is_listed_whole_through_a_socks_proxy() {
    let output = Cluster::start_on(cluster::Route::Socks, vec![answering("held"); 230]).run("status");
    assert!(String::from_utf8_lossy(&output.stdout).starts_with("Nodes: 230. Promises: 230 held."), "{output:?}");
}
