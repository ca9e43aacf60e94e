//! What the agent costs while nothing happens, and how that grows with the node.

use std::cell::RefCell;
use std::path::Path;
use std::time::{Duration, Instant};
use std::{slice, thread};

use agent_engine::judge::Judge;
use agent_engine::time::Timestamp;
use agent_engine::view::NodeView;
use anyhow::Result;
use serde_json::from_value;

use crate::agent::Agent;
use crate::floors;
use crate::node::{RealNode, SimulatedNode};
use crate::report::{Report, ratios};

const SCRAPE_INTERVAL: Duration = Duration::from_secs(15);
/// Long enough for the work that the agent does only once, after its first judgement.
const WARM_UP: Duration = Duration::from_secs(5);
const CHANGES: u32 = 50;

/// Each agent's use of one CPU, in percent, in each of three windows. A window has two scrapes, and one round of the
/// work that an agent does every 30 s.
fn cpu_percents(agents: &[Agent]) -> Result<Vec<Vec<f64>>> {
    thread::sleep(WARM_UP);
    let mut percents = vec![Vec::new(); agents.len()];
    for _ in 0..3 {
        let (start, before) = (Instant::now(), agents.iter().map(Agent::cpu_time).collect::<Result<Vec<_>>>()?);
        for scrapes in 1..=2 {
            agents.iter().try_for_each(Agent::scrape)?;
            thread::sleep((scrapes * SCRAPE_INTERVAL).saturating_sub(start.elapsed()));
        }
        for ((agent, before), percents) in agents.iter().zip(before).zip(&mut percents) {
            percents.push(100.0 * agent.cpu_time()?.saturating_sub(before).div_duration_f64(start.elapsed()));
        }
    }
    Ok(percents)
}

/// Measures an idle agent's CPU and memory use on the real node.
pub fn idle(node: &RealNode, report: &mut Report) -> Result<()> {
    let agent = Agent::start(&node.node)?;
    report.add("idle_cpu_percent", &cpu_percents(slice::from_ref(&agent))?.concat());
    report.add("resident_mib", &[agent.resident_mib()?]);
    report.add("anonymous_mib", &[agent.anonymous_mib()?]);
    report.add("peak_resident_mib", &[agent.peak_mib()?]);
    report.add("loader_mib", &[floors::loader_mib()?]);
    report.add("maps_mib", &[agent.maps_mib()?]);
    agent.ensure_sources_up()
}

/// Measures idle CPU use in `observe`, `repair` and `manage` side by side, on simulated nodes of plain files.
pub fn enforcing(binary: &Path, report: &mut Report) -> Result<()> {
    let usual = || SimulatedNode::new(binary, 250, 104);
    let mut nodes = [usual()?, usual()?, usual()?];
    nodes[1].hand_to_repair();
    nodes[2].hand_to_manage()?;
    let agents = nodes.iter().map(|node| Agent::start(&node.node)).collect::<Result<Vec<_>>>()?;
    for (mode, percents) in ["observe", "repair", "manage"].into_iter().zip(cpu_percents(&agents)?) {
        report.add(&format!("{mode}_idle_cpu_percent"), &percents);
    }
    Ok(())
}

/// Compares the agent's costs on 250 and 2,500 pods. The two alternate or run together, so they see the same noise.
pub fn ten_times(binary: &Path, report: &mut Report) -> Result<()> {
    let nodes = [SimulatedNode::new(binary, 250, 104)?, SimulatedNode::new(binary, 2500, 1024)?];
    let mut compare = |name: &str, unit: &str, samples: &[Vec<f64>]| {
        report.add(&format!("usual_{name}{unit}"), &samples[0]);
        report.add(&format!("large_{name}{unit}"), &samples[1]);
        report.add(&format!("ten_times_{name}"), &ratios(&samples[1], &samples[0]));
    };
    let starts = by_turns(3, |which, _| Ok(Agent::start(&nodes[which].node)?.cpu_time()?.as_secs_f64()))?;
    compare("start", "_cpu_seconds", &starts);

    let agents = [Agent::start(&nodes[0].node)?, Agent::start(&nodes[1].node)?];
    compare("idle_cpu", "_percent", &cpu_percents(&agents)?);
    compare("resident", "_mib", &by_turns(1, |which, _| agents[which].resident_mib())?);
    compare("maps", "_mib", &by_turns(1, |which, _| agents[which].maps_mib())?);

    let scrape = |which: usize, _| {
        let start = Instant::now();
        agents[which].scrape().map(|()| 1e3 * start.elapsed().as_secs_f64())
    };
    compare("scrape", "_ms", &by_turns(21, scrape)?);

    // The agent's periodic work falls in only a few of these windows, so the medians exclude it.
    let per_change = |counter: fn(&Agent) -> Result<f64>| {
        by_turns(CHANGES, |which, change| {
            let before = counter(&agents[which])?;
            nodes[which].change_one_pod(change)?;
            thread::sleep(Duration::from_millis(150));
            Ok(counter(&agents[which])? - before)
        })
    };
    compare("cpu_per_change", "_ms", &per_change(|agent| Ok(1e3 * agent.cpu_time()?.as_secs_f64()))?);
    compare("reads_per_change", "", &per_change(Agent::read_calls)?);
    let [whole, incremental] = cold_judgements(&agents)?;
    compare("whole_judgement_alone", "_ms", &whole);
    compare("judgement_alone", "_ms", &incremental);
    agents.iter().try_for_each(Agent::ensure_sources_up)
}

/// Times a judgement of each agent's snapshot: a whole one, as after a change of the promises, and one that skips the
/// bystanders, which is the least that an agent spends on an event. They run in this process, after a pause like the
/// agent's that lets the CPU caches go cold.
fn cold_judgements(agents: &[Agent; 2]) -> Result<[[Vec<f64>; 2]; 2]> {
    let parsed = |agent: &Agent| -> Result<(RefCell<Judge>, NodeView, Timestamp)> {
        let snapshot = agent.snapshot()?;
        let [judge, view, at] = ["judge", "view", "at"].map(|key| snapshot[key].clone());
        Ok((from_value(judge)?, from_value(view)?, from_value(at)?))
    };
    let states = [parsed(&agents[0])?, parsed(&agents[1])?];
    let time = |prepare: fn(&RefCell<Judge>)| {
        by_turns(21, |which, _| {
            let (judge, view, at) = &states[which];
            prepare(judge);
            thread::sleep(Duration::from_millis(500));
            let start = Instant::now();
            std::hint::black_box(judge.borrow_mut().judge(view, *at));
            Ok(1e3 * start.elapsed().as_secs_f64())
        })
    };
    // A clone knows no bystanders.
    Ok([time(|judge| drop(judge.replace_with(|judge| judge.clone())))?, time(|_| ())?])
}

/// Samples the usual node and the large one alternately. `sample` gets the node's index and the round.
fn by_turns(rounds: u32, sample: impl Fn(usize, u32) -> Result<f64>) -> Result<[Vec<f64>; 2]> {
    let mut samples = [Vec::new(), Vec::new()];
    for round in 0..rounds {
        for (which, samples) in samples.iter_mut().enumerate() {
            samples.push(sample(which, round)?);
        }
    }
    Ok(samples)
}
