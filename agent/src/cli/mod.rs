//! The command line. Nothing else in this crate imports it.

mod commands;
mod moment;
pub mod output;
mod process;
mod records;

use std::io::{self, Write};
use std::process::ExitCode;

use agent_engine::text::{Text, cut};
use clap::{CommandFactory, Parser};

use self::commands::Command;
// Its path in 0.1.0.
#[doc(hidden)]
pub use crate::config as flags;

const BAD_INPUT: u8 = 2;
const ERROR_CHARS: usize = 1500;

/// Proves that Kubernetes containers run on the exclusive CPUs they were promised.
#[derive(Parser)]
#[command(name = "pinwarden", version)]
pub struct Cli {
    #[command(subcommand)]
    command: Command,
}

pub fn main() -> ExitCode {
    match Cli::try_parse() {
        Ok(cli) => cli.command.run(Cli::command).unwrap_or_else(|error| refuse(&format!("pinwarden: {error:#}"))),
        Err(error) if error.use_stderr() && !is_fit_to_show(&error.to_string()) => refuse(&error.to_string()),
        Err(error) => error.exit(),
    }
}

fn is_fit_to_show(message: &str) -> bool {
    message.lines().all(|line| Text::from(line).to_string() == line)
}

/// An error can quote an argument or a path, so it is escaped and cut as any other outside text is.
fn refuse(message: &str) -> ExitCode {
    let lines: Vec<_> = cut(message, ERROR_CHARS).lines().map(|line| Text::from(line).to_string()).collect();
    // Nowhere is left to report a failure to write this.
    let _ = writeln!(io::stderr(), "{}", lines.join("\n"));
    ExitCode::from(BAD_INPUT)
}
