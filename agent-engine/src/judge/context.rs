//! One view, indexed for the rules: who owns which CPUs, and who the neighbours are.

use std::borrow::Cow;
use std::cell::OnceCell;
use std::collections::{BTreeMap, BTreeSet};

use super::evidence::named;
use super::state::bystanders::Selected;
use super::state::cpuset_changes::{CpusetChange, CpusetChanges};
use super::state::promise_history::PromiseHistory;
use super::{Settings, Share};
use crate::alloc::eligibility::{Placement, placement, qos_class};
use crate::alloc::reserved_cpus;
use crate::cgroup_path;
use crate::cpuset::{Cpu, CpuSet};
use crate::ids::{ContainerId, ContainerKey, ContainerName, Namespace, PodName, PodUid};
use crate::kubelet::config::{CpuPolicy, KubeletConfig};
use crate::model::{Assignment, Assignments, Authority, FindingKind, Mode, Source, Subject, Terms};
use crate::pod::{ContainerRole, ContainerSpec, NOISE_BUDGET_ANNOTATION, Pod, QosClass};
use crate::runtimes::{extra_cpus, is_pinned_by_runtime};
use crate::text::Text;
use crate::time::{Duration, Timestamp, after};
use crate::view::{Container, Lifecycle, NodeView};

static NO_CPUS: CpuSet = CpuSet::new();

/// A container's key in the pod-resources API, which has no pod UIDs.
type ListedName<'a> = (&'a PodName, &'a ContainerName, &'a Namespace);

pub(super) struct RuleContext<'a> {
    pub view: &'a NodeView,
    pub settings: &'a Settings,
    pub history: &'a PromiseHistory,
    pub now: Timestamp,
    /// The settle window.
    pub settle: Duration,
    pub online: CpuSet,
    /// `None` when there is nothing to judge by: under policy `none`, or while the checkpoint cannot be trusted.
    pub assignments: Option<&'a Assignments>,
    /// Kubelet's configuration, or its defaults if that could not be read.
    pub config: Cow<'a, KubeletConfig>,
    /// The containers that have a name, whether or not they run, in the order of their IDs. Bystanders may be left out.
    pub members: Vec<NamedContainer<'a>>,
    /// Every container that has a name, for the rare judgement that must look a bystander up.
    all_members: OnceCell<Vec<NamedContainer<'a>>>,
    cpuset_changes: &'a CpusetChanges,
    pub owners: Vec<Owner<'a>>,
    owners_by_cpu: BTreeMap<Cpu, Vec<usize>>,
    /// A cache of the containers that the pod-resources API lists with exclusive CPUs.
    listed_with_cpus: OnceCell<BTreeMap<ListedName<'a>, &'a CpuSet>>,
}

/// A container whose name is known. The rules call it a member.
pub(super) struct NamedContainer<'a> {
    pub id: &'a ContainerId,
    pub key: ContainerKey,
    pub subject: &'a Subject,
    pub container: &'a Container,
    pub pod: Option<&'a Pod>,
    pub change: &'a CpusetChange,
    pub promise: Option<&'a CpuSet>,
    /// The container's index in `RuleContext::owners`, if it is an owner.
    owner: Option<usize>,
}

/// A running container that has a promise, or qualifies for one.
pub(super) struct Owner<'a> {
    pub id: &'a ContainerId,
    pub key: ContainerKey,
    pub subject: Subject,
    pub container: &'a Container,
    /// Empty if the container qualifies for a promise and has none.
    pub promise: &'a CpuSet,
    pub standing: Standing,
}

/// Whether the rules apply to an owner.
pub(super) enum Standing {
    Judged,
    Exempt,
    /// The promise is uncertain, for the given reason, so it can be neither held nor broken.
    InDoubt(Text),
}

impl Owner<'_> {
    /// Whether the rules apply to this owner: it is neither exempt nor in doubt.
    pub(super) fn is_judged(&self) -> bool {
        matches!(self.standing, Standing::Judged)
    }
}

