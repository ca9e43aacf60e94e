//! Times one of the agent's commands.

use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Instant;

use anyhow::{Result, ensure};

/// Runs `binary` and returns the elapsed milliseconds. Fails unless it exits with `status`.
pub fn millis(binary: &Path, arguments: &[&str], status: i32) -> Result<f64> {
    let start = Instant::now();
    let output = Command::new(binary).args(arguments).stdout(Stdio::null()).output()?;
    let millis = 1e3 * start.elapsed().as_secs_f64();
    ensure!(output.status.code() == Some(status), "{arguments:?}: {output:?}");
    Ok(millis)
}
