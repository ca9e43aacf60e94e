//! Acts in kubelet's place, for faults that are fixed in this kubelet and resizes that no released one makes.
//! The cgroups are real, and the checkpoint has a valid checksum.

use agent_engine::cpuset::CpuSet;
use agent_engine::ids::PodUid;
use agent_engine::kubelet::checkpoint;
use agent_engine::kubelet::config::CpuPolicy;
use agent_engine::view::{Assignment, Assignments};
use anyhow::Result;

use super::ALL_CPUS;
use crate::lab::{APP, CHECKPOINT, Lab, Running};

pub struct StandIn<'a> {
    lab: &'a Lab,
    pub assignments: Assignments,
}

impl<'a> StandIn<'a> {
    /// Freezes kubelet and starts from its checkpoint.
    pub fn take_over(lab: &'a Lab) -> Result<Self> {
        lab.freeze_kubelet()?;
        Ok(Self { lab, assignments: checkpoint::decode(&lab.read(CHECKPOINT)?)?.assignments })
    }

    /// Assigns `cpus` to the container. With a baseline, `save` writes format v4, which stores it.
    pub fn promise(&mut self, container: &Running, cpus: &CpuSet, baseline: Option<&CpuSet>) -> Result<()> {
        let entry = Assignment { cpus: cpus.clone(), baseline: baseline.cloned() };
        self.assignments.containers.insert(container.pod_uid.as_str().into(), [(APP.into(), entry)].into());
        self.share_the_rest()
    }

    /// Removes the pod's assignment, and returns its CPUs to the shared pool.
    pub fn forget(&mut self, container: &Running) -> Result<()> {
        self.assignments.containers.remove(&PodUid::from(container.pod_uid.as_str()));
        self.share_the_rest()
    }

    /// Replaces the checkpoint by renaming, as kubelet does.
    pub fn save(&self) -> Result<()> {
        let has_baselines = self.assignments.iter().any(|(_, entry)| entry.baseline.is_some());
        let encode = if has_baselines { checkpoint::encode_v4 } else { checkpoint::encode_v2 };
        self.lab.write(&format!("{CHECKPOINT}.new"), encode(CpuPolicy::Static, &self.assignments))?;
        self.lab.sh(&format!("mv {CHECKPOINT}.new {CHECKPOINT}")).map(drop)
    }

    /// Sets a cpuset through systemd, as the runtime does.
    pub fn apply(&self, container: &Running, cpus: &CpuSet) -> Result<()> {
        self.lab.sh(&format!("systemctl set-property --runtime {} AllowedCPUs={cpus}", container.scope())).map(drop)
    }

    /// Sets the shared pool to every CPU that is not assigned.
    fn share_the_rest(&mut self) -> Result<()> {
        self.assignments.shared = &ALL_CPUS.parse::<CpuSet>()? - &self.assignments.assigned();
        Ok(())
    }
}
