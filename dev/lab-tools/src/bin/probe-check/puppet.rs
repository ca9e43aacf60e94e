//! A process that sleeps until it is told to run, fork or start a thread.

use std::ffi::CString;
use std::io::{self, Read, Write};
use std::process::Stdio;
use std::{fs, thread};

use agent_engine::cpuset::CpuSet;
use agent_engine::ids::Pid;
use anyhow::{Context, Result};
use lab_tools::workload::{Process, this_program, wait_for};

#[derive(Clone, Copy)]
pub enum Order {
    Run,
    Fork,
    StartThread,
}

impl Order {
    pub const ALL: [Self; 3] = [Self::Run, Self::Fork, Self::StartThread];
}

pub struct Puppet {
    pub process: Process,
    /// The thread that obeys.
    pub tid: Pid,
}

impl Puppet {
    /// Starts a child process that sleeps until it is told to run or fork. Its obeying thread has this name, as do the
    /// tasks that it starts. With two threads, that is the second.
    pub fn start(name: &str, threads: u8) -> Result<Self> {
        let mut command = this_program()?;
        command.args(["puppet", name, &threads.to_string()]).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut puppet = Self { process: Process::start(&mut command)?, tid: Pid(0) };
        puppet.tid = puppet.wait()?;
        Ok(puppet)
    }

    /// Tells the child process what to do next.
    pub fn order(&mut self, order: Order) -> Result<()> {
        Ok(self.process.0.stdin.as_mut().context("no input")?.write_all(&[order as u8])?)
    }

    /// Waits until the child process has obeyed and has left its CPU. Returns its thread's ID.
    pub fn wait(&mut self) -> Result<Pid> {
        let mut reply = [0; 4];
        self.process.0.stdout.as_mut().context("no output")?.read_exact(&mut reply)?;
        let tid = Pid(u32::from_ne_bytes(reply));
        let (file, reading) = (format!("/proc/{tid}/syscall"), format!("{} 0x0 ", libc::SYS_read));
        wait_for("the puppet to sleep", || Ok(fs::read_to_string(&file)?.starts_with(&reading).then_some(tid)))
    }

    /// Sets the affinity of the child process's obeying thread.
    pub fn allow(&self, cpus: &CpuSet) -> Result<()> {
        let mut mask = rustix::thread::CpuSet::new();
        cpus.iter().for_each(|cpu| mask.set(cpu.index()));
        Ok(rustix::thread::sched_setaffinity(rustix::process::Pid::from_raw(self.tid.0.cast_signed()), &mask)?)
    }
}

/// The child process's main loop: reports its thread ID, and waits for the next order.
pub fn obey(name: &str, threads: u8) -> Result<()> {
    if threads > 1 {
        return thread::scope(|scope| scope.spawn(|| obey(name, 1)).join()).ok().context("the thread has panicked")?;
    }
    rustix::thread::set_name(&CString::new(name)?)?;
    loop {
        rustix::io::write(io::stdout(), &rustix::thread::gettid().as_raw_nonzero().get().to_ne_bytes())?;
        let mut order = [0];
        io::stdin().read_exact(&mut order)?;
        match Order::ALL[usize::from(order[0])] {
            Order::Run => thread::sleep(std::time::Duration::from_micros(200)),
            Order::StartThread => thread::spawn(|| ()).join().ok().context("the thread has panicked")?,
            // SAFETY: the child only exits.
            Order::Fork => unsafe {
                match libc::fork() {
                    0 => libc::_exit(0),
                    child => _ = libc::waitpid(child, std::ptr::null_mut(), 0),
                }
            },
        }
    }
}
