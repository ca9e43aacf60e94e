use super::*;
use crate::cpuset::CpuSet;
use crate::enforce::{OrderOutcome, Repair};
use crate::ids::Pid;
use crate::judge::{Exemptions, Judge, Settings};
use crate::model::{Assignment, Assignments, Authority, Cause, FindingKind, Terms};
use crate::pod::REPAIR_ANNOTATION;
use crate::promises::{Record, merge};
use crate::time::{Duration, Timestamp, after};
use crate::view::{CpusetWrite, Lifecycle, PodResourcesAnswer};

const AGENT: Pid = Pid(1000);
const POOL: &str = "0-1,4-11";

/// The real judge and `repair`, with `owner` on CPUs 2-3 and `web` on the shared pool.
struct Bench {
    view: NodeView,
    judge: Judge,
    repair: Repair,
    now: Timestamp,
    /// The outcome that every order gets.
    outcome: OrderOutcome,
    /// Kubelet's in-memory assignments, if they differ from its checkpoint.
    memory: Option<Assignments>,
}

impl Bench {
    fn new() -> Self {
        Self::with(&Settings::default())
    }

    fn with(settings: &Settings) -> Self {
        let mut bench = Self {
            view: node(CpuPolicy::Static),
            judge: Judge::new(settings.clone()),
            repair: Repair::new(settings.clone(), AGENT),
            now: Timestamp::from_second(1_000_000).unwrap(),
            outcome: OrderOutcome::Written,
            memory: None,
        };
        bench.view.start("owner", "2", "2-3");
        bench.view.start("web", "100m", POOL);
        bench.promise(&[("owner", "2-3")]);
        assert_eq!(bench.run(30), [""; 0]);
        bench
    }

    /// Replaces kubelet's checkpoint with these pairs of pod and CPU list.
    fn promise(&mut self, promises: &[(&str, &str)]) {
        self.view.assignments = Some(checkpoint(promises));
    }

    /// Simulates process `pid` writing the pod's cpuset.
    fn write(&mut self, pod: &str, cpuset: &str, pid: Pid) {
        self.view.set_cpuset(pod, cpuset);
        let (cgroup, writer) = (format!("/{pod}").into(), Cause { pid, comm: "tuned".into(), ..Cause::default() });
        self.view.activity.writes.push(CpusetWrite { at: self.now, cgroup, applied: Some(cpus(cpuset)), writer });
    }

    /// Simulates a process other than the agent writing the pod's cpuset.
    fn foreign_write(&mut self, pod: &str, cpuset: &str) {
        self.write(pod, cpuset, Pid(7));
    }

    /// Starts pod `new` with a promise of CPUs 4-5.
    fn admit(&mut self) {
        self.view.start("new", "2", "4-5");
        self.promise(&[("owner", "2-3"), ("new", "4-5")]);
    }

    /// Removes pod `new` and its promise.
    fn remove(&mut self) {
        self.view.end("new");
        self.promise(&[("owner", "2-3")]);
    }

    /// Runs the judge and `repair` once a second, and returns each order as `purpose container cpus`.
    fn run(&mut self, seconds: u64) -> Vec<String> {
        let mut ordered = Vec::new();
        for _ in 0..seconds {
            self.view.activity.from = self.now;
            self.now = after(self.now, Duration::from_secs(1));
            let memory = self.memory.as_ref().or(self.view.assignments.as_ref()).unwrap();
            let listed =
                |pod: &str| (subject(pod), memory.get(&key(pod)).map(|entry| entry.cpus.clone()).unwrap_or_default());
            let containers = self.view.pods.keys().map(|pod| listed(pod.raw())).collect();
            self.view.pod_resources =
                Some(PodResourcesAnswer { asked: self.now, containers, allocatable: cpus("1-11") });
            let status = self.judge.judge(&self.view, self.now).status;
            self.repair.observe(&self.view, self.now);
            self.view.activity.writes.clear();
            for order in self.repair.decide(&self.view, &status, self.now).unwrap_or_default() {
                if self.outcome == OrderOutcome::Written {
                    self.write(order.container.raw(), &order.cpus.to_string(), AGENT);
                }
                self.repair.done(&order, &self.outcome, self.now);
                ordered.push(format!("{} {} {}", order.purpose, order.container, order.cpus));
            }
        }
        ordered
    }
}

