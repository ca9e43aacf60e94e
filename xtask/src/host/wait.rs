//! Waiting on conditions. Times in an emulated guest mean little, so nothing waits for a fixed time to let something
//! happen. An error from a condition ends the wait at once.

use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

const DEFAULT_TIMEOUT: Duration = Duration::from_mins(1);
const POLL_PERIOD: Duration = Duration::from_millis(250);

/// Waits for `probe` to give a value. `what` completes "waited until …".
pub fn wait_for<T>(what: &str, probe: impl FnMut() -> Result<Option<T>>) -> Result<T> {
    wait_within(DEFAULT_TIMEOUT, what, probe)
}

/// Polls `probe` until it gives a value, with `limit` as the timeout.
pub fn wait_within<T>(limit: Duration, what: &str, mut probe: impl FnMut() -> Result<Option<T>>) -> Result<T> {
    let start = Instant::now();
    loop {
        if let Some(value) = probe()? {
            return Ok(value);
        }
        ensure!(start.elapsed() < limit, "waited {} s in vain until {what}", limit.as_secs());
        sleep(POLL_PERIOD);
    }
}

/// Polls until `condition` is true, with the default timeout.
pub fn wait_until(what: &str, condition: impl FnMut() -> Result<bool>) -> Result<()> {
    wait_until_within(DEFAULT_TIMEOUT, what, condition)
}

/// Polls until `condition` is true, with `limit` as the timeout.
pub fn wait_until_within(limit: Duration, what: &str, mut condition: impl FnMut() -> Result<bool>) -> Result<()> {
    wait_within(limit, what, || Ok(condition()?.then_some(())))
}

/// Fails unless `condition` holds each time that it is tried during `span`.
pub fn stays_true(span: Duration, what: &str, mut condition: impl FnMut() -> Result<bool>) -> Result<()> {
    let start = Instant::now();
    loop {
        ensure!(condition()?, "after {:.1} s it was no longer true that {what}", start.elapsed().as_secs_f64());
        if start.elapsed() >= span {
            return Ok(());
        }
        sleep(POLL_PERIOD * 2);
    }
}
