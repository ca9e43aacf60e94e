//! Measures the agent on this machine's own kernel, with cgroups, processes and kubelet files of its own making.

mod agent;
mod command;
mod floors;
mod interrupts;
mod journal;
mod latency;
mod node;
mod nri;
mod offline;
mod peers;
mod report;
mod scale;
mod switching;

use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::{Parser, Subcommand, ValueEnum};
use lab_tools::workload::Work;

use self::node::RealNode;
use self::report::Report;

/// Measures the release build beside its peers, on this machine's kernel
#[derive(Parser)]
#[command(bin_name = "cargo xtask bench")]
struct Arguments {
    /// Measures only these parts
    #[arg(long, value_delimiter = ',')]
    only: Vec<Part>,
    /// A table, or one JSON object
    #[arg(long, default_value = "text")]
    output: Output,
    /// The agent to measure [default: the one beside this program]
    #[arg(long, value_name = "FILE")]
    agent: Option<PathBuf>,
    #[command(subcommand)]
    child: Option<Child>,
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
enum Part {
    /// The cost of a context switch, by the kernel's BPF statistics
    Switch,
    /// A pipe ping-pong with and without the agent
    Pipe,
    /// What timing an interrupt adds to it
    Interrupts,
    /// From a cpuset write to its finding
    Latency,
    /// CPU and memory with 250 pods
    Idle,
    /// A simulated node, and one ten times its size
    Scale,
    /// How long manage takes to answer the runtime, on a simulated node
    Nri,
    /// What repair and manage cost at idle, on simulated nodes
    Modes,
    /// Replay of a node whose every cpuset is widened
    Replay,
    /// Simulate and checkpoint on large files
    Files,
    /// The journal's growth, and the time to read a full one
    Journal,
    /// Each command, on a small simulated node and a large one
    Commands,
}

#[derive(Clone, Copy, ValueEnum)]
enum Output {
    Text,
    Json,
}

// The roles in which this program starts copies of itself.
#[derive(Subcommand)]
enum Child {
    #[command(hide = true)]
    Work { work: Work },
    #[command(hide = true)]
    Ping { round_trips: u32 },
    #[command(hide = true)]
    Pong,
    #[command(hide = true)]
    Gaps,
    #[command(hide = true)]
    Loader,
}

/// Runs the chosen benchmarks, and prints their figures.
fn main() -> Result<()> {
    let arguments = Arguments::parse();
    match arguments.child {
        Some(Child::Work { work }) => return work.run(),
        Some(Child::Ping { round_trips }) => return switching::ping(round_trips),
        Some(Child::Pong) => return switching::pong(),
        Some(Child::Gaps) => {
            interrupts::gaps();
            return Ok(());
        }
        Some(Child::Loader) => return floors::make_loader(),
        None => {}
    }
    ensure!(rustix::process::geteuid().is_root(), "the benchmark loads probes and makes cgroups: run it as root");
    let binary =
        arguments.agent.map_or_else(|| std::env::current_exe().map(|me| me.with_file_name("pinwarden")), Ok)?;
    let parts = if arguments.only.is_empty() { Part::value_variants() } else { &arguments.only };

    let mut report = Report::new();
    let measure = |part: &Part| {
        eprintln!("measuring: {part:?}");
        match part {
            Part::Switch => switching::per_switch(&RealNode::new(&binary)?, &mut report),
            Part::Pipe => switching::pipe(&RealNode::new(&binary)?, &mut report),
            Part::Interrupts => interrupts::tracing(&RealNode::new(&binary)?, &mut report),
            Part::Latency => latency::write_to_finding(&RealNode::new(&binary)?, &mut report),
            Part::Idle => scale::idle(&RealNode::new(&binary)?, &mut report),
            Part::Scale => scale::ten_times(&binary, &mut report),
            Part::Nri => nri::answers(&binary, &mut report),
            Part::Modes => scale::enforcing(&binary, &mut report),
            Part::Replay => offline::replay(&binary, &mut report),
            Part::Files => offline::deferred_resizes(&binary, &mut report)
                .and_then(|()| offline::large_checkpoint(&binary, &mut report)),
            Part::Journal => journal::measure(&binary, &mut report),
            Part::Commands => command::each(&binary, &mut report),
        }
    };
    // A failure must not cost the figures before it.
    let outcome = parts.iter().try_for_each(measure);
    match arguments.output {
        Output::Text => print!("{report}"),
        Output::Json => println!("{:#}", report.json()),
    }
    outcome
}
