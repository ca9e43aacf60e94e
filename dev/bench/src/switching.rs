//! What a context switch costs, under two processes that pass a byte to and fro on one CPU.

use std::cell::Cell;
use std::io;
use std::process::Stdio;
use std::time::Instant;

use agent_engine::cpuset::Cpu;
use agent_engine::status::Tally;
use anyhow::{Context, Result, ensure};
use aya::sys::{Stats, enable_stats};
use lab_tools::cgroup::Cgroup;
use lab_tools::workload::{Process, placed, this_program, wait_for};

use crate::agent::Agent;
use crate::floors::Floor;
use crate::node::RealNode;
use crate::peers::{self, SwitchProgram};
use crate::report::{Report, in_turns, percentile, ratios, real};

/// Kept low, so that the contenders of a round see the same noise.
const ROUND_TRIPS: u32 = 4_000;

/// The cgroups of the two ping-pong processes, and the CPU that they share.
#[derive(Clone, Copy)]
struct Pair<'a> {
    cgroups: [&'a Cgroup; 2],
    cpu: Cpu,
}

impl<'a> Pair<'a> {
    /// Both processes belong to the owner, and run on its promised CPU.
    fn conforming(node: &'a RealNode) -> Self {
        Self { cgroups: [node.owner(); 2], cpu: node.promised }
    }

    /// A host process shares the promised CPU with one of the owner's.
    fn offending(node: &'a RealNode) -> Self {
        Self { cgroups: [node.owner(), &node.stranger], cpu: node.promised }
    }

    /// Two shared containers run on a CPU that is promised to nobody.
    fn unpromised(node: &'a RealNode) -> Self {
        Self { cgroups: node.neighbours(), cpu: node.shared }
    }
}

/// One copy of each program that is timed. A program's time varies by a fifth with the address that the JIT gives it, and
/// a lone copy gets nearly the same address in every run. So several copies stay loaded together.
struct Contenders {
    probe: SwitchProgram,
    empty: SwitchProgram,
    look_up: SwitchProgram,
    timed: SwitchProgram,
}

impl Contenders {
    fn load(node: &RealNode) -> Result<Self> {
        Ok(Self {
            probe: agents_probe(node)?,
            empty: SwitchProgram::empty()?,
            look_up: Floor::LookUp.load()?,
            timed: Floor::Timed.load()?,
        })
    }

    fn floor(&self, floor: Floor) -> &SwitchProgram {
        match floor {
            Floor::LookUp => &self.look_up,
            Floor::Timed => &self.timed,
        }
    }
}

/// Measures the switch probe's cost for each context switch, against empty and minimal programs and other tracers.
pub fn per_switch(node: &RealNode, report: &mut Report) -> Result<()> {
    const COPIES: usize = 15;
    const ROUNDS: usize = 15;
    const PEER_ROUNDS: usize = 11;
    let copies = (0..COPIES).map(|_| Contenders::load(node)).collect::<Result<Vec<_>>>()?;
    // BPF statistics stay on only while this descriptor is open, unlike with the sysctl.
    let _statistics = enable_stats(Stats::RunTime)?;
    let cost = |time: &dyn Fn() -> Result<(u64, u64)>, pair| -> Result<f64> {
        let before = time()?;
        ping_pong(pair)?;
        let after = time()?;
        ensure!(after.1 - before.1 >= ROUND_TRIPS.into(), "the program did not see the switches");
        Ok(real(after.0 - before.0) / real(after.1 - before.1))
    };
    let attached = |program: &SwitchProgram, pair| program.attach().and_then(|_link| cost(&|| program.time(), pair));
    for (name, pair, floor) in [
        ("switch", Pair::conforming(node), Floor::LookUp),
        ("offence", Pair::offending(node), Floor::Timed),
        ("unpromised_switch", Pair::unpromised(node), Floor::LookUp),
    ] {
        // One sample for each copy, since the rounds of one copy share its address.
        let [mut ratio, mut floor_ratio, mut nanos, mut empty_nanos] = [const { Vec::new() }; 4];
        for copy in &copies {
            let [ours, least, bare] = in_turns(
                ROUNDS,
                [&|| attached(&copy.probe, pair), &|| attached(copy.floor(floor), pair), &|| {
                    attached(&copy.empty, pair)
                }],
            )?;
            ratio.push(percentile(&ratios(&ours, &bare), 50));
            floor_ratio.push(percentile(&ratios(&least, &bare), 50));
            nanos.push(percentile(&ours, 50));
            empty_nanos.push(percentile(&bare, 50));
        }
        report.add(&format!("{name}_vs_empty"), &ratio);
        report.add(&format!("{name}_floor_vs_empty"), &floor_ratio);
        report.add(&format!("{name}_ns"), &nanos);
        if name == "switch" {
            report.add("empty_ns", &empty_nanos);
        }
    }
    let turn = Cell::new(0);
    let next_probe = || &copies[turn.replace(turn.get() + 1) % COPIES].probe;
    let pair = Pair::conforming(node);
    for (name, start) in
        [("bpftrace", peers::bpftrace as fn() -> _), ("runqlat", peers::runqlat), ("cpudist", peers::cpudist)]
    {
        let peer = || start().and_then(|tracer| cost(&|| peers::program_time(tracer.pid()), pair));
        let [ours, theirs] = in_turns(PEER_ROUNDS, [&|| attached(next_probe(), pair), &peer])?;
        report.add(&format!("switch_vs_{name}"), &ratios(&ours, &theirs));
        report.add(&format!("{name}_ns"), &theirs);
    }
    Ok(())
}

