//! What breaks no promise and is still worth knowing: `idle_cpus`, `throttled`, `stranded`, `looks_pinned`,
//! `checkpoint_invalid`, malformed annotations, and what enforcement reports.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use crate::alloc::eligibility::looks_pinned;
use crate::cpuset::CpuSet;
use crate::ids::{CgroupPath, ContainerId, ContainerKey, PodUid};
use crate::judge::Share;
use crate::judge::context::{Owner, RuleContext};
use crate::judge::evidence::{Evidence, Root, RuleOutput, named};
use crate::kubelet::refusal;
use crate::model::FindingKind::{CheckpointInvalid, IdleCpus, LooksPinned, Stranded, Throttled};
use crate::model::{Assignments, Mode, Subject};
use crate::pod::{
    MIN_CPUS_ANNOTATION, NOISE_BUDGET_ANNOTATION, Phase, Pod, REPAIR_ANNOTATION, SHRINK_NOTICE_ANNOTATION,
    STALL_THRESHOLD_ANNOTATION,
};
use crate::runtimes::is_pinned_by_runtime;
use crate::status::Change;
use crate::text::Text;
use crate::time::{Duration, Timestamp, after, format_duration};
use crate::view::Lifecycle;

/// Kubelet writes its checkpoint after each step of an operation, so a valid file can be briefly inconsistent.
const CHECKPOINT_MIN_DURATION: Duration = Duration::from_secs(3);
/// Threads count as queueing when on average this many wait for a CPU.
const QUEUE_LENGTH: f64 = 0.25;
/// Longer than one sample of the threads, so that a burst is not enough.
const IDLE_MIN_DURATION: Duration = Duration::from_secs(4);

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub(in crate::judge) struct Advisories {
    throttling: BTreeMap<ContainerId, Throttling>,
    /// The problems with annotations that have been reported.
    reported: BTreeSet<(PodUid, Text)>,
}

/// The CFS throttled time of one owner's quota, as first and last read.
#[derive(Clone, Debug, Serialize, Deserialize)]
struct Throttling {
    cgroup: CgroupPath,
    first_reading: Duration,
    last_reading: Duration,
    /// When the throttled time last increased.
    grew: Option<Timestamp>,
}

impl Advisories {
    /// Runs the checks that need no promises: the checkpoint, enforcement's notices and pod annotations.
    pub(crate) fn check_node(&mut self, context: &RuleContext, output: &mut RuleOutput) {
        if !context.pins_cpus() {
            return;
        }
        output.evidence.extend(checkpoint_invalid(context));
        for notice in &context.view.notices {
            let subject = notice.container.as_ref().map_or_else(Subject::default, |key| subject_of(context, key));
            let mut evidence = Evidence::new(notice.kind, &subject, notice.cpus.clone(), notice.message.to_string());
            evidence.roots.extend(notice.container.clone().map(Root::Container));
            output.add(evidence.caused_by(notice.cause.iter().cloned().collect()));
        }
        self.check_annotations(context, output);
    }

    /// Checks for `throttled`, `idle_cpus`, `stranded` and `looks_pinned`.
    pub(crate) fn check_containers(&mut self, context: &RuleContext, output: &mut RuleOutput) {
        let has_quota =
            |id: &ContainerId| context.view.containers.get(id).is_some_and(|container| container.quota.is_some());
        self.throttling.retain(|id, _| has_quota(id));
        for owner in context.judged().filter(|owner| !owner.promise.is_empty() && !context.is_in_pod_pool(&owner.key)) {
            output.evidence.extend(self.throttled(context, owner));
            output.evidence.extend(idle_cpus(context, owner));
        }
        if let Some(assignments) = context.assignments {
            stranded(context, assignments, output);
        }
        let members = context.members.iter().filter(|_| context.follows_kubelets_rules());
        for member in members.filter(|member| member.is_running() && member.promise.is_none()) {
            let pod = member.pod.filter(|pod| context.view.kubelet.is_some() || !pod.has_pod_budget());
            let Some(obstacle) = pod.and_then(|pod| looks_pinned(pod, &member.key.container, &context.config)) else {
                continue;
            };
            if !context.settings.exemptions.covers(member.subject, pod) && !is_pinned_by_runtime(context.view, pod) {
                let message = format!("it asks for whole CPUs and has no exclusive ones, because {obstacle}");
                output.add(Evidence::new(LooksPinned, member.subject, CpuSet::new(), message));
            }
        }
    }