impl NamedContainer<'_> {
    pub(super) fn is_running(&self) -> bool {
        self.container.lifecycle == Lifecycle::Running
    }

    /// The CPUs on which the container's cpuset may still lag behind its desired cpuset at the time `at`.
    pub(super) fn settling(&self, context: &RuleContext, at: Timestamp) -> CpuSet {
        let follows_pool =
            self.container.stands_for_several() || context.terms(&self.key).is_some_and(|terms| terms.shares_pool);
        let owner = self.promise.filter(|_| !follows_pool).map(|_| &self.key);
        context.history.settling(owner, self.change.wrong_since, at)
    }

    /// The CPUs that the runtime may give the container beyond its desired cpuset.
    pub(super) fn extra_cpus(&self, context: &RuleContext) -> CpuSet {
        context.assignments.map_or_else(CpuSet::new, |all| extra_cpus(all, self.container, &self.change.shared_cpus))
    }
}

impl<'a> RuleContext<'a> {
    /// Indexes a view for the rules: finds the owners, and the owners of each CPU.
    pub(super) fn new(
        view: &'a NodeView,
        selected: &Selected<'a>,
        settings: &'a Settings,
        history: &'a PromiseHistory,
        cpuset_changes: &'a CpusetChanges,
        now: Timestamp,
    ) -> Self {
        let mut context = Self {
            view,
            settings,
            history,
            now,
            settle: settings.settle_window(view),
            online: view.topology.online(),
            assignments: None,
            config: view.kubelet.as_ref().map_or_else(Cow::default, Cow::Borrowed),
            members: Vec::new(),
            all_members: OnceCell::new(),
            cpuset_changes,
            owners: Vec::new(),
            owners_by_cpu: BTreeMap::new(),
            listed_with_cpus: OnceCell::new(),
        };
        if context.pins_cpus() {
            context.assignments = view.assignments.as_ref();
            for (id, container) in selected {
                if let Some(member) = context.named(id, container) {
                    let member = context.add_owner(member);
                    context.members.push(member);
                }
            }
            let nameless = nameless_owners(&context);
            let in_sandboxes = owners_in_sandboxes(&context);
            context.owners.extend(nameless.into_iter().chain(in_sandboxes));
        }
        context
    }

