//! The time from a write to a cpuset until a client of the agent can read the finding.

use std::thread;
use std::time::{Duration, Instant};

use agent_engine::status::FindingKind;
use anyhow::{Result, ensure};

use crate::agent::Agent;
use crate::node::RealNode;
use crate::report::Report;

const WRITES: u64 = 600;

/// Measures the latency from a cpuset write until the agent reports the drift.
pub fn write_to_finding(node: &RealNode, report: &mut Report) -> Result<()> {
    let agent = Agent::start(&node.node)?;
    let mut millis = Vec::new();
    for write in 0..WRITES {
        // Vary the pause, so that the writes fall in every phase of the agent's timers.
        thread::sleep(Duration::from_millis(20 + write * 37 % 80));
        let start = Instant::now();
        node.owner().write("cpuset.cpus", &node.online)?;
        wait_for_drifts(&agent, 1)?;
        millis.push(start.elapsed().as_secs_f64() * 1e3);
        node.owner().write("cpuset.cpus", node.promised)?;
        wait_for_drifts(&agent, 0)?;
    }
    report.add_p99("write_to_finding_p99_ms", &millis);
    report.add("write_to_finding_ms", &millis);
    report.note("write_seen_by", write_detection_method(node, &agent)?);
    Ok(())
}

/// Finds how the agent detects writes (fexit, fanotify or inotify) from the cause that it gives for one more write.
fn write_detection_method(node: &RealNode, agent: &Agent) -> Result<&'static str> {
    node.owner().write("cpuset.cpus", &node.online)?;
    wait_for_drifts(agent, 1)?;
    thread::sleep(Duration::from_millis(500));
    let cause = agent.status()?.findings.into_iter().find_map(|finding| finding.cause);
    node.owner().write("cpuset.cpus", node.promised)?;
    Ok(match cause.map(|cause| cause.value) {
        Some(Some(_)) => "fexit on cgroup_file_write",
        Some(None) => "fanotify on the cgroup filesystem",
        None => "inotify on cpuset.cpus",
    })
}

/// Polls until the agent reports exactly `wanted` cpuset drifts.
fn wait_for_drifts(agent: &Agent, wanted: usize) -> Result<()> {
    let start = Instant::now();
    while agent.status()?.findings.iter().filter(|finding| finding.kind == FindingKind::CpusetDrift).count() != wanted {
        ensure!(start.elapsed() < Duration::from_mins(1), "the agent did not notice a write");
        thread::sleep(Duration::from_millis(1));
    }
    Ok(())
}
