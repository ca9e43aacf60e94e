//! What costs an owner time or CPUs without breaking a promise.

use agent_engine::cpuset::CpuSet;
use agent_engine::status::FindingKind::{IdleCpus, LooksPinned, Noise, Stranded, Throttled};
use agent_engine::status::{NoiseKind, Severity, Verdict};
use anyhow::{Result, ensure};

use super::{ALL_CPUS, ensure_all_held, ensure_mentions, owner, wait_for_kind, watch};
use crate::lab::{APP, Container, Guest, Lab, Pod, Scenario};

pub const SCENARIOS: &[Scenario] = &[
    Scenario::new("advisory-noise", noise),
    Scenario::new("advisory-throttled", throttled),
    Scenario::new("advisory-stranded", stranded),
    Scenario::new("advisory-looks-pinned", looks_pinned),
    Scenario::new("advisory-idle-under-isolcpus", idle_under_isolcpus).on(Guest::Isolcpus),
];

/// Proves that a host service on a promised CPU is reported as noise, and is a violation only past a noise budget.
fn noise(lab: &Lab) -> Result<()> {
    let [owner] = watch(lab, [owner("")])?;
    lab.spawn("daemon", &format!("lab-guest work --threads 1 --duty 50 --pin {}", owner.cpu()?))?;
    lab.wait_for_finding("owner", Noise)?;
    lab.wait_for_status("the noise is broken down by unit and by interrupt", |status| {
        let noise = &status.containers.first()?.effect.noise;
        noise.iter().find(|share| share.kind == NoiseKind::Unit && share.name.raw().contains("lab-daemon.service"))?;
        noise.iter().find(|share| share.kind == NoiseKind::Interrupt).map(drop)
    })?;
    ensure_all_held(lab, &["owner"])?;

    lab.kubectl(&["annotate", "pod", "owner", "pinwarden.io/noise-budget=1%"])?;
    lab.wait_for_verdict("owner", Verdict::Broken)?;
    let noise = lab.wait_for_finding("owner", Noise)?;
    ensure!(noise.severity == Severity::Violation, "{noise:?}");
    lab.ensure_no_violation_but(&[Noise])
}

/// Proves that CFS throttling of an owner is an advisory, and leaves its promise held.
fn throttled(lab: &Lab) -> Result<()> {
    let [owner] = watch(lab, [owner("--threads 1")])?;
    lab.write(&owner.file("cpu.max"), "20000 100000")?;
    lab.wait_for_finding("owner", Throttled)?;
    ensure_all_held(lab, &["owner"])
}

/// Proves that an init container's CPUs that no container reuses are reported as stranded.
fn stranded(lab: &Lab) -> Result<()> {
    // A whole core, so that kubelet reuses two of the init container's CPUs and not the reserved CPU's sibling.
    let [owner] = watch(lab, [owner("").init([Container::new("prepare", 4).script("true")])])?;
    let stranded = wait_for_kind(lab, Stranded)?;
    let unused = &(&ALL_CPUS.parse::<CpuSet>()? - &lab.status()?.shared) - &owner.cpus;
    ensure!(unused.len() == 2 && stranded.cpus == unused, "{unused} are unused: {stranded:?}");
    ensure_all_held(lab, &["owner"])
}

/// Proves that a pod that an init container keeps out of Guaranteed QoS is reported as only looking pinned.
fn looks_pinned(lab: &Lab) -> Result<()> {
    lab.start_agent("")?;
    lab.run(&Pod::new("hopeful", [Container::new(APP, 2)]).init([Container::unlimited("prepare").script("true")]))?;
    ensure_mentions(&lab.wait_for_finding("hopeful", LooksPinned)?, &["prepare", "cpu"])?;
    ensure_all_held(lab, &[])
}

/// Proves that promised CPUs left idle because `isolcpus` turns off load balancing are reported.
fn idle_under_isolcpus(lab: &Lab) -> Result<()> {
    let [owner] = watch(lab, [Pod::exclusive("owner", 6, "--threads 4")])?;
    ensure!(owner.cpus.to_string() == "6-11", "kubelet gave {}, not the isolated CPUs", owner.cpus);
    ensure_mentions(&lab.wait_for_finding("owner", IdleCpus)?, &["isolated"])?;
    ensure_all_held(lab, &["owner"])
}
