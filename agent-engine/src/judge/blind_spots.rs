//! What the judge cannot see. A promise that cannot be verified is `unknown`, never `held`.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::context::{Owner, RuleContext, SHARES_SANDBOX, disagreement, dispute};
use crate::ids::PodUid;
use crate::model::{Mode, Source, SourceState};
use crate::pod::Phase;
use crate::text::Text;
use crate::time::{Duration, Timestamp, after};

/// Without any one of these sources, a promise can be broken unseen. Other sources only add a name or a detail.
const ESSENTIAL: [Source; 5] =
    [Source::Checkpoint, Source::Cgroups, Source::Topology, Source::SchedulerProbes, Source::LifecycleProbes];
/// How long a gap in the trace is reported, so that it is not over before anyone can read it.
const GAP_REPORT_DURATION: Duration = Duration::from_secs(2);

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct BlindSpots {
    last_gap: Option<(Timestamp, Text)>,
}

/// Why no promise on the node can be called held; empty when they can.
#[derive(Default)]
pub(super) struct Blindness {
    pub reasons: Vec<Text>,
    /// The sources whose failure is among the reasons.
    pub sources: BTreeSet<Source>,
}

impl BlindSpots {
    /// Each reason why no promise on the node can be called held.
    pub(super) fn find(&mut self, context: &RuleContext) -> Blindness {
        let view = context.view;
        if let Some(gap) = &view.activity.gap {
            self.last_gap = Some((context.now, gap.clone()));
        }
        self.last_gap.take_if(|(at, _)| after(*at, GAP_REPORT_DURATION) < context.now);
        if !context.pins_cpus() {
            return Blindness::default();
        }
        let needs_checkpoint = view.mode != Mode::Manage && context.follows_kubelets_rules();
        let essential = ESSENTIAL.into_iter().filter(|&source| source != Source::Checkpoint || needs_checkpoint);
        let search = view.sources.contains_key(&Source::Allocators).then_some(Source::Allocators);
        let records = view.other_authorities.iter().filter_map(|authority| authority.source());
        let needed = essential.chain(search).chain(records);
        let reasons = needed.filter_map(|source| Some((source, down_reason(context, source)?)));
        // One cause, such as a lack of privileges, can take down several sources.
        let mut reasons: Vec<(Source, Text)> = reasons.collect();
        let sources = reasons.iter().map(|(source, _)| *source).collect();
        reasons.dedup_by(|(_, later), (_, earlier)| later == earlier);
        let mut spots: Vec<Text> = reasons.iter().map(|(source, why)| format!("{source}: {why}").into()).collect();
        if spots.is_empty() && context.assignments.is_none() {
            spots.push("the promises are not known yet".into());
        }
        spots.extend(view.unknown_pod_cgroup.iter().map(|path| {
            format!("the cgroup {} is in a layout that this pinwarden does not know; upgrade it", path.raw()).into()
        }));
        let has_promises = context.assignments.is_some_and(|assignments| !assignments.containers.is_empty());
        let may_run = |pod: &PodUid| view.pods.get(pod).is_none_or(|pod| pod.status.phase != Phase::Pending);
        let should_run = context.assignments.is_some_and(|assignments| assignments.containers.keys().any(may_run));
        if should_run && view.containers.is_empty() && after(context.history.changed(), context.settle) < context.now {
            spots.push(
                "CPUs are promised, but no container's cgroup can be found; check that --cgroup-root is the host's"
                    .into(),
            );
        }
        if has_promises && !view.is_up(Source::Pods) && !view.is_up(Source::LogLinks) {
            spots.push(
                "containers cannot be named with neither the API server nor the log links; check --log-dir".into(),
            );
        }
        spots.extend(self.last_gap.iter().map(|(_, gap)| gap.clone()));
        Blindness { reasons: spots, sources }
    }
}

/// Why `source` is unavailable. `None` if it is up.
fn down_reason(context: &RuleContext, source: Source) -> Option<Text> {
    match context.view.sources.get(&source) {
        Some(SourceState::Up) => None,
        Some(SourceState::Down(reason)) => Some(reason.clone()),
        None => Some("not read yet".into()),
    }
}

/// Why this owner's promise cannot be called held, on a node where other promises can.
pub(super) fn unverified(context: &RuleContext, owner: &Owner) -> Option<Text> {
    if let Some(cpus) = dispute(context, context.member(owner.id)?) {
        return Some(disagreement(cpus));
    }
    if owner.container.stands_for_several() {
        return Some(SHARES_SANDBOX.into());
    }
    if let Some(why) = context.view.unverifiable.get(&owner.key.pod) {
        return Some(why.clone());
    }
    if let Some(SourceState::Down(why)) = context.view.sources.get(&Source::CpuTimes)
        && context.noise_budget(&owner.key).is_some()
    {
        return Some(format!("its noise budget cannot be checked without the time in interrupts: {why}").into());
    }
    // Another allocator's promise is not checked against the grant.
    if context.terms(&owner.key).is_some() {
        return None;
    }
    let granted = context.view.granted(&owner.key);
    if context.manage_is_paused() && granted.is_some_and(|granted| granted.whole() != Some(owner.promise.len())) {
        return Some("manage cannot decide its resize while the API server is away".into());
    }
    let expected = context.view.sources.contains_key(&Source::Pods) && !context.view.is_up(Source::Pods);
    (expected && granted.is_none()).then(|| "what kubelet granted is not known while the API server is away".into())
}
