//! Follows one resize through its agent's statuses.

use std::io;

use agent_engine::quantity::Quantity;
use agent_engine::status::{self, FindingKind, ResizeStage, ResizeState, Status};
use agent_engine::time::{Timestamp, between, format_duration};
use anyhow::Result;
use cli_common::exit::VIOLATED;
use k8s_openapi::api::core::v1::Pod;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Goal {
    ThreadsMoved,
    /// For a workload's replicas, since one that is idle must not hold up the rest.
    CpusAssigned,
}

pub(super) struct Follower<'a> {
    pub pod: &'a Pod,
    pub container: &'a str,
    pub cpus: Quantity,
    pub goal: Goal,
    /// The time of the agent's last judgement before the patch.
    pub since: Timestamp,
    pub resize: Option<status::Resize>,
    /// What the resize is waiting for, to print on a timeout.
    pub waiting: String,
}

impl Follower<'_> {
    /// Prints each new stage with `say`. Once the resize has ended, returns the exit status and the final message.
    pub(super) fn follow(
        &mut self,
        status: &Status,
        say: impl Fn(&str) -> io::Result<()>,
    ) -> Result<Option<(u8, String)>> {
        let is_target = |subject: &status::Subject| {
            Some(subject.pod_uid.raw()) == self.pod.metadata.uid.as_deref() && subject.container.raw() == self.container
        };
        let Some(container) = status.containers.iter().find(|one| is_target(&one.subject)) else {
            self.waiting = "the container is not running".into();
            return Ok(None);
        };
        let is_ours = |resize: &&status::Resize| {
            let is_open = matches!(resize.state, ResizeState::Waiting | ResizeState::Applying);
            resize.to == self.cpus && (is_open || resize.stages.last().is_some_and(|last| last.at >= self.since))
        };
        let Some(resize) = container.resizes.iter().rfind(is_ours) else {
            self.waiting = "the agent has not seen the request".into();
            return Ok(None);
        };
        let stages_printed = self.resize.replace(resize.clone()).map_or(0, |earlier| earlier.stages.len());
        for reached in resize.stages.iter().skip(stages_printed) {
            say(&format!(
                "  {:>9}  {}",
                format!("+{}", format_duration(between(resize.stages[0].at, reached.at))),
                reached.stage
            ))?;
        }
        let finding = |kind| status.findings.iter().find(|one| one.kind == kind && is_target(&one.subject));
        let has_moved =
            resize.to < resize.from || resize.stages.iter().any(|reached| reached.stage == ResizeStage::ThreadsMoved);
        let reason = resize.reason.as_ref().map(|reason| format!(": {}", reason.raw())).unwrap_or_default();
        let cpus = &container.promise;
        self.waiting = match resize.state {
            ResizeState::Done => format!(
                "it has CPUs {cpus}, and no thread has used the new ones; it is idle, or its threads have masks of their own"
            ),
            state => format!("it is {state}{reason}"),
        };
        Ok(match (resize.state, finding(FindingKind::SizeMismatch).or(finding(FindingKind::IdleCpus))) {
            (ResizeState::Done, _) if has_moved => Some((0, format!("Done: its threads use CPUs {cpus}."))),
            (ResizeState::Done, _) if self.goal == Goal::CpusAssigned => {
                Some((0, format!("Done: it has CPUs {cpus}.")))
            }
            (ResizeState::Infeasible | ResizeState::Replaced, _) => {
                Some((VIOLATED, format!("The resize is {}{reason}. It has CPUs {cpus}.", resize.state)))
            }
            (_, Some(one)) if one.since >= self.since => Some((
                VIOLATED,
                format!("Its threads will not use the new CPUs: {}. {}", one.message.raw(), one.next_step.raw()),
            )),
            _ => None,
        })
    }
}
