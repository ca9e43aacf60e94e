//! `manage` beyond cpusets: notice of a shrink, devices, memory, pod sets, the condition, and answers to the runtime.

use super::bench::Bench;
use super::*;
use crate::enforce::{Job, OnNoRoom, Placements, RuntimeContainer, RuntimeResources};
use crate::kubelet::config::{MemoryPolicy, TopologyScope};
use crate::model::AllocatedPod;
use crate::pod::SHRINK_NOTICE_ANNOTATION;
use crate::time::{Duration, after};
use crate::topology::NumaId;
use crate::view::MemoryAmount;

const GIB: u64 = 1 << 30;

impl Bench {
    pub(super) fn config(&mut self) -> &mut KubeletConfig {
        self.view.kubelet.as_mut().unwrap()
    }

    pub(super) fn placements(&self) -> Placements {
        self.manage.placements(&self.view).unwrap()
    }

    /// Adds a pod that is in the API and has no container yet.
    pub(super) fn schedule(&mut self, pod: &str, cpu: &str) -> &mut Pod {
        self.view.start(pod, cpu, "");
        self.view.containers.remove(pod);
        self.view.pod(pod)
    }

    /// The reason of the pod's condition, if the condition needs updating.
    fn reason(&self, pod: &str) -> Option<String> {
        Some(self.manage.conditions(&self.view).remove(pod)??.reason.to_string())
    }

    /// A bench where each NUMA node has `bytes` of ordinary memory and 1 GiB of huge pages free.
    fn with_free_memory(policy: TopologyPolicy, bytes: u64) -> Self {
        let mut bench = Self::new();
        bench.config().topology_policy = policy;
        let free = MemoryAmount { ordinary: bytes, huge: [(2 << 20, GIB)].into() };
        bench.view.free_memory = [0, 1].map(|node| (NumaId(node), free.clone())).into();
        bench
    }

    /// Like `schedule`, for a pod that asks for its memory to be bound.
    fn schedule_bound(&mut self, pod: &str) -> &mut Pod {
        self.schedule(pod, "1");
        self.view.annotate(pod, "pinwarden.io/bind-memory", "true");
        self.view.pod(pod)
    }

    /// Whether the pod's memory is bound to NUMA nodes.
    fn is_bound(&self, pod: &str) -> bool {
        self.placements().containers[&key(pod)].memory.is_some()
    }
}

/// A Guaranteed container as the runtime describes it at creation.
pub(super) fn runtime_container(pod: &str, whole_cpus: Option<usize>) -> RuntimeContainer {
    let resources = RuntimeResources {
        cpu_request: whole_cpus.map(crate::quantity::Quantity::from_whole),
        memory_limit: Some(GIB),
        ..RuntimeResources::default()
    };
    RuntimeContainer { id: pod.into(), subject: subject(pod), resources, ..RuntimeContainer::default() }
}

#[test]
fn a_shrink_is_announced_first_also_across_a_restart_and_for_a_minute_at_most() {
    // Each call of `settle` takes 20 s.
    for (notice, settlings) in [("30s", 1), ("24h", 3), ("soon", 0), ("-5s", 0)] {
        let mut bench = Bench::new();
        bench.view.annotate("du", SHRINK_NOTICE_ANNOTATION, notice);
        assert_eq!(bench.resize("du", "4"), ["store", "web 0-1,6-11", "du 2-5"]);
        bench.view.grant("du", "2");
        for _ in 0..settlings {
            bench.settle();
            let coming = bench.placements().containers[&key("du")].coming.clone().unwrap().0;
            assert_eq!((bench.view.cpuset("du"), coming), ("2-5".into(), cpus("2-3")), "{notice}");
            assert_eq!(bench.reason("du").unwrap(), "ShrinkAnnounced");
            bench.restart();
        }
        bench.settle();
        assert_eq!(bench.view.cpuset("du"), "2-3", "{notice}");
    }
}

