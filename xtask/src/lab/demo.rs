//! `cargo xtask demo`: three short stories on a real node, told in the agent's own output.

use agent_engine::status::{FindingKind, Verdict};
use anyhow::{Result, ensure};
use setup::steps::{Plan, Step};

use super::{Kubelet, Lab, Pod, Scenario, runner};

pub const SCENARIO: Scenario = Scenario::new("demo", tell).kubelet(Kubelet::CLAIMS_RESIZES);

pub fn run() -> Result<()> {
    Plan::Demo.announce(Step::Boot);
    let lab = runner::boot(SCENARIO.guest, SCENARIO.kubelet, &runner::new_log_dir()?)?;
    Plan::Demo.announce(Step::Demo);
    tell(&lab)?;
    lab.ensure_healthy()
}

fn tell(lab: &Lab) -> Result<()> {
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
    show(lab, "explain default/radio")
}

fn show(lab: &Lab, arguments: &str) -> Result<()> {
    let output = lab.pinwarden(arguments)?;
    ensure!(output.code == 0, "`pinwarden {arguments}` failed: {}", output.stderr);
    print!("\n$ pinwarden {arguments}\n{}", output.stdout);
    Ok(())
}
