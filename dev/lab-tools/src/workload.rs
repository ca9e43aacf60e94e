//! Processes with a known behaviour, in a chosen cgroup and on a chosen CPU.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command};
use std::time::{Duration, Instant};
use std::{env, hint, thread};

use agent_engine::cpuset::Cpu;
use agent_engine::ids::Pid;
use anyhow::{Context, Result, bail};
use rustix::process::{Signal, set_parent_process_death_signal};
use rustix::thread::{CpuSet, sched_setaffinity};

use crate::cgroup::Cgroup;

/// What a copy of this program can do for ever. Its binary must offer these as `work NAME`.
#[derive(Clone, Copy, Debug, clap::ValueEnum)]
pub enum Work {
    Sleep,
    /// Never gives up its CPU, as a poller under `SCHED_FIFO`.
    Poll,
    /// Runs and sleeps by turns. The bursts are long because the scheduler counts each from the wake-up, which
    /// under emulation is a millisecond before the switch.
    Burst,
    /// Starts and reaps short-lived processes.
    Fork,
    /// Ends its main thread, while another sleeps on.
    Zombie,
}

impl Work {
    /// Runs this workload in the current process, forever.
    pub fn run(self) -> Result<()> {
        if matches!(self, Self::Poll) {
            // SAFETY: it holds only integers, and the call reads nothing else.
            let refused = unsafe {
                let mut priority: libc::sched_param = std::mem::zeroed();
                priority.sched_priority = 1;
                libc::sched_setscheduler(0, libc::SCHED_FIFO, &raw const priority) != 0
            };
            if refused {
                bail!("cannot use SCHED_FIFO: {}", io::Error::last_os_error());
            }
        }
        loop {
            match self {
                Self::Sleep => thread::park(),
                Self::Poll => hint::spin_loop(),
                Self::Burst => {
                    let start = Instant::now();
                    while start.elapsed() < Duration::from_millis(50) {
                        hint::spin_loop();
                    }
                    thread::sleep(Duration::from_millis(5));
                }
                Self::Zombie => {
                    thread::spawn(|| Self::Sleep.run());
                    // SAFETY: the other thread borrows nothing from this one.
                    unsafe { libc::syscall(libc::SYS_exit, 0) };
                }
                // SAFETY: this process has one thread, and the child only exits.
                Self::Fork => unsafe {
                    match libc::fork() {
                        0 => libc::_exit(0),
                        child => _ = libc::waitpid(child, std::ptr::null_mut(), 0),
                    }
                },
            }
        }
    }

    /// Starts a copy of this program that runs this workload in `cgroup`, pinned to `cpu`.
    pub fn start(self, cgroup: &Cgroup, cpu: Cpu) -> Result<Process> {
        let mut command = this_program()?;
        Process::start(placed(command.args(["work", &format!("{self:?}").to_lowercase()]), cgroup, cpu)?)
    }
}

/// A command that runs the current executable.
pub fn this_program() -> Result<Command> {
    Ok(Command::new(env::current_exe()?))
}

/// Makes the command join the cgroup and move to the CPU before its exec.
pub fn placed<'a>(command: &'a mut Command, cgroup: &Cgroup, cpu: Cpu) -> Result<&'a mut Command> {
    let mut members = File::options().write(true).open(cgroup.dir.join("cgroup.procs"))?;
    // SAFETY: the closure makes two system calls and allocates nothing.
    Ok(unsafe { command.pre_exec(move || members.write_all(b"0").and_then(|()| pin(None, cpu))) })
}

/// Sets the affinity of `thread`, or with `None` of the calling thread, to one CPU.
pub fn pin(thread: Option<Pid>, cpu: Cpu) -> io::Result<()> {
    let mut mask = CpuSet::new();
    mask.set(cpu.index());
    Ok(sched_setaffinity(thread.and_then(|pid| rustix::process::Pid::from_raw(pid.0.cast_signed())), &mask)?)
}

/// A child that ends when this is dropped, or when this process dies.
pub struct Process(pub Child);

impl Process {
    /// Starts a process that is killed when this is dropped.
    pub fn start(command: &mut Command) -> Result<Self> {
        // SAFETY: the closure makes one system call.
        unsafe { command.pre_exec(|| Ok(set_parent_process_death_signal(Some(Signal::KILL))?)) };
        command.spawn().map(Self).with_context(|| format!("cannot start {}", command.get_program().display()))
    }

    pub fn pid(&self) -> Pid {
        Pid(self.0.id())
    }

    /// The run time of the process's threads, from the scheduler's `schedstat`.
    pub fn cpu_time(&self) -> Result<Duration> {
        let mut total = Duration::ZERO;
        for thread in fs::read_dir(format!("/proc/{}/task", self.pid()))? {
            let schedstat = fs::read_to_string(thread?.path().join("schedstat"))?;
            total += Duration::from_nanos(schedstat.split(' ').next().unwrap_or_default().parse()?);
        }
        Ok(total)
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        _ = self.0.kill();
        _ = self.0.wait();
    }
}

/// Polls until `ready` gives a value, with a timeout of one minute.
pub fn wait_for<T>(what: &str, mut ready: impl FnMut() -> Result<Option<T>>) -> Result<T> {
    let deadline = Instant::now() + Duration::from_mins(1);
    while Instant::now() < deadline {
        if let Some(value) = ready()? {
            return Ok(value);
        }
        thread::sleep(Duration::from_millis(20));
    }
    bail!("timed out waiting for {what}")
}