    /// Gathers what the rules need of a container; `None` if it has no name.
    fn named(&self, id: &'a ContainerId, container: &'a Container) -> Option<NamedContainer<'a>> {
        let (subject, key, change) = (container.subject()?, container.key()?, self.cpuset_changes.get(id)?);
        let promise = self.history.known().and_then(|known| known.get(&key)).map(|entry| &entry.cpus);
        Some(NamedContainer { id, pod: self.pod(&key), key, subject, container, change, promise, owner: None })
    }

    /// Adds `member` to `owners` if it is running and has, or qualifies for, a promise.
    fn add_owner(&mut self, mut member: NamedContainer<'a>) -> NamedContainer<'a> {
        if member.is_running() && (member.promise.is_some() || self.qualifies(&member)) {
            member.owner = Some(self.owners.len());
            let promise = member.promise.unwrap_or(&NO_CPUS);
            for cpu in promise.iter() {
                self.owners_by_cpu.entry(cpu).or_default().push(self.owners.len());
            }
            self.owners.push(Owner {
                id: member.id,
                key: member.key.clone(),
                subject: member.subject.clone(),
                container: member.container,
                promise,
                standing: standing(self, &member),
            });
        }
        member
    }

    /// Kubelet's CPU manager policy, if known.
    pub(super) fn policy(&self) -> Option<CpuPolicy> {
        self.view.policy.or(self.view.kubelet.as_ref().map(|kubelet| kubelet.cpu_policy))
    }

    /// Whether any allocator on this node makes promises, or may.
    pub(super) fn pins_cpus(&self) -> bool {
        self.follows_kubelets_rules() || self.view.has_other_allocator()
    }

    /// Whether requests alone earn a pod exclusive CPUs: under `manage`, or if kubelet's policy is static or unknown.
    pub(super) fn follows_kubelets_rules(&self) -> bool {
        self.view.mode == Mode::Manage || self.policy() != Some(CpuPolicy::None)
    }

    /// The terms of the container's promise, if an allocator other than kubelet or `manage` made it.
    pub(super) fn terms(&self, key: &ContainerKey) -> Option<&'a Terms> {
        self.history.known()?.terms.get(key)
    }

    /// The allocator that made the container's promise.
    pub(super) fn authority(&self, key: &ContainerKey) -> Authority {
        let own = if self.view.mode == Mode::Manage { Authority::Manage } else { Authority::Kubelet };
        self.terms(key).map_or(own, |terms| terms.authority)
    }

    /// The shared pool by the last trusted assignments, or every online CPU if nothing pins CPUs.
    pub(super) fn shared_pool(&self) -> CpuSet {
        match self.history.known() {
            _ if !self.pins_cpus() => self.online.clone(),
            Some(known) => known.shared.clone(),
            None => CpuSet::new(),
        }
    }

    /// The reserved CPUs: from kubelet's configured list, else its allocatable CPUs, else its reserved amount.
    pub(super) fn reserved(&self) -> Option<CpuSet> {
        let configured = Some(self.config.reserved_cpus.clone()).filter(|cpus| !cpus.is_empty());
        let allocatable = self
            .view
            .pod_resources
            .as_ref()
            .map(|pod_resources| &pod_resources.allocatable)
            .filter(|cpus| !cpus.is_empty());
        let by_amount = || Some(reserved_cpus(&self.view.topology, self.view.kubelet.as_ref()?));
        configured.or_else(|| Some(&self.online - allocatable?)).or_else(by_amount)
    }

    /// The owners that the rules apply to.
    pub(super) fn judged(&self) -> impl Iterator<Item = &Owner<'a>> {
        self.owners.iter().filter(|owner| owner.is_judged())
    }

    /// The containers that are promised `cpu`.
    pub(super) fn owners_of(&self, cpu: Cpu) -> impl Iterator<Item = &Owner<'a>> {
        self.owners_by_cpu.get(&cpu).into_iter().flatten().map(|&index| &self.owners[index])
    }

    /// The named container with this ID.
    pub(super) fn member(&self, id: &ContainerId) -> Option<&NamedContainer<'a>> {
        let position = |members: &[NamedContainer]| members.binary_search_by_key(&id, |member| member.id).ok();
        if let Some(index) = position(&self.members) {
            return Some(&self.members[index]);
        }
        self.view.containers.get(id).filter(|_| self.pins_cpus())?.subject()?;
        let all = || self.view.containers.iter().filter_map(|(id, container)| self.named(id, container)).collect();
        let all = self.all_members.get_or_init(all);
        Some(&all[position(all)?])
    }

    /// The container's entry among the owners, if it has or qualifies for a promise.
    pub(super) fn as_owner(&self, member: &NamedContainer) -> Option<&Owner<'a>> {
        member.owner.map(|index| &self.owners[index])
    }

    /// The container's exclusive CPUs according to the pod-resources API. `None` if it is not listed.
    pub(super) fn listed_cpus(&self, subject: &Subject) -> Option<&'a CpuSet> {
        /// A container's key in the pod-resources API.
        fn names(subject: &Subject) -> ListedName<'_> {
            (&subject.pod, &subject.container, &subject.namespace)
        }
        let listed = &self.view.pod_resources.as_ref()?.containers;
        let all = || listed.iter().map(|(subject, cpus)| (names(subject), cpus));
        // Nearly every lookup is for one of the few containers with exclusive CPUs, so only those are cached.
        let pinned = self.listed_with_cpus.get_or_init(|| all().filter(|(_, cpus)| !cpus.is_empty()).collect());
        let wanted = names(subject);
        pinned.get(&wanted).copied().or_else(|| Some(all().find(|(name, _)| *name == wanted)?.1))
    }

    /// Whether `manage` lacks the API server, and so can neither apply nor refuse a resize.
    pub(super) fn manage_is_paused(&self) -> bool {
        self.view.mode == Mode::Manage && !self.view.is_up(Source::Pods)
    }

    /// Whether `repair` or `manage` has already reported `kind` for the container.
    pub(super) fn has_notice(&self, key: &ContainerKey, kind: FindingKind) -> bool {
        self.view.notices.iter().any(|notice| notice.kind == kind && notice.container.as_ref() == Some(key))
    }

    /// The container's pod, if the API server has reported it.
    pub(super) fn pod(&self, key: &ContainerKey) -> Option<&'a Pod> {
        self.view.pods.get(&key.pod).map(AsRef::as_ref)
    }

    /// The noise budget from the pod's annotation, or else the node's.
    pub(super) fn noise_budget(&self, key: &ContainerKey) -> Option<Share> {
        let own = self.pod(key).and_then(|pod| pod.annotation(NOISE_BUDGET_ANNOTATION)?.raw().parse().ok());
        own.or(self.settings.noise_budget)
    }

    /// Whether the container is assigned its pod's shared pool, and so has no CPU count of its own.
    pub(super) fn is_in_pod_pool(&self, key: &ContainerKey) -> bool {
        if !self.history.known().is_some_and(|known| known.pod_sets.contains_key(&key.pod)) {
            return false;
        }
        // A pod set proves that kubelet's settings allow one, whatever is known of its configuration.
        let own_resources = self.pod(key).and_then(|pod| Some(&pod.container(&key.container)?.1.resources));
        let allocated = self.view.allocated.get(&key.pod).and_then(|pod| pod.containers.get(&key.container));
        !allocated.or(own_resources).is_some_and(|resources| {
            let (requests, limits) = (&resources.requests, &resources.limits);
            requests.cpu().is_some_and(|cpu| cpu.whole().is_some() && limits.cpu() == Some(cpu))
                && requests.memory().is_some_and(|memory| limits.memory() == Some(memory))
        })
    }

    /// Whether a container with no promise qualifies for exclusive CPUs.
    fn qualifies(&self, member: &NamedContainer) -> bool {
        // Most containers return here, before the more expensive lookups.
        if !self.follows_kubelets_rules() || member.pod.is_some_and(|pod| qos_class(pod) != QosClass::Guaranteed) {
            return false;
        }
        if member.pod.is_some() && is_pinned_by_runtime(self.view, member.pod) {
            return false;
        }
        let granted = self.view.granted(&member.key);
        // A shared container that `manage` refused to make exclusive was never promised anything.
        if granted.is_some_and(|cpus| cpus.whole().is_none())
            || self.has_notice(&member.key, FindingKind::ResizeRefused)
            || self.has_notice(&member.key, FindingKind::LooksPinned)
        {
            return false;
        }
        let pod = if self.view.is_up(Source::Pods) {
            member.pod.filter(|pod| !pod.is_ending()).map(Cow::Borrowed)
        } else {
            self.pod_from_kubelet(member).map(Cow::Owned)
        };
        // Whether a pod-level budget turns exclusive CPUs off depends on kubelet's gates.
        pod.filter(|pod| self.view.kubelet.is_some() || !pod.has_pod_budget()).is_some_and(|pod| {
            matches!(placement(&pod, &member.key.container, granted, &self.config), Placement::Exclusive(_))
        })
    }

    /// Rebuilds the pod from kubelet's record of allocated resources, for when the API server is down.
    ///
    /// That record outlives the pod and omits init containers, so the pod-resources API must still list the container
    /// and its cgroup must be a Guaranteed one.
    fn pod_from_kubelet(&self, member: &NamedContainer) -> Option<Pod> {
        let allocated = self.view.allocated.get(&member.key.pod)?;
        if !cgroup_path::is_guaranteed(&member.container.cgroup) {
            return None;
        }
        self.listed_cpus(member.subject)?;
        let mut pod = Pod::default();
        pod.spec.resources.clone_from(&allocated.budget);
        pod.spec.containers = (allocated.containers.iter())
            .map(|(name, resources)| ContainerSpec {
                name: name.clone(),
                resources: resources.clone(),
                ..ContainerSpec::default()
            })
            .collect();
        Some(pod)
    }
}

