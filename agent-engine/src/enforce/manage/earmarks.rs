//! Keeps the CPUs of pods that `kubectl pinwarden resize --evict` evicts for the growth that they make room for.
//!
//! A pod can yield only its own CPUs, and only to a pod whose spec the scheduler already charges for more.

use serde::{Deserialize, Serialize};

use super::sizes::Sizes;
use super::store::Store;
use crate::cpuset::CpuSet;
use crate::ids::PodUid;
use crate::time::{Duration, Timestamp, after};
use crate::view::NodeView;

/// How long freed CPUs wait for kubelet to grant the growth, once no evicted pod is left.
const GRANT_TIMEOUT: Duration = Duration::from_mins(2);

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Earmark {
    cpus: CpuSet,
    until: Option<Timestamp>,
}

/// Updates the store's earmarks: CPUs of evicted pods that are kept for the growth they made room for. Call it before
/// the CPUs of pods that have ended are freed.
pub(super) fn update(store: &mut Store, view: &NodeView, now: Timestamp) {
    let mut earmarks = std::mem::take(&mut store.earmarks);
    let yielding: Vec<_> = view.pods.iter().filter_map(|(uid, pod)| Some((uid, pod, pod.yields_to()?))).collect();
    for (uid, _, heir) in &yielding {
        earmarks.entry(heir.clone()).or_default().cpus |= &store.holding(uid).cpus();
    }
    let (assigned, latest) = (store.assigned(), after(now, GRANT_TIMEOUT));
    earmarks.retain(|heir, earmark| {
        let is_evicting = yielding.iter().any(|(_, pod, to)| to == heir && pod.is_ending());
        let has_idle_cpus = !earmark.cpus.is_subset(&assigned);
        earmark.until =
            (has_idle_cpus && !is_evicting).then(|| earmark.until.map_or(latest, |until| until.min(latest)));
        let waits =
            view.pods.get(heir).is_some_and(|pod| !pod.is_ending() && Sizes { view, store }.asks_for_more(heir, pod));
        waits && earmark.until.is_none_or(|until| until > now)
    });
    store.earmarks = earmarks;
}

/// The CPUs that are earmarked for the growth of pods other than `pod`.
pub(super) fn of_others(store: &Store, pod: &PodUid) -> CpuSet {
    store.earmarks.iter().filter(|(heir, _)| *heir != pod).map(|(_, earmark)| &earmark.cpus).collect()
}
