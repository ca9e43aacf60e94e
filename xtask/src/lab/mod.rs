//! A real Kubernetes node in QEMU, and the scenarios that test the agent on it.

#![allow(dead_code, unused_imports, reason = "scenarios that use the rest of the harness are being written")]

pub mod host;
mod node;
mod runner;
mod scenario;
mod scenarios;
mod wait;

use std::process::{self, Command};

use anyhow::Result;

use self::host::process::Daemon;
use self::host::vm::Guest;
use self::node::Lab;
use self::node::kubelet::{CHECKPOINT, Kubelet};
use self::node::manifest::{APP, Container, Pod};
use self::node::pods::Running;
use self::scenario::Scenario;
use self::wait::{stays_true, wait_for, wait_until, wait_until_within};

#[derive(clap::Subcommand)]
pub enum Task {
    /// Runs scenarios on a real node in QEMU
    Lab(Selection),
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
    /// Uses the programs in target/debug as they are, with no set-up or build
    #[arg(long)]
    no_build: bool,
}

impl Task {
    pub fn run(self) -> Result<()> {
        match self {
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
        if !self.no_build {
            host::process::run(Command::new("cargo").arg("build").current_dir(host::workspace()))?;
        }
        if !runner::run(&scenarios)? {
            process::exit(1);
        }
        Ok(())
    }
}
