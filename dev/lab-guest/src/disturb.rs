//! Injects stalls. Each is printed as a line of JSON, with the wall times between which it was caused.

use std::io::Read;
use std::time::{Duration, Instant, SystemTime};
use std::{fs, hint, thread};

use anyhow::{Result, anyhow};
use rustix::time::{ClockId, clock_gettime};

use crate::spinner::Spinner;
use crate::work::place;

const PAUSE: Duration = Duration::from_millis(400);
const IPIS_IN_A_STORM: u64 = 6;
const SCHEDSTATS: &str = "/proc/sys/kernel/sched_schedstats";

#[derive(clap::Args)]
pub struct Disturb {
    by: Means,
    #[arg(long)]
    cpu: usize,
    /// How long each turn, work item or interrupt takes
    #[arg(long)]
    millis: u64,
    #[arg(long, default_value_t = 1)]
    times: u32,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Means {
    /// A thread of this process, under the real-time FIFO policy
    Task,
    /// The kernel's work of refreshing its memory statistics
    Work,
    /// The interrupt of the random number generator, which must have been sent to that CPU
    Interrupt,
    /// The IPIs with which the kernel patches its code
    Ipis,
}

impl Disturb {
    /// Stalls a CPU by the chosen means, and prints for each stall the wall times between which it was caused.
    pub fn run(self) -> Result<()> {
        let length = Duration::from_millis(self.millis);
        let slow_at = match self.by {
            Means::Task => None,
            Means::Work => Some(("workqueue_execute_start", 1)),
            Means::Interrupt => Some(("irq_handler_entry", 1)),
            Means::Ipis => Some(("csd_function_entry", IPIS_IN_A_STORM)),
        };
        let spinner = slow_at.map(|(tracepoint, _)| Spinner::attach(tracepoint, self.cpu, length)).transpose()?;
        for _ in 0..self.times {
            thread::sleep(PAUSE);
            let from = wall_seconds()?;
            spinner.iter().zip(slow_at).try_for_each(|(spinner, (_, events))| spinner.arm(events))?;
            match self.by {
                Means::Task => take_cpu(self.cpu, length)?,
                Means::Work => fs::write("/proc/sys/vm/stat_refresh", "1")?,
                // The driver asks for more ahead of need, so the last bytes come only after an interrupt.
                Means::Interrupt => fs::File::open("/dev/hwrng")?.read_exact(&mut [0; 512])?,
                Means::Ipis => ["1", "0"].into_iter().try_for_each(|state| fs::write(SCHEDSTATS, state))?,
            }
            let to = wall_seconds()?;
            println!("{}", serde_json::json!({"from": from, "to": to, "booted": booted()?}));
        }
        Ok(())
    }
}

/// Takes `cpu` for `length` with a real-time thread that ends there. One that moved away would give the CPU to the
/// kernel's migration thread too.
fn take_cpu(cpu: usize, length: Duration) -> Result<()> {
    let spin = move || {
        place(None, Some(50)).and_then(|()| place(Some(cpu), None))?;
        let start = Instant::now();
        while start.elapsed() < length {
            hint::spin_loop();
        }
        Ok(())
    };
    thread::spawn(spin).join().map_err(|_| anyhow!("the spinning thread panicked"))?
}

/// The wall time at which `CLOCK_MONOTONIC` read zero. The least of three, since preemption makes a reading too late.
fn booted() -> Result<f64> {
    let once = || {
        let monotonic = Duration::try_from(clock_gettime(ClockId::Monotonic))?;
        anyhow::Ok(wall_seconds()? - monotonic.as_secs_f64())
    };
    Ok(once()?.min(once()?).min(once()?))
}

/// The wall clock, in Unix seconds.
fn wall_seconds() -> Result<f64> {
    Ok(SystemTime::UNIX_EPOCH.elapsed()?.as_secs_f64())
}
