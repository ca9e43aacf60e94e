//! What the probes for stalls add to an interrupt, an IPI and a work item.

use std::process::Stdio;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use aya::sys::{Stats, enable_stats};
use lab_tools::workload::{placed, this_program};

use crate::agent::Agent;
use crate::node::RealNode;
use crate::peers::descriptors;
use crate::report::{Report, percentile, real};

const ROUNDS: usize = 31;
const SPIN: Duration = Duration::from_millis(500);
/// A gap this long between two clock readings means that the spinning task was interrupted.
const INTERRUPTED: Duration = Duration::from_nanos(700);
const PROGRAMS: [&str; 5] = ["pw_timer_in", "pw_hard_out", "pw_send_ipi", "pw_send_work", "pw_work"];

/// Measures the time that `stalls --trace` adds to an interrupt, and the run time of each of its BPF programs.
pub fn tracing(node: &RealNode, report: &mut Report) -> Result<()> {
    let agent = Agent::start(&node.node)?;
    let gap = || -> Result<f64> {
        let output =
            placed(this_program()?.arg("gaps").stderr(Stdio::inherit()), node.owner(), node.promised)?.output()?;
        String::from_utf8_lossy(&output.stdout).trim().parse().context("the spinner saw no interrupt")
    };
    let (mut plain, mut added) = (Vec::new(), Vec::new());
    for _ in 0..ROUNDS {
        let untraced = gap()?;
        added.push(agent.while_tracing(gap)? - untraced);
        plain.push(untraced);
    }
    report.add("interrupt_ns", &plain);
    report.add("tracing_adds_ns", &added);

    let _statistics = enable_stats(Stats::RunTime)?;
    agent.while_tracing(|| {
        (0..10).try_for_each(|_| gap().map(drop))?;
        let own = descriptors(agent.process.pid(), "prog_id")?;
        for program in
            aya::programs::loaded_programs().flatten().filter(|program| own.contains_key(&program.id().into()))
        {
            if let Some(name) = program.name_as_str().filter(|name| PROGRAMS.contains(name) && program.run_count() > 0)
            {
                report
                    .add(&format!("{name}_ns"), &[program.run_time().as_secs_f64() * 1e9 / real(program.run_count())]);
            }
        }
        Ok(())
    })
}

/// Spins, and prints the median length of its interruptions in nanoseconds, which is the length of a timer tick.
pub fn gaps() {
    let (start, mut gaps) = (Instant::now(), Vec::with_capacity(1 << 16));
    let mut last = start;
    while last - start < SPIN {
        let now = Instant::now();
        if now - last > INTERRUPTED {
            gaps.push((now - last).as_secs_f64() * 1e9);
        }
        last = now;
    }
    println!("{}", percentile(&gaps, 50));
}