pub(super) const SHARES_SANDBOX: &str =
    "its pod's containers all run in one sandbox, as under gVisor or Kata, where the host cannot tell them apart";

/// Whether an owner is judged, exempt or in doubt.
fn standing(context: &RuleContext, member: &NamedContainer) -> Standing {
    match context.settings.exemptions.matches(member.subject, member.pod) {
        Some(true) => return Standing::Exempt,
        None => return Standing::InDoubt("an --exempt selector may cover it, and its labels are not known".into()),
        Some(false) => {}
    }
    if let Some(error) = &member.container.unreadable {
        return Standing::InDoubt(format!("a cgroup below its own cannot be read: {}", error.raw()).into());
    }
    // If the cgroup matches the pod-resources API, the checkpoint is just stale and every finding would be false.
    match dispute(context, member) {
        Some(cpus) if *cpus == member.container.effective => Standing::InDoubt(disagreement(cpus)),
        _ => Standing::Judged,
    }
}

/// The reason for `unknown` when the pod-resources API and the checkpoint disagree.
pub(super) fn disagreement(listed_cpus: &CpuSet) -> Text {
    format!("kubelet's pod-resources API gives it {}, and its checkpoint says otherwise", named(listed_cpus)).into()
}

/// The container's CPUs in the pod-resources API, if that response is newer than the checkpoint and differs from it.
pub(super) fn dispute<'a>(context: &RuleContext<'a>, member: &NamedContainer) -> Option<&'a CpuSet> {
    let is_newer = context.view.pod_resources.as_ref()?.asked > context.history.changed();
    if !is_newer
        || context.view.mode == Mode::Manage
        || context.assignments.is_none()
        || context.terms(&member.key).is_some()
        || context.is_in_pod_pool(&member.key)
    {
        return None;
    }
    context
        .listed_cpus(member.subject)
        .filter(|&cpus| member.promise.map_or(!cpus.is_empty(), |promise| promise != cpus))
}

