//! Whether a container is in its grace period. A plugin that registers then freezes the runtime until it has exited.

use crate::ids::{ContainerName, PodName};
use crate::model::Source;
use crate::pod::Pod;
use crate::text::Text;
use crate::time::{Duration, Timestamp, after};
use crate::view::{Container, Lifecycle, NodeView};

/// Kubelet's default grace period.
const DEFAULT_GRACE: Duration = Duration::from_secs(30);

/// Kubelet's Event as it begins to stop a container. It alone shows a failed liveness probe, or an eviction by kubelet.
#[derive(Clone, Debug)]
pub struct KillingEvent {
    /// The pod's UID: the API's, or a static pod's own.
    pub pod: Text,
    pub container: ContainerName,
    pub at: Timestamp,
}

/// The name of a pod with a container that may be stopping. `now` is by the wall clock, as the Events are.
pub fn stopping_pod<'a>(view: &'a NodeView, events: &[KillingEvent], now: Timestamp) -> Option<&'a PodName> {
    let is_stopping = |container: &Container, name: &ContainerName| {
        // A pod that was deleted by force has left the API.
        let Some(pod) = view.pods.get(&container.pod) else {
            return view.is_up(Source::Pods) && was_killed(container, events);
        };
        let is_for_this_run = |event: &&KillingEvent| {
            let started = pod.report(name).and_then(|report| report.state.running.as_ref()?.started_at);
            [pod.metadata.uid.raw(), container.pod.raw()].contains(&event.pod.raw())
                && event.container == *name
                && started.is_none_or(|started| started <= event.at)
        };
        pod.metadata.deletion_timestamp.is_some()
            || events.iter().filter(is_for_this_run).any(|event| now <= after(event.at, longest_stop(pod)))
    };
    let alive = view.containers.values().filter(|container| container.lifecycle != Lifecycle::Exited);
    let mut named = alive.filter_map(|container| Some((container, container.subject()?)));
    named.find(|(container, subject)| is_stopping(container, &subject.container)).map(|(_, subject)| &subject.pod)
}

/// Whether kubelet has posted a `Killing` Event for the container's pod.
fn was_killed(container: &Container, events: &[KillingEvent]) -> bool {
    events.iter().any(|event| event.pod.raw() == container.pod.raw())
}

/// How long a pod may take to stop: twice its grace period, and at least a minute. The margin is there because a probe
/// can have its own grace period, and an Event's time is not exact.
fn longest_stop(pod: &Pod) -> Duration {
    let seconds = pod.spec.termination_grace_period_seconds.and_then(|seconds| seconds.try_into().ok());
    seconds.map_or(DEFAULT_GRACE, Duration::from_secs).max(DEFAULT_GRACE).saturating_mul(2)
}