/// Assignments with these pairs of pod and CPU list, and all other CPUs shared.
fn checkpoint(promises: &[(&str, &str)]) -> Assignments {
    let entry = |list| [("app".into(), Assignment { cpus: cpus(list), baseline: None })].into();
    let containers = promises.iter().map(|&(pod, list)| (pod.into(), entry(list))).collect();
    let assignments = Assignments { containers, ..Assignments::default() };
    Assignments { shared: &cpus("0-11") - &assignments.assigned(), ..assignments }
}

#[test]
fn a_drift_gets_kubelets_value_back_once() {
    for (pod, cpuset, due) in
        [("owner", "0-11", "2-3"), ("owner", "2", "2-3"), ("web", "0-11", POOL), ("web", "8", POOL)]
    {
        let mut bench = Bench::new();
        bench.foreign_write(pod, cpuset);
        assert_eq!(bench.run(1), [format!("mend {pod} {due}")]);
        assert_eq!(bench.run(60), [""; 0]);
    }
}

#[test]
fn nothing_is_written_without_consent_or_knowledge() {
    type Obstacle = fn(&mut Bench, &str);
    let obstacles: [(&str, Obstacle); 9] = [
        ("its opt-out", |bench, pod| bench.view.annotate(pod, REPAIR_ANNOTATION, "off")),
        ("the owner's opt-out", |bench, _| bench.view.annotate("owner", REPAIR_ANNOTATION, "off")),
        ("an exemption", |bench, _| {
            *bench =
                Bench::with(&Settings { exemptions: Exemptions(vec!["ns".parse().unwrap()]), ..Settings::default() });
        }),
        ("no API server", |bench, _| drop(bench.view.sources.remove(&Source::Pods))),
        ("no witness", |bench, _| drop(bench.view.sources.remove(&Source::PodResources))),
        ("policy none", |bench, _| bench.view.policy = Some(CpuPolicy::None)),
        ("a checkpoint that lacks a change", |bench, _| bench.memory = Some(checkpoint(&[("owner", "6-7")]))),
        ("a checkpoint that lacks a removal", |bench, _| bench.memory = Some(checkpoint(&[]))),
        ("a container that is starting", |bench, pod| bench.view.container(pod).lifecycle = Lifecycle::Starting),
    ];
    for (name, obstacle) in obstacles {
        for pod in ["owner", "web"] {
            let mut bench = Bench::new();
            obstacle(&mut bench, pod);
            bench.foreign_write(pod, "0-11");
            assert_eq!(bench.run(60), [""; 0], "{pod}, with {name}");
        }
    }
}

#[test]
fn an_eviction_is_the_only_write_when_a_pod_comes_and_goes() {
    let mut bench = Bench::new();
    bench.admit();
    assert_eq!(bench.run(5), ["evict web 0-1,6-11"]);
    bench.foreign_write("web", "0-1,6-11");
    bench.run(5);
    bench.remove();
    assert_eq!(bench.run(10), [""; 0]);
    bench.foreign_write("web", POOL);
    assert_eq!(bench.run(60), [""; 0]);
}

#[test]
fn pods_that_take_the_same_cpus_in_turn_are_no_second_writer() {
    let mut bench = Bench::new();
    for _ in 0..10 {
        bench.admit();
        assert_eq!(bench.run(2), ["evict web 0-1,6-11"]);
        bench.foreign_write("web", "0-1,6-11");
        bench.remove();
        bench.run(1);
        bench.foreign_write("web", POOL);
        bench.run(1);
    }
    assert_eq!(bench.repair.notices(), []);
}

#[test]
fn cpus_go_back_when_kubelet_never_knew_that_they_were_taken() {
    let mut bench = Bench::new();
    bench.admit();
    bench.run(1);
    bench.remove();
    assert_eq!(bench.run(1), [format!("give_back web {POOL}")]);
}

