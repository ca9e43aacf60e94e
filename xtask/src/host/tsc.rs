//! The rate of the host's time-stamp counter, which is an x86 guest's too.
//!
//! Left to measure it against an emulated timer on a busy host, Linux can be out by a factor of five. The guest's clock
//! then races, and every timeout in it fires.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};

const MEASURED_OVER: Duration = Duration::from_millis(50);

/// Measures the frequency of the host's TSC, in kHz.
pub fn khz() -> Result<u128> {
    let first = Reading::take()?;
    std::thread::sleep(MEASURED_OVER);
    let last = Reading::take()?;
    let ticks = last.ticks.checked_sub(first.ticks).context("this machine's time-stamp counter ran backwards")?;
    Ok(u128::from(ticks) * 1_000_000 / (last.at - first.at).as_nanos())
}

struct Reading {
    at: Instant,
    ticks: u64,
}

impl Reading {
    /// Reads the clock and the TSC together, retrying if the thread was delayed between the two.
    fn take() -> Result<Self> {
        loop {
            let reading = Self { at: Instant::now(), ticks: ticks().context("the lab needs an x86-64 machine")? };
            if reading.at.elapsed() < MEASURED_OVER / 1000 {
                return Ok(reading);
            }
        }
    }
}

/// Reads the TSC; `None` on other architectures than x86-64.
#[allow(clippy::unnecessary_wraps, reason = "other architectures have no such counter")]
fn ticks() -> Option<u64> {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 CPU has the instruction, and it touches no memory.
    return Some(unsafe { std::arch::x86_64::_rdtsc() });
    #[cfg(not(target_arch = "x86_64"))]
    None
}
