//! How long the commands take over 500 simulated agents, each of which has 40 promises and takes 200 ms to answer.

#[expect(dead_code, reason = "every agent here answers")]
#[path = "../tests/cluster/mod.rs"]
mod cluster;

#[path = "../tests/cluster/week.rs"]
#[allow(clippy::unwrap_used, clippy::expect_used, reason = "a failure here ends the benchmark")]
mod week;

use std::time::{Duration, Instant};

use serde_json::json;

use self::cluster::{Agent, Cluster, status};

const NODES: usize = 500;
const DELAY: Duration = Duration::from_millis(200);

fn main() -> std::io::Result<()> {
    let run = |cluster: &Cluster, command| {
        let output = cluster.run(command);
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stdout));
        output.stdout
    };
    let cluster = Cluster::start(vec![Agent::Answering(status(40, "held"), DELAY); NODES]);
    time("status", 5, || drop(run(&cluster, "status")));

    let (dir, text) = (std::path::Path::new(env!("CARGO_TARGET_TMPDIR")), "a line of an answer\n".repeat(100));
    let pod = json!({"kind": "Pod", "apiVersion": "v1", "metadata": {"name": "du"}, "spec": {"containers": [{"name": "l1"}]}});
    std::fs::write(dir.join("pod.json"), pod.to_string())?;
    let (fit, answer) = (
        format!("fit -f {}", dir.join("pod.json").display()),
        json!({"mode": "observe", "text": text, "result": {"outcome": "applied", "exact": true}}),
    );
    let [one, all] = [1, NODES].map(|nodes| Cluster::start(vec![Agent::Answering(answer.to_string(), DELAY); nodes]));
    for command in ["explain -l app", "stalls -l app", "plan -l app --cpus 4", "doctor", &fit] {
        time(&format!("{command}, of one node"), 5, || drop(run(&one, command)));
        time(command, 5, || drop(run(&all, command)));
    }
    time("snapshot, of one node", 5, || drop(run(&one, "snapshot")));

    let cluster = Cluster::start(vec![Agent::Answering(week::report(40, "du"), DELAY); NODES]);
    for command in
        ["report --since 7d", "report --since 7d -o csv", "report --since 7d -o json", "report --since 7d -o html"]
    {
        time(command, 30, || drop(run(&cluster, command)));
    }
    let (page, empty, picture) =
        (dir.join("report.html"), dir.join("empty.html"), format!("--screenshot={}/report.png", dir.display()));
    std::fs::write(&empty, "")?;
    std::fs::write(&page, run(&cluster, "report --since 7d -o html"))?;
    time("Chromium's start and an empty page", 2, || drop(week::open_in_browser(&empty, &picture)));
    time("Chromium's start and the report's page", 2, || drop(week::open_in_browser(&page, &picture)));
    Ok(())
}

/// Prints how long five runs of `work` take.
fn time(what: &str, target_seconds: u32, work: impl Fn()) {
    let mut times = [(); 5].map(|()| {
        let start = Instant::now();
        work();
        start.elapsed()
    });
    times.sort_unstable();
    println!(
        "{what}: median {:.2?}, from {:.2?} to {:.2?}; the target is {target_seconds} s",
        times[2], times[0], times[4]
    );
}
