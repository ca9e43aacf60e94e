//! What the judge cannot see. Unknown is never held.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::evidence::named;
use super::scene::{Member, Owner, Scene, Standing};
use crate::cpuset::CpuSet;
use crate::ids::{ContainerId, ContainerKey, PodUid};
use crate::pod::{ContainerRole, Phase};
use crate::status::Subject;
use crate::text::Text;
use crate::time::{Duration, Timestamp, after};
use crate::view::{Assignment, Container, Lifecycle, Mode, Source, SourceState};

/// Without any one of these, a promise can be broken unseen. The others only add a name or a detail.
const ESSENTIAL: [Source; 5] =
    [Source::Checkpoint, Source::Cgroups, Source::Topology, Source::SchedulerProbes, Source::LifecycleProbes];
/// How long a gap shows, so that it is not over before anyone can read it.
const GAP_SHOWS: Duration = Duration::from_secs(2);
const SHARES_SANDBOX: &str =
    "its pod's containers all run in one sandbox, as under gVisor or Kata, where the host cannot tell them apart";

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct Sight {
    last_gap: Option<(Timestamp, Text)>,
}

impl Sight {
    /// Each reason why no promise on the node can be called held.
    pub fn blind_spots(&mut self, scene: &Scene) -> Vec<Text> {
        let view = scene.view;
        if let Some(gap) = &view.activity.gap {
            self.last_gap = Some((scene.now, gap.clone()));
        }
        self.last_gap.take_if(|(at, _)| after(*at, GAP_SHOWS) < scene.now);
        if !scene.pins_cpus() {
            return Vec::new();
        }
        let needed = |source: &Source| *source != Source::Checkpoint || view.mode != Mode::Manage;
        let reasons = ESSENTIAL.into_iter().filter(needed).filter_map(|source| Some((source, down(scene, source)?)));
        // One cause, such as a lack of privileges, can take down several sources.
        let mut reasons: Vec<(Source, Text)> = reasons.collect();
        reasons.dedup_by(|(_, later), (_, earlier)| later == earlier);
        let mut spots: Vec<Text> = reasons.iter().map(|(source, why)| format!("{source}: {why}").into()).collect();
        if spots.is_empty() && scene.assignments.is_none() {
            spots.push("the promises are not known yet".into());
        }
        let has_promises = scene.assignments.is_some_and(|assignments| !assignments.containers.is_empty());
        let may_run = |pod: &PodUid| view.pods.get(pod).is_none_or(|pod| pod.status.phase != Phase::Pending);
        let should_run = scene.assignments.is_some_and(|assignments| assignments.containers.keys().any(may_run));
        if should_run && view.containers.is_empty() && after(scene.history.changed(), scene.settle) < scene.now {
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
        spots
    }
}

fn down(scene: &Scene, source: Source) -> Option<Text> {
    match scene.view.sources.get(&source) {
        Some(SourceState::Up) => None,
        Some(SourceState::Down(reason)) => Some(reason.clone()),
        None => Some("not read yet".into()),
    }
}

/// Why this one promise cannot be called held, on a node where others can.
pub(super) fn unverified(scene: &Scene, owner: &Owner) -> Option<Text> {
    if let Some(cpus) = dispute(scene, scene.member(owner.id)?) {
        return Some(disagreement(cpus));
    }
    if owner.container.stands_for_several() {
        return Some(SHARES_SANDBOX.into());
    }
    if let Some(why) = scene.view.unverifiable.get(&owner.key.pod) {
        return Some(why.clone());
    }
    if let Some(SourceState::Down(why)) = scene.view.sources.get(&Source::CpuTimes)
        && scene.noise_budget(&owner.key).is_some()
    {
        return Some(format!("its noise budget cannot be checked without the time in interrupts: {why}").into());
    }
    let granted = scene.view.granted(&owner.key);
    if scene.manage_is_paused() && granted.is_some_and(|granted| granted.whole() != Some(owner.promise.len())) {
        return Some("manage cannot decide its resize while the API server is away".into());
    }
    let expected = scene.view.sources.contains_key(&Source::Pods) && !scene.view.is_up(Source::Pods);
    (expected && granted.is_none()).then(|| "what kubelet granted is not known while the API server is away".into())
}

pub(super) fn standing(scene: &Scene, member: &Member) -> Standing {
    match scene.settings.exemptions.matches(member.subject, member.pod) {
        Some(true) => return Standing::Exempt,
        None => return Standing::InDoubt("an --exempt selector may cover it, and its labels are not known".into()),
        Some(false) => {}
    }
    if let Some(error) = &member.container.unreadable {
        return Standing::InDoubt(format!("a cgroup below its own cannot be read: {}", error.raw()).into());
    }
    // If the cgroup follows kubelet's memory, the file is merely stale and would make every finding false.
    match dispute(scene, member) {
        Some(cpus) if *cpus == member.container.effective => Standing::InDoubt(disagreement(cpus)),
        _ => Standing::Judged,
    }
}

fn disagreement(witnessed: &CpuSet) -> Text {
    format!("kubelet's pod-resources API gives it {}, and its checkpoint says otherwise", named(witnessed)).into()
}

/// What kubelet holds in memory for the container, if that is newer than the checkpoint and differs from it.
fn dispute<'a>(scene: &Scene<'a>, member: &Member) -> Option<&'a CpuSet> {
    let is_newer = scene.view.witness.as_ref()?.asked > scene.history.changed();
    if !is_newer || scene.view.mode == Mode::Manage || scene.assignments.is_none() || scene.is_in_pod_pool(&member.key)
    {
        return None;
    }
    scene.witnessed(member.subject).filter(|&cpus| member.promise.map_or(!cpus.is_empty(), |promise| promise != cpus))
}

