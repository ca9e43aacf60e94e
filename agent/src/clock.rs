//! The agent's steady (monotonic) clock, and its offset from the wall clock.
//!
//! Everything is judged on the steady clock, so a step of the wall clock neither ends a settle window nor holds one
//! open. Times are put on the wall clock only as they leave the agent.

use std::path::Path;
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};

use agent_engine::journal::{ClockReading, ClockStep};
use agent_engine::text::Text;
use agent_engine::time::{Duration, Shift, Timestamp, after};
use rustix::time::{ClockId, clock_gettime};

use cli_common::input::{self, SizeLimit};

/// The clock origins at first use. The steady clock is `CLOCK_MONOTONIC` counted from this origin.
static FIRST: LazyLock<Origins> = LazyLock::new(Origins::measure);
static WALL: LazyLock<Mutex<WallClock>> = LazyLock::new(|| Mutex::new(WallClock { origins: *FIRST, step: None }));

static BOOT: LazyLock<Text> =
    LazyLock::new(|| match input::read_text(Path::new("/proc/sys/kernel/random/boot_id"), SizeLimit::kib(1)) {
        Ok(id) => id.trim().into(),
        Err(error) => {
            tracing::warn!("a step of the clock between two runs cannot be measured: {error}");
            format!("unknown at {}", now()).into()
        }
    });

/// The current time on the steady clock.
pub fn now() -> Timestamp {
    from_monotonic(monotonic())
}

/// Reads `CLOCK_MONOTONIC`, the clock that the probes use.
pub fn monotonic() -> Duration {
    read(ClockId::Monotonic)
}

/// Converts a `CLOCK_MONOTONIC` reading to the steady clock.
pub(crate) fn from_monotonic(reading: Duration) -> Timestamp {
    after(FIRST.monotonic, reading)
}

/// Converts a probe's `CLOCK_MONOTONIC` time, in nanoseconds, to the steady clock.
pub(crate) fn from_nanos(reading: u64) -> Timestamp {
    from_monotonic(Duration::from_nanos(reading))
}

/// The offset from the steady clock to the wall clock: zero until the wall clock is stepped.
pub(crate) fn to_wall() -> Shift {
    wall_clock().to_wall()
}

/// The boot ID, boot time, wall time and offset, which the journal uses to detect clock steps.
pub fn reading() -> ClockReading {
    let boot = BOOT.clone();
    let wall = wall_clock();
    let to_wall = wall.to_wall();
    ClockReading { boot, booted: wall.origins.boot, now: to_wall.apply(now()), to_wall }
}

/// Records a clock step that happened between the previous run's `last_record` and this run.
pub(crate) fn remember(step: ClockStep, last_record: Timestamp) {
    wall_clock().step.get_or_insert(LatestStep { by: step.by, earliest: last_record, latest: step.at });
}

/// Converts a file's mtime to the steady clock, allowing for the latest clock step.
pub(crate) fn from_file_time(stamp: Timestamp) -> Timestamp {
    let wall = wall_clock();
    let written = wall.step.map_or(stamp, |step| step.correct(stamp, wall.to_wall().apply(now())));
    wall.to_wall().reversed().apply(written).min(now())
}

/// Reads one of the kernel's clocks.
fn read(clock: ClockId) -> Duration {
    clock_gettime(clock).try_into().unwrap_or_default()
}

/// Locks the wall clock's state, after checking for a new step.
fn wall_clock() -> MutexGuard<'static, WallClock> {
    let mut wall = WALL.lock().unwrap_or_else(PoisonError::into_inner);
    wall.follow(Origins::measure(), monotonic());
    wall
}

/// The wall times at which `CLOCK_MONOTONIC` and `CLOCK_BOOTTIME` read zero. NTP and PTP slew all three clocks alike,
/// so the origins move only on a step. The monotonic origin also moves by the time spent suspended.
#[derive(Clone, Copy)]
struct Origins {
    monotonic: Timestamp,
    boot: Timestamp,
}