#[test]
fn the_next_deadline_is_an_announced_shrink_or_a_retry_and_nothing_at_rest() {
    let mut bench = Bench::new();
    bench.view.annotate("du", SHRINK_NOTICE_ANNOTATION, "30s");
    bench.resize("du", "4");
    assert_eq!(bench.manage.next_deadline(bench.now), None);

    let decided = after(bench.now, Duration::from_secs(1));
    bench.resize("du", "2");
    assert_eq!(bench.manage.next_deadline(bench.now), Some(after(decided, Duration::from_secs(30))));
    bench.settle();
    bench.settle();

    // The runtime can write its own, older cpuset just after `manage` has written.
    bench.view.set_cpuset("web", "0-11");
    assert!(matches!(bench.manage.decide(&bench.view, bench.now), Some(Job::Write(_))));
    assert!(bench.manage.decide(&bench.view, bench.now).is_none());
    let retry = bench.manage.next_deadline(bench.now).unwrap();
    assert_eq!(retry, after(bench.now, Duration::from_secs(1)));
    assert!(matches!(bench.manage.decide(&bench.view, retry), Some(Job::Write(_))));
}

#[test]
fn a_shrink_that_is_withdrawn_is_no_longer_announced() {
    let mut bench = Bench::new();
    bench.view.annotate("du", SHRINK_NOTICE_ANNOTATION, "30s");
    for cpu in ["4", "2", "4"] {
        bench.resize("du", cpu);
    }
    assert_eq!((bench.view.cpuset("du").as_str(), &bench.placements().containers[&key("du")].coming), ("2-5", &None));
}

#[test]
fn cpus_go_beside_devices_once_kubelet_has_chosen_those() {
    for (policy, grown) in [(TopologyPolicy::SingleNumaNode, 2), (TopologyPolicy::BestEffort, 7)] {
        let mut bench = Bench::with_free_memory(policy, 0);
        bench.schedule("vf", "2").spec.containers[0]
            .resources
            .limits
            .0
            .insert("example.com/vf".into(), "1".parse().unwrap());
        bench.settle();
        assert!(!runtime_container("vf", Some(2)).is_decided(&bench.placements()));

        bench.view.devices.insert(key("vf"), [NumaId(1)].into());
        bench.view.allocated = Arc::new([("vf".into(), AllocatedPod::default())].into());
        bench.settle();
        assert_eq!(bench.placements().due(&key("vf")), &cpus("6-7"));
        bench.resize("vf", "7");
        assert_eq!(bench.placements().due(&key("vf")).len(), grown);
    }
}

#[test]
fn memory_is_bound_only_on_request_before_the_start_and_while_all_that_is_bound_fits() {
    let mut bench = Bench::with_free_memory(TopologyPolicy::SingleNumaNode, 2 * GIB);
    bench.schedule("unasked", "1");
    for pod in ["first", "second"] {
        bench.schedule_bound(pod);
        bench.settle();
    }
    assert_eq!(["du", "unasked", "first", "second"].map(|pod| bench.is_bound(pod)), [false, false, true, false]);

    for (huge, memory_policy, is_bound) in
        [("1Gi", MemoryPolicy::None, true), ("2Gi", MemoryPolicy::None, false), ("1Gi", MemoryPolicy::Static, false)]
    {
        let mut bench = Bench::with_free_memory(TopologyPolicy::BestEffort, 8 * GIB);
        bench.config().memory_policy = memory_policy;
        bench.schedule_bound("dpdk").spec.containers[0]
            .resources
            .limits
            .0
            .insert("hugepages-2Mi".into(), huge.parse().unwrap());
        bench.settle();
        assert_eq!(bench.is_bound("dpdk"), is_bound, "{huge}");
    }
}