    /// Reports `throttled` if a CFS quota has throttled the owner recently.
    fn throttled(&mut self, context: &RuleContext, owner: &Owner) -> Option<Evidence> {
        let quota = owner.container.quota.as_ref()?;
        let reading = quota.throttled;
        let first =
            || Throttling { cgroup: quota.cgroup.clone(), first_reading: reading, last_reading: reading, grew: None };
        let seen = self.throttling.entry(owner.id.clone()).or_insert_with(first);
        if seen.cgroup != quota.cgroup {
            *seen = first();
        }
        if std::mem::replace(&mut seen.last_reading, reading) < reading {
            seen.grew = Some(context.now);
        }
        seen.grew.filter(|&at| after(at, context.settings.clear_after) >= context.now)?;
        let total = format_duration(reading.saturating_sub(seen.first_reading));
        let message = format!("a CFS quota of {} CPUs on {} has throttled it for {total}", quota.cpus, quota.cgroup);
        Some(Evidence::new(Throttled, &owner.subject, owner.promise.clone(), message))
    }

    /// Reports each malformed pinwarden annotation once.
    fn check_annotations(&mut self, context: &RuleContext, output: &mut RuleOutput) {
        let mut present = BTreeSet::new();
        for (uid, pod) in context.view.pods.iter().filter(|(_, pod)| !pod.metadata.annotations.is_empty()) {
            for problem in annotation_problems(pod, context.settings.stalls.floor) {
                let entry = (uid.clone(), Text::from(problem));
                if !self.reported.contains(&entry) {
                    let (namespace, name) = (pod.metadata.namespace.clone(), pod.metadata.name.clone());
                    let pod = Subject { namespace, pod: name, pod_uid: uid.clone(), ..Subject::default() };
                    output.changes.push(Change::BadAnnotation { pod, problem: entry.1.clone() });
                }
                present.insert(entry);
            }
        }
        self.reported = present;
    }
}

/// A message for each malformed pinwarden annotation of the pod. `floor` is the node's lowest stall threshold.
fn annotation_problems(pod: &Pod, floor: Duration) -> impl Iterator<Item = String> {
    let budget = pod.annotation(NOISE_BUDGET_ANNOTATION).and_then(|value| value.raw().parse::<Share>().err());
    let repair = pod.annotation(REPAIR_ANNOTATION).filter(|value| value.raw().trim() != "off");
    let budget = budget.map(|error| format!("{NOISE_BUDGET_ANNOTATION}: {error}; the node's budget applies"));
    let repair = repair.map(|value| {
        format!(
            "{REPAIR_ANNOTATION}: \"{}\" is not \"off\", the only value; repair stays on",
            Text::excerpt(value.raw())
        )
    });
    let notice = pod.shrink_notice().err().map(|value| {
        let value = Text::excerpt(value.raw());
        format!("{SHRINK_NOTICE_ANNOTATION}: \"{value}\" is not a span such as 5s; a shrink is not announced")
    });
    let threshold = match pod.stall_threshold() {
        Err(value) => Some(format!(
            "{STALL_THRESHOLD_ANNOTATION}: \"{}\" is not a span such as 20us; the node's threshold applies",
            Text::excerpt(value.raw())
        )),
        Ok(own) => own.filter(|&own| own < floor).map(|_| {
            format!(
                "{STALL_THRESHOLD_ANNOTATION}: it is below the node's floor of {}, which applies",
                format_duration(floor)
            )
        }),
    };
    let minimum = pod.min_cpus().err().map(|value| {
        let value = Text::excerpt(value.raw());
        format!("{MIN_CPUS_ANNOTATION}: \"{value}\" is not a whole number of CPUs; the first size is the minimum")
    });
    budget.into_iter().chain(repair).chain(notice).chain(threshold).chain(minimum)
}