#[test]
fn a_debug_container_is_left_alone_until_it_is_on_promised_cpus() {
    let mut bench = Bench::new();
    let spec = &mut bench.view.pod("web").spec;
    spec.ephemeral_containers = std::mem::take(&mut spec.containers);
    bench.view.end("owner");
    bench.promise(&[]);
    assert_eq!(bench.run(60), [""; 0]);
    bench.view.start("new", "2", "4-5");
    bench.promise(&[("new", "4-5")]);
    assert_eq!(bench.run(60), ["evict web 0-3,6-11"]);
    bench.view.end("new");
    bench.promise(&[]);
    assert_eq!(bench.run(1), ["give_back web 0-11"]);
}

#[test]
fn a_persistent_writer_wins_and_is_named_until_it_stops() {
    for pod in ["owner", "web"] {
        let mut bench = Bench::new();
        let mut allocation = || {
            bench.foreign_write(pod, "0-11");
            bench.run(10).len()
        };
        assert_eq!((0..100).map(|_| allocation()).sum::<usize>(), 5);
        let [notice] = bench.repair.notices() else { panic!("{:?}", bench.repair.notices()) };
        assert_eq!((notice.kind, notice.container.clone()), (FindingKind::RepairContested, Some(key("owner"))));
        assert_eq!(notice.cause.as_ref().unwrap().pid, Pid(7));
        assert_eq!(bench.run(400).len(), 1);
        assert_eq!(bench.repair.notices(), []);
    }
}

#[test]
fn a_dry_run_speaks_once_and_a_failure_is_retried_ever_less_often() {
    for (outcome, attempts) in [(OrderOutcome::DryRun, 1), (OrderOutcome::Failed("busy".into()), 8)] {
        let mut bench = Bench { outcome, ..Bench::new() };
        bench.foreign_write("owner", "0-11");
        assert_eq!(bench.run(64).len(), attempts);
        assert_eq!(bench.repair.notices(), []);
    }
}

#[test]
fn whatever_happens_only_kubelets_value_is_written_and_the_node_ends_up_right() {
    for seed in 0..10 {
        let (mut random, mut bench) = (fastrand::Rng::with_seed(seed), Bench::new());
        for _ in 0..30 {
            let some: CpuSet = cpus("0-11").iter().filter(|_| random.bool()).collect();
            match random.u8(..3) {
                0 if bench.view.pods.contains_key("new") => bench.remove(),
                0 => bench.admit(),
                _ if some.is_empty() => {}
                turn => bench.foreign_write(if turn == 1 { "owner" } else { "web" }, &some.to_string()),
            }
            for order in bench.run(random.u64(1..4)) {
                let [_, pod, written] = order.split(' ').collect::<Vec<_>>()[..] else { panic!("{order}") };
                assert_eq!(*bench.view.assignments.as_ref().unwrap().due(&key(pod)), cpus(written), "seed {seed}");
            }
        }
        bench.run(330);
        let pool = bench.view.assignments.as_ref().unwrap().shared.to_string();
        assert_eq!([bench.view.cpuset("owner"), bench.view.cpuset("web")], ["2-3", &pool], "seed {seed}");
    }
}

#[test]
fn a_shared_container_that_was_always_pinned_stays_so_until_it_is_in_the_way() {
    let mut bench = Bench::new();
    bench.view.start("pinned", "100m", "0,4");
    assert_eq!(bench.run(120), [""; 0]);
    // One of its CPUs goes offline and comes back.
    let topology = bench.view.topology.clone();
    bench.view.topology.cpus.retain(|place| place.cpu.number() != 4);
    bench.view.container("pinned").effective = cpus("0");
    bench.view.container("web").effective = cpus("0-1,5-11");
    assert_eq!(bench.run(60), [""; 0]);
    bench.view.topology = topology;
    bench.view.set_cpuset("pinned", "0,4");
    bench.view.set_cpuset("web", POOL);
    assert_eq!(bench.run(60), [""; 0]);
    bench.admit();
    assert!(bench.run(5).contains(&"mend pinned 0-1,6-11".to_owned()));
}

