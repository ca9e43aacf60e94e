//! Runs Cargo.

use std::env;
use std::ffi::OsStr;
use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

use crate::dirs::workspace;
use crate::process;
use crate::progress::{Job, Progress};

/// Makes Cargo draw its progress bar even into a pipe.
const WITH_BAR: [&str; 3] =
    ["--color=never", "--config=term.progress.when='always'", "--config=term.progress.width=100"];

/// A command without the package variables that `cargo run` sets, which would rerun build scripts that watch them.
pub fn command_outside_run(program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new(program);
    let about_package = |name: &str| ["CARGO_PKG_", "CARGO_MANIFEST_"].iter().any(|start| name.starts_with(start));
    for (name, _) in env::vars_os().filter(|(name, _)| name.to_str().is_some_and(about_package)) {
        command.env_remove(name);
    }
    command
}

/// Runs Cargo in the workspace, with its output on the terminal.
pub fn run(arguments: &[&str]) -> Result<()> {
    process::run(command_outside_run("cargo").args(arguments).current_dir(workspace()))
}

/// Builds these programs, or with none the whole workspace. They are chosen by `--bin`, because `--package` would
/// give their dependencies other features than a plain `cargo build` does, and so compile those twice.
pub fn build(name: &'static str, programs: &[&str], progress: &Progress) -> Result<()> {
    let mut cargo = command_outside_run("cargo");
    cargo.arg("build").args(programs.iter().flat_map(|program| ["--bin", program])).current_dir(workspace());
    follow(&mut cargo, &progress.start(name, "starting")).with_context(|| format!("cannot build {name}"))
}

/// Runs a Cargo build. Its progress bar becomes the job's state, and its warnings and errors are printed.
pub(crate) fn follow(cargo: &mut Command, job: &Job) -> Result<()> {
    let mut child = cargo.args(WITH_BAR).stderr(Stdio::piped()).spawn().context("cannot run cargo")?;
    // Each drawing of the bar ends with a carriage return.
    for piece in BufReader::new(child.stderr.take().context("cargo has no output")?).split(b'\r') {
        for line in String::from_utf8_lossy(&piece?).replace("\x1b[K", "").lines() {
            match Line::parse(line) {
                Line::State(state) => job.set(&state),
                Line::Routine => {}
                Line::Message => eprintln!("{line}"),
            }
        }
    }
    let status = child.wait()?;
    ensure!(status.success(), "cargo failed ({status})");
    Ok(())
}

#[derive(Debug, PartialEq)]
enum Line {
    State(String),
    Routine,
    Message,
}

impl Line {
    /// Classifies a line of Cargo's standard error as progress, routine output or a message to print.
    fn parse(line: &str) -> Self {
        // Cargo's own lines have a verb that ends in column 12.
        let Some((verb, rest)) = line.split_at_checked(12) else { return Self::Message };
        let count = || rest.split_once("] ")?.1.split([':', ' ']).next()?.split_once('/');
        match verb.trim_start() {
            "Building" => count().map_or(Self::Routine, |(done, all)| Self::State(format!("{done} of {all} built"))),
            "Updating" | "Fetch" | "Downloading" | "Downloaded" => Self::State("downloading crates".into()),
            "Blocking" => Self::State("waiting for another cargo".into()),
            "Compiling" | "Finished" | "Installing" | "Installed" => Self::Routine,
            "" if rest.trim().is_empty() => Self::Routine,
            _ => Self::Message,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_bar_gives_the_count() {
        for line in ["    Building [=====>       ] 41/187: syn, libc(build.rs)   ", "    Building [   ] 41/187   "] {
            assert_eq!(Line::parse(line), Line::State("41 of 187 built".into()));
        }
        assert_eq!(Line::parse("   Compiling syn v2.0.117"), Line::Routine);
    }

    #[test]
    fn what_the_compiler_says_is_never_hidden() {
        for line in
            ["error: no", "", "warning: unused import", " --> src/a.rs:1:5", "12 |     Building [] 1/2", "éééééaéé"]
        {
            assert_eq!(Line::parse(line), Line::Message, "{line}");
        }
    }
}
