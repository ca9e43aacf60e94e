//! Invariants under seeded random machines, settings and requests.

use std::collections::BTreeMap;

use fastrand::Rng;
use strum::IntoEnumIterator;

use crate::alloc::parts::PolicyOption;
use crate::alloc::request::guaranteed_resources;
use crate::alloc::testing::{config, guaranteed, machine};
use crate::alloc::{Grant, Holding, Node, Outcome, Rules, misalignment, with_cpus};
use crate::cpuset::CpuSet;
use crate::ids::PodUid;
use crate::kubelet::config::{KubeletConfig, TopologyPolicy, TopologyScope};
use crate::pod::{Pod, ResourceList};
use crate::quantity::Quantity;
use crate::topology::Topology;
use crate::view::Quietness;

const SEEDS: u64 = 300;
const STEPS: usize = 40;

/// A random node, and the generator of its requests.
struct World {
    random: Rng,
    topology: Topology,
    config: KubeletConfig,
    node: Node,
}

impl World {
    fn new(seed: u64) -> Self {
        Self::on(seed, |_, _| {})
    }

    /// A random node with valid settings, whose topology `alter` may modify.
    fn on(seed: u64, alter: impl Fn(&mut Topology, &mut Rng)) -> Self {
        let mut random = Rng::with_seed(seed);
        loop {
            let mut topology = machine(random.u32(1..=2), random.u32(1..=4), random.u32(2..=4), random.u32(1..=2));
            alter(&mut topology, &mut random);
            let options: Vec<String> =
                PolicyOption::iter().filter(|_| random.u8(..3) == 0).map(|on| on.to_string()).collect();
            let options: Vec<&str> = options.iter().map(String::as_str).collect();
            let reserved = random.choice(["", "0", "0-1", "0,2"]).unwrap();
            let config = KubeletConfig {
                version: random.choice([Rules::V1_36, Rules::V1_38]).map(Rules::version),
                topology_scope: random.choice(TopologyScope::iter()).unwrap(),
                feature_gates: [("PodLevelResourceManagers".into(), true)].into(),
                ..config(reserved, &options, random.choice(TopologyPolicy::iter()).unwrap())
            };
            let Ok(mut node) = Node::new(&topology, &config) else { continue };
            if random.bool() {
                node.set_allocatable(ResourceList(
                    [("cpu".into(), Quantity::from_whole(topology.cpus.len() - 1))].into(),
                ));
            }
            if random.u8(..4) == 0 {
                let noisy = |cpu| (cpu, Quietness { noise: random.f64(), interrupts_per_second: 0.0 });
                node.prefer_quiet(&topology.online().iter().map(noisy).collect());
            }
            return Self { random, topology, config, node };
        }
    }

    /// A random CPU request, sometimes fractional.
    fn amount(&mut self) -> Quantity {
        let most = *self.random.choice(&[2, 4, self.topology.cpus.len()]).unwrap();
        if self.random.u8(..8) == 0 {
            Quantity::from_milli(1500)
        } else {
            Quantity::from_whole(self.random.usize(1..=most))
        }
    }

    /// A random Guaranteed pod, sometimes with pod-level resources.
    fn new_pod(&mut self) -> Pod {
        let shape = *self.random.choice(&[&["c"][..], &["c"], &["c", "d"], &["init:i", "sidecar:s", "c"]]).unwrap();
        let words: Vec<String> = shape.iter().map(|name| format!("{name}={}", self.amount())).collect();
        let mut pod = guaranteed(&words.join(" "));
        pod.spec.priority = Some(self.random.i32(0..4));
        if self.random.u8(..6) == 0 {
            pod.spec.resources = Some(guaranteed_resources(self.amount(), Quantity::from_whole(1 << 40)));
        }
        pod
    }

    /// The pod with random new CPU requests.
    fn resized(&mut self, uid: &PodUid) -> Pod {
        let mut pod = self.node.tenants[uid].allocated.clone();
        if pod.has_pod_budget() {
            pod.spec.resources = Some(guaranteed_resources(self.amount(), Quantity::from_whole(1 << 40)));
            return pod;
        }
        for name in &["c", "d", "s"][..self.random.usize(1..=3)] {
            pod = with_cpus(&pod, &(*name).into(), self.amount()).unwrap_or(pod);
        }
        pod
    }

    /// A copy of every pod's assigned CPUs.
    fn holdings(&self) -> BTreeMap<PodUid, Holding> {
        self.node.holdings().map(|(uid, holding)| (uid.clone(), holding.clone())).collect()
    }

    /// Admits, removes or resizes a random pod, and then retries pending resizes.
    fn step(&mut self) -> (PodUid, Outcome) {
        let uid = PodUid::from(self.random.u8(..8).to_string());
        let outcome = if self.node.holding(&uid).is_none() {
            let pod = self.new_pod();
            self.node.admit(&uid, pod).unwrap().outcome
        } else if self.random.u8(..4) == 0 {
            self.node.remove(&uid);
            Outcome::Applied
        } else {
            let pod = self.resized(&uid);
            self.node.resize(&uid, pod).unwrap().outcome
        };
        self.node.retry();
        (uid, outcome)
    }

