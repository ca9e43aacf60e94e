//! Each pod's threshold, and when interrupts are timed.
//!
//! Attaching or detaching those probes interrupts every CPU, and while they are attached every CPU's interrupts pass
//! through them. So what one pod asks for is weighed against the others' promises.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};
use strum::{Display, EnumIter, EnumString};

use crate::ids::{PodRef, PodUid};
use crate::pod::Pod;
use crate::text::Text;
use crate::time::{Duration, Timestamp, after};
use crate::view::NodeView;

/// Annotations that come and go attach the probes no more often than this.
const ATTACH_SPACING: Duration = Duration::from_mins(1);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, Display, EnumIter, EnumString)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum TracingPolicy {
    Forbid,
    /// For an annotation, only while every pod with a promise on the node has one.
    #[default]
    Unanimous,
    Allow,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct StallSettings {
    /// The stall threshold for pods with none of their own.
    pub threshold: Duration,
    /// The lowest threshold that a pod may ask for.
    pub floor: Duration,
    pub tracing: TracingPolicy,
}

impl Default for StallSettings {
    fn default() -> Self {
        Self {
            threshold: Duration::from_millis(1),
            floor: Duration::from_micros(10),
            tracing: TracingPolicy::default(),
        }
    }
}

impl StallSettings {
    /// A pod's stall threshold: its own, raised to the floor, or else the node's. Never zero.
    pub fn threshold_of(&self, pod: Option<&Pod>) -> Duration {
        own_threshold(pod).map_or(self.threshold, |own| own.max(self.floor)).max(Duration::from_nanos(1))
    }
}

/// The stall threshold in the pod's annotation, if that is valid.
pub(crate) fn own_threshold(pod: Option<&Pod>) -> Option<Duration> {
    pod?.stall_threshold().ok().flatten()
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct TracingPlan {
    /// The pods whose interrupts are to be timed. With none, the probes are detached.
    pub pods: BTreeSet<PodUid>,
    /// Why the pods that ask for timing do not get it.
    pub refused: Option<Text>,
    /// Whether the operator's own request, by `stalls --trace`, is among what was planned or refused.
    pub has_manual_request: bool,
}

#[derive(Clone, Debug, Default)]
pub struct Tracing {
    is_on: bool,
    next_attach: Timestamp,
}

impl Tracing {
    /// Decides whose interrupts to time, under `policy`. `requested` is the pod that the operator is tracing by hand.
    pub fn plan(
        &mut self,
        view: &NodeView,
        policy: TracingPolicy,
        requested: Option<&PodRef>,
        now: Timestamp,
    ) -> TracingPlan {
        let promised = || view.assignments.iter().flat_map(|assignments| assignments.containers.keys());
        let asks = |uid: &&PodUid| own_threshold(view.pods.get(*uid).map(AsRef::as_ref)).is_some();
        let mut pods: BTreeSet<PodUid> = promised().filter(asks).cloned().collect();
        let by_hand: BTreeSet<PodUid> = requested.map(|name| pods_named(view, name)).unwrap_or_default();
        let refused = match policy {
            _ if pods.is_empty() && by_hand.is_empty() => None,
            TracingPolicy::Forbid => Some("the operator forbids it, with --interrupt-tracing forbid"),
            _ if !by_hand.is_empty() => None,
            TracingPolicy::Unanimous if promised().count() > pods.len() => Some(
                "that would interrupt the promises of pods that did not ask; the operator can allow it with \
                 --interrupt-tracing allow, or run `pinwarden stalls --trace`",
            ),
            _ if !self.is_on && now < self.next_attach => Some("the probes were attached less than a minute ago"),
            _ => None,
        };
        let has_manual_request = !by_hand.is_empty();
        pods.extend(by_hand);
        if refused.is_some() {
            pods.clear();
        }
        if !std::mem::replace(&mut self.is_on, !pods.is_empty()) && self.is_on {
            self.next_attach = after(now, ATTACH_SPACING);
        }
        TracingPlan { pods, refused: refused.map(Text::from), has_manual_request }
    }
}

/// The UIDs of pods with this name and a promise, found by their containers so that no API server is needed.
fn pods_named(view: &NodeView, pod: &PodRef) -> BTreeSet<PodUid> {
    let named =
        view.containers.values().filter(|container| container.subject().is_some_and(|subject| subject.is_in(pod)));
    let has_promise = |uid: &PodUid| view.assignments.as_ref().is_some_and(|all| all.containers.contains_key(uid));
    named.map(|container| container.pod.clone()).filter(has_promise).collect()
}