/// Starts an agent, checks that it counts foreign time and lost time, and returns its switch probe. The agent is then
/// stopped, and the probe keeps its maps.
fn agents_probe(node: &RealNode) -> Result<SwitchProgram> {
    let agent = Agent::start(&node.node)?;
    ping_pong(Pair::offending(node))?;
    wait_for("the agent to report the intrusions", || {
        let lost_time =
            agent.status()?.containers.iter().flat_map(|owner| &owner.stalls).any(|seen| !seen.lost().is_zero());
        Ok((lost_time && foreign(&agent)?.count >= ROUND_TRIPS.into()).then_some(()))
    })?;
    // As on any node, the shared CPU is armed for three samples after the last process of the owner's has left it.
    std::thread::sleep(std::time::Duration::from_secs(8));
    SwitchProgram::of_agent(agent.process.pid())
}

/// The total foreign time that the agent has counted on promised CPUs.
fn foreign(agent: &Agent) -> Result<Tally> {
    let mut total = Tally::default();
    for &tally in agent.status()?.containers.iter().flat_map(|container| container.effect.foreign.values()) {
        total.add(tally);
    }
    Ok(total)
}

/// Times a pipe round trip with the probe, an empty program and none. BPF statistics, which cost more, stay off.
pub fn pipe(node: &RealNode, report: &mut Report) -> Result<()> {
    const ROUNDS: usize = 900;
    let (probe, empty, pair) = (agents_probe(node)?, SwitchProgram::empty()?, Pair::conforming(node));
    let under = |program: &SwitchProgram| program.attach().and_then(|_link| ping_pong(pair));
    let [watched, empty, bare] = in_turns(ROUNDS, [&|| under(&probe), &|| under(&empty), &|| ping_pong(pair)])?;
    report.add("pipe_vs_empty", &ratios(&watched, &empty));
    report.add("pipe_vs_no_agent", &ratios(&watched, &bare));
    report.add("pipe_empty_vs_no_agent", &ratios(&empty, &bare));
    report.add("pipe_no_agent_ns", &bare);
    Ok(())
}

/// Runs the ping-pong, and returns the nanoseconds for a round trip, which is two context switches.
fn ping_pong(Pair { cgroups: [first, partner], cpu }: Pair) -> Result<f64> {
    let mut echo = this_program()?;
    echo.arg("pong").stdin(Stdio::piped()).stdout(Stdio::piped());
    let mut echo = Process::start(placed(&mut echo, partner, cpu)?)?;
    let (requests, replies) = echo.0.stdin.take().zip(echo.0.stdout.take()).context("no pipes")?;
    let mut timer = this_program()?;
    timer.args(["ping", &ROUND_TRIPS.to_string()]).stdin(replies).stdout(requests).stderr(Stdio::piped());
    let output = placed(&mut timer, first, cpu)?.output()?;
    String::from_utf8_lossy(&output.stderr).trim().parse().with_context(|| format!("the ping-pong failed: {output:?}"))
}

/// The timing child of `ping_pong`: prints the mean round trip in nanoseconds to standard error.
pub fn ping(round_trips: u32) -> Result<()> {
    let (input, output) = (io::stdin(), io::stdout());
    let round_trip = || rustix::io::write(&output, &[0]).and_then(|_| rustix::io::read(&input, &mut [0]));
    // The first round trip is not timed, since it waits for the partner to start.
    round_trip()?;
    let start = Instant::now();
    for _ in 0..round_trips {
        round_trip()?;
    }
    eprintln!("{}", start.elapsed().as_secs_f64() * 1e9 / f64::from(round_trips));
    Ok(())
}

/// The echoing child of `ping_pong`: answers each byte until its input closes.
pub fn pong() -> Result<()> {
    let (input, output) = (io::stdin(), io::stdout());
    while rustix::io::read(&input, &mut [0])? == 1 {
        rustix::io::write(&output, &[0])?;
    }
    Ok(())
}
