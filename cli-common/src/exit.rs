//! Exit statuses, and the printing of errors.

use std::ffi::OsString;
use std::io::{self, Write};
use std::process::ExitCode;

use agent_engine::status::{Severity, Status, Verdict};
use agent_engine::text::{Text, cut};
use clap::Parser;

pub const VIOLATED: u8 = 1;
pub(crate) const BAD_INPUT: u8 = 2;
pub const UNDECIDED: u8 = 3;
const ERROR_CHARS: usize = 1500;

/// Parses the command line and runs `command`. On an error, prints it and returns `BAD_INPUT`.
pub fn run<C: Parser>(
    arguments: impl IntoIterator<Item = OsString>,
    command: impl FnOnce(C) -> anyhow::Result<ExitCode>,
) -> ExitCode {
    match C::try_parse_from(arguments) {
        Ok(parsed) => command(parsed).unwrap_or_else(|error| report_error(&format!("pinwarden: {error:#}"))),
        Err(error) if error.use_stderr() && !is_safe_to_print(&error.to_string()) => report_error(&error.to_string()),
        Err(error) => error.exit(),
    }
}

/// The exit status of `check` for `status`: `VIOLATED`, else `UNDECIDED`, else 0.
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

/// Whether `message` can be printed as it is, with no escaping or truncation.
fn is_safe_to_print(message: &str) -> bool {
    message.lines().all(|line| Text::from(line).to_string() == line)
}

/// Prints an error and returns `BAD_INPUT`. The error can quote untrusted text, so it is escaped and truncated.
fn report_error(message: &str) -> ExitCode {
    let lines: Vec<_> = cut(message, ERROR_CHARS).lines().map(|line| Text::from(line).to_string()).collect();
    // A failure to write to standard error cannot be reported anywhere.
    let _ = writeln!(io::stderr(), "{}", lines.join("\n"));
    ExitCode::from(BAD_INPUT)
}
