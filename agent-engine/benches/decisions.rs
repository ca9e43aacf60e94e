//! The time for one decision on 512 CPUs in 8 NUMA nodes: `cargo bench -p agent-engine`.
//!
//! Each sample is a different seeded request on a different, fragmented node, so the slowest sample is the worst
//! case among them.

use std::cell::RefCell;

use agent_engine::alloc::{Node, Outcome, Rules};
use agent_engine::ids::PodUid;
use agent_engine::kubelet::config::{CpuPolicy, KubeletConfig, Options, TopologyPolicy};
use agent_engine::pod::Pod;
use agent_engine::topology::{CoreId, CpuPlace, NumaId, SocketId, Topology, UncoreId};
use divan::Bencher;
use fastrand::Rng;
use serde_json::json;

const SAMPLES: u32 = 1_000;
/// Benchmark cases: a topology manager policy, followed by CPU manager policy options.
const SETTINGS: [&str; 7] = [
    "none",
    "none distribute-cpus-across-cores",
    "none distribute-cpus-across-numa",
    "best-effort distribute-cpus-across-numa full-pcpus-only",
    "best-effort distribute-cpus-across-numa align-by-socket",
    "restricted prefer-align-cpus-by-uncorecache",
    "single-numa-node full-pcpus-only",
];

fn main() {
    divan::main();
}

/// Times one admission.
#[divan::bench(args = SETTINGS, sample_count = SAMPLES, sample_size = 1)]
fn admit(bencher: Bencher, settings: &str) {
    let churn = RefCell::new(Churn::new(settings));
    let input = || {
        let mut churn = churn.borrow_mut();
        (churn.next_node(), pod(churn.size(), 0))
    };
    bencher.with_inputs(input).bench_local_refs(|(node, pod)| node.admit(&"new".into(), pod.clone()));
}

/// Times one resize. A refused resize includes the search for preemption victims.
#[divan::bench(args = SETTINGS, sample_count = SAMPLES, sample_size = 1)]
fn resize(bencher: Bencher, settings: &str) {
    let churn = RefCell::new(Churn::new(settings));
    let input = || {
        let mut churn = churn.borrow_mut();
        let node = churn.next_node();
        let uid = churn.any_pod();
        let held = node.holding(&uid).map_or(0, |holding| holding.cpus().len());
        let priority = churn.random.i32(0..10);
        (node, uid, pod(held + churn.size(), priority))
    };
    bencher.with_inputs(input).bench_local_refs(|(node, uid, pod)| {
        let refused = node.resize(uid, pod.clone()).is_ok_and(|decision| decision.outcome != Outcome::Applied);
        refused.then(|| node.victims(uid))
    });
}

/// A node on which pods come and go, while it drifts between nearly empty and full.
struct Churn {
    node: Node,
    random: Rng,
    turn: usize,
}

impl Churn {
    fn new(settings: &str) -> Self {
        let mut words = settings.split(' ');
        let config = KubeletConfig {
            version: Some(Rules::V1_36.version()),
            cpu_policy: CpuPolicy::Static,
            topology_policy: words.next().and_then(|policy| policy.parse().ok()).unwrap_or(TopologyPolicy::None),
            cpu_policy_options: Options(words.map(|option| (option.into(), "true".into())).collect()),
            reserved_cpus: "0,256".parse().expect("a CPU list"),
            ..KubeletConfig::default()
        };
        let place = |cpu: u32| CpuPlace {
            cpu: cpu.try_into().expect("a CPU number"),
            core: CoreId(cpu % 256),
            uncore: UncoreId(cpu % 256 / 8),
            numa: NumaId(cpu % 256 / 32),
            socket: SocketId(cpu % 256 / 128),
        };
        let topology = Topology { cpus: (0..512).map(place).collect(), ..Topology::default() };
        Self { node: Node::new(&topology, &config).expect("valid settings"), random: Rng::with_seed(1), turn: 0 }
    }

    /// A random even CPU count: mostly small, and sometimes most of the machine.
    fn size(&mut self) -> usize {
        let most = [4, 16, 64, 200][self.random.usize(..4)];
        2 * self.random.usize(1..=most)
    }

    fn any_pod(&mut self) -> PodUid {
        let pods: Vec<_> = self.node.holdings().map(|(uid, _)| uid.clone()).collect();
        self.random.choice(pods).unwrap_or_default()
    }

    /// Removes and admits pods toward a random number of free CPUs, and returns a copy of the node.
    fn next_node(&mut self) -> Node {
        let free_target = self.random.usize(8..480);
        while self.node.shared().len() < free_target {
            let uid = self.any_pod();
            self.node.remove(&uid);
        }
        for _ in 0..200 {
            self.turn += 1;
            let pod = pod(2 * self.random.usize(1..=8), self.random.i32(0..10));
            self.node.admit(&self.turn.to_string().into(), pod).expect("a new name");
            if self.node.shared().len() <= free_target {
                break;
            }
        }
        self.node.clone()
    }
}

/// A Guaranteed pod with one container.
fn pod(cpus: usize, priority: i32) -> Pod {
    let container = json!({"name": "app", "resources": {"limits": {"cpu": cpus, "memory": "1Gi"}}});
    serde_json::from_value(json!({"spec": {"priority": priority, "containers": [container]}})).expect("a pod")
}
