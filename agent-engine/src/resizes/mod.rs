//! Follows each resize of a container with a promise, from the request to threads on the new CPUs.
//!
//! The request, the grant, the promise and the cgroup come from different sources, which can report in any order. So
//! a resize opens when the request or the grant *changes*, never because one lags behind the other.

mod progress;
mod reading;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use self::progress::{Origin, Progress};
use self::reading::{Reading, Running};
use crate::cpuset::CpuSet;
use crate::ids::ContainerKey;
use crate::quantity::Quantity;
use crate::status::{Change, Resize, ResizeStage};
use crate::time::{Duration, Timestamp};
use crate::view::NodeView;

/// Resizes kept for each container.
const HISTORY: usize = 8;

/// The resize history of each container with a promise.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(transparent)]
pub(crate) struct Timelines(BTreeMap<ContainerKey, Timeline>);

impl Timelines {
    /// Updates every timeline from `view`. Returns a [`Change::ResizeReached`] for each new stage of a resize whose
    /// start was observed.
    pub(crate) fn advance(&mut self, view: &NodeView, now: Timestamp) -> Vec<Change> {
        let Some(assignments) = &view.assignments else { return Vec::new() };
        self.0.retain(|key, _| assignments.get(key).is_some() || view.pods.contains_key(&key.pod));
        let running = Running::in_view(view);
        let mut changes = Vec::new();
        for (key, assignment) in assignments.iter() {
            let reading = Reading { view, running: &running, key: &key, promise: &assignment.cpus, now };
            let timeline = self.0.entry(key.clone()).or_insert_with(|| Timeline::begin(&reading));
            timeline.advance(&reading, &mut changes);
        }
        changes
    }

    /// The container's latest resizes, oldest first.
    pub(crate) fn resizes(&self, key: &ContainerKey) -> Vec<Resize> {
        self.history(key).map(|progress| progress.resize.clone()).collect()
    }

    /// How long past the settle window a granted shrink may keep its CPUs: the whole scale-down delay while the shrink
    /// is being applied, and otherwise zero.
    pub(crate) fn shrink_delay(&self, key: &ContainerKey) -> Duration {
        self.history(key).map(Progress::shrink_delay).max().unwrap_or_default()
    }

    /// When kubelet was last seen to grant the container another size.
    pub(crate) fn last_grant(&self, key: &ContainerKey) -> Option<Timestamp> {
        self.history(key).filter_map(|progress| progress.reached(ResizeStage::Allocated)).max()
    }

    /// The container's tracked resizes, oldest first.
    fn history(&self, key: &ContainerKey) -> impl Iterator<Item = &Progress> {
        self.0.get(key).into_iter().flat_map(|timeline| &timeline.history)
    }
}

/// One container's last known request, grant and promise, and its recent resizes.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Timeline {
    /// `None` until the API server has shown the pod.
    requested: Option<Quantity>,
    /// Until a source reports the grant, the promise's size stands for it.
    granted: Quantity,
    grant_is_reported: bool,
    promise: CpuSet,
    /// What the promise was before a change that no resize has accounted for yet.
    former_promise: Option<CpuSet>,
    history: Vec<Progress>,
}

impl Timeline {
    /// Starts a timeline at the container's current promise.
    fn begin(reading: &Reading) -> Self {
        Self {
            requested: None,
            granted: reading.promised(),
            grant_is_reported: false,
            promise: reading.promise.clone(),
            former_promise: None,
            history: Vec::new(),
        }
    }

    /// Opens a resize if the request or the grant changed, and advances every tracked resize.
    fn advance(&mut self, reading: &Reading, changes: &mut Vec<Change>) {
        if self.promise != *reading.promise {
            self.former_promise = Some(std::mem::replace(&mut self.promise, reading.promise.clone()));
        }
        let reported = reading.granted();
        let granted =
            reported.unwrap_or_else(|| if self.grant_is_reported { self.granted } else { reading.promised() });
        let requested = reading.requested().filter(|&requested| Some(requested) != self.requested);

        // A first report shows existing state, so a resize that it opens cannot be timed. Its grant then predates the
        // request, and is handled first; otherwise the request is.
        if !self.grant_is_reported && reported.is_some() {
            self.grant_is_reported = true;
            self.note_grant(granted, Origin::Found, reading);
        }
        if let Some(requested) = requested {
            let origin = if self.requested.is_some() { Origin::Witnessed } else { Origin::Found };
            self.note_request(requested, origin, reading);
        }
        self.note_grant(granted, Origin::Witnessed, reading);

        for progress in &mut self.history {
            progress.advance(reading, &mut self.former_promise, changes);
        }
        self.history.drain(..self.history.len().saturating_sub(HISTORY));
    }

    /// Records a new request: supersedes ungranted resizes, and opens one if the request differs from the grant.
    fn note_request(&mut self, requested: Quantity, origin: Origin, reading: &Reading) {
        self.requested = Some(requested);
        // A resize that kubelet has granted goes on being applied while the next one waits.
        self.history.iter_mut().filter(|progress| progress.awaits_grant()).for_each(Progress::supersede);
        if requested != self.granted {
            self.history.push(Progress::open(self.granted, requested, origin, reading));
        }
    }

    /// Records a changed grant: supersedes granted resizes, and marks the matching one granted, opening it if needed.
    fn note_grant(&mut self, granted: Quantity, origin: Origin, reading: &Reading) {
        if granted == self.granted {
            return;
        }
        self.history.iter_mut().filter(|progress| !progress.awaits_grant()).for_each(Progress::supersede);
        let asked = self.history.iter().rposition(|progress| progress.awaits_grant() && progress.resize.to == granted);
        let index = asked.unwrap_or_else(|| {
            self.history.push(Progress::open(self.granted, granted, origin, reading));
            self.history.len() - 1
        });
        self.history[index].grant();
        self.granted = granted;
    }
}
