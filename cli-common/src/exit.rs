//! How a command ends.

use std::io::{self, Write};
use std::process::ExitCode;

use agent_engine::status::{Severity, Status, Verdict};
use agent_engine::text::{Text, cut};
use clap::Parser;

pub const VIOLATED: u8 = 1;
pub(crate) const BAD_INPUT: u8 = 2;
pub const UNDECIDED: u8 = 3;
const ERROR_CHARS: usize = 1500;

/// Parses the command line, and runs it.
pub fn run<C: Parser>(command: impl FnOnce(C) -> anyhow::Result<ExitCode>) -> ExitCode {
    match C::try_parse() {
        Ok(parsed) => command(parsed).unwrap_or_else(|error| refuse(&format!("pinwarden: {error:#}"))),
        Err(error) if error.use_stderr() && !is_fit_to_show(&error.to_string()) => refuse(&error.to_string()),
        Err(error) => error.exit(),
    }
}

/// The exit status of `check`.
pub fn code_for(status: &Status) -> u8 {
    let is_undecided = status.containers.iter().any(|one| matches!(one.verdict, Verdict::Unknown | Verdict::Settling));
    if status.findings.iter().any(|finding| finding.severity == Severity::Violation) {
        VIOLATED
    } else if is_undecided || !status.blind.is_empty() {
        UNDECIDED
    } else {
        0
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
