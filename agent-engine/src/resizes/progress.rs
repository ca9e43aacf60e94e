//! One resize, and the rules by which it reaches each stage.

use serde::{Deserialize, Serialize};

use super::reading::{Blocker, Reading};
use crate::cpuset::CpuSet;
use crate::model::ResizeStage;
use crate::quantity::Quantity;
use crate::status::{Change, Resize, ResizeState, StageReached};
use crate::text::Text;
use crate::time::{Duration, Timestamp, between, format_duration, seconds};

/// Without `observedGeneration`, kubelet's condition is attributed to the previous request for this long.
const STALE_CONDITION_TIMEOUT: Duration = Duration::from_secs(5);
/// How long to wait for threads to use the new CPUs. A later move is not attributed to the resize.
const THREADS_MOVED_TIMEOUT: Duration = Duration::from_mins(10);

/// Whether the agent observed a resize's start.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Origin {
    Witnessed,
    /// The resize was under way when first seen, so its start time is not known.
    Found,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum ResizePhase {
    AwaitingGrant {
        generation: Option<i64>,
        /// Kubelet's answer to an earlier request was still showing when this one came.
        has_stale_answer: bool,
    },
    AwaitingPromise {
        #[serde(with = "seconds")]
        shrink_delay: Duration,
    },
    /// `gained` is `None` if the promise had the right size all along.
    AwaitingCgroups {
        gained: Option<CpuSet>,
    },
    AwaitingThreads {
        gained: CpuSet,
    },
    Over,
}

/// The state machine of one resize.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Progress {
    pub resize: Resize,
    origin: Origin,
    phase: ResizePhase,
}

impl Progress {
    /// Starts tracking a resize that awaits kubelet's grant.
    pub(super) fn open(from: Quantity, to: Quantity, origin: Origin, reading: &Reading) -> Self {
        let has_stale_answer = origin == Origin::Witnessed && reading.kubelet_blocker().is_some();
        Self {
            resize: Resize { from, to, state: ResizeState::Waiting, stages: Vec::new(), reason: None },
            origin,
            phase: ResizePhase::AwaitingGrant { generation: reading.generation(), has_stale_answer },
        }
    }

    /// Whether the resize is still waiting for kubelet to grant it.
    pub(super) fn awaits_grant(&self) -> bool {
        matches!(self.phase, ResizePhase::AwaitingGrant { .. })
    }

    /// The scale-down delay while the resize waits for its promise to change, and otherwise zero.
    pub(super) fn shrink_delay(&self) -> Duration {
        if let ResizePhase::AwaitingPromise { shrink_delay } = self.phase { shrink_delay } else { Duration::ZERO }
    }

    /// Marks the resize as granted by kubelet.
    pub(super) fn grant(&mut self) {
        self.phase = ResizePhase::AwaitingPromise { shrink_delay: Duration::ZERO };
    }

    /// Ends the resize because a newer one replaces it. A state that was already final is kept.
    pub(super) fn supersede(&mut self) {
        self.phase = ResizePhase::Over;
        if matches!(self.resize.state, ResizeState::Waiting | ResizeState::Applying) {
            self.resize.state = ResizeState::Replaced;
        }
    }

    /// Moves the resize through every phase that `reading` allows. If its start was observed, reports each new stage.
    pub(super) fn advance(
        &mut self,
        reading: &Reading,
        former_promise: &mut Option<CpuSet>,
        changes: &mut Vec<Change>,
    ) {
        let known = self.resize.stages.len();
        self.reach(ResizeStage::Requested, reading);
        // One view can carry a resize through several phases.
        self.await_grant(reading);
        self.await_promise(reading, former_promise);
        self.await_cgroups(reading);
        self.await_threads(reading);

        if self.origin == Origin::Witnessed {
            let since_request = self.time_since(ResizeStage::Requested, reading.now);
            changes.extend(self.resize.stages[known..].iter().map(|reached| Change::ResizeReached {
                subject: reading.subject(),
                stage: reached.stage,
                since_request,
            }));
        }
    }

    /// Until the grant: records kubelet's `Deferred` or `Infeasible`, if that is about this request.
    fn await_grant(&mut self, reading: &Reading) {
        let ResizePhase::AwaitingGrant { generation, has_stale_answer } = self.phase else { return };
        // A missing condition changes nothing: after a restart, kubelet drops it for a while.
        let Some(blocker) = reading.kubelet_blocker() else { return };
        let is_for_this_request = match (blocker.generation, generation) {
            (Some(answered), Some(asked)) => answered >= asked || self.origin == Origin::Found,
            _ => !has_stale_answer || self.time_since(ResizeStage::Requested, reading.now) >= STALE_CONDITION_TIMEOUT,
        };
        if is_for_this_request {
            self.record_blocker(blocker, reading);
        }
    }

