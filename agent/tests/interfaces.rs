//! The query port's routes, and what every interface answers once the agent has stopped judging.
#![expect(clippy::unwrap_used, reason = "the helpers of tests fail as tests do")]

mod support;

use std::process::Command;
use std::time::Duration;

use agent_engine::judge::Snapshot;
use agent_engine::status::{Status, Verdict};
use serde_json::{Value, json};

use self::support::Agent;

const HELD: &str = include_str!("snapshots/held.json");
const OWNER: &str = "namespace=default&pod=owner&since=1h";
const STALE: Duration = Status::STALE_AFTER.saturating_mul(2);

/// The JSON of a GET from the query port, which must succeed.
fn query(agent: &Agent, route: &str) -> Value {
    let (code, body) = agent.query(route, None);
    assert_eq!(code, 200, "{route}: {body}");
    serde_json::from_str(&body).unwrap()
}

/// Runs `pinwarden ARGUMENTS` against `agent`, and returns the exit status and the JSON output.
fn run(agent: &Agent, arguments: &str) -> (i32, Value) {
    let mut command = Command::new(env!("CARGO_BIN_EXE_pinwarden"));
    command
        .args(arguments.split(' '))
        .env("PINWARDEN_STATE_DIR", agent.state_dir.path())
        .env("PINWARDEN_OUTPUT", "json");
    let output = command.output().unwrap();
    (output.status.code().unwrap(), serde_json::from_slice(&output.stdout).unwrap_or_default())
}

/// Replays `snapshot` and returns its first container's verdict.
fn replayed(snapshot: &Value) -> Verdict {
    Snapshot::parse(&snapshot.to_string()).unwrap().replay().containers[0].verdict
}

/// The manifest of a Guaranteed pod that requests `cpus`.
fn pod(cpus: u32) -> String {
    let amounts = json!({"cpu": cpus.to_string(), "memory": "64Mi"});
    let container = json!({"name": "app", "resources": {"requests": amounts, "limits": amounts}});
    json!({"metadata": {"name": "new"}, "spec": {"containers": [container]}}).to_string()
}

#[test]
fn a_stuck_agent_answers_unknown_through_every_interface() {
    for (age, verdict) in [(Duration::ZERO, Verdict::Held), (STALE, Verdict::Unknown)] {
        let (agent, name) = (Agent::serve(HELD, age), verdict.to_string());
        for status in [agent.private("/v1/status"), query(&agent, "/v1/status"), run(&agent, "status").1] {
            assert_eq!(status["containers"][0]["verdict"], name);
        }
        for snapshot in [agent.private("/v1/snapshot"), query(&agent, "/v1/snapshot"), run(&agent, "snapshot").1] {
            assert_eq!(replayed(&snapshot), verdict);
        }
        let explained = query(&agent, &format!("/v1/explain?{OWNER}"))["result"].take();
        for explanation in [explained, run(&agent, "explain default/owner").1] {
            assert_eq!(explanation["containers"][0]["verdict"], name);
            assert_eq!(explanation["conclusion"] == "unknown", age == STALE);
        }
        assert!(agent.public("/metrics").1.contains(&format!(r#"container="app",verdict="{name}"}} 1"#)));

        let (code, exit, health) = if age == STALE { (503, 2, "failed") } else { (200, 0, "ok") };
        assert_eq!(agent.public("/healthz").0, code);
        assert_eq!(agent.query(&format!("/v1/plan?{OWNER}&cpus=4"), None).0, code);
        assert_eq!(agent.query("/v1/fit", Some(&pod(2))).0, code);
        assert_eq!(run(&agent, "plan default/owner --cpus 4").0, exit);
        assert_eq!(query(&agent, "/v1/doctor")["result"]["checks"][0]["result"], health);
    }
}

#[test]
fn an_incident_grows_no_longer_while_the_agent_is_stuck() {
    let length = |age| {
        let agent = Agent::serve(include_str!("snapshots/widened-neighbour.json"), age);
        let explained = query(&agent, &format!("/v1/explain?{OWNER}&verbose=true"));
        let mut lines = explained["text"].as_str().unwrap().lines();
        lines.find(|line| line.starts_with("Incident since")).unwrap().to_owned()
    };
    assert_eq!(length(STALE), length(Duration::ZERO));
}

#[test]
fn queries_are_answered_without_the_socket() {
    let agent = Agent::serve(HELD, Duration::ZERO);
    std::fs::remove_file(agent.state_dir.path().join("agent.sock")).unwrap();
    std::fs::write(agent.state_dir.path().join("journal.jsonl"), "").unwrap();
    let explained = query(&agent, &format!("/v1/explain?{OWNER}"));
    assert_eq!(explained["result"]["containers"][0]["verdict"], "held");
    assert!(explained["text"].as_str().unwrap().starts_with("default/owner: "));
    assert_eq!(query(&agent, &format!("/v1/stall-report?{OWNER}"))["result"]["stalls"], json!([]));
    assert!(query(&agent, &format!("/v1/stall-trace?{OWNER}"))["traceEvents"].is_array());
    assert_eq!(query(&agent, "/v1/report?since=1h")["result"]["promises"], json!([]));
}

#[test]
fn fit_says_whether_the_node_has_room() {
    let agent = Agent::serve(HELD, Duration::ZERO);
    for (cpus, outcome) in [(2, "applied"), (64, "rejected")] {
        let answer: Value = serde_json::from_str(&agent.query("/v1/fit", Some(&pod(cpus))).1).unwrap();
        assert_eq!(answer["result"]["outcome"], outcome);
    }
}

#[test]
fn a_bad_query_is_refused_with_its_cause() {
    let agent = Agent::serve(HELD, Duration::ZERO);
    for (route, body, code, cause) in [
        ("/v1/explain?since=1h", None, 422, "give namespace and pod"),
        ("/v1/explain?namespace=default&pod=owner", None, 422, "give since"),
        ("/v1/explain?namespace=default&pod=nobody&since=1h", None, 422, "no pod default/nobody"),
        ("/v1/plan?namespace=default&pod=owner", None, 422, "give cpus"),
        ("/v1/report?since=1h", None, 422, "there is no journal"),
        ("/v1/fit", Some("not a pod"), 422, "expected a pod"),
        ("/v1/fit", None, 405, ""),
        ("/v1/view", None, 404, ""),
    ] {
        let answer = agent.query(route, body);
        assert!(answer.0 == code && answer.1.contains(cause), "{route}: {answer:?}");
    }
}
