//! The readers of a real node, and the commands that show what they read.

use agent_engine::status::{FindingKind, Verdict};
use anyhow::{Result, ensure};
use serde_json::Value;

use crate::lab::{CHECKPOINT, Guest, Lab, Pod, Scenario, wait_until};

pub const SCENARIOS: &[Scenario] = &[
    Scenario::new("sources-doctor", doctor),
    Scenario::new("sources-explain", explain),
    Scenario::new("sources-v1-doctor", doctor).on(Guest::CgroupV1),
];

/// Proves that `doctor` finds the real kubelet despite a decoy and fails on a wrong directory, and `checkpoint` works.
fn doctor(lab: &Lab) -> Result<()> {
    lab.run_all([Pod::exclusive("owner", 2, ""), Pod::shared("decoy", "--name kubelet")])?;
    // Now the decoy is the oldest process with that name.
    lab.restart_kubelet()?;
    lab.start_agent("")?;
    let text = run_and_save(lab, "doctor", "doctor")?;
    ensure!(text.contains("reserved CPUs 0;") && text.contains("cores: 6; NUMA nodes: 2"), "{text}");
    let diagnosis: Value = lab.pinwarden_json("doctor")?;
    let checks = diagnosis["checks"].as_array().into_iter().flatten();
    let not_ok: Vec<_> = checks.filter(|check| check["result"] != "ok").map(|check| &check["name"]).collect();
    // Linux 6.1 has no tracepoint for the senders of IPIs.
    ensure!(if lab.guest() == Guest::CgroupV1 { not_ok == ["ipi_probes"] } else { not_ok.is_empty() }, "{text}");

    let decoded: Value = lab.pinwarden_json(&format!("checkpoint {CHECKPOINT}"))?;
    ensure!(decoded["checksum"] == "valid" && decoded["assignments"][0]["container"] == "app", "{decoded}");
    let astray = lab.pinwarden("doctor --kubelet-dir /etc --mode repair")?;
    ensure!(astray.code == 1 && astray.stdout.contains("chart value kubeletDir"), "{}", astray.stdout);
    Ok(())
}

/// Proves that `explain` follows a pod from held to broken, healed and gone, and works with the agent stopped.
fn explain(lab: &Lab) -> Result<()> {
    let [owner, _] = lab.run_all([Pod::exclusive("owner", 2, "--threads 4 --duty 30"), Pod::shared("web", "")])?;
    lab.start_agent("")?;
    lab.wait_for_verdict("owner", Verdict::Held)?;
    ensure!(conclusion(lab, "web")? == "no_promise" && lab.pinwarden("explain default/nobody")?.code == 2);
    run_and_save(lab, "explain default/owner --verbose", "held")?;

    lab.write(&owner.file("cpuset.cpus"), "0-11")?;
    lab.wait_for_finding("owner", FindingKind::Escape)?;
    for (command, file) in [("explain default/owner --verbose", "broken"), ("status", "status")] {
        let text = run_and_save(lab, command, file)?;
        ensure!(text.matches("Incident since").count() == 1 && text.contains("wrote \"0-11\""), "{text}");
    }

    lab.write(&owner.file("cpuset.cpus"), owner.cpus.to_string())?;
    wait_until("the pod has healed", || Ok(conclusion(lab, "owner")? == "healed"))?;
    lab.delete("owner")?;
    wait_until("the pod is gone", || Ok(conclusion(lab, "owner")? == "gone"))?;
    lab.stop_agent()?;
    let text = run_and_save(lab, "explain default/owner --verbose", "gone")?;
    ensure!(
        text.contains("CANNOT VERIFY") && text.contains("Earlier incident") && text.contains("lab-guest"),
        "{text}"
    );
    Ok(())
}

/// The `conclusion` field of `explain` for `pod`.
fn conclusion(lab: &Lab, pod: &str) -> Result<Value> {
    Ok(lab.pinwarden_json::<Value>(&format!("explain default/{pod}"))?["conclusion"].take())
}

/// Runs `pinwarden COMMAND`, saves its output with the logs as `NAME.txt`, and returns that output.
fn run_and_save(lab: &Lab, command: &str, name: &str) -> Result<String> {
    let text = lab.pinwarden(command)?.stdout;
    std::fs::write(lab.logs().join(format!("{name}.txt")), &text)?;
    Ok(text)
}
