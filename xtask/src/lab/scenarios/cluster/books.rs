//! What the scheduler and a `ResourceQuota` charge, against what each pod holds.

use std::collections::BTreeMap;
use std::thread::sleep;
use std::time::Duration;

use agent_engine::quantity::Quantity;
use anyhow::{Context, Result, ensure};
use fastrand::Rng;
use serde_json::Value;

use crate::host::wait::wait_until_within;
use crate::lab::scenarios::enforce::manage::STORE;
use crate::lab::scenarios::enforce::nri::steps::{start_plugin, telling};
use crate::lab::scenarios::enforce::steps::{annotate, list};
use crate::lab::{APP, Container, Lab, Pod, wait_until};

const OPERATIONS: usize = 200;
const MOST_PODS: usize = 5;
/// Short enough for operations to overlap.
const PAUSE: Duration = Duration::from_millis(1200);
const QUOTA_LAG: Duration = Duration::from_secs(5);

/// Proves that through random creations, resizes, crashes and deletions no pod is charged less than it holds, and none
/// that is due exclusive CPUs runs without them.
pub(super) fn never_count_less(lab: &Lab) -> Result<()> {
    start_plugin(lab, "--topology-policy single-numa-node")?;
    lab.kubectl(&["create", "quota", "cpus", "--hard=requests.cpu=14"])?;
    wait_until("the quota is in force", || Ok(lab.get(&["quota", "cpus"])?["status"]["used"].is_object()))?;
    let (mut rng, mut names, mut seen) = (Rng::with_seed(26), Vec::<String>::new(), BTreeMap::new());
    let mut done = 0;
    while done < OPERATIONS {
        let chosen = rng.choice(&names).cloned();
        let outcome = match (rng.u8(..20), chosen) {
            (0..=10, Some(name)) => {
                lab.resize(&name, rng.choice(["1", "2", "2", "3", "4", "5", "100m"]).unwrap_or("1"))
            }
            (11..=12, Some(name)) => {
                disturb(lab, &name, &mut rng)?;
                continue;
            }
            (roll, Some(name)) if roll <= 14 || names.len() == MOST_PODS => {
                names.retain(|other| *other != name);
                lab.kubectl(&["delete", "pod", &name, "--wait=false"]).map(drop)
            }
            _ => {
                let pod = Pod::new(&format!("pod-{done}"), [telling(Container::new(APP, rng.usize(1..=4)))]);
                let pod = if rng.bool() { pod.annotation("pinwarden.io/shrink-notice", "6s") } else { pod };
                let pod = if rng.bool() { pod.annotation("pinwarden.io/min-cpus", "1") } else { pod };
                lab.create(&pod).inspect(|()| names.push(pod.name().into()))
            }
        };
        match outcome {
            Err(error) if format!("{error:#}").contains("exceeded quota") => {
                *seen.entry("over the quota").or_default() += 1;
            }
            other => other?,
        }
        done += 1;
        for _ in 0..2 {
            sleep(PAUSE / 2);
            // The quota's controller follows the pods' status, in which a container's size appears only once it runs.
            wait_until_within(QUOTA_LAG, "the quota covers what the pods hold", || check(lab, &mut seen))
                .with_context(|| format!("after operation {done}"))?;
        }
    }
    println!("{OPERATIONS} operations; seen in the checks: {seen:?}");
    ensure!(
        seen.contains_key("a shrink that is held back") && seen.contains_key("a running owner"),
        "the run proves little"
    );
    lab.ensure_no_violation()
}

/// Opens or closes the pod's resize gate, or kills its container.
fn disturb(lab: &Lab, pod: &str, rng: &mut Rng) -> Result<()> {
    match rng.u8(..3) {
        0 => annotate(lab, pod, "pinwarden.io/resize-gates=review"),
        1 => annotate(lab, pod, "pinwarden.io/resize-gates-"),
        _ => {
            let pod = lab.pod(pod)?;
            let id = &pod["status"]["containerStatuses"][0]["containerID"];
            let Some(id) = id.as_str().and_then(|id| id.strip_prefix("containerd://")) else { return Ok(()) };
            lab.try_sh(&format!("echo 1 > $(echo /sys/fs/cgroup/kubepods.slice/*/*{id}*/cgroup.kill)")).map(drop)
        }
    }
}

/// Returns whether the `ResourceQuota` charges at least the CPUs that running pods hold in `manage`'s store, and counts
/// the situations met in `seen`. Fails if a pod is charged less than it holds, or runs without the CPUs that it is due.
/// The API is read before the store, since a shrink reaches the store first.
fn check(lab: &Lab, seen: &mut BTreeMap<&str, usize>) -> Result<bool> {
    let (quota, pods) =
        (lab.read_api("namespaces/default/resourcequotas/cpus")?, lab.read_api("namespaces/default/pods")?);
    let store: Value = serde_json::from_str(&lab.read(STORE)?)?;
    let cpus = |amount: &Value| amount.as_str().and_then(|text| text.parse::<Quantity>().ok()).unwrap_or_default();
    let mut total = 0;
    for pod in list(&pods["items"]) {
        let (name, status) = (&pod["metadata"]["name"], &pod["status"]["containerStatuses"][0]);
        let key = format!("{}/{APP}", pod["metadata"]["uid"].as_str().unwrap_or_default());
        let held = store["exclusive"][&key]["cpus"]
            .as_str()
            .unwrap_or_default()
            .parse::<agent_engine::cpuset::CpuSet>()?
            .len();
        let asked = cpus(&pod["spec"]["containers"][0]["resources"]["requests"]["cpu"]);
        let charged =
            asked.max(cpus(&status["allocatedResources"]["cpu"])).max(cpus(&status["resources"]["requests"]["cpu"]));
        let is_running = status["state"]["running"].is_object() && pod["metadata"]["deletionTimestamp"].is_null();
        let started_shared = list(&store["fractional"]).contains(&key.as_str().into());
        // The status of a container that has just been killed still says that it runs.
        let has_tasks = || {
            let id = status["containerID"].as_str().unwrap_or_default().trim_start_matches("containerd://");
            anyhow::Ok(lab.try_sh(&format!("grep -q . /sys/fs/cgroup/kubepods.slice/*/*{id}*/cgroup.procs"))?.code == 0)
        };
        ensure!(!is_running || held > 0 || started_shared || !has_tasks()?, "{name} runs without CPUs: {pod:#}");
        ensure!(
            !is_running || charged >= Quantity::from_whole(held),
            "{name} holds {held} and is charged {charged}: {pod:#}"
        );
        total += if is_running { held } else { 0 };
        let has_no_room = status["state"]["waiting"].to_string().contains("no exclusive CPUs");
        for (what, is_so) in [
            ("a running owner", is_running && held > 0),
            ("a shrink that is held back", is_running && asked < Quantity::from_whole(held)),
            ("a pod with no room", has_no_room),
        ] {
            if is_so {
                *seen.entry(what).or_default() += 1;
            }
        }
    }
    let used = cpus(&quota["status"]["used"]["requests.cpu"]);
    let is_covered = used >= Quantity::from_whole(total);
    *seen.entry("a quota that lags").or_default() += usize::from(!is_covered);
    Ok(is_covered)
}
