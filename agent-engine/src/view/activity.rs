//! What the probes and the kernel's counters saw between two views.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::sample::OwnerSample;
use crate::cpuset::{Cpu, CpuSet};
use crate::ids::{CgroupPath, ContainerId, Pid};
use crate::model::{Cause, Culprit, MigrationScope, Tally, Watch};
use crate::text::Text;
use crate::time::{Duration, Timestamp, seconds};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Activity {
    /// Everything here happened after this.
    pub from: Timestamp,
    pub runs: Vec<Run>,
    pub migrations: Vec<Migrations>,
    /// Successful writes, oldest first.
    pub writes: Vec<CpusetWrite>,
    pub joins: Vec<Join>,
    pub interrupts: Vec<Interrupts>,
    pub load: BTreeMap<Cpu, CpuLoad>,
    /// The owners whose CPUs were watched for stalls.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub watches: BTreeMap<ContainerId, Watch>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub throttling: Vec<UnlistedThrottling>,
    /// The owners' counters. They come about every two seconds, in the same view as `load` and `interrupts`.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub samples: BTreeMap<ContainerId, OwnerSample>,
    /// Why some of what happened was not seen, such as a full map.
    pub gap: Option<Text>,
}

/// Time that tasks spent on a promised CPU that is not theirs, or that an owner spent outside its promise.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Run {
    pub cpu: Cpu,
    pub occupant: Occupant,
    /// The task that did so for longest at a stretch.
    pub pid: Pid,
    pub comm: Text,
    pub tally: Tally,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Occupant {
    /// A task in that container's cgroup, or in one below it.
    Container(ContainerId),
    /// A container's task that someone moved to another cgroup.
    Stray {
        home: ContainerId,
        now_in: CgroupPath,
        mover: Option<Cause>,
    },
    /// A runtime's helper in a pod's cgroup, such as conmon.
    Helper(CgroupPath),
    Host(CgroupPath),
    KernelThread,
}

/// Throttling on a promised CPU that is in no listed stall, being too short or one of too many.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct UnlistedThrottling {
    pub cpu: Cpu,
    pub culprit: Culprit,
    pub tally: Tally,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Migrations {
    pub container: ContainerId,
    pub scope: MigrationScope,
    pub count: u64,
}

/// A write that can change a container's effective cpuset: to its own cgroup or to one above it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct CpusetWrite {
    pub at: Timestamp,
    pub cgroup: CgroupPath,
    /// What a write to `cpuset.cpus` made effective there, though a later write may have undone it already.
    pub applied: Option<CpuSet>,
    pub writer: Cause,
}

/// A process entered a running container, as `exec` and exec probes do.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Join {
    pub container: ContainerId,
    pub pid: Pid,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Interrupts {
    pub cpu: Cpu,
    /// Such as `24 nvme0q1` or `LOC`.
    pub name: Text,
    pub count: u64,
}

impl Interrupts {
    /// Whether these are the timer's interrupts. On arm64 the timer is a numbered line, like a device's.
    pub(crate) fn is_timer(&self) -> bool {
        self.name.raw() == "LOC" || self.name.raw().ends_with(" arch_timer")
    }

    /// Whether these are a device's interrupts, and not the timer's or IPIs.
    pub(crate) fn is_device(&self) -> bool {
        self.name.raw().starts_with(|first: char| first.is_ascii_digit()) && !self.name.raw().ends_with("timer")
    }
}

/// One CPU's time, from `/proc/stat`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct CpuLoad {
    #[serde(with = "seconds")]
    pub busy: Duration,
    #[serde(with = "seconds")]
    pub idle: Duration,
    /// In hard and soft interrupts; part of `busy`.
    #[serde(with = "seconds")]
    pub interrupted: Duration,
    /// Taken by the hypervisor.
    #[serde(default, with = "seconds")]
    pub stolen: Duration,
}
