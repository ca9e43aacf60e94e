//! A real Kubernetes node in QEMU, and the scenarios that test the agent on it.

mod demo;
pub mod host;
mod node;
mod runner;
mod scenario;
mod scenarios;
mod soak;
mod wait;

use std::process;

use anyhow::Result;

use self::host::process::{Daemon, cargo};
use self::host::setup::{Purpose, set_up};
use self::host::vm::Guest;
use self::node::Lab;
use self::node::kubelet::{CHECKPOINT, Kubelet};
use self::node::manifest::{APP, Container, Pod};
use self::node::pods::Running;
use self::scenario::Scenario;
use self::wait::{stays_true, wait_for, wait_until, wait_until_within};

#[derive(clap::Subcommand)]
pub enum Task {
    /// Installs what this machine lacks; the other commands do so too
    Setup {
        /// What to set up for
        #[arg(value_enum, default_value = "test")]
        purpose: Purpose,
    },
    /// Runs the unit tests, checks the chart and the dashboards, and runs the core scenarios
    Test,
    /// Shows the agent at work on a real node in QEMU
    Demo(Build),
    /// Runs scenarios on a real node in QEMU
    Lab(Selection),
    /// Churns pods and injects faults on a real node, for an hour
    Soak(soak::Options),
}

#[derive(clap::Args)]
pub struct Selection {
    /// The scenarios to run, by name or by the start of their names
    #[arg(required_unless_present_any = ["all", "list"])]
    names: Vec<String>,
    /// Runs every scenario
    #[arg(long, conflicts_with = "names")]
    all: bool,
    /// Lists the scenarios and runs none
    #[arg(long)]
    list: bool,
    #[command(flatten)]
    build: Build,
}

#[derive(clap::Args)]
pub struct Build {
    /// Uses the programs in target/debug as they are, with no set-up or build
    #[arg(long)]
    no_build: bool,
}

impl Task {
    pub fn run(self) -> Result<()> {
        match self {
            Self::Setup { purpose } => set_up(purpose).inspect(|()| println!("Everything is in place.")),
            Self::Test => test(),
            Self::Demo(build) => build.run(Purpose::Demo).and_then(|()| demo::run()),
            Self::Soak(options) => options.build.run(Purpose::Demo).and_then(|()| soak::run(&options)),
            Self::Lab(selection) => selection.run(),
        }
    }
}

impl Selection {
    fn run(self) -> Result<()> {
        let scenarios = if self.names.is_empty() { scenario::all() } else { scenario::starting_with(&self.names)? };
        if self.list {
            for scenario in scenarios {
                let core = if scenario.core { "core" } else { "" };
                println!("{:44} {core:4}  {}", scenario.name, scenario.guest.description());
            }
            return Ok(());
        }
        self.build.run(Purpose::Test)?;
        run_and_exit_on_failure(&scenarios)
    }
}

impl Build {
    fn run(&self, purpose: Purpose) -> Result<()> {
        if self.no_build { Ok(()) } else { build(purpose) }
    }
}

fn test() -> Result<()> {
    build(Purpose::Test)?;
    cargo(&["test"])?;
    crate::dist::check()?;
    let core: Vec<_> = scenario::all().into_iter().filter(|scenario| scenario.core).collect();
    run_and_exit_on_failure(&core)
}

fn build(purpose: Purpose) -> Result<()> {
    set_up(purpose)?;
    cargo(&["build"])
}

/// Exits with no message, so that the count stays the last line.
fn run_and_exit_on_failure(scenarios: &[Scenario]) -> Result<()> {
    if !runner::run(scenarios)? {
        process::exit(1);
    }
    Ok(())
}
