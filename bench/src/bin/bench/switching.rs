//! What a context switch costs, under two processes that pass a byte to and fro on the promised CPU.

use std::io;
use std::process::{self, Stdio};
use std::time::Instant;

use agent_engine::ids::Pid;
use agent_engine::status::Tally;
use anyhow::{Context, Result, ensure};
use aya::sys::{Stats, enable_stats};
use bench::cgroup::Cgroup;
use bench::workload::{Process, placed, this_program, wait_for};

use crate::agent::Agent;
use crate::node::RealNode;
use crate::peers;
use crate::report::{Report, percentile, ratios, real};

const ROUND_TRIPS: u32 = 50_000;

pub fn per_switch(node: &RealNode, report: &mut Report) -> Result<()> {
    const ROUNDS: usize = 11;
    // They stay on only while this is open, unlike with the sysctl.
    let _statistics = enable_stats(Stats::RunTime)?;
    let cost = |pid: Pid, partner: &Cgroup| -> Result<f64> {
        let before = peers::program_time(pid)?;
        ping_pong(node, partner)?;
        let after = peers::program_time(pid)?;
        ensure!(after.1 - before.1 >= ROUND_TRIPS.into(), "the program did not see the switches");
        Ok(real(after.0 - before.0) / real(after.1 - before.1))
    };
    let [mut empty, mut conforming, mut offending, mut bpftrace, mut runqlat] = [const { Vec::new() }; 5];
    for _ in 0..ROUNDS {
        bpftrace.push(peers::bpftrace().and_then(|tracer| cost(tracer.pid(), node.owner()))?);
        runqlat.push(peers::runqlat().and_then(|tracer| cost(tracer.pid(), node.owner()))?);
        empty.push(peers::empty_program().and_then(|_attached| cost(Pid(process::id()), node.owner()))?);
        let agent = Agent::start(&node.node)?;
        conforming.push(cost(agent.process.pid(), node.owner())?);
        offending.push(cost(agent.process.pid(), &node.stranger)?);
        wait_for("the agent to report the intrusions", || {
            Ok((foreign(&agent)?.count >= ROUND_TRIPS.into()).then_some(()))
        })?;
    }
    report.add("switch_vs_empty", &ratios(&conforming, &empty));
    report.add("offence_vs_empty", &ratios(&offending, &empty));
    report.add("switch_vs_bpftrace", &ratios(&conforming, &bpftrace));
    report.add("switch_vs_runqlat", &ratios(&conforming, &runqlat));
    for (key, nanos) in
        [("empty", empty), ("switch", conforming), ("offence", offending), ("bpftrace", bpftrace), ("runqlat", runqlat)]
    {
        report.add(&format!("{key}_ns"), &nanos);
    }
    Ok(())
}

fn foreign(agent: &Agent) -> Result<Tally> {
    let mut total = Tally::default();
    for &tally in agent.status()?.containers.iter().flat_map(|container| container.effect.foreign.values()) {
        total.add(tally);
    }
    Ok(total)
}

/// With BPF statistics off, since their two clock reads cost more than the probe.
pub fn pipe(node: &RealNode, report: &mut Report) -> Result<()> {
    const ROUNDS: usize = 21;
    let typical = || Ok(percentile(&(0..5).map(|_| ping_pong(node, node.owner())).collect::<Result<Vec<_>>>()?, 50));
    let [mut bare, mut empty, mut watched] = [const { Vec::new() }; 3];
    for _ in 0..ROUNDS {
        empty.push(peers::empty_program().and_then(|_attached| typical())?);
        bare.push(typical()?);
        watched.push(Agent::start(&node.node).and_then(|_agent| typical())?);
    }
    report.add("pipe_vs_no_agent", &ratios(&watched, &bare));
    report.add("pipe_empty_vs_no_agent", &ratios(&empty, &bare));
    report.add("pipe_no_agent_ns", &bare);
    Ok(())
}

/// The nanoseconds for a round trip, which is two switches, between the owner and a process in `partner`.
fn ping_pong(node: &RealNode, partner: &Cgroup) -> Result<f64> {
    let mut echo = this_program()?;
    echo.arg("pong").stdin(Stdio::piped()).stdout(Stdio::piped());
    let mut echo = Process::start(placed(&mut echo, partner, node.promised)?)?;
    let (requests, replies) = echo.0.stdin.take().zip(echo.0.stdout.take()).context("no pipes")?;
    let mut timer = this_program()?;
    timer.args(["ping", &ROUND_TRIPS.to_string()]).stdin(replies).stdout(requests).stderr(Stdio::piped());
    let output = placed(&mut timer, node.owner(), node.promised)?.output()?;
    String::from_utf8_lossy(&output.stderr).trim().parse().with_context(|| format!("the ping-pong failed: {output:?}"))
}

pub fn ping(round_trips: u32) -> Result<()> {
    let (input, output) = (io::stdin(), io::stdout());
    let round_trip = || rustix::io::write(&output, &[0]).and_then(|_| rustix::io::read(&input, &mut [0]));
    // The first waits for the partner to start.
    round_trip()?;
    let start = Instant::now();
    for _ in 0..round_trips {
        round_trip()?;
    }
    eprintln!("{}", start.elapsed().as_secs_f64() * 1e9 / f64::from(round_trips));
    Ok(())
}

pub fn pong() -> Result<()> {
    let (input, output) = (io::stdin(), io::stdout());
    while rustix::io::read(&input, &mut [0])? == 1 {
        rustix::io::write(&output, &[0])?;
    }
    Ok(())
}
