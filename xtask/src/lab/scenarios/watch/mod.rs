//! The agent in `observe` mode: each fault gives its findings, and each ordinary event gives no violation.
//! This file has the steps that those scenarios share.

pub mod advisories;
pub mod agent;
pub mod authorities;
pub mod cpusets;
pub mod kernels;
pub mod matrix;
pub mod outages;
pub mod pollers;
pub mod promises;
pub mod quiet;
pub mod resizes;
mod stand_in;
pub mod tasks;
mod writers;

use std::time::Duration;

use agent_engine::cpuset::Cpu;
use agent_engine::status::{Finding, FindingKind, Verdict};
use anyhow::{Result, ensure};
use serde_json::Value;

use crate::lab::{Lab, Pod, Running, stays_true};

const ALL_CPUS: &str = "0-11";

/// Longer than the agent's settle window, which is two of the lab's reconcile periods and five seconds.
const PAST_SETTLING: Duration = Duration::from_secs(9);

/// A pod with two exclusive CPUs.
fn owner(work: &str) -> Pod {
    Pod::exclusive("owner", 2, work)
}

/// An owner with more threads than CPUs, which the scheduler spreads as soon as it may.
fn crowded_owner() -> Pod {
    owner("--threads 4")
}

/// Starts the agent and the pods, of which the first is exclusive, and waits until that one is held.
fn watch<const N: usize>(lab: &Lab, pods: [Pod; N]) -> Result<[Running; N]> {
    lab.start_agent("")?;
    let running = lab.run_all(pods)?;
    lab.wait_for_verdict(&running[0].pod, Verdict::Held)?;
    lab.ensure_no_violation()?;
    Ok(running)
}

/// Runs a script as `lab-UNIT.service`, so that the agent has a writer to name.
fn run_as(lab: &Lab, unit: &str, script: &str) -> Result<()> {
    lab.sh(&format!("systemd-run --quiet --wait --collect --unit=lab-{unit} sh -ec '{script}'")).map(drop)
}

/// Writes a container's cpuset from `lab-UNIT.service`.
fn write_cpuset_as(lab: &Lab, unit: &str, container: &Running, cpus: &str) -> Result<()> {
    run_as(lab, unit, &format!("echo {cpus} > {}", container.file("cpuset.cpus")))
}

/// Whether `lab-UNIT.service` is among the finding's causes.
fn blames(finding: &Finding, unit: &str) -> bool {
    let cgroup = format!("/system.slice/lab-{unit}.service");
    finding.cause.iter().chain(&finding.other_causes).any(|cause| cause.cgroup.raw() == cgroup)
}

/// Waits for a finding of `kind` on the pod `owner` that passes `is_culprit`.
/// The kernel applies a write a moment before the probe reports it, so a finding can appear before its cause.
fn wait_for_blame(lab: &Lab, kind: FindingKind, is_culprit: impl Fn(&Finding) -> bool) -> Result<Finding> {
    lab.wait_for_status(&format!("the owner has the finding {kind}, with the right cause"), |status| {
        let of_owner = |finding: &Finding| finding.subject.pod.raw() == "owner" && finding.kind == kind;
        status.findings.into_iter().find(|finding| of_owner(finding) && is_culprit(finding))
    })
}

/// Fails unless the finding's message contains each of `words`.
fn ensure_mentions(finding: &Finding, words: &[&str]) -> Result<()> {
    let message = finding.message.raw();
    ensure!(words.iter().all(|word| message.contains(word)), "{} leaves out one of {words:?}: {message}", finding.kind);
    Ok(())
}

/// Waits for a finding of `kind`, whatever its subject.
fn wait_for_kind(lab: &Lab, kind: FindingKind) -> Result<Finding> {
    lab.wait_for_status(&format!("there is a finding {kind}"), |status| {
        status.findings.into_iter().find(|finding| finding.kind == kind)
    })
}

/// Fails if the agent has raised a violation, or raises one during `span`.
fn stay_quiet(lab: &Lab, span: Duration) -> Result<()> {
    stays_true(span, "nothing is raised", || lab.ensure_no_violation().map(|()| true))
}

/// Waits until exactly `pods` have verdicts and all are held, then checks that no violation was ever raised.
fn ensure_all_held(lab: &Lab, pods: &[&str]) -> Result<()> {
    lab.wait_for_status(&format!("exactly {pods:?} are held"), |status| {
        let judged: Vec<_> = status.containers.iter().map(|entry| entry.subject.pod.raw()).collect();
        let exact = pods.iter().all(|pod| judged.contains(pod)) && judged.iter().all(|pod| pods.contains(pod));
        (exact && status.containers.iter().all(|entry| entry.verdict == Verdict::Held)).then_some(())
    })?;
    stay_quiet(lab, Duration::from_millis(1500))
}

/// Starts a busy thread in a container's cgroup, on one CPU that its cpuset allows.
fn intrude(lab: &Lab, from: &Running, cpu: Cpu, flags: &str) -> Result<()> {
    lab.spawn("intruder", &format!("lab-guest work --cgroup {} --threads 1 --pin {cpu} {flags}", from.cgroup))
}

/// The findings of every incident in the agent's report.
fn reported_findings(lab: &Lab) -> Result<Vec<Finding>> {
    let report: Value = lab.pinwarden_json("report")?;
    let incidents = report["incidents"].as_array().into_iter().flatten();
    let findings = incidents.filter_map(|incident| incident["findings"].as_array()).flatten();
    findings.map(|finding| Ok(serde_json::from_value(finding.clone())?)).collect()
}