impl Origins {
    /// Measures the offsets between the kernel's clocks three times and keeps the quickest, since preemption
    /// mid-reading would look like a step.
    fn measure() -> Self {
        let once = || {
            let (start, boot, wall) = (monotonic(), read(ClockId::Boottime), Timestamp::now());
            let origin = |reading: Duration| wall.checked_sub(reading).unwrap_or_default();
            (monotonic().saturating_sub(start), Self { monotonic: origin(start), boot: origin(boot) })
        };
        let quicker = |left, right| std::cmp::min_by_key(left, right, |(took, _): &(Duration, Self)| *took);
        quicker(quicker(once(), once()), once()).1
    }
}

struct WallClock {
    /// As of the latest step, so that times do not jitter with each reading.
    origins: Origins,
    step: Option<LatestStep>,
}

impl WallClock {
    /// The offset from the steady clock to the wall clock.
    fn to_wall(&self) -> Shift {
        Shift::between(FIRST.monotonic, self.origins.monotonic)
    }

    /// Adopts the `measured` origins after a clock step or a suspend, and ignores jitter.
    fn follow(&mut self, measured: Origins, monotonic: Duration) {
        let by = Shift::between(self.origins.boot, measured.boot);
        if by.is_step() {
            let latest = after(measured.monotonic, monotonic);
            let earliest = latest.checked_sub(MAX_STEP_DETECTION_DELAY).unwrap_or(latest);
            (self.origins, self.step) = (measured, Some(LatestStep { by, earliest, latest }));
        } else if Shift::between(self.origins.monotonic, measured.monotonic).is_step() {
            self.origins.monotonic = measured.monotonic;
        }
    }
}

/// The longest a step can go unnoticed: each judgement reads the clock, and the first can wait 10 s for the API server.
const MAX_STEP_DETECTION_DELAY: Duration = Duration::from_secs(15);

/// The latest wall-clock step, and the interval in which it happened, on the corrected clock.
#[derive(Clone, Copy)]
struct LatestStep {
    by: Shift,
    earliest: Timestamp,
    latest: Timestamp,
}

impl LatestStep {
    /// Converts an mtime to the corrected clock. If it could date from before or after the step, takes the later time:
    /// a settle window may then last longer, but never ends early.
    fn correct(self, stamp: Timestamp, now: Timestamp) -> Timestamp {
        let before = Some(self.by.apply(stamp)).filter(|&time| time <= self.latest);
        let since = Some(stamp).filter(|time| (self.earliest..=now).contains(time));
        before.max(since).unwrap_or(now)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A fixed test time plus `second` seconds.
    fn at(second: i64) -> Timestamp {
        Timestamp::from_second(1_800_000_000 + second).unwrap()
    }

    #[test]
    fn a_file_is_dated_by_the_clock_that_can_have_stamped_it() {
        for (by, stamp, written) in
            [(-3600, 3500, -100), (3600, -3605, -5), (3600, 15, 15), (-3600, 15, 15), (-3600, 9000, 20), (2, 5, 7)]
        {
            let step = LatestStep { by: Shift::between(at(0), at(by)), earliest: at(0), latest: at(10) };
            assert_eq!(step.correct(at(stamp), at(20)), at(written), "{stamp} after a step of {by}");
        }
    }

    #[test]
    fn jitter_and_a_suspension_are_no_steps() {
        let origins = |monotonic, boot| Origins { monotonic, boot };
        let jittered = at(0) + Duration::from_millis(3);
        for (measured, followed, is_step) in [
            (origins(jittered, jittered), at(0), false),
            (origins(at(60), jittered), at(60), false),
            (origins(at(60), at(60)), at(60), true),
        ] {
            let mut wall = WallClock { origins: origins(at(0), at(0)), step: None };
            wall.follow(measured, Duration::ZERO);
            assert_eq!((wall.origins.monotonic, wall.step.is_some()), (followed, is_step));
        }
    }
}
