//! Measures the agent beside its peers. The measurements are in the `bench` crate, which links the agent.

use std::process::{self, Command};

use anyhow::{Context, Result};

use crate::host::process::cargo;
use crate::host::setup::{Purpose, programs, set_up};
use crate::host::target_dir;

/// The tracers that the agent is compared with and GNU time, which measures memory, each with its Debian package.
const PEERS: &[(&str, &str)] = &[("bpftrace", "bpftrace"), ("runqlat", "libbpf-tools"), ("time", "time")];

#[derive(clap::Subcommand)]
pub enum Subcommand {
    /// Measures the release build on this machine's kernel, as root; installs bpftrace and libbpf-tools
    #[command(disable_help_flag = true)]
    Bench {
        /// See `cargo xtask bench --help`
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        arguments: Vec<String>,
    },
}

impl Subcommand {
    /// Builds the agent and the benchmark in release mode, and runs the benchmark as root.
    pub fn run(self) -> Result<()> {
        let Self::Bench { arguments } = self;
        set_up(Purpose::Build)?;
        programs(PEERS)?;
        cargo(&["build", "--release", "--bin", "pinwarden", "--bin", "bench"])?;
        let bench = target_dir().join("release/bench");
        let mut command = Command::new(&bench);
        if !rustix::process::geteuid().is_root() {
            eprintln!("The benchmark loads probes and makes cgroups, so it runs under sudo.");
            command = Command::new("sudo");
            command.arg(&bench);
        }
        let status = command.args(arguments).status().context("cannot run the benchmark")?;
        process::exit(status.code().unwrap_or(1))
    }
}
