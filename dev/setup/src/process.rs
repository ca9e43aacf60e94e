//! Finds programs on the host, and runs them to their end.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result, ensure};

use crate::dirs;

/// Runs a command with its output on the terminal.
pub fn run(command: &mut Command) -> Result<()> {
    let status = command.status().with_context(|| format!("cannot run {}", name(command)))?;
    ensure!(status.success(), "`{}` failed ({status})", line(command));
    Ok(())
}

/// Runs a command and returns its standard output. A failure quotes its standard error.
pub fn output(command: &mut Command) -> Result<String> {
    let output = command.output().with_context(|| format!("cannot run {}", name(command)))?;
    ensure!(output.status.success(), "`{}` failed: {}", line(command), String::from_utf8_lossy(&output.stderr).trim());
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}

/// Finds a program on `PATH`, in the `sbin` directories that Debian leaves off a user's, or among the unpacked tools.
pub fn find(program: &str) -> Option<PathBuf> {
    let path = env::var_os("PATH").unwrap_or_default();
    let dirs = env::split_paths(&path).chain(["/usr/sbin".into(), "/sbin".into()]).chain(dirs::tools());
    dirs.map(|dir| dir.join(program)).find(|file| file.is_file())
}

/// A command for an installed program. If it is missing, the error says to run set-up.
pub fn tool(program: &str) -> Result<Command> {
    find(program).map(Command::new).with_context(|| format!("{program} is not installed; run `cargo xtask setup`"))
}

/// A command that runs `program` as root, through `sudo` unless this process is root.
pub fn as_root(program: &str) -> Result<Command> {
    if is_root() {
        return Ok(Command::new(program));
    }
    let mut sudo = Command::new(find("sudo").context("that needs root, and there is no sudo")?);
    sudo.arg(program);
    Ok(sudo)
}

/// Whether the effective user is root, judged by the owner of `/proc/self`.
pub(crate) fn is_root() -> bool {
    fs::metadata("/proc/self").is_ok_and(|process| process.uid() == 0)
}

/// The file name of a command's program, for messages.
pub fn name(command: &Command) -> String {
    Path::new(command.get_program()).file_name().unwrap_or_default().display().to_string()
}

/// A command with its arguments, for messages.
fn line(command: &Command) -> String {
    command.get_args().fold(name(command), |line, argument| format!("{line} {}", argument.display()))
}
