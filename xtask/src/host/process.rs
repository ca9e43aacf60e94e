//! Programs on the host: ones that are run to their end, and servers that must not outlive the lab.

use std::fs::{self, File};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use anyhow::{Context, Result, bail};
use rustix::process::{Signal, set_parent_process_death_signal};
pub use setup::cargo::run as cargo;
use setup::process::name;
pub use setup::process::{find, output, run, tool};

/// The last `count` lines of `text`.
pub fn last_lines(text: &str, count: usize) -> String {
    let lines: Vec<_> = text.lines().collect();
    lines[lines.len().saturating_sub(count)..].join("\n")
}

/// A server that is killed when this is dropped, or when the thread that started it dies in any way.
pub struct Daemon {
    child: Child,
    log: PathBuf,
}

impl Daemon {
    /// Starts a server, with its output appended to `log`.
    pub fn start(command: &mut Command, log: &Path) -> Result<Self> {
        let file = File::options().create(true).append(true).open(log)?;
        command.stdin(Stdio::null()).stdout(file.try_clone()?).stderr(file);
        // SAFETY: the closure makes one system call and allocates nothing.
        unsafe { command.pre_exec(|| Ok(set_parent_process_death_signal(Some(Signal::KILL))?)) };
        let child = command.spawn().with_context(|| format!("cannot start {}", name(command)))?;
        Ok(Self { child, log: log.to_owned() })
    }

    /// Sends the server a signal.
    pub fn signal(&self, signal: Signal) -> Result<()> {
        Ok(rustix::process::kill_process(rustix::process::Pid::from_child(&self.child), signal)?)
    }

    /// Fails, quoting the end of the log, if the server has exited.
    pub fn ensure_running(&mut self) -> Result<()> {
        let Some(status) = self.child.try_wait()? else { return Ok(()) };
        let log = fs::read_to_string(&self.log).unwrap_or_default();
        bail!("a server ended ({status}); {} ends with:\n{}", self.log.display(), last_lines(&log, 10))
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        // Both calls fail only if the server has exited already.
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