    /// Asserts that no CPU is lost or assigned twice, and that each container has the number that it requests.
    fn check_ownership(&self) {
        let mut seen = self.node.shared().clone();
        for (uid, holding) in self.node.holdings() {
            assert!(!holding.cpus().intersects(&(&seen | self.node.reserved())), "{uid} shares CPUs");
            seen |= &holding.cpus();
            let running = self.node.owners(uid);
            let union: CpuSet = running.iter().map(|(_, cpus)| cpus).collect();
            assert_eq!(running.iter().map(|(_, cpus)| cpus.len()).sum::<usize>(), union.len(), "{uid} overlaps itself");
            let pod = &self.node.tenants[uid].allocated;
            for (role, spec) in pod.containers() {
                let held = holding.containers.get(&spec.name).map_or(0, |grant| grant.cpus.len());
                assert_eq!(held, self.node.allocator.rule(pod).placement(Some((role, spec)), None).count());
            }
        }
        assert_eq!(seen, self.node.allocator.whole_pool(), "CPUs are lost");
    }

    /// Asserts that no set that the engine chose would raise a misalignment alert.
    fn check_alignment(&self) {
        for (uid, holding) in self.node.holdings() {
            let own = holding.containers.values().filter(|_| holding.pod_set.is_none());
            for Grant { cpus, .. } in own.chain(&holding.pod_set) {
                assert_eq!(
                    misalignment(cpus, &self.topology, &self.config),
                    None,
                    "{uid} on {cpus}: {:?}",
                    self.config
                );
            }
        }
    }
}

/// The pod's container grants, followed by its pod set.
fn grants(holding: &Holding) -> impl Iterator<Item = &Grant> {
    holding.containers.values().chain(&holding.pod_set)
}

#[test]
fn uneven_cores_give_out_no_reserved_or_assigned_cpu() {
    for seed in 0..SEEDS {
        println!("seed {seed}");
        let mut world = World::on(seed, |topology, random| {
            topology.cpus.retain(|place| place.cpu.number() == 0 || random.u8(..4) != 0);
        });
        for _ in 0..STEPS {
            world.step();
            world.check_ownership();
        }
    }
}

#[test]
fn no_cpu_has_two_owners_none_is_lost_and_baselines_stay() {
    let mut moved = 0;
    for seed in 0..SEEDS {
        println!("seed {seed}");
        let mut world = World::new(seed);
        for _ in 0..STEPS {
            let (before, shared) = (world.holdings(), world.node.shared().clone());
            let (_, outcome) = world.step();
            let after = world.holdings();
            world.check_ownership();
            world.check_alignment();
            if outcome != Outcome::Applied {
                assert_eq!((&before, &shared), (&after, world.node.shared()), "a refusal changed something");
            }
            for (old, new) in
                before.iter().filter_map(|(uid, old)| Some(grants(old).zip(grants(after.get(uid)?)))).flatten()
            {
                assert!(new.baseline == old.baseline && new.baseline.is_subset(&new.cpus), "{old:?} became {new:?}");
                assert!(old.cpus.is_subset(&new.cpus) || new.cpus.is_subset(&old.cpus), "{old:?} became {new:?}");
                moved += usize::from(old != new);
            }
        }
    }
    assert!(moved > 200, "only {moved} resizes moved CPUs");
}

#[test]
fn advice_is_as_small_as_a_search_of_every_set_finds() {
    let mut advised = 0;
    for seed in 0..SEEDS {
        let mut world = World::new(seed);
        for _ in 0..STEPS {
            let (uid, _) = world.step();
            let Some(victims) = world.node.victims(&uid) else { continue };
            let (node, tenant) = (&world.node, &world.node.tenants[&uid]);
            let fits_without = |pods: &[&PodUid]| {
                let mut node = node.clone();
                assert!(pods.iter().all(|pod| node.remove(pod)));
                node.resize(&uid, tenant.pending.clone().unwrap().desired).unwrap().outcome == Outcome::Applied
            };
            let lower: Vec<&PodUid> =
                node.tenants.keys().filter(|pod| node.tenants[*pod].priority() < tenant.priority()).collect();
            let subset = |bits: usize| {
                (0..lower.len()).filter(|bit| bits >> bit & 1 == 1).map(|bit| lower[bit]).collect::<Vec<_>>()
            };
            let fewest =
                (0..1 << lower.len()).map(subset).filter(|pods| fits_without(pods)).map(|pods| pods.len()).min();
            assert!(fits_without(&victims.pods.iter().collect::<Vec<_>>()), "seed {seed}");
            assert_eq!(Some(victims.pods.len()), fewest, "seed {seed}");
            advised += 1;
        }
    }
    assert!(advised > 50, "only {advised} resizes got advice");
}
