//! How long `status` takes over 500 simulated agents, each of which has 40 promises and takes 200 ms to answer.

#[expect(dead_code, reason = "every agent here answers")]
#[path = "../tests/cluster/mod.rs"]
mod cluster;

use std::time::{Duration, Instant};

use self::cluster::{Agent, Cluster, status};

fn main() {
    let cluster = Cluster::start(vec![Agent::Answering(status(40, "held"), Duration::from_millis(200)); 500]);
    let run = |_| {
        let (start, output) = (Instant::now(), cluster.run("status"));
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stdout));
        start.elapsed()
    };
    let mut times: Vec<_> = (0..5).map(run).collect();
    times.sort_unstable();
    println!(
        "status of 500 nodes: median {:.2?}, from {:.2?} to {:.2?}; the target is 5 s",
        times[2], times[0], times[4]
    );
}
