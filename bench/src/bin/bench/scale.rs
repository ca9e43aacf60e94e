//! What the agent costs while nothing happens, and how that grows with the node.

use std::path::Path;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

use crate::agent::Agent;
use crate::node::{RealNode, SimulatedNode};
use crate::report::{Report, percentile, ratios};

const SCRAPE_INTERVAL: Duration = Duration::from_secs(15);

/// What the agent used over one scrape interval.
struct Usage {
    cpu_seconds: f64,
    reads: f64,
}

impl Usage {
    fn over_an_interval(agent: &Agent, meanwhile: impl FnOnce() -> Result<()>) -> Result<Self> {
        let (start, cpu_time, reads) = (Instant::now(), agent.cpu_time()?, agent.read_calls()?);
        agent.scrape()?;
        meanwhile()?;
        thread::sleep(SCRAPE_INTERVAL.saturating_sub(start.elapsed()));
        Ok(Self {
            cpu_seconds: agent.cpu_time()?.saturating_sub(cpu_time).as_secs_f64(),
            reads: agent.read_calls()? - reads,
        })
    }

    fn cpu_percent(&self) -> f64 {
        100.0 * self.cpu_seconds / SCRAPE_INTERVAL.as_secs_f64()
    }
}

pub fn idle(node: &RealNode, report: &mut Report) -> Result<()> {
    let agent = Agent::start(&node.node)?;
    let percents = (0..3).map(|_| Ok(Usage::over_an_interval(&agent, || Ok(()))?.cpu_percent()));
    report.add("idle_cpu_percent", &percents.collect::<Result<Vec<_>>>()?);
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
    const CHANGES: u32 = 100;
    let starts = (0..3).map(|_| Ok(Agent::start(&node.node)?.cpu_time()?.as_secs_f64())).collect::<Result<Vec<_>>>()?;
    let agent = Agent::start(&node.node)?;
    let idle = Usage::over_an_interval(&agent, || Ok(()))?;
    let resident = agent.resident_mib()?;
    let busy = Usage::over_an_interval(&agent, || {
        for change in 0..CHANGES {
            node.change_one_pod(change)?;
            thread::sleep(SCRAPE_INTERVAL / (CHANGES + 10));
        }
        Ok(())
    })?;
    ensure!(agent.status()?.blind.is_empty(), "the agent went blind");
    Ok([
        ("start", "_cpu_seconds", percentile(&starts, 50)),
        ("idle_cpu", "_percent", idle.cpu_percent()),
        ("resident", "_mib", resident),
        ("maps", "_mib", agent.maps_mib()?),
        ("cpu_per_change", "_ms", 1e3 * (busy.cpu_seconds - idle.cpu_seconds) / f64::from(CHANGES)),
        ("reads_per_change", "", (busy.reads - idle.reads) / f64::from(CHANGES)),
    ])
}
