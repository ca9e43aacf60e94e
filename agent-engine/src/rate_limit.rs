//! A rate limit that allows a burst.

use crate::time::{Duration, Timestamp, after, between};

/// A token bucket, kept as the time at which it will be full again.
#[derive(Clone, Copy, Debug)]
pub struct TokenBucket {
    burst: u32,
    refill: Duration,
    full_at: Timestamp,
}

impl TokenBucket {
    /// Allows `burst` at once, and then one for each `refill`.
    pub const fn new(burst: u32, refill: Duration) -> Self {
        Self { burst, refill, full_at: Timestamp::MIN }
    }

    /// Takes a token, and returns whether one was available.
    pub fn take(&mut self, now: Timestamp) -> bool {
        let full_at = after(self.full_at.max(now), self.refill);
        let allowed = between(now, full_at) <= self.refill * self.burst;
        if allowed {
            self.full_at = full_at;
        }
        allowed
    }

    /// Whether the bucket has refilled completely, so that it can be forgotten.
    pub fn is_full(&self, now: Timestamp) -> bool {
        self.full_at <= now
    }
}

/// Exponential backoff between retries: 1 s, 2 s, 4 s and so on, up to [`Backoff::LONGEST`].
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Backoff {
    wait: Duration,
    until: Timestamp,
}

impl Backoff {
    const FIRST: Duration = Duration::from_secs(1);
    const LONGEST: Duration = Duration::from_secs(16);

    /// Whether the next attempt is allowed.
    pub(crate) fn is_over(&self, now: Timestamp) -> bool {
        self.until <= now
    }

    /// When the next attempt is allowed.
    pub(crate) fn until(&self) -> Timestamp {
        self.until
    }

    /// Records an attempt and doubles the delay. The delay resets after an idle time of more than [`Self::LONGEST`].
    pub(crate) fn attempt(&mut self, now: Timestamp) {
        let was_idle = between(self.until, now) > Self::LONGEST;
        self.wait = if was_idle { Self::FIRST } else { (self.wait * 2).clamp(Self::FIRST, Self::LONGEST) };
        self.until = after(now, self.wait);
    }
}