/// Reports `checkpoint_invalid` if kubelet would refuse its checkpoint at its next start.
fn checkpoint_invalid(context: &RuleContext) -> Option<Evidence> {
    let view = context.view;
    let inconsistent = || {
        let is_kubelets = |all: &&Assignments| view.mode != Mode::Manage && all.terms.is_empty() && !all.pool_is_loose;
        let assignments = context.assignments.filter(|all| is_kubelets(all) && !context.online.is_empty())?;
        refusal(assignments, view.policy?, view.kubelet.as_ref(), &context.online)
    };
    let reason = view.checkpoint_fault.as_ref().map(Text::to_string).or_else(inconsistent)?;
    let message = format!("kubelet would refuse its checkpoint at its next start: {reason}");
    let evidence = Evidence::new(CheckpointInvalid, &Subject::default(), CpuSet::new(), message);
    Some(evidence.rooted(Root::Checkpoint).after(CHECKPOINT_MIN_DURATION.min(context.settle)))
}

/// Reports `idle_cpus` if promised CPUs sat idle while the owner's threads waited to run.
fn idle_cpus(context: &RuleContext, owner: &Owner) -> Option<Evidence> {
    let threads = owner.container.threads.as_ref()?;
    let idle = &(&threads.idle & owner.promise) & &owner.container.effective;
    if idle.is_empty() || threads.queued < threads.interval.mul_f64(QUEUE_LENGTH) {
        return None;
    }
    let why = if !threads.queued_masks.is_empty() && !idle.intersects(&threads.queued_masks) {
        format!("; the waiting threads' own masks allow only {}", threads.queued_masks)
    } else if idle.intersects(&context.view.isolated) {
        "; the kernel does not balance load on isolated CPUs".to_owned()
    } else {
        String::new()
    };
    let (queued, interval) = (format_duration(threads.queued), format_duration(threads.interval));
    let message = format!("{} went unused while its threads queued for {queued} in {interval}{why}", named(&idle));
    Some(Evidence::new(IdleCpus, &owner.subject, idle, message).after(IDLE_MIN_DURATION))
}

/// Reports `stranded` for CPUs that are outside the shared pool, not reserved, and used by no container.
fn stranded(context: &RuleContext, assignments: &Assignments, output: &mut RuleOutput) {
    let alive = context.members.iter().filter(|member| member.container.lifecycle != Lifecycle::Exited);
    let in_use: CpuSet =
        alive.filter_map(|member| member.promise).chain(context.owners.iter().map(|owner| owner.promise)).collect();
    let mut unused = &(&context.online - &assignments.shared) - &in_use;
    let mut add = |subject: &Subject, cpus: CpuSet, holder: &str| {
        let message = format!("{} out of the shared pool and unused, {holder}", named(&cpus));
        output.add(Evidence::new(Stranded, subject, cpus, message).after(context.settle));
    };
    for (key, entry) in assignments.iter() {
        let cpus = &entry.cpus & &unused;
        unused -= &cpus;
        // A pod that is still pulling its images has yet to use what it was given.
        if !cpus.is_empty() && context.pod(&key).is_none_or(|pod| pod.status.phase != Phase::Pending) {
            add(&subject_of(context, &key), cpus, "kept for this container, which is not running");
        }
    }
    let reserved = match &context.view.kubelet {
        Some(kubelet) if !kubelet.keeps_reserved_cpus_apart() => Some(CpuSet::new()),
        _ => context.reserved(),
    };
    if let Some(cpus) = reserved.map(|reserved| &unused - &reserved).filter(|cpus| !cpus.is_empty()) {
        add(&Subject::default(), cpus, "and assigned to no container");
    }
}

/// Names a container that need not be running, from its pod or from its pod's other containers.
fn subject_of(context: &RuleContext, key: &ContainerKey) -> Subject {
    let from_pod = context.pod(key).map(|pod| (pod.metadata.namespace.clone(), pod.metadata.name.clone()));
    let from_sibling = || {
        let sibling =
            context.view.containers.values().filter(|one| one.pod == key.pod).find_map(|one| one.subject())?;
        Some((sibling.namespace.clone(), sibling.pod.clone()))
    };
    let (namespace, pod) = from_pod.or_else(from_sibling).unwrap_or_else(|| ("".into(), key.pod.raw().into()));
    Subject { namespace, pod, container: key.container.clone(), pod_uid: key.pod.clone() }
}
