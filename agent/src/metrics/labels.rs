//! The values of the labels on the agent's own counters. Each is a closed set, which bounds the number of series.

use strum::{EnumIter, EnumString, IntoStaticStr};

/// The cgroup files whose writes are counted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, EnumIter, EnumString, IntoStaticStr)]
pub enum WrittenFile {
    #[strum(serialize = "cpuset.cpus")]
    CpusetCpus,
    #[strum(serialize = "cpuset.mems")]
    CpusetMems,
    #[strum(serialize = "cpuset.cpus.partition")]
    CpusetPartition,
    #[strum(serialize = "cpu.max")]
    CpuMax,
    #[strum(serialize = "cpu.cfs_quota_us")]
    CfsQuota,
    #[strum(serialize = "cgroup.procs")]
    Procs,
    #[strum(serialize = "cgroup.threads")]
    Threads,
    #[strum(serialize = "tasks")]
    Tasks,
    #[strum(serialize = "cgroup.subtree_control")]
    SubtreeControl,
    #[strum(serialize = "other")]
    Other,
}

impl WrittenFile {
    /// The `file` label for a write to this cgroup file.
    pub(crate) fn named(file_name: &str) -> Self {
        file_name.parse().unwrap_or(Self::Other)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, EnumIter, IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum CgroupWriteResult {
    Ok,
    Error,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, EnumIter, IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum RepairResult {
    Applied,
    Failed,
    DryRun,
    /// Repair gave up against another writer.
    Contested,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, EnumIter, IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum PredictionResult {
    Agreed,
    Disagreed,
    /// The engine lacked something that it needs to predict this admission.
    Skipped,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, EnumIter, IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum EventResult {
    Sent,
    /// The API server refused it or could not be reached.
    Failed,
    /// The Event was over the rate limit, or the queue was full.
    Dropped,
}
