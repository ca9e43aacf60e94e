//! What the agent costs while nothing happens, and how that grows with the node.

use std::path::Path;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;

use crate::agent::Agent;
use crate::node::{RealNode, SimulatedNode};
use crate::report::{Report, percentile, ratios};

const SCRAPE_INTERVAL: Duration = Duration::from_secs(15);
/// Long enough for the work that the agent does only once, after its first judgement.
const WARM_UP: Duration = Duration::from_secs(5);

/// The percentage of one CPU that the agent uses, in each of a few windows. A window has two scrapes, and one turn of
/// the work that the agent does every 30 s.
fn cpu_percents(agent: &Agent) -> Result<Vec<f64>> {
    let window = |_| {
        let (start, before) = (Instant::now(), agent.cpu_time()?);
        for scrapes in 1..=2 {
            agent.scrape()?;
            thread::sleep((scrapes * SCRAPE_INTERVAL).saturating_sub(start.elapsed()));
        }
        Ok(100.0 * agent.cpu_time()?.saturating_sub(before).div_duration_f64(start.elapsed()))
    };
    (0..3).map(window).collect()
}

pub fn idle(node: &RealNode, report: &mut Report) -> Result<()> {
    let agent = Agent::start(&node.node)?;
    thread::sleep(WARM_UP);
    report.add("idle_cpu_percent", &cpu_percents(&agent)?);
    agent.ensure_sources_up()?;
    report.add("resident_mib", &[agent.resident_mib()?]);
    report.add("peak_resident_mib", &[agent.peak_mib()?]);
    report.add("maps_mib", &[agent.maps_mib()?]);
    Ok(())
}

pub fn ten_times(binary: &Path, report: &mut Report) -> Result<()> {
    let usual = measure(&SimulatedNode::new(binary, 250, 104)?)?;
    let large = measure(&SimulatedNode::new(binary, 2500, 1024)?)?;
    for ((name, unit, usual), (.., large)) in usual.into_iter().zip(large) {
        report.add(&format!("usual_{name}{unit}"), &[usual]);
        report.add(&format!("large_{name}{unit}"), &[large]);
        report.add(&format!("ten_times_{name}"), &ratios(&[large], &[usual]));
    }
    Ok(())
}

fn measure(node: &SimulatedNode) -> Result<[(&'static str, &'static str, f64); 6]> {
    const CHANGES: u32 = 50;
    let starts = (0..3).map(|_| Ok(Agent::start(&node.node)?.cpu_time()?.as_secs_f64())).collect::<Result<Vec<_>>>()?;
    let agent = Agent::start(&node.node)?;
    thread::sleep(WARM_UP);
    let idle = percentile(&cpu_percents(&agent)?, 50);
    let resident = agent.resident_mib()?;
    // The agent's periodic work falls in only a few of these windows, so the medians leave it out.
    let (mut millis, mut reads) = (Vec::new(), Vec::new());
    for change in 0..CHANGES {
        let (cpu_time, read_calls) = (agent.cpu_time()?, agent.read_calls()?);
        node.change_one_pod(change)?;
        thread::sleep(Duration::from_millis(150));
        millis.push(1e3 * agent.cpu_time()?.saturating_sub(cpu_time).as_secs_f64());
        reads.push(agent.read_calls()? - read_calls);
    }
    agent.ensure_sources_up()?;
    Ok([
        ("start", "_cpu_seconds", percentile(&starts, 50)),
        ("idle_cpu", "_percent", idle),
        ("resident", "_mib", resident),
        ("maps", "_mib", agent.maps_mib()?),
        ("cpu_per_change", "_ms", percentile(&millis, 50)),
        ("reads_per_change", "", percentile(&reads, 50)),
    ])
}
