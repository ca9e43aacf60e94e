//! Programs on the host: ones that are run to their end, and servers that must not outlive the lab.

use std::fs::File;
use std::net::{Ipv4Addr, TcpListener};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::{env, fs, io};

use anyhow::{Context, Result, bail, ensure};
use rustix::process::{Signal, set_parent_process_death_signal};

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

/// Runs Cargo in the workspace.
pub fn cargo(arguments: &[&str]) -> Result<()> {
    let mut cargo = Command::new("cargo");
    // What `cargo run` says about xtask would make build scripts that watch these variables run again.
    let about_xtask = |name: &str| ["CARGO_PKG_", "CARGO_MANIFEST_"].iter().any(|start| name.starts_with(start));
    for (name, _) in env::vars_os().filter(|(name, _)| name.to_str().is_some_and(about_xtask)) {
        cargo.env_remove(name);
    }
    run(cargo.args(arguments).current_dir(super::workspace()))
}

/// Looks on `PATH`, in the `sbin` directories that Debian leaves off a user's, and among what set-up has unpacked.
pub fn find(program: &str) -> Option<PathBuf> {
    let path = env::var_os("PATH").unwrap_or_default();
    let dirs = env::split_paths(&path).chain(["/usr/sbin".into(), "/sbin".into()]).chain(super::cache::tools());
    dirs.map(|dir| dir.join(program)).find(|file| file.is_file())
}

pub fn tool(program: &str) -> Result<Command> {
    find(program).map(Command::new).with_context(|| format!("{program} is not installed; run `cargo xtask setup`"))
}

/// Through `sudo`, unless this is root.
pub fn as_root(program: &str) -> Result<Command> {
    if rustix::process::geteuid().is_root() {
        return Ok(Command::new(program));
    }
    let mut sudo = Command::new(find("sudo").context("that needs root, and there is no sudo")?);
    sudo.arg(program);
    Ok(sudo)
}

/// A port on the loopback address that is free now.
pub fn free_port() -> io::Result<u16> {
    Ok(TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?.local_addr()?.port())
}

pub fn last_lines(text: &str, count: usize) -> String {
    let lines: Vec<_> = text.lines().collect();
    lines[lines.len().saturating_sub(count)..].join("\n")
}

fn name(command: &Command) -> String {
    Path::new(command.get_program()).file_name().unwrap_or_default().display().to_string()
}

fn line(command: &Command) -> String {
    command.get_args().fold(name(command), |line, argument| format!("{line} {}", argument.display()))
}

/// A server that is killed when this is dropped, or when the thread that started it dies in any way.
pub struct Daemon {
    child: Child,
    log: PathBuf,
}

impl Daemon {
    pub fn start(command: &mut Command, log: &Path) -> Result<Self> {
        let file = File::options().create(true).append(true).open(log)?;
        command.stdin(Stdio::null()).stdout(file.try_clone()?).stderr(file);
        // SAFETY: the closure makes one system call and allocates nothing.
        unsafe { command.pre_exec(|| Ok(set_parent_process_death_signal(Some(Signal::KILL))?)) };
        let child = command.spawn().with_context(|| format!("cannot start {}", name(command)))?;
        Ok(Self { child, log: log.to_owned() })
    }

    pub fn ensure_running(&mut self) -> Result<()> {
        let Some(status) = self.child.try_wait()? else { return Ok(()) };
        let log = fs::read_to_string(&self.log).unwrap_or_default();
        bail!("a server ended ({status}); {} ends with:\n{}", self.log.display(), last_lines(&log, 10))
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        // These fail only if it has ended already.
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