/// The owners that share a gVisor or Kata sandbox, other than the container that the sandbox is named after.
fn owners_in_sandboxes<'a>(context: &RuleContext<'a>) -> Vec<Owner<'a>> {
    let mut owners = Vec::new();
    for sandbox in context.members.iter().filter(|member| member.container.stands_for_several() && member.is_running())
    {
        let entries = context.history.known().and_then(|known| known.containers.get(&sandbox.key.pod));
        for (name, entry) in entries.into_iter().flatten().filter(|(name, _)| **name != sandbox.key.container) {
            if matches!(sandbox.pod.and_then(|pod| pod.container(name)), Some((ContainerRole::Init, _))) {
                continue;
            }
            let subject = Subject { container: name.clone(), ..sandbox.subject.clone() };
            let standing = match context.settings.exemptions.matches(&subject, sandbox.pod) {
                Some(true) => Standing::Exempt,
                _ => Standing::InDoubt(SHARES_SANDBOX.into()),
            };
            let (id, container) = (sandbox.id, sandbox.container);
            owners.push(Owner { id, key: subject.key(), subject, container, promise: &entry.cpus, standing });
        }
    }
    owners
}

/// Owners in pods that run more than a sandbox but have no named container. If omitted, they would look healthy.
fn nameless_owners<'a>(context: &RuleContext<'a>) -> Vec<Owner<'a>> {
    let Some(known) = context.history.known() else { return Vec::new() };
    let promised = context.members.iter().filter(|member| member.promise.is_some());
    if promised.map(|member| &member.container.pod).collect::<BTreeSet<_>>().len() == known.containers.len() {
        return Vec::new();
    }
    let pods = context.members.iter().map(|member| &member.container.pod);
    let named: BTreeSet<&PodUid> = pods.collect();
    let mut nameless = BTreeMap::<&PodUid, Vec<(&ContainerId, &Container)>>::new();
    for (id, container) in &context.view.containers {
        let overdue = container.created.is_none_or(|created| after(created, context.settle) < context.now);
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
