//! `kubectl pinwarden`: asks the agents of a cluster, through its API server.

mod agent;
mod cluster;
mod commands;
mod from_metrics;
mod pods;
mod round;

use std::process::ExitCode;

use clap::{CommandFactory, Parser};

use self::cluster::ClusterFlags;
use self::commands::Command;

/// Asks pinwarden's agents whether pods have the exclusive CPUs that they were promised.
#[derive(Parser)]
#[command(name = "kubectl-pinwarden", bin_name = "kubectl pinwarden", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    #[command(flatten, next_help_heading = "The cluster")]
    cluster: ClusterFlags,
}

/// The entry point of `kubectl pinwarden`.
fn main() -> ExitCode {
    cli_common::exit::run(std::env::args_os(), |cli: Cli| {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let result = runtime.block_on(Box::pin(cli.command.run(&cli.cluster, Cli::command)));
        // A DNS look-up that hangs must not delay the exit.
        runtime.shutdown_background();
        result
    })
}
