//! Ordinary events that look like faults. None may raise a violation, however briefly.

use std::time::Duration;

use agent_engine::status::{FindingKind, ForeignClass, Status, Verdict};
use anyhow::{Context, Result, bail, ensure};
use serde_json::json;

use super::{ALL_CPUS, PAST_SETTLING, ensure_all_held, owner, stay_quiet, watch};
use crate::lab::{APP, Container, Kubelet, Lab, Pod, Scenario, wait_until, wait_until_within};

/// A reconcile period longer than an emulated pod's start, so that neighbours are still on a new owner's CPUs.
const SLOW_RECONCILE: Kubelet = Kubelet::STATIC.extra("cpuManagerReconcilePeriod: 30s");

const BUSY: &str = "--threads 2 --duty 50";

pub const SCENARIOS: &[Scenario] = &[
    Scenario::new("quiet-agent-starts-late", agent_starts_late).core(),
    Scenario::new("quiet-shared-pods-and-reload", shared_pods_and_reload),
    Scenario::new("quiet-exclusive-pod-starts", exclusive_pod_starts).kubelet(SLOW_RECONCILE),
    Scenario::new("quiet-cpus-change-hands", cpus_change_hands),
    Scenario::new("quiet-init-and-sidecar", init_and_sidecar),
    Scenario::new("quiet-crash-loop", crash_loop),
    Scenario::new("quiet-exec-probes", exec_probes),
    Scenario::new("quiet-child-cgroups", child_cgroups).core(),
    Scenario::new("quiet-static-pod", static_pod),
    Scenario::new("quiet-crun", crun),
];

/// Proves that `check` and the agent find a promise held when they start after the pods.
fn agent_starts_late(lab: &Lab) -> Result<()> {
    let [owner, neighbour] = lab.run_all([owner("--threads 2"), Pod::shared("neighbour", BUSY)])?;
    wait_until("the neighbour has left", || Ok(!lab.effective(&neighbour.cgroup)?.intersects(&owner.cpus)))?;
    let check = lab.pinwarden("check --duration 2s --output json")?;
    let status: Status = serde_json::from_str(&check.stdout).with_context(|| format!("{check:?}"))?;
    let held = matches!(&status.containers[..], [one] if one.verdict == Verdict::Held && one.promise == owner.cpus);
    ensure!(check.code == 0 && held, "{check:?}");
    lab.start_agent("")?;
    ensure_all_held(lab, &["owner"])
}

/// Proves that Burstable and fractional pods and a systemd reload raise no violation.
fn shared_pods_and_reload(lab: &Lab) -> Result<()> {
    watch(lab, [owner("")])?;
    let fractional = Pod::new("fractional", [Container::new(APP, "1500m").work(BUSY)]);
    lab.run_all([Pod::shared("burstable", BUSY), fractional])?;
    ensure_all_held(lab, &["owner"])?;
    lab.sh("systemctl daemon-reload")?;
    ensure_all_held(lab, &["owner"])
}

/// Proves that a new owner is `settling`, not broken, while a neighbour is still on its CPUs.
fn exclusive_pod_starts(lab: &Lab) -> Result<()> {
    lab.start_agent("")?;
    lab.run(&Pod::shared("neighbour", "--threads 6 --spread --duty 10"))?;
    // If kubelet's pass comes while a pod is starting, there is nothing to see; the next pod has a whole period.
    let names = ["first", "second"];
    for (index, name) in names.into_iter().enumerate() {
        lab.create(&Pod::exclusive(name, 2, ""))?;
        let mut settled = false;
        let held = lab.wait_for_status(&format!("{name} is held"), |status| {
            let container = status.containers.into_iter().find(|entry| entry.subject.pod.raw() == name)?;
            settled |= container.verdict == Verdict::Settling;
            (container.verdict == Verdict::Held).then_some(container)
        })?;
        if settled && held.effect.foreign.get(&ForeignClass::Container).is_some_and(|tally| !tally.time.is_zero()) {
            return ensure_all_held(lab, &names[..=index]);
        }
    }
    bail!("no pod was seen to settle with its neighbour's time counted")
}

