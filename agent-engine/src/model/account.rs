//! Where a promise's CPU time went, and how long its threads waited.

use serde::{Deserialize, Serialize};
use strum::Display;

use super::stall::Culprit;
use crate::cpuset::Cpu;
use crate::ids::Pid;
use crate::text::Text;
use crate::time::{Duration, Timestamp, seconds};

/// `used`, `idle` and `taken` add up to `promised`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Account {
    #[serde(rename = "promised_seconds", with = "seconds")]
    pub promised: Duration,
    #[serde(rename = "used_seconds", with = "seconds")]
    pub used: Duration,
    #[serde(rename = "idle_seconds", with = "seconds")]
    pub idle: Duration,
    /// Time taken by other tasks, interrupts, throttling and the hypervisor.
    #[serde(rename = "taken_seconds", with = "seconds")]
    pub taken: Duration,
    /// How long the threads were runnable and not running, by the kernel's `schedstat`.
    #[serde(rename = "waited_seconds", with = "seconds")]
    pub waited: Duration,
    /// The part of `waited` that no culprit accounts for.
    #[serde(rename = "unexplained_seconds", with = "seconds")]
    pub unexplained: Duration,
}

impl Account {
    /// Splits `promised` CPU time into idle, taken by others and, for the rest, used.
    pub(crate) fn divide(promised: Duration, idle: Duration, taken: Duration) -> Self {
        let taken = taken.min(promised);
        let idle = idle.min(promised.saturating_sub(taken));
        Self { promised, used: promised.saturating_sub(taken).saturating_sub(idle), idle, taken, ..Self::default() }
    }

    /// Adds another interval's account to this one.
    pub(crate) fn add(&mut self, other: &Self) {
        self.promised = self.promised.saturating_add(other.promised);
        self.used = self.used.saturating_add(other.used);
        self.idle = self.idle.saturating_add(other.idle);
        self.taken = self.taken.saturating_add(other.taken);
        self.waited = self.waited.saturating_add(other.waited);
        self.unexplained = self.unexplained.saturating_add(other.unexplained);
    }
}

/// Time or events put down to one culprit.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Charge {
    pub culprit: Culprit,
    /// Zero where the kernel only counts.
    pub time: Duration,
    /// Zero where the kernel only measures time.
    pub count: u64,
    /// Whether it is large enough, against the pod's threshold, to be blamed.
    pub matters: bool,
}

/// One owner's account between two samples.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct AccountSlice {
    pub from: Timestamp,
    pub until: Timestamp,
    pub account: Account,
    /// `account.waited` by culprit, the unexplained part included.
    pub waits: Vec<Charge>,
    /// What slows a thread without making it wait in a run queue, such as steal or reclaim.
    pub slowdowns: Vec<Charge>,
    /// A sample of the migrations, and how many there were.
    pub migrations: Vec<Migration>,
    pub migration_count: u64,
    pub not_seen: std::collections::BTreeSet<super::NotSeen>,
}

/// One move of an owner's thread to another CPU.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Migration {
    pub at: Timestamp,
    pub tid: Pid,
    pub comm: Text,
    pub from: Cpu,
    pub to: Cpu,
    pub reason: MigrationReason,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, Display)]
#[serde(rename_all = "snake_case")]
pub enum MigrationReason {
    #[strum(to_string = "the load balancer")]
    Balancer,
    #[strum(to_string = "a wake-up")]
    WakeUp,
    /// The thread's mask no longer has the CPU that it was on.
    #[strum(to_string = "a changed mask or cpuset")]
    Affinity,
    #[serde(other)]
    #[strum(to_string = "something that only a newer pinwarden knows")]
    Other,
}
