//! Seeded random admissions and deletions, given to kubelet and then to `pinwarden simulate`.

use anyhow::{Context, Result, ensure};
use fastrand::Rng;
use serde_json::{Value, json};

use crate::lab::{Container, Lab, Pod, wait_for};

const PREDICTIONS: &str = "pinwarden_admission_predictions_total";

/// Proves that `simulate` matches kubelet over `count` random steps. `allocatable` is the CPU left after reservation.
pub fn compare(lab: &Lab, seed: u64, count: usize, allocatable: &str) -> Result<()> {
    // Admission comes before the sandbox, so a runtime that does not exist saves starting anything.
    let runtime = format!("absent-{seed}");
    let class = json!({"apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass", "metadata": {"name": runtime}, "handler": "absent"});
    lab.create_object(&class)?;
    lab.start_agent("")?;

    let mut random = Rng::with_seed(seed);
    let (mut present, mut steps, mut observed) = (Vec::<String>::new(), Vec::new(), Vec::new());
    for number in 0..count {
        let mut result = json!({"outcome": "applied", "cpus": {}});
        if random.usize(..6) < present.len() {
            let name = present.swap_remove(random.usize(..present.len()));
            remove(lab, &name, &runtime)?;
            steps.push(json!({"remove": {"pod": name}}));
        } else {
            let pod = random_pod(&format!("p{number}"), &mut random).runtime(&runtime);
            result = admit(lab, &pod, &runtime)?;
            present.extend((result["outcome"] == "applied").then(|| pod.name().to_owned()));
            steps.push(json!({"admit": pod.json()}));
        }
        result["shared"] = settled_pool(lab)?;
        observed.push(result);
    }

    let kubelet: Value = serde_json::from_str(&lab.read("/etc/kubernetes/kubelet.yaml")?)?;
    let scenario = json!({"kubelet": kubelet, "allocatable": {"cpu": allocatable}, "steps": steps}).to_string();
    std::fs::write(lab.logs().join("scenario.json"), &scenario)?;
    lab.write("/tmp/scenario.json", scenario)?;
    let predicted: Value = lab.pinwarden_json("simulate /tmp/scenario.json")?;
    for (index, seen) in observed.iter().enumerate() {
        check_step(seen, &predicted["steps"][index]).with_context(|| format!("steps[{index}] of scenario.json"))?;
    }
    check_audit(lab, observed.iter().filter(|seen| seen["cpus"] != json!({})).count())
}

/// A Guaranteed pod with a random mix of containers and CPU sizes, for comparing `simulate` with kubelet.
fn random_pod(name: &str, random: &mut Rng) -> Pod {
    let shape = random.u8(..8);
    let sizes: &[&str] =
        if shape < 5 { &["1", "2", "2", "3", "4", "4", "6", "7", "8"] } else { &["500m", "1", "2", "2", "4"] };
    let mut container = |name| Container::new(name, sizes[random.usize(..sizes.len())]);
    let pod = |containers: Vec<Container>| Pod::new(name, containers);
    match shape {
        5 => pod(vec![container("app"), container("helper")]),
        6 => pod(vec![container("app")]).init([container("setup")]),
        7 => pod(vec![container("app")])
            .init([container("setup"), container("proxy").set("restartPolicy", "Always".into())]),
        _ => pod(vec![container("app")]),
    }
}

/// Submits a pod, and returns kubelet's decision in the form of a `simulate` step. A rejected pod is deleted.
fn admit(lab: &Lab, pod: &Pod, runtime: &str) -> Result<Value> {
    let decided = decide(lab, pod)?;
    if decided["status"]["phase"] == "Failed" {
        remove(lab, pod.name(), runtime)?;
        return Ok(json!({"outcome": "rejected", "kubelet_reason": decided["status"]["reason"], "cpus": {}}));
    }
    let entries = lab.checkpoint()?["entries"][decided["metadata"]["uid"].as_str().unwrap_or_default()].clone();
    Ok(json!({"outcome": "applied", "cpus": if entries.is_null() { json!({}) } else { entries }}))
}

/// Creates a pod, and returns its object once kubelet has admitted or rejected it.
fn decide(lab: &Lab, pod: &Pod) -> Result<Value> {
    lab.create(pod)?;
    wait_for(&format!("kubelet decides on {}", pod.name()), || {
        Ok(Some(lab.pod(pod.name())?).filter(|object| object["status"]["startTime"].is_string()))
    })
}

/// Deletes a pod, and waits until its CPUs are back in the shared pool. An old kubelet must first admit another.
fn remove(lab: &Lab, name: &str, runtime: &str) -> Result<()> {
    if lab.guest().keeps_last_admission() {
        let next = Pod::new(&format!("after-{name}"), [Container::unlimited("app")]).runtime(runtime);
        decide(lab, &next).and_then(|_| lab.delete(next.name()))?;
    }
    lab.delete(name)
}

/// The shared pool once the checkpoint stops changing. Kubelet drops an entry and returns its CPUs in two writes.
fn settled_pool(lab: &Lab) -> Result<Value> {
    let mut last = Value::Null;
    wait_for("the checkpoint is at rest", || {
        let now = lab.checkpoint()?;
        Ok((std::mem::replace(&mut last, now.clone()) == now).then(|| now["defaultCpuSet"].clone()))
    })
}

/// Fails unless the predicted step is exact, and matches what kubelet did.
fn check_step(seen: &Value, predicted: &Value) -> Result<()> {
    let same = ["outcome", "cpus", "shared"].iter().all(|field| seen[field] == predicted[field]);
    // Kubelet checks requests last and the engine first, so for a full node they can give different reasons.
    let same_reason = match predicted["reason"].as_str() {
        Some("smt_alignment") => seen["kubelet_reason"] == "SMTAlignmentError",
        Some("topology_affinity") => seen["kubelet_reason"] == "TopologyAffinityError",
        Some("not_enough_cpus") => seen["kubelet_reason"] == "UnexpectedAdmissionError",
        _ => true,
    };
    ensure!(same && same_reason && predicted["exact"] == true, "kubelet: {seen}\npinwarden: {predicted}");
    Ok(())
}

/// Checks that the agent's live predictions matched kubelet for at least half of the pinned pods, and never differed.
/// A short-lived pod can come and go between two of the agent's views, so not every one is counted.
fn check_audit(lab: &Lab, pinned: usize) -> Result<()> {
    let at_least = f64::from(u32::try_from(pinned.div_ceil(2))?);
    let metrics = wait_for("the agent has audited the admissions", || {
        let metrics = lab.metrics()?;
        Ok((metrics.sum(PREDICTIONS, &[("result", "agreed")])? >= at_least).then_some(metrics))
    })?;
    let counts = metrics.series(PREDICTIONS, &[]).collect::<Vec<_>>().join("\n");
    std::fs::write(lab.logs().join("audit.txt"), format!("{pinned} pods were pinned\n{counts}\n"))?;
    ensure!(pinned > 0 && metrics.sum(PREDICTIONS, &[("result", "disagreed")])? == 0.0, "{counts}");
    Ok(())
}