/// Proves that CPUs passing from a deleted pod to a job and then to a new pod raise no violation.
fn cpus_change_hands(lab: &Lab) -> Result<()> {
    // Six CPUs fit only once, so each pod gets those of the one before it.
    let [deleted] = watch(lab, [Pod::exclusive("deleted", 6, BUSY)])?;
    lab.kubectl(&["delete", "pod", "deleted", "--force", "--wait=false"])?;
    wait_until("the first pod has ended", || Ok(lab.effective(&deleted.cgroup).is_err()))?;
    let job = Pod::exclusive("job", 6, &format!("{BUSY} --seconds 1")).spec("restartPolicy", "Never".into());
    lab.create(&job)?;
    wait_until("the job has completed", || Ok(lab.pod("job")?["status"]["phase"] == "Succeeded"))?;
    let heir = lab.run(&Pod::exclusive("heir", 6, BUSY))?;
    ensure!(heir.cpus == deleted.cpus, "the CPUs did not change hands: {} and {}", deleted.cpus, heir.cpus);
    ensure_all_held(lab, &["heir"])
}

/// Proves that init containers raise no violation, and that a sidecar gets a verdict of its own.
fn init_and_sidecar(lab: &Lab) -> Result<()> {
    let init = [
        Container::new("brief", 4).script("true"),
        Container::new("sidecar", 1).work(BUSY).set("restartPolicy", "Always".into()),
        Container::new("busy", 2).work("--threads 2 --seconds 1"),
    ];
    watch(lab, [owner(BUSY).init(init)])?;
    ensure_all_held(lab, &["owner"])?;
    let judged = lab.status()?.containers.len();
    ensure!(judged == 2, "{judged} containers have verdicts; the app and its sidecar should");
    Ok(())
}

/// Proves that containers in a crash loop raise no violation.
fn crash_loop(lab: &Lab) -> Result<()> {
    watch(lab, [owner("")])?;
    lab.create(&Pod::exclusive("crasher", 2, "--threads 2 --seconds 1 --exit 1"))?;
    lab.create(&Pod::shared("shared-crasher", "--threads 2 --seconds 1 --exit 1"))?;
    wait_until_within(Duration::from_mins(3), "the container has crashed three times", || {
        let status = &lab.pod("crasher")?["status"]["containerStatuses"][0];
        Ok(status["restartCount"].as_u64() >= Some(2) && status["state"]["running"].is_null())
    })?;
    ensure_all_held(lab, &["owner"])
}

/// Proves that exec readiness probes raise no violation.
fn exec_probes(lab: &Lab) -> Result<()> {
    let exec = json!({"command": ["sh", "-c", "echo >> /probed"]});
    let probe = json!({"exec": exec, "periodSeconds": 1, "timeoutSeconds": 20});
    let probed = |name, cpu| Pod::new(name, [Container::new(APP, cpu).set("readinessProbe", probe.clone())]);
    for container in watch(lab, [probed("owner", "2"), probed("neighbour", "500m")])? {
        let procs = lab.read(&container.file("cgroup.procs"))?;
        let marks = format!("wc -l < /proc/{}/root/probed", procs.lines().next().unwrap_or_default());
        wait_until("five probes have run", || Ok(lab.try_sh(&marks)?.stdout.trim().parse().unwrap_or(0) >= 5))?;
    }
    ensure_all_held(lab, &["owner"])
}

/// Proves that an owner's child cgroup counts as the owner: held inside the promise, and an escape outside it.
fn child_cgroups(lab: &Lab) -> Result<()> {
    let [owner] = watch(lab, [owner("--threads 2")])?;
    lab.sh(&format!(
        "cd {}; mkdir vcpu; cat cgroup.procs > vcpu/cgroup.procs
         echo +cpuset > cgroup.subtree_control; echo {} > vcpu/cpuset.cpus",
        owner.cgroup,
        owner.cpu()?
    ))?;
    ensure_all_held(lab, &["owner"])?;

    // The container's own cgroup is empty, so only its child's work can be what escapes.
    lab.write(&owner.file("cpuset.cpus"), ALL_CPUS)?;
    lab.write(&owner.file("vcpu/cpuset.cpus"), "11")?;
    lab.wait_for_finding("owner", FindingKind::Escape).map(drop)
}

/// Proves that a static pod's promise is held.
fn static_pod(lab: &Lab) -> Result<()> {
    lab.start_agent("")?;
    lab.write("/etc/kubernetes/manifests/static.json", Pod::exclusive("static", 2, BUSY).json().to_string())?;
    lab.wait_for_verdict("static-node1", Verdict::Held)?;
    stay_quiet(lab, PAST_SETTLING)?;
    ensure_all_held(lab, &["static-node1"])
}

/// Proves that crun, which puts the workload in a child of the container's cgroup, raises no violation.
fn crun(lab: &Lab) -> Result<()> {
    watch(lab, [owner(BUSY).runtime("crun")])?;
    lab.run(&Pod::shared("neighbour", BUSY).runtime("crun"))?;
    ensure_all_held(lab, &["owner"])
}
