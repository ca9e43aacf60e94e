//! The probes and the agent on arm64, where kubelet's checkpoint and the containers' cgroups are constructed.

use std::time::Duration;

use agent_engine::kubelet::checkpoint::encode_v2;
use agent_engine::kubelet::config::CpuPolicy;
use agent_engine::stalls::{CulpritClass, Stall};
use agent_engine::status::FindingKind::{self, CpusetDrift, Escape, Intrusion, Overlap};
use agent_engine::status::{Status, Verdict};
use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use super::probes::probe_check::check;
use crate::lab::{CHECKPOINT, Guest, Lab, Scenario, wait_for, wait_until, wait_until_within};

pub const SCENARIOS: &[Scenario] = &[
    Scenario::new("arm64-probes-loading", |lab| check(lab, "loading")).on(Guest::Arm64),
    Scenario::new("arm64-probes-events", |lab| check(lab, "events")).on(Guest::Arm64),
    Scenario::new("arm64-probes-runs", |lab| check(lab, "runs")).on(Guest::Arm64),
    Scenario::new("arm64-probes-storms", |lab| check(lab, "storms")).on(Guest::Arm64),
    Scenario::new("arm64-check", finds_faults).on(Guest::Arm64),
    Scenario::new("arm64-writers-and-stalls", names_culprits).on(Guest::Arm64),
];

const PODS: &str = "/sys/fs/cgroup/kubepods";
const POOL: &str = "0-1,4-11";

/// Fakes a checkpoint and two containers. Returns the cgroups of `owner` (promised 2-3, busy on CPU 2) and `web`.
fn construct(lab: &Lab) -> Result<[String; 2]> {
    lab.undo_later(&format!(
        "killall -9 pinwarden || true; echo 1 > {PODS}/cgroup.kill
         until find {PODS} -depth -type d -exec rmdir {{}} +; do sleep 1; done; rm -rf /var/lib/pinwarden"
    ));
    lab.sh(&format!(
        "mkdir -p /var/lib/kubelet /var/log/containers {PODS}; echo +cpuset +cpu > {PODS}/../cgroup.subtree_control
         echo +cpuset +cpu > {PODS}/cgroup.subtree_control"
    ))?;
    let start = |pod: &str, digit: &str, cpus: &str, work: &str| -> Result<String> {
        let (uid, id) = ("00000000-0000-0000-0000-000000000000".replace('0', digit), digit.repeat(64));
        let cgroup = format!("{PODS}/pod{uid}/{id}");
        lab.sh(&format!(
            "mkdir -p {cgroup}; echo +cpuset +cpu > {cgroup}/../cgroup.subtree_control; echo {cpus} > {cgroup}/cpuset.cpus
             ln -sf /var/log/pods/default_{pod}_{uid}/app/0.log /var/log/containers/{pod}_default_app-{id}.log
             unshare -m lab-guest work --cgroup {cgroup} {work} > /dev/null 2>&1 &"
        ))?;
        wait_until("its process has joined", || Ok(!lab.read(&format!("{cgroup}/cgroup.procs"))?.is_empty()))?;
        Ok(cgroup)
    };
    let entries = json!({"11111111-1111-1111-1111-111111111111": {"app": {"cpus": "2-3"}}});
    let assignments = serde_json::from_value(json!({"shared": POOL, "containers": entries}))?;
    lab.write(CHECKPOINT, encode_v2(CpuPolicy::Static, &assignments))?;
    lab.sh(&format!("touch -d 2020-01-01 {CHECKPOINT}"))?;
    Ok([start("owner", "1", "2-3", "--threads 1 --pin 2")?, start("web", "2", POOL, "")?])
}

/// Runs `pinwarden check`, which must exit with `code` and report a finding of each of `kinds`.
fn ensure_check_gives(lab: &Lab, code: u8, kinds: &[FindingKind]) -> Result<()> {
    let output = lab.try_sh("pinwarden check --duration 4s --settle 1s --output json")?;
    let status: Status = serde_json::from_str(&output.stdout).with_context(|| format!("{output:?}"))?;
    let has_all = kinds.iter().all(|&kind| status.findings.iter().any(|finding| finding.kind == kind));
    ensure!(output.code == code && has_all && status.containers.len() == 1, "not {code} with {kinds:?}: {output:?}");
    Ok(())
}

/// Proves that `check` on arm64 passes a sound node, and finds an overlap, an intrusion, a drift and an escape.
fn finds_faults(lab: &Lab) -> Result<()> {
    ensure!(lab.sh("uname -m")? == "aarch64", "this is not arm64");
    let [owner, web] = construct(lab)?;
    ensure_check_gives(lab, 0, &[])?;
    lab.write(&format!("{web}/cpuset.cpus"), "0-11")?;
    lab.sh(&format!("lab-guest work --cgroup {web} --threads 1 --duty 20 --pin 3 > /dev/null 2>&1 &"))?;
    ensure_check_gives(lab, 1, &[Overlap, Intrusion])?;
    lab.write(&format!("{owner}/cpuset.cpus"), "8")?;
    ensure_check_gives(lab, 1, &[CpusetDrift, Escape])
}

/// Proves that the agent on arm64 names the culprits of stalls and the writer of a cpuset.
fn names_culprits(lab: &Lab) -> Result<()> {
    let [owner, _] = construct(lab)?;
    lab.sh("pinwarden run --settle 1s --stall-threshold 10us > /var/log/pinwarden.log 2>&1 &")?;
    // The emulated verifier takes about a minute to load the probes.
    wait_until_within(Duration::from_mins(3), "the agent answers", || Ok(lab.status().is_ok()))?;
    lab.wait_for_verdict("owner", Verdict::Held)?;

    // Under emulation a tick takes longer than the threshold.
    let mut traced: Value = serde_json::from_str(&lab.sh("pinwarden stalls default/owner --trace 5s --output json")?)?;
    let text = traced.to_string();
    let stalls: Vec<Stall> = serde_json::from_value(traced["stalls"].take())?;
    ensure!(!stalls.is_empty() && text.contains(r#""timer""#) && !text.contains("arch_timer"), "{text}");

    lab.sh("lab-guest disturb task --cpu 2 --millis 200 --times 1")?;
    wait_for("the host's task has caused a stall", || {
        let mut report: Value = serde_json::from_str(&lab.sh("pinwarden stalls default/owner --output json")?)?;
        let stalls: Vec<Stall> = serde_json::from_value(report["stalls"].take())?;
        Ok(stalls
            .into_iter()
            .find(|stall| stall.culprit.class == CulpritClass::Host && stall.length.as_millis() >= 100))
    })?;

    let pid = lab.sh(&format!("echo 0-11 > {owner}/cpuset.cpus; echo $$"))?;
    lab.wait_for_status("the drift has its writer", |status| {
        let mut drifts = status.findings.into_iter().filter(|finding| finding.kind == CpusetDrift);
        drifts.find(|drift| drift.cause.as_ref().is_some_and(|cause| cause.pid.to_string() == pid))
    })
    .map(drop)
}