#[test]
fn a_bound_container_keeps_its_nodes_and_may_not_outgrow_them() {
    let mut bench = Bench::with_free_memory(TopologyPolicy::SingleNumaNode, 4 * GIB);
    bench.schedule_bound("db");
    bench.settle();
    let mut container = runtime_container("db", Some(1));
    let created = container.create(&bench.placements(), OnNoRoom::Reject).unwrap().unwrap();
    assert_eq!(created.memory_nodes, [NumaId(0)].into());
    (container.resources.cpus, container.resources.memory_nodes) = (created.cpus, created.memory_nodes);
    for (gib, fits) in [(2, true), (4, false)] {
        bench.view.pod("db").spec.containers[0]
            .resources
            .limits
            .0
            .insert("memory".into(), format!("{gib}Gi").parse().unwrap());
        bench.settle();
        let asked = RuntimeResources { memory_limit: Some(gib * GIB), ..RuntimeResources::default() };
        let updated = container.update(&asked, &bench.placements());
        assert_eq!(updated.ok().map(|update| update.unwrap().memory_nodes.len()), fits.then_some(0));
    }
}

/// Gives pod `set` a granted pod-level request of `cpu` and a second container, and enables pod sets.
fn set_pod_budget(bench: &mut Bench, cpu: &str) {
    let config = bench.config();
    (config.topology_policy, config.topology_scope) = (TopologyPolicy::BestEffort, TopologyScope::Pod);
    config.feature_gates.insert("PodLevelResourceManagers".into(), true);
    let pod = bench.view.pod("set");
    pod.spec.resources = serde_json::from_value(resources(cpu)).unwrap();
    pod.spec.containers.resize(2, serde_json::from_value(json!({"name": "side"})).unwrap());
    pod.status.allocated_resources = pod.spec.resources.clone().unwrap().requests;
}

#[test]
fn a_pod_set_is_shared_out_resized_and_freed_whole() {
    let mut bench = Bench::new();
    bench.view.start("set", "2", "");
    let side = ContainerKey { pod: "set".into(), container: "side".into() };
    for (budget, pool, shared) in [("3", 1, 7), ("5", 3, 5), ("3", 1, 7)] {
        set_pod_budget(&mut bench, budget);
        bench.restart();
        bench.settle();
        let placements = bench.placements();
        assert_eq!(
            [placements.due(&key("set")), placements.due(&side), &placements.shared].map(crate::cpuset::CpuSet::len),
            [2, pool, shared]
        );
        assert_eq!(bench.reason("set").unwrap(), "Assigned");
    }
    bench.view.end("set");
    bench.settle();
    assert_eq!(bench.view.cpuset("web"), "0-1,4-11");
}

#[test]
fn a_store_of_the_first_release_moves_no_pod_that_runs() {
    let mut bench = Bench::new();
    let old = json!({"shared": "0-1,4-11", "exclusive": {"du/app": {"cpus": "2-3", "baseline": "2-3"}}, "fractional": ["web/app"]});
    bench.disk = Some(crate::sealed::seal(1, &old));
    bench.view.start("set", "2", "0-1,4-11");
    set_pod_budget(&mut bench, "3");
    for _ in 0..2 {
        bench.restart();
        bench.settle();
        assert_eq!(["du", "set", "web"].map(|pod| bench.view.cpuset(pod)), ["2-3", "0-1,4-11", "0-1,4-11"]);
        assert!(bench.notices().starts_with("looks_pinned"), "{}", bench.notices());
    }
}

#[test]
fn the_condition_is_true_only_for_what_was_granted_and_is_in_place() {
    let mut bench = Bench::new();
    assert_eq!((bench.reason("du").as_deref(), bench.reason("web")), (Some("Assigned"), None));
    let due = bench.manage.conditions(&bench.view).remove("du").unwrap();
    bench.view.pod("du").status.conditions.extend(due);
    assert_eq!(bench.reason("du"), None);

    bench.view.pod("du").spec.containers[0].resources = serde_json::from_value(resources("4")).unwrap();
    assert_eq!(bench.reason("du").unwrap(), "ResizePending");
    bench.unwritable = Some("du");
    for (cpu, reason) in [("1", "ResizeInfeasible"), ("12", "ResizeDeferred"), ("4", "Moving")] {
        bench.resize("du", cpu);
        assert_eq!(bench.reason("du").unwrap(), reason);
    }
    bench.unwritable = None;
    bench.schedule("big", "11");
    bench.settle();
    assert_eq!(bench.reason("big").unwrap(), "NoRoom");
}

