//! `manage` on the real kubelet, under policy `none`.

use std::time::Duration;

use agent_engine::cpuset::CpuSet;
use agent_engine::status::{FindingKind, MigrationScope, ResizeStage, Verdict};
use anyhow::{Result, ensure};
use serde_json::{Value, json};

use super::steps::{ALL_CPUS, allowed_cpus, annotate, crash, wait_for_cpus, wait_for_event, wait_for_split};
use crate::lab::{Lab, Pod, Running, stays_true, wait_until};

/// Flags for `manage`, with a default kubelet's settle window: an emulated container can outlast the lab's to start.
pub const MANAGE: &str = "--mode manage --settle 25s";
pub const STORE: &str = "/var/lib/pinwarden/assignments.json";

/// Proves that `manage` resizes in place and keeps the baseline, and refuses a gated resize or one below the baseline.
pub fn resizes(lab: &Lab) -> Result<()> {
    let (owner, web) = start(lab, "--threads 1 --duty 5")?;
    let (mut before, mut migrations) = (owner.cpus.clone(), 0);
    for count in [4, 6, 4, 2] {
        lab.resize("du", count)?;
        let cpus = wait_for_split(lab, &owner, count, &web)?;
        ensure!(owner.cpus.is_subset(&cpus), "{cpus} lacks the baseline {}", owner.cpus);
        // The scheduler has no reason to move so light a load, so it is sent to a new CPU.
        let gained = (&cpus - &before).first();
        if let Some(cpu) = gained {
            let mask = 1_u32 << cpu.number();
            lab.sh(&format!(
                "for id in $(cat {}); do busybox taskset -p {mask:x} $id; done",
                owner.file("cgroup.threads")
            ))?;
        }
        migrations = lab.wait_for_status("the promise is held, and the threads are on any new CPUs", |status| {
            let entry = status.containers.into_iter().find(|entry| entry.promise == cpus)?;
            let moved = entry.resizes.last()?.stages.iter().any(|reached| reached.stage == ResizeStage::ThreadsMoved);
            let within = entry.effect.migrations.iter().filter(|(scope, _)| **scope != MigrationScope::Outside);
            let within: u64 = within.map(|(_, count)| count).sum();
            let is_held = entry.verdict == Verdict::Held && entry.baseline == owner.cpus;
            (is_held && (gained.is_none() || (moved && within > migrations))).then_some(within)
        })?;
        before.clone_from(&cpus);
        wait_for_annotation(lab, "pinwarden.io/cpus", &cpus)?;
    }
    ensure!(lab.container("du", "app")?.id == owner.id, "the container was restarted");

    lab.resize("du", 1)?;
    wait_for_event(lab, &owner, "ResizeRefused", "below_baseline")?;
    annotate(lab, "du", "pinwarden.io/resize-gates=quota")?;
    lab.resize("du", 4)?;
    wait_for_event(lab, &owner, "ResizeRefused", "gates: quota")?;
    lab.wait_for_finding("du", FindingKind::ResizeRefused)?;
    stays_true(Duration::from_secs(2), "du keeps its CPUs", || Ok(lab.effective(&owner.cgroup)? == owner.cpus))?;
    annotate(lab, "du", "pinwarden.io/resize-gates-")?;
    wait_for_split(lab, &owner, 4, &web)?;
    lab.ensure_no_violation()
}

/// Proves that assignments survive a systemd reload, restarts of the container, kubelet and agent, and a bad store.
pub fn survives(lab: &Lab) -> Result<()> {
    let (first_run, web) = start(lab, "")?;
    lab.resize("du", 4)?;
    let cpus = wait_for_split(lab, &first_run, 4, &web)?;
    let is_kept = |owner: &Running, after: &str| {
        ensure!(wait_for_split(lab, owner, 4, &web)? == cpus, "du has other CPUs after {after}");
        let entry = lab.wait_for_verdict("du", Verdict::Held)?;
        ensure!(entry.baseline == first_run.cpus && allowed_cpus(lab, owner)? == cpus, "after {after}: {entry:?}");
        Ok(())
    };
    lab.sh("systemctl daemon-reload")?;
    is_kept(&first_run, "a reload")?;
    let owner = crash(lab, &first_run)?;
    is_kept(&owner, "a restart of the container")?;
    lab.restart_kubelet()?;
    is_kept(&owner, "a restart of kubelet")?;
    lab.ensure_no_violation()?;
    lab.kill_agent()?;
    lab.start_agent(MANAGE)?;
    is_kept(&owner, "a restart of the agent")?;

    wait_for_annotation(lab, "pinwarden.io/cpus", &cpus)?;
    lab.stop_agent()?;
    annotate(lab, "web", &format!("pinwarden.io/cpus={}", json!({"app": cpus})))?;
    lab.sh(&format!("sed -i s/exclusive/exclusiwe/ {STORE}"))?;
    lab.start_agent(&format!("{MANAGE} --reserved-cpus 0,6-11"))?;
    lab.wait_for_finding("", FindingKind::StoreRebuilt)?;
    is_kept(&owner, "a rebuild")?;
    ensure!(lab.read(&format!("{STORE}.damaged"))?.contains("exclusiwe"), "the damaged store is lost");
    wait_until("the forged annotation is gone", || Ok(lab.pod("web")?["metadata"]["annotations"].is_null()))?;
    lab.ensure_no_violation()?;

    let big = lab.run(&Pod::exclusive("big", 2, ""))?;
    lab.wait_for_finding("big", FindingKind::Unpinned)?;
    wait_for_cpus(lab, &big, &lab.effective(&web.cgroup)?)?;
    releases(lab, [&owner, &web, &big])
}

/// Checks that `release` refuses beside a running agent, and otherwise undoes the cpusets, annotations and store.
fn releases(lab: &Lab, containers: [&Running; 3]) -> Result<()> {
    ensure!(lab.pinwarden("release")?.stderr.contains("an agent in manage"), "release ran beside the agent");
    lab.stop_agent()?;
    lab.pinwarden_json::<Value>("release")?;
    let all: CpuSet = ALL_CPUS.parse()?;
    for container in containers {
        let found = (lab.effective(&container.cgroup)?, allowed_cpus(lab, container)?);
        ensure!(found.0 == all && (found.1 == all || found.1.is_empty()), "{} still has {found:?}", container.pod);
    }
    ensure!(lab.pod("du")?["metadata"]["annotations"].is_null(), "du keeps its annotations");
    ensure!(!lab.sh("ls /var/lib/pinwarden")?.contains("assignments"), "the store is still there");
    Ok(())
}

/// Starts the agent, then `du` with 2 CPUs of its own and `web` beside it.
pub fn start(lab: &Lab, work: &str) -> Result<(Running, Running)> {
    lab.start_agent(MANAGE)?;
    let [owner, web] = lab.run_all([Pod::exclusive("du", 2, work), Pod::shared("web", "")])?;
    let cpus = wait_for_split(lab, &owner, 2, &web)?;
    lab.wait_for_verdict("du", Verdict::Held)?;
    wait_for_annotation(lab, "pinwarden.io/baseline", &cpus)?;
    Ok((Running { cpus, ..owner }, web))
}

/// Waits until the annotation `name` of the pod `du` gives `cpus` for its container.
fn wait_for_annotation(lab: &Lab, name: &str, cpus: &CpuSet) -> Result<()> {
    let value = json!({"app": cpus}).to_string();
    wait_until(&format!("{name} is {value}"), || Ok(lab.pod("du")?["metadata"]["annotations"][name] == value))
}
