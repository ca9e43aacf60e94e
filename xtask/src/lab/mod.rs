//! A real Kubernetes node in QEMU, and the scenarios that test the agent on it.

mod build;
mod demo;

mod node;
mod picture;
mod resume;
mod runner;
mod sandbox;
mod scenario;
mod scenarios;
mod soak;

use std::path::Path;
use std::process;

use anyhow::Result;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use setup::steps::{Plan, Step};

use self::build::{Build, build};
use self::node::Lab;
use self::node::kubelet::CHECKPOINT;
use self::node::kubelet_config::Kubelet;
use self::node::manifest::{APP, Container, Pod};
use self::node::pods::Running;
use self::resume::Passes;
use self::scenario::Scenario;
use crate::host::guest::Guest;
use crate::host::process::{Daemon, cargo};
use crate::host::setup::{Purpose, set_up};
use crate::host::wait::{stays_true, wait_for, wait_until, wait_until_within};

#[derive(clap::Subcommand)]
pub enum Subcommand {
    /// Installs what this machine lacks; the other commands do so too
    Setup {
        /// What to set up for: `cargo build`, `cargo xtask demo`, or every test and scenario
        #[arg(default_value = "test", value_parser = purpose_parser())]
        purpose: Purpose,
    },
    /// Runs the unit tests, checks the chart and the dashboards, and runs the core scenarios
    Test,
    /// Shows the agent at work on a real node in QEMU
    Demo(Build),
    /// Starts a node in QEMU with the chart installed and a pinned pod, and leaves it up
    Sandbox(sandbox::Options),
    /// Makes the README's picture of the report, from a run on such a node
    Picture(Build),
    /// Runs scenarios on a real node in QEMU
    Lab(Selection),
    /// Churns pods and injects faults on a real node, for an hour
    Soak(soak::Options),
}

#[derive(clap::Args)]
#[expect(clippy::struct_excessive_bools, reason = "each is a flag")]
pub struct Selection {
    /// The scenarios to run, by name or by the start of their names
    #[arg(required_unless_present_any = ["all", "matrix", "list"])]
    names: Vec<String>,
    /// Runs every scenario
    #[arg(long, conflicts_with = "names")]
    all: bool,
    /// Runs a short core on each kernel, kubelet, runtime, cgroup driver and cgroup version
    #[arg(long, conflicts_with_all = ["names", "all"])]
    matrix: bool,
    /// Skips the scenarios that passed in the last run, which must have been of the same build
    #[arg(long)]
    resume: bool,
    /// Lists the scenarios and runs none
    #[arg(long)]
    list: bool,
    #[command(flatten)]
    build: Build,
}

impl Subcommand {
    /// Runs a lab command of `xtask`.
    pub fn run(self) -> Result<()> {
        match self {
            Self::Setup { purpose } => {
                Plan::Setup(purpose).announce(if purpose == Purpose::Build { Step::Toolchain } else { Step::Guest });
                set_up(purpose).inspect(|()| println!("Everything is in place."))
            }
            Self::Test => test(),
            Self::Demo(build) => build.run(Plan::Demo).and_then(|()| demo::run()),
            Self::Sandbox(options) => options.run(),
            Self::Picture(build) => build.run(Plan::Sandbox).and_then(|()| picture::take()),
            Self::Soak(options) => {
                options.build.run(Plan::Soak)?;
                Plan::Soak.announce(Step::Soak);
                soak::run(&options)
            }
            Self::Lab(selection) => selection.run(),
        }
    }
}

impl Selection {
    /// Lists the selected scenarios, or builds and runs them.
    fn run(mut self) -> Result<()> {
        self.names.extend(self.matrix.then(|| "matrix-".into()));
        let scenarios = if self.names.is_empty() { scenarios::all() } else { scenarios::starting_with(&self.names)? };
        if self.list {
            for scenario in scenarios {
                let core = if scenario.core { "core" } else { "" };
                println!("{:44} {core:4}  {}", scenario.name, scenario.guest.description());
            }
            return Ok(());
        }
        self.build.run(Plan::Lab)?;
        if scenarios.iter().any(|scenario| scenario.guest == Guest::Arm64) {
            self.build.run_for_arm64()?;
        }
        Plan::Lab.announce(Step::Scenarios);
        run_and_exit_on_failure(&scenarios, if self.resume { Passes::resume } else { Passes::start })
    }
}

/// The parser for the argument of `cargo xtask setup`.
fn purpose_parser() -> impl TypedValueParser<Value = Purpose> {
    PossibleValuesParser::new(Purpose::NAMES.map(|entry| entry.0))
        .try_map(|name| Purpose::named(&name).ok_or("unknown"))
}

/// `cargo xtask test`: runs the unit tests, the chart's checks and the core scenarios.
fn test() -> Result<()> {
    build(Plan::Test)?;
    Plan::Test.announce(Step::UnitTests);
    cargo(&["test"])?;
    Plan::Test.announce(Step::Chart);
    crate::dist::check()?;
    Plan::Test.announce(Step::Scenarios);
    let core: Vec<_> = scenarios::all().into_iter().filter(|scenario| scenario.core).collect();
    run_and_exit_on_failure(&core, Passes::start)
}

/// Runs the scenarios. On a failure it exits with no message, so that the count of failures stays the last line.
/// `open` starts or resumes the record of the scenarios that have passed.
fn run_and_exit_on_failure(scenarios: &[Scenario], open: fn(&Path, &str) -> Result<Passes>) -> Result<()> {
    let target = crate::host::target_dir();
    let mut passes = open(&target.join("lab-passed.txt"), &resume::fingerprint(&target.join("debug"))?)?;
    if !runner::run(scenarios, &mut passes)? {
        process::exit(1);
    }
    Ok(())
}