    /// After the grant: moves on once the promise has the new size, and until then records why it does not.
    fn await_promise(&mut self, reading: &Reading, former_promise: &mut Option<CpuSet>) {
        let ResizePhase::AwaitingPromise { .. } = self.phase else { return };
        self.reach(ResizeStage::Allocated, reading);
        if reading.promised() == self.resize.to {
            let gained = former_promise.take().map(|former| reading.promise - &former);
            if gained.is_some() {
                self.reach(ResizeStage::PromiseChanged, reading);
            }
            self.phase = ResizePhase::AwaitingCgroups { gained };
            return;
        }
        let shrink_delay = if self.resize.to < reading.promised() { reading.shrink_delay() } else { Duration::ZERO };
        self.phase = ResizePhase::AwaitingPromise { shrink_delay };
        if let Some(blocker) = reading.manage_blocker() {
            return self.record_blocker(blocker, reading);
        }
        let reason = if self.time_since(ResizeStage::Allocated, reading.now) < shrink_delay {
            Some(format!("it waits out the scale-down delay of {}", format_duration(shrink_delay)).into())
        } else if reading.is_reported_complete(self.resize.to) {
            Some(format!("kubelet reports it complete, but the promise is still {}", reading.promise).into())
        } else {
            reading.failure()
        };
        self.set(ResizeState::Applying, reason);
    }

    /// After the promise: marks the resize done once the cpuset, the neighbours and the CFS quota have followed.
    fn await_cgroups(&mut self, reading: &Reading) {
        let ResizePhase::AwaitingCgroups { gained } = self.phase.clone() else { return };
        let restart = || reading.resizes_by_restart().then(|| "it is applied by restarting the container".into());
        self.set(ResizeState::Applying, reading.failure().or_else(restart));
        let Some(container) = reading.container() else { return };

        let needed = self.resize.to.min(Quantity::from_whole(reading.promise.len()));
        let new_cpus = gained.as_ref().filter(|cpus| !cpus.is_empty());
        let steps = [
            gained.as_ref().map(|_| (ResizeStage::CpusetWritten, reading.is_written(&container.effective))),
            new_cpus.map(|cpus| (ResizeStage::NeighboursGone, !reading.has_neighbours_on(cpus))),
            Some((ResizeStage::QuotaRight, container.quota.as_ref().is_none_or(|quota| quota.cpus >= needed))),
        ];
        let mut is_done = true;
        for (stage, holds) in steps.into_iter().flatten() {
            if holds {
                self.reach(stage, reading);
            }
            is_done &= self.reached(stage).is_some();
        }
        // An idle workload may never use its new CPUs, so the resize is done without that.
        if is_done {
            self.set(ResizeState::Done, None);
            self.phase =
                new_cpus.map_or(ResizePhase::Over, |cpus| ResizePhase::AwaitingThreads { gained: cpus.clone() });
        }
    }

    /// After growth: records when a thread first runs on a new CPU, or gives up after a timeout.
    fn await_threads(&mut self, reading: &Reading) {
        let ResizePhase::AwaitingThreads { gained } = &self.phase else { return };
        let written = self.reached(ResizeStage::CpusetWritten);
        if reading.sample().is_some_and(|sample| Some(sample.until) >= written && sample.cpus_used().intersects(gained))
        {
            self.reach(ResizeStage::ThreadsMoved, reading);
            self.phase = ResizePhase::Over;
        } else if self.time_since(ResizeStage::CpusetWritten, reading.now) > THREADS_MOVED_TIMEOUT {
            self.phase = ResizePhase::Over;
        }
    }

    /// Records that the resize is gated, deferred or infeasible.
    fn record_blocker(&mut self, blocker: Blocker, reading: &Reading) {
        self.reach(blocker.stage, reading);
        let state =
            if blocker.stage == ResizeStage::Infeasible { ResizeState::Infeasible } else { ResizeState::Waiting };
        self.set(state, blocker.reason);
    }

    /// Sets the resize's reported state and reason.
    fn set(&mut self, state: ResizeState, reason: Option<Text>) {
        (self.resize.state, self.resize.reason) = (state, reason);
    }

    /// Records the time at which `stage` is first reached.
    fn reach(&mut self, stage: ResizeStage, reading: &Reading) {
        if self.reached(stage).is_none() {
            self.resize.stages.push(StageReached { stage, at: reading.now });
        }
    }

    /// When `stage` was reached, if it was.
    pub(super) fn reached(&self, stage: ResizeStage) -> Option<Timestamp> {
        self.resize.stages.iter().find(|reached| reached.stage == stage).map(|reached| reached.at)
    }

    /// The time since `stage` was reached, or zero if it was not.
    fn time_since(&self, stage: ResizeStage, now: Timestamp) -> Duration {
        self.reached(stage).map(|at| between(at, now)).unwrap_or_default()
    }
}
