//! Skipping bystanders changes no judgement.

use fastrand::Rng;
use serde_json::{json, to_value};

use super::node::*;
use crate::judge::{Judge, Settings};
use crate::kubelet::config::CpuPolicy;
use crate::model::{Assignments, Source, SourceState, Subject};
use crate::time::{Duration, after};
use crate::view::{Activity, Identity, Lifecycle, Occupant};

const PODS: [&str; 6] = ["du", "web", "a", "b", "c", "d"];
const CPUSETS: [&str; 5] = ["0-7", "0-1", "2-3", "4-5", "0-1,6-7"];
const LIFECYCLES: [Lifecycle; 4] = [Lifecycle::Starting, Lifecycle::Running, Lifecycle::Running, Lifecycle::Exited];

/// Makes one random change to the node. Most leave a container on the shared pool, as a bystander is. `hidden` keeps
/// the assignments while the checkpoint cannot be read.
fn disturb(node: &mut Node, hidden: &mut Option<Assignments>, random: &mut Rng) {
    let pod = PODS[random.usize(..PODS.len())];
    let pool = node.view.assignments.as_ref().map(|all| all.shared.to_string());
    let cpuset = pool.as_deref().filter(|_| random.u8(..4) > 0).unwrap_or(CPUSETS[random.usize(..CPUSETS.len())]);
    let (cpu, exists) = (random.u32(..8), node.view.containers.contains_key(pod));
    match random.u8(..27) {
        0 => drop(node.pod(pod, ["2", "100m"][random.usize(..2)])),
        1..=3 => {
            let request = ["100m", "100m", "2"][random.usize(..3)];
            node.pod_with(pod, request, |pod| {
                pod["spec"]["containers"][0]["resources"]["limits"]["memory"] = json!("1Gi");
            });
        }
        4 => drop(node.view.pods.remove(pod)),
        5 if node.view.assignments.is_some() => drop(node.promise(pod, ["", "", "2-3", "4-5"][random.usize(..4)])),
        6 => drop(node.view.containers.remove(pod)),
        7 | 8 if exists => drop(node.write(pod, cpuset, "script")),
        9 if exists => {
            // A write that is undone before it is read back leaves the container as it was.
            let before = node.view.containers[pod].clone();
            node.write(pod, "0-7", "script").write(pod, &before.effective.to_string(), "mender");
            node.view.containers.insert(pod.into(), before);
        }
        10 if exists => node.container(pod).lifecycle = random.choice(LIFECYCLES).unwrap(),
        11 if exists => {
            let identities = [Identity::Sandbox, Identity::Unnamed, Identity::Named(subject(pod))];
            node.container(pod).identity = random.choice(identities).unwrap();
        }
        12 | 13 => drop(node.run(pod, cpu)),
        14 => drop(node.occupy(Occupant::Stray { home: pod.into(), now_in: "/".into(), mover: None }, cpu)),
        15 if random.bool() => drop(node.fail(Source::Pods)),
        15 => drop(node.view.sources.insert(Source::Pods, SourceState::Up)),
        16 if hidden.is_some() || random.u8(..4) == 0 => std::mem::swap(&mut node.view.assignments, hidden),
        17 => node.view.policy = Some(if random.u8(..4) > 0 { CpuPolicy::Static } else { CpuPolicy::None }),
        18 if exists => {
            // As under gVisor, where the workload shows as a helper in the pod's cgroup.
            node.container(pod).stands_for = vec!["c".into()];
        }
        19 | 20 => drop(node.occupy(Occupant::Helper(format!("/kubepods/pod{pod}/{pod}").into()), cpu)),
        21 if exists => {
            let mut second = node.container(pod).clone();
            second.identity = Identity::Named(Subject { container: "second".into(), ..subject(pod) });
            (second.cgroup, second.effective) = (format!("/kubepods/pod{pod}/second").into(), cpus(cpuset));
            node.view.containers.insert(format!("{pod}-second").into(), second.into());
        }
        22 => node.view.kubelet = node.view.kubelet.take().xor(Node::unseen(Settings::default()).view.kubelet),
        _ => drop(node.start(pod, cpuset)),
    }
}

#[test]
fn a_judge_that_skips_them_agrees_with_one_that_looks_at_every_container() {
    let mut bystanders = 0;
    for seed in 0..200 {
        let (mut node, mut random) = (Node::unseen(Settings::default()), Rng::with_seed(seed));
        let (mut thorough, mut hidden) = (Judge::new(Settings::default()), None);
        for step in 0..150 {
            (0..random.u8(..3)).for_each(|_| disturb(&mut node, &mut hidden, &mut random));
            node.view.activity.from = node.now;
            node.now = after(node.now, Duration::from_secs(random.u64(1..6)));
            thorough = thorough.clone();
            let (found, expected) = (node.judge.judge(&node.view, node.now), thorough.judge(&node.view, node.now));
            assert_eq!((found.status, found.changes), (expected.status, expected.changes), "seed {seed}, step {step}");
            assert_eq!(to_value(&node.judge).unwrap(), to_value(&thorough).unwrap(), "seed {seed}, step {step}");
            node.view.activity = Activity::default();
            bystanders += node.judge.bystanders.count();
        }
    }
    assert!(bystanders > 10_000, "there were only {bystanders} in all");
}
