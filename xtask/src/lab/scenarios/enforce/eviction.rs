//! Measures how long a shared container stays on newly promised CPUs, with kubelet alone and with `repair`.
//!
//! It prints the times and does not judge them.

use std::thread::sleep;
use std::time::{Duration, Instant};

use agent_engine::cpuset::CpuSet;
use anyhow::{Context, Result, ensure};

use crate::lab::{Container, Lab, Pod, Running};

/// Seconds from the previous eviction to each pod's creation, spread evenly over kubelet's 10 s reconcile period.
const OFFSETS: [u64; 5] = [1, 3, 5, 7, 9];
const POLL: Duration = Duration::from_millis(20);
const LIMIT: Duration = Duration::from_mins(1);

/// Times how long a shared container stays on newly promised CPUs, five times with kubelet alone and five with
/// `repair`, and prints the ratio of the medians.
pub fn benchmark(lab: &Lab) -> Result<()> {
    // `web` requests nothing, since the other pods will take every allocatable CPU.
    let web = lab.run(&Pod::new("web", [Container::unlimited("app")]))?;
    // The first eviction is discarded: it only synchronises with kubelet's reconcile loop.
    time_eviction(lab, &web, "first")?;
    let mut kubelet = Vec::new();
    for offset in OFFSETS {
        sleep(Duration::from_secs(offset));
        kubelet.push(time_eviction(lab, &web, &format!("kubelet-{offset}"))?);
    }
    lab.start_agent("--mode repair")?;
    let mut repair = Vec::new();
    for offset in OFFSETS {
        let name = format!("repair-{offset}");
        repair.push(time_eviction(lab, &web, &name)?);
        lab.container(&name, "app")?;
    }
    kubelet.sort();
    repair.sort();
    let median = |times: &[Duration]| times[times.len() / 2];
    let ratio = median(&repair).div_duration_f64(median(&kubelet));
    println!("kubelet alone: {kubelet:.2?}\nwith repair:   {repair:.2?}\nratio of the medians: {ratio:.3}");
    lab.ensure_no_violation()
}

/// Creates the exclusive pod `pod`, and times how long the shared container `web` stays on the newly promised CPU.
/// Polling can only overestimate the time.
fn time_eviction(lab: &Lab, web: &Running, pod: &str) -> Result<Duration> {
    let pool = || Ok::<CpuSet, anyhow::Error>(lab.checkpoint()?["defaultCpuSet"].as_str().context("no pool")?.parse()?);
    let (before, start) = (pool()?, Instant::now());
    let mut unpromised = start;
    lab.create(&Pod::exclusive(pod, 1, ""))?;
    loop {
        let looked = Instant::now();
        let now = pool()?;
        if now == before {
            unpromised = looked;
        } else if lab.effective(&web.cgroup)? == now {
            return Ok(unpromised.elapsed());
        }
        ensure!(start.elapsed() < LIMIT, "web never left the CPU of {pod}");
        sleep(POLL);
    }
}
