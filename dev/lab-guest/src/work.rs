//! The workload: threads that are busy on chosen CPUs, for a chosen share of the time.

use std::path::PathBuf;
use std::time::{Duration, Instant};
use std::{fs, hint, io, process, thread};

use anyhow::Context;
use rustix::mm::{MapFlags, MprotectFlags, ProtFlags, mmap_anonymous, mprotect};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

const DUTY_PERIOD: Duration = Duration::from_millis(100);

#[derive(clap::Args)]
#[expect(clippy::struct_excessive_bools, reason = "each is a flag")]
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
    /// Makes the first thread pin itself to each of its CPUs in turn, a second each
    #[arg(long)]
    repin: bool,
    /// Adds a thread on the first one's CPU, which each SIGUSR1 makes busy for this many seconds
    #[arg(long)]
    helper: Option<u64>,
    /// Makes each thread call `sched_yield` after every millisecond of work, as a periodic deadline task does
    #[arg(long)]
    yields: bool,
    /// Adds a thread that sends packets over the loopback device as fast as it can
    #[arg(long)]
    flood: bool,
    /// Prints its threads' nanoseconds in the run queue after --seconds
    #[arg(long)]
    print_wait: bool,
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
    /// Runs the lab's workload that the flags describe.
    pub fn run(self) -> anyhow::Result<()> {
        exit_on_sigterm();
        if let Some(name) = &self.name {
            fs::write("/proc/self/comm", name).context("cannot take the name")?;
        }
        let waited_outside = run_delay()?;
        if let Some(cgroup) = &self.cgroup {
            fs::write(cgroup.join("cgroup.procs"), "0").context("cannot join the cgroup")?;
        }
        let cpus = if self.spread { own_cpus()? } else { self.pin.clone() };
        if let Some(seconds) = self.helper {
            start_helper(cpus.first().copied(), Duration::from_secs(seconds));
        }
        if self.flood {
            spawn(flood);
        }
        let mut cpus = cpus.into_iter().cycle();
        let _memory = hint::black_box(vec![1_u8; self.memory << 20]);
        for nth in 0..self.threads {
            let remaps = self.remap && nth == 0;
            let (cpu, fifo, duty) = (cpus.next(), self.fifo, self.duty);
            let yields = self.yields;
            let turns = (self.repin && nth == 0).then(|| cpus.clone());
            spawn(move || {
                place(cpu, fifo)?;
                for cpu in turns.into_iter().flatten() {
                    spin(Duration::from_secs(1));
                    place(Some(cpu), None)?;
                }
                if remaps {
                    keep_remapping()
                } else if yields {
                    keep_yielding()
                } else {
                    keep_busy(duty)
                }
            });
        }
        thread::sleep(self.seconds.map_or(Duration::MAX, Duration::from_secs_f64));
        if self.print_wait {
            println!("{}", run_delay()? - waited_outside);
        }
        process::exit(self.exit)
    }
}

/// Runs `job` in a thread, whose failure ends the process.
fn spawn(job: impl FnOnce() -> anyhow::Result<()> + Send + 'static) {
    thread::spawn(move || {
        if let Err(error) = job() {
            eprintln!("{error:#}");
            process::exit(1);
        }
    });
}

/// The nanoseconds that this process's threads have waited for a CPU.
fn run_delay() -> anyhow::Result<u64> {
    let mut total = 0;
    // A sandbox's kernel may have no `schedstat`.
    for counters in fs::read_dir("/proc/self/task")?
        .flatten()
        .filter_map(|task| fs::read_to_string(task.path().join("schedstat")).ok())
    {
        total += counters.split(' ').nth(1).context("no run delay")?.parse::<u64>()?;
    }
    Ok(total)
}

/// Starts a thread that is busy for a while at each `SIGUSR1`. Call it before any other thread starts, so that all of
/// them block the signal.
fn start_helper(cpu: Option<usize>, busy: Duration) {
    // SAFETY: a set of signals holds only integers, and outlives both calls.
    let wake = unsafe {
        let mut wake = std::mem::zeroed();
        libc::sigaddset(&raw mut wake, libc::SIGUSR1);
        libc::pthread_sigmask(libc::SIG_BLOCK, &raw const wake, std::ptr::null_mut());
        wake
    };
    spawn(move || {
        rustix::thread::set_name(c"helper")?;
        place(cpu, None)?;
        loop {
            // SAFETY: both pointers are to values on this stack.
            unsafe { libc::sigwait(&raw const wake, &mut 0) };
            spin(busy);
        }
    });
}

/// Sends UDP packets to itself on loopback, forever.
fn flood() -> anyhow::Result<()> {
    let socket = std::net::UdpSocket::bind("127.0.0.1:0")?;
    loop {
        socket.send_to(b"x", socket.local_addr()?)?;
    }
}

/// Spins for a millisecond and yields, forever.
fn keep_yielding() -> ! {
    loop {
        spin(Duration::from_millis(1));
        thread::yield_now();
    }
}

/// Keeps the CPU busy for `length`.
fn spin(length: Duration) {
    let start = Instant::now();
    while start.elapsed() < length {
        hint::spin_loop();
    }
}

/// Installs a handler that exits on SIGTERM, since the first process of a PID namespace ignores signals for which it
/// has none.
fn exit_on_sigterm() {
    /// The signal handler that ends the process.
    extern "C" fn exit(_signal: libc::c_int) {
        // SAFETY: `_exit` is async-signal-safe.
        unsafe { libc::_exit(0) }
    }
    // SAFETY: the handler has the signature that `signal` expects.
    unsafe { libc::signal(libc::SIGTERM, exit as *const () as libc::sighandler_t) };
}

/// The CPUs in the calling thread's affinity mask.
pub(crate) fn own_cpus() -> io::Result<Vec<usize>> {
    let mask = sched_getaffinity(None)?;
    Ok((0..CpuSet::MAX_CPU).filter(|cpu| mask.is_set(*cpu)).collect())
}

/// Pins the calling thread to `cpu`, and puts it under `SCHED_FIFO` at priority `fifo`, as far as those are given.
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

/// Changes a page's protection forever, which causes TLB shootdowns.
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

/// Keeps the thread's CPU busy for `duty` per cent of each 100 ms, forever. The spin hint matters: on it, QEMU's
/// emulator turns to the next virtual CPU, so a busy thread starves no other.
fn keep_busy(duty: u32) -> ! {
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