/// The promises in a sandbox besides the one whose name it has.
pub(super) fn owners_in_sandboxes<'a>(scene: &Scene<'a>) -> Vec<Owner<'a>> {
    let mut owners = Vec::new();
    for sandbox in scene.members.iter().filter(|member| member.container.stands_for_several() && member.is_running()) {
        let entries = scene.history.known().and_then(|known| known.containers.get(&sandbox.key.pod));
        for (name, entry) in entries.into_iter().flatten().filter(|(name, _)| **name != sandbox.key.container) {
            if matches!(sandbox.pod.and_then(|pod| pod.container(name)), Some((ContainerRole::Init, _))) {
                continue;
            }
            let subject = Subject { container: name.clone(), ..sandbox.subject.clone() };
            let standing = match scene.settings.exemptions.matches(&subject, sandbox.pod) {
                Some(true) => Standing::Exempt,
                _ => Standing::InDoubt(SHARES_SANDBOX.into()),
            };
            let (id, container) = (sandbox.id, sandbox.container);
            owners.push(Owner { id, key: subject.key(), subject, container, promise: &entry.cpus, standing });
        }
    }
    owners
}

/// Promises in pods that run more than a sandbox and in which nothing has a name. Left out, they would look fine.
pub(super) fn nameless_owners<'a>(scene: &Scene<'a>) -> Vec<Owner<'a>> {
    let Some(known) = scene.history.known() else { return Vec::new() };
    let promised = scene.members.iter().filter(|member| member.promise.is_some());
    if promised.map(|member| &member.container.pod).collect::<BTreeSet<_>>().len() == known.containers.len() {
        return Vec::new();
    }
    let pods = scene.members.iter().map(|member| &member.container.pod);
    let named: BTreeSet<&PodUid> = pods.collect();
    let mut nameless = BTreeMap::<&PodUid, Vec<(&ContainerId, &Container)>>::new();
    for (id, container) in &scene.view.containers {
        let overdue = container.created.is_none_or(|created| after(created, scene.settle) < scene.now);
        let promised = known.containers.contains_key(&container.pod);
        if promised && overdue && container.lifecycle == Lifecycle::Running && !named.contains(&container.pod) {
            nameless.entry(&container.pod).or_default().push((id, container));
        }
    }
    let owner = |(key, entry): (ContainerKey, &'a Assignment)| {
        let running = nameless.get(&key.pod)?;
        let pinned = running.iter().find(|(_, container)| container.effective == entry.cpus);
        let &(id, container) = pinned.or(running.get(1))?;
        let subject = Subject {
            pod: key.pod.raw().into(),
            container: key.container.clone(),
            pod_uid: key.pod.clone(),
            ..Subject::default()
        };
        let standing = Standing::InDoubt("neither the API server nor the log links name this pod's containers".into());
        Some(Owner { id, key, subject, container, promise: &entry.cpus, standing })
    };
    known.iter().filter_map(owner).collect()
}