#[test]
fn what_cannot_be_stored_is_not_promised_to_the_runtime() {
    let mut bench = Bench::new();
    bench.unwritable = Some("disk");
    bench.schedule("new", "2");
    bench.settle();
    let placements = bench.placements();
    assert!(runtime_container("new", Some(2)).is_decided(&placements));
    assert!(
        runtime_container("new", Some(2)).create(&placements, OnNoRoom::Reject).unwrap_err().raw().contains("full")
    );
    for (container, choice) in
        [(runtime_container("new", Some(2)), OnNoRoom::Unpinned), (runtime_container("small", None), OnNoRoom::Reject)]
    {
        let started = container.create(&placements, choice).unwrap().unwrap();
        assert_eq!((started.cpus, started.quota), (cpus("0-1,4-11"), crate::enforce::QuotaChange::Keep));
    }
}

#[test]
fn a_container_that_was_created_before_a_promise_does_not_start_on_it() {
    let (mut bench, mut late) = (Bench::new(), runtime_container("late", None));
    late.resources.cpus = late.create(&bench.placements(), OnNoRoom::Unpinned).unwrap().unwrap().cpus;
    assert!(late.may_start(&bench.placements()));
    bench.resize("du", "4");
    assert!(!late.may_start(&bench.placements()));
    bench.view.start("late", "100m", "0-1,4-11");
    bench.settle();
    assert!(late.may_start(&bench.placements()));
    let update = late.update(&RuntimeResources::default(), &bench.placements());
    assert_eq!(update.unwrap().unwrap().cpus, cpus("0-1,6-11"), "the runtime's record is corrected as it is used");
}

#[test]
fn another_plugins_choice_is_not_set_a_second_time() {
    let (bench, mut container) = (Bench::new(), runtime_container("claimed", Some(2)));
    container.resources.cpus = cpus("8-9");
    assert_eq!(container.create(&bench.placements(), OnNoRoom::Reject), Ok(None));
}

#[test]
fn the_runtime_sends_nobody_onto_cpus_that_another_has_failed_to_leave() {
    let mut bench = Bench::new();
    let updated = |bench: &Bench| {
        runtime_container("du", Some(2))
            .update(&RuntimeResources::default(), &bench.placements())
            .unwrap()
            .unwrap()
            .cpus
    };
    bench.unwritable = Some("web");
    bench.resize("du", "4");
    assert_eq!(updated(&bench), cpus("2-3"));

    bench.unwritable = None;
    bench.settle();
    assert_eq!(updated(&bench), cpus("2-5"));
    bench.unwritable = Some("du");
    bench.resize("du", "2");
    let mut late = runtime_container("late", None);
    late.resources.cpus = late.create(&bench.placements(), OnNoRoom::Unpinned).unwrap().unwrap().cpus;
    assert!(!late.may_start(&bench.placements()));
    assert_eq!(updated(&bench), cpus("2-3"));
}

#[test]
fn an_init_container_that_runs_again_on_a_full_node_uses_its_pods_cpus() {
    let mut bench = Bench::new();
    bench.schedule("big", "9");
    bench.settle();
    let init = json!({"name": "init", "resources": resources("2")});
    bench.view.pod("big").spec.init_containers.push(serde_json::from_value(init).unwrap());
    bench.settle();
    let placements = bench.placements();
    let own = placements.due(&ContainerKey { pod: "big".into(), container: "init".into() });
    assert!(own.len() == 2 && own.is_subset(placements.due(&key("big"))), "{own}");
}

#[test]
fn what_is_stored_is_still_given_out_while_the_cgroups_cannot_be_read() {
    let mut bench = Bench::new();
    bench.view.sources.insert(Source::Cgroups, SourceState::Down("away".into()));
    bench.settle();
    assert!(bench.placements().stalled.is_some() && *bench.placements().due(&key("du")) == cpus("2-3"));
}