#[test]
fn a_management_pod_loses_only_promised_cpus_and_only_where_the_node_is_partitioned() {
    for (is_partitioned, moved, widened) in
        [(true, vec![], "mend etcd 0-1"), (false, vec!["mend etcd 0-1,4-11"], "mend etcd 0-1,4-11")]
    {
        let mut bench = Bench::new();
        bench.view.kubelet.as_mut().unwrap().workload_partitioning = is_partitioned;
        bench.view.start("etcd", "100m", "0");
        bench.view.annotate("etcd", WORKLOAD, "");
        assert_eq!(bench.run(60), [""; 0]);
        bench.foreign_write("etcd", "0-1");
        assert_eq!(bench.run(60), moved);
        bench.foreign_write("etcd", "0-3");
        assert_eq!(bench.run(60), [widened]);
    }
}

#[test]
fn crios_shared_cpus_are_kept_through_a_repair() {
    let mut bench = Bench::new();
    bench.view.annotate("owner", "cpu-shared.crio.io/app", "enable");
    bench.foreign_write("owner", "0,2-3");
    assert_eq!(bench.run(60), [""; 0]);
    for cpuset in ["0,2", "0-11", "8-9"] {
        bench.foreign_write("owner", cpuset);
        assert_eq!(bench.run(10), ["mend owner 0,2-3"], "{cpuset}");
    }
}

#[test]
fn a_sandbox_with_the_workload_is_moved_off_promises_unless_it_is_the_pods_cgroup() {
    let mut bench = Bench::new();
    bench.view.start("guest", "100m", "");
    bench.view.run_in_sandbox("guest");
    assert_eq!(bench.run(60), [format!("evict guest {POOL}")]);
    bench.admit();
    bench.run(1);
    bench.remove();
    assert!(bench.run(1).contains(&format!("give_back guest {POOL}")));

    bench.view.container("guest").cgroup = "/kubepods/podguest".into();
    bench.view.set_cpuset("guest", "");
    assert_eq!(bench.run(60), [""; 0]);
}

/// A bench where dra-driver-cpu made the promise. Its shared pool leaves out its reserved CPU.
fn under_dra(is_complete: bool) -> Bench {
    let mut bench = Bench::new();
    (bench.view.policy, bench.view.other_authorities) = (Some(CpuPolicy::None), [Authority::DraDriverCpu].into());
    let terms = Terms { authority: Authority::DraDriverCpu, is_complete, ..Terms::default() };
    let record = Record { promises: [(key("owner"), (cpus("2-3"), terms))].into(), ..Record::default() };
    bench.view.assignments = Some(merge(None, [&record], &cpus("0-11")));
    bench.view.set_cpuset("web", "1,4-9");
    assert_eq!(bench.run(30), [""; 0]);
    bench
}

#[test]
fn another_allocators_promise_is_written_back_and_its_pool_only_narrowed() {
    for (pod, cpuset, due) in [("owner", "0-11", "2-3"), ("web", "1-9", "1,4-9")] {
        let mut bench = under_dra(true);
        bench.foreign_write(pod, cpuset);
        assert_eq!(bench.run(60), [format!("mend {pod} {due}")]);
    }
}

#[test]
fn nothing_is_written_by_a_record_that_is_incomplete_late_or_one_of_two() {
    type Obstacle = fn(&mut Bench);
    let obstacles: [Obstacle; 4] = [
        |bench| *bench = under_dra(false),
        |bench| bench.view.lagging_authorities = [Authority::DraDriverCpu].into(),
        |bench| bench.view.other_authorities.extend([Authority::NriTopologyAware]),
        |bench| drop(bench.view.sources.insert(Source::Allocators, SourceState::Down("Katalyst".into()))),
    ];
    for (index, obstacle) in obstacles.into_iter().enumerate() {
        let mut bench = under_dra(true);
        obstacle(&mut bench);
        bench.foreign_write("owner", "0-11");
        assert_eq!(bench.run(60), [""; 0], "{index}");
    }
}
