//! `cargo xtask demo`: four short stories on a real node, told in the agent's own output.

use agent_engine::status::{FindingKind, Verdict};
use agent_engine::view::{Source, SourceState};
use anyhow::{Result, ensure};
use setup::steps::{Plan, Step};

use super::{APP, Guest, Kubelet, Lab, Pod, Scenario, runner, wait_until};

pub const SCENARIO: Scenario = Scenario::new("demo", demonstrate).on(Guest::Nri).kubelet(Kubelet::CLAIMS_RESIZES);

/// Boots a node and runs the demo on it.
pub fn run() -> Result<()> {
    Plan::Demo.announce(Step::Boot);
    let lab = runner::boot(SCENARIO.guest, SCENARIO.kubelet, &runner::new_log_dir()?)?;
    Plan::Demo.announce(Step::Demo);
    demonstrate(&lab)?;
    lab.ensure_healthy()
}

/// Demonstrates a held promise, a cpuset drift, a resize that kubelet only claims, and a real resize.
fn demonstrate(lab: &Lab) -> Result<()> {
    println!("\n## 1. A Guaranteed pod asks for two CPUs, and holds them");
    let owner = lab.run(&Pod::exclusive("radio", 2, "--threads 3"))?;
    lab.start_agent("")?;
    lab.wait_for_verdict("radio", Verdict::Held)?;
    show(lab, "status")?;

    println!("\n## 2. A tuning script rewrites the pod's cpuset and exits. Kubelet never notices");
    let cpuset = owner.file("cpuset.cpus");
    lab.write("/usr/local/bin/tune-cpus", format!("#!/bin/sh\necho 0-11 > {cpuset}\n"))?;
    lab.sh("chmod +x /usr/local/bin/tune-cpus; systemd-run --quiet --wait --unit=tuning tune-cpus")?;
    lab.wait_for_finding("radio", FindingKind::CpusetDrift)?;
    lab.wait_for_finding("radio", FindingKind::Escape)?;
    show(lab, "explain default/radio")?;
    lab.write(&cpuset, owner.cpus.to_string())?;
    lab.wait_for_verdict("radio", Verdict::Held)?;

    println!("\n## 3. With its cpuset restored, the pod is resized from 2 CPUs to 4. Kubelet reports that as done");
    lab.resize("radio", 4)?;
    lab.wait_for_grant("radio", 4)?;
    let columns =
        "--output=custom-columns=POD:metadata.name,ALLOCATED:status.containerStatuses[0].allocatedResources.cpu";
    print!("\n$ kubectl get pod radio {columns}\n{}", lab.kubectl(&["get", "pod", "radio", columns])?);
    lab.wait_for_finding("radio", FindingKind::SizeMismatch)?;
    show(lab, "explain default/radio")?;
    resize_in_place(lab)
}

/// Demonstrates `manage` growing and shrinking a running pod, whose workload follows its CPUs.
fn resize_in_place(lab: &Lab) -> Result<()> {
    println!("\n## 4. With kubelet's policy set to none, pinwarden assigns the CPUs. Now a resize really happens");
    lab.stop_agent()?;
    lab.delete("radio")?;
    lab.configure_kubelet(Kubelet::NONE)?;
    lab.start_agent("--mode manage --settle 25s")?;
    lab.wait_for_status("NRI is up", |status| {
        (status.sources.get(&Source::Nri) == Some(&SourceState::Up)).then_some(())
    })?;
    lab.run(&Pod::follower("du"))?;
    for (lines, cpus) in [(2, 4), (3, 2)] {
        lab.resize("du", cpus)?;
        println!("\nResized to {cpus} CPUs\n$ kubectl wait --for=condition=pinwarden.io/CPUsAssigned pod/du");
        print!("{}", lab.wait_for_cpus_assigned("du")?);
        wait_until("the workload has followed", || Ok(lab.log_of("du", APP)?.lines().count() >= lines))?;
    }
    print!("\nThe workload's log:\n{}", lab.log_of("du", APP)?);
    lab.wait_for_verdict("du", Verdict::Held)?;
    show(lab, "explain default/du")
}

/// Runs `pinwarden ARGUMENTS`, which must succeed, and prints the command and its output.
fn show(lab: &Lab, arguments: &str) -> Result<()> {
    let output = lab.pinwarden(arguments)?;
    ensure!(output.code == 0, "`pinwarden {arguments}` failed: {}", output.stderr);
    print!("\n$ pinwarden {arguments}\n{}", output.stdout);
    Ok(())
}
