//! The workload: threads that are busy on chosen CPUs, for a chosen share of the time.

use std::path::PathBuf;
use std::time::{Duration, Instant};
use std::{fs, hint, io, process, thread};

use anyhow::Context;
use rustix::mm::{MapFlags, MprotectFlags, ProtFlags, mmap_anonymous, mprotect};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

const DUTY_PERIOD: Duration = Duration::from_millis(100);

#[derive(clap::Args)]
pub struct Work {
    /// How many threads are busy; with none, the process only waits
    #[arg(long, default_value_t = 0)]
    threads: usize,
    /// The percentage of each 100 ms for which a thread is busy
    #[arg(long, default_value_t = 100, value_parser = clap::value_parser!(u32).range(1..=100))]
    duty: u32,
    /// Gives each thread a mask of one of these CPUs, in turn
    #[arg(long, value_delimiter = ',')]
    pin: Vec<usize>,
    /// Like --pin, with the CPUs that the process has when it starts
    #[arg(long, conflicts_with = "pin")]
    spread: bool,
    /// Runs the threads under the real-time FIFO policy with this priority
    #[arg(long)]
    fifo: Option<i32>,
    /// Makes the first thread change the protection of a page over and over, which shoots down the others' TLBs
    #[arg(long)]
    remap: bool,
    /// Fills this many MiB of memory
    #[arg(long, default_value_t = 0)]
    memory: usize,
    /// The command name to take
    #[arg(long)]
    name: Option<String>,
    /// The directory of a cgroup to join first
    #[arg(long)]
    cgroup: Option<PathBuf>,
    /// Exits after this many seconds
    #[arg(long)]
    seconds: Option<f64>,
    /// The status to exit with after --seconds
    #[arg(long, default_value_t = 0)]
    exit: i32,
}

impl Work {
    pub fn run(self) -> anyhow::Result<()> {
        exit_on_sigterm();
        if let Some(name) = &self.name {
            fs::write("/proc/self/comm", name).context("cannot take the name")?;
        }
        if let Some(cgroup) = &self.cgroup {
            fs::write(cgroup.join("cgroup.procs"), "0").context("cannot join the cgroup")?;
        }
        let cpus = if self.spread { own_cpus()? } else { self.pin.clone() };
        let mut cpus = cpus.into_iter().cycle();
        let _memory = hint::black_box(vec![1_u8; self.memory << 20]);
        for nth in 0..self.threads {
            let remaps = self.remap && nth == 0;
            let (cpu, fifo, duty) = (cpus.next(), self.fifo, self.duty);
            thread::spawn(move || {
                if let Err(error) = place(cpu, fifo).and_then(|()| if remaps { keep_remapping() } else { Ok(()) }) {
                    eprintln!("{error:#}");
                    process::exit(1);
                }
                keep_busy(duty);
            });
        }
        thread::sleep(self.seconds.map_or(Duration::MAX, Duration::from_secs_f64));
        process::exit(self.exit)
    }
}

/// The first process of a PID namespace ignores signals for which it has no handler.
fn exit_on_sigterm() {
    extern "C" fn exit(_signal: libc::c_int) {
        // SAFETY: `_exit` is async-signal-safe.
        unsafe { libc::_exit(0) }
    }
    // SAFETY: the handler has the signature that `signal` expects.
    unsafe { libc::signal(libc::SIGTERM, exit as *const () as libc::sighandler_t) };
}

pub(crate) fn own_cpus() -> io::Result<Vec<usize>> {
    let mask = sched_getaffinity(None)?;
    Ok((0..CpuSet::MAX_CPU).filter(|cpu| mask.is_set(*cpu)).collect())
}

pub(crate) fn place(cpu: Option<usize>, fifo: Option<i32>) -> anyhow::Result<()> {
    if let Some(cpu) = cpu {
        let mut mask = CpuSet::new();
        mask.set(cpu);
        sched_setaffinity(None, &mask).with_context(|| format!("cannot move to CPU {cpu}"))?;
    }
    if let Some(sched_priority) = fifo {
        // SAFETY: the parameters outlive the call.
        if unsafe { libc::sched_setscheduler(0, libc::SCHED_FIFO, &libc::sched_param { sched_priority }) } != 0 {
            return Err(io::Error::last_os_error()).context("cannot use SCHED_FIFO");
        }
    }
    Ok(())
}

fn keep_remapping() -> anyhow::Result<()> {
    // SAFETY: the page is this function's own, and is written only while it is writable.
    unsafe {
        let page = mmap_anonymous(std::ptr::null_mut(), 1, ProtFlags::READ, MapFlags::PRIVATE)?;
        loop {
            mprotect(page, 1, MprotectFlags::READ | MprotectFlags::WRITE)?;
            page.cast::<u8>().write_volatile(1);
            mprotect(page, 1, MprotectFlags::READ)?;
        }
    }
}

/// The spin hint matters: on it, QEMU's emulator turns to the next virtual CPU, so a busy thread starves no other.
fn keep_busy(duty: u32) {
    let busy = DUTY_PERIOD * duty / 100;
    let rest = DUTY_PERIOD.saturating_sub(busy);
    loop {
        let start = Instant::now();
        while rest.is_zero() || start.elapsed() < busy {
            hint::spin_loop();
        }
        thread::sleep(rest);
    }
}
