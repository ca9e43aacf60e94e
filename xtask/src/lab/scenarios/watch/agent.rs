//! The agent's lifecycle: how it starts, stops, dies and keeps its records.

use std::time::{Duration, Instant};

use agent_engine::kubelet::config::CpuPolicy;
use agent_engine::status::FindingKind::CpusetDrift;
use agent_engine::status::{Status, Verdict};
use agent_engine::view::{Source, SourceState};
use anyhow::{Context, Result, ensure};
use serde_json::Value;

use super::{ALL_CPUS, blames, ensure_all_held, owner, reported_findings, watch, write_cpuset_as};
use crate::lab::{Kubelet, Lab, Pod, Scenario, wait_until};

pub const SCENARIOS: &[Scenario] = &[
    Scenario::new("agent-survives-sigkill", survives_sigkill).core(),
    Scenario::new("agent-tells-one-story", tells_one_story),
    Scenario::new("agent-with-full-disk", with_full_disk),
    Scenario::new("agent-without-privileges", without_privileges),
    Scenario::new("agent-under-policy-none", under_policy_none).kubelet(Kubelet::NONE),
];

/// Proves that incidents and broken time survive SIGKILL, and that the downtime is reported as `unknown`.
fn survives_sigkill(lab: &Lab) -> Result<()> {
    let [owner] = watch(lab, [owner("")])?;
    write_cpuset_as(lab, "tuner", &owner, ALL_CPUS)?;
    lab.wait_for_finding("owner", CpusetDrift)?;
    write_cpuset_as(lab, "mender", &owner, &owner.cpus.to_string())?;
    lab.wait_for_verdict("owner", Verdict::Held)?;
    let unknown_before = reported_seconds(lab, "unknown")?;

    lab.kill_agent()?;
    let killed = Instant::now();
    std::thread::sleep(Duration::from_secs(3));
    let gap = killed.elapsed().as_secs_f64();
    lab.start_agent("")?;
    ensure_all_held(lab, &["owner"])?;
    ensure!(reported_findings(lab)?.iter().any(|finding| blames(finding, "tuner")), "the incident was lost");
    wait_until("the gap is reported as unknown", || Ok(reported_seconds(lab, "unknown")? >= unknown_before + gap))?;
    ensure!(reported_seconds(lab, "broken")? > 0.0, "the broken time was lost");
    Ok(())
}

/// The seconds that all promises have spent with `verdict`, according to `report`.
fn reported_seconds(lab: &Lab, verdict: &str) -> Result<f64> {
    let report: Value = lab.pinwarden_json("report")?;
    let promises = report["promises"].as_array().context("the report has no promises")?;
    Ok(promises.iter().filter_map(|promise| promise["seconds"][verdict].as_f64()).sum())
}

/// Proves that `explain`, Events and a replayed snapshot agree, and that a writer's name cannot inject escapes.
fn tells_one_story(lab: &Lab) -> Result<()> {
    let [owner] = watch(lab, [owner("")])?;
    lab.sh(&format!(r#"printf 'odd\033[2J\n"name' > /proc/$$/comm; echo {ALL_CPUS} > {}"#, owner.file("cpuset.cpus")))?;
    lab.wait_for_finding("owner", CpusetDrift)?;
    for command in ["status", "explain default/owner --verbose", "report"] {
        wait_until(&format!("`{command}` names the writer"), || {
            let text = lab.sh(&format!("pinwarden {command}"))?;
            ensure!(!text.contains("\x1b[2J"), "`{command}` passed an escape sequence on");
            Ok(text.contains("odd"))
        })?;
    }

    lab.write("/tmp/snapshot.json", lab.pinwarden("snapshot")?.stdout)?;
    let replay = lab.try_sh("setpriv --reuid=65534 pinwarden replay /tmp/snapshot.json --output json")?;
    let replayed: Status = serde_json::from_str(&replay.stdout).with_context(|| format!("{replay:?}"))?;
    ensure!(replay.code == 1 && replayed.findings.iter().any(|finding| finding.kind == CpusetDrift), "{replay:?}");

    lab.write(&owner.file("cpuset.cpus"), owner.cpus.to_string())?;
    wait_until("the pod has one Event for the start of the incident and one for its end", || {
        let events = lab.get(&["events", "--field-selector=involvedObject.name=owner"])?;
        let ours = events["items"].as_array().into_iter().flatten().filter(|event| {
            event["reportingComponent"].as_str().is_some_and(|component| component.contains("pinwarden"))
        });
        let mut types: Vec<_> = ours.filter_map(|event| event["type"].as_str()).collect();
        types.sort_unstable();
        Ok(types == ["Normal", "Warning"])
    })
}

/// Proves that with a full disk the agent still catches a drift, and reports its journal as down.
fn with_full_disk(lab: &Lab) -> Result<()> {
    lab.sh("mkdir /var/lib/pinwarden; mount -t tmpfs -o size=64k,mode=700 none /var/lib/pinwarden")?;
    lab.undo_later("umount /var/lib/pinwarden");
    lab.sh("head -c 64k /dev/zero > /var/lib/pinwarden/filler")?;
    let [owner] = watch(lab, [owner("")])?;
    lab.write(&owner.file("cpuset.cpus"), ALL_CPUS)?;
    lab.wait_for_finding("owner", CpusetDrift)?;
    lab.wait_for_status("the agent says that its journal has stopped", |status| {
        matches!(status.sources.get(&Source::Journal)?, SourceState::Down(_)).then_some(())
    })
}

/// Proves that without the privileges to load probes the verdict is `unknown`, though every file looks right.
fn without_privileges(lab: &Lab) -> Result<()> {
    lab.run(&owner(""))?;
    let check =
        lab.try_sh("setpriv --bounding-set=-all --inh-caps=-all pinwarden check --duration 1s --output json")?;
    let status: Status = serde_json::from_str(&check.stdout).with_context(|| format!("{check:?}"))?;
    let unknown = matches!(&status.containers[..], [one] if one.verdict == Verdict::Unknown);
    ensure!(check.code == 3 && unknown && !status.blind.is_empty(), "{check:?}");
    Ok(())
}

/// Proves that the agent raises nothing under policy `none`, follows a change to `static`, and unloads its probes when
/// it stops.
fn under_policy_none(lab: &Lab) -> Result<()> {
    let tracers = || lab.sh("bpftool prog show | grep -c tracing || true");
    let tracers_before = tracers()?;
    lab.start_agent("")?;
    lab.run(&owner("--threads 1"))?;
    lab.wait_for_status("the policy is none", |status| (status.policy == Some(CpuPolicy::None)).then_some(()))?;
    ensure!(
        lab.metrics()?.sum("pinwarden_kubelet_cpu_policy", &[("policy", "none")])? > 0.0,
        "the policy is not exported"
    );
    let check = lab.pinwarden("check --duration 1s")?;
    ensure!(check.code == 0, "{check:?}");
    ensure_all_held(lab, &[])?;

    lab.delete("owner")?;
    lab.configure_kubelet(Kubelet::STATIC)?;
    lab.run(&Pod::exclusive("pinned", 2, ""))?;
    ensure_all_held(lab, &["pinned"])?;

    ensure!(tracers()? != tracers_before, "the agent has loaded no probes");
    lab.stop_agent()?;
    wait_until("the probes are gone", || Ok(tracers()? == tracers_before))
}
