//! The journal, `report` and Events, through a SIGKILL, a torn record and a full disk.

use std::time::Duration;

use agent_engine::status::{FindingKind, Verdict};
use agent_engine::view::{Source, SourceState};
use anyhow::{Result, ensure};
use serde_json::Value;

use super::steps::{ALL_CPUS, events, list, wait_for_cpus, wait_for_event};
use crate::lab::{Lab, Pod, Running, stays_true, wait_for, wait_until};

const STATE_DIR: &str = "/var/lib/pinwarden";
const GAP: Duration = Duration::from_secs(4);

/// Proves that an incident survives SIGKILL and a torn record, is announced once, and that the downtime is `unknown`.
pub fn outlives_the_agent(lab: &Lab) -> Result<()> {
    lab.sh(&format!("mkdir -p {STATE_DIR}; mount -t tmpfs -o size=256k,mode=700 small {STATE_DIR}"))?;
    lab.undo_later(&format!("umount -l {STATE_DIR}"));
    let owner = lab.run(&Pod::exclusive("owner", 2, "").annotation("pinwarden.io/noise-budget", "a\nlot"))?;
    lab.start_agent("")?;
    lab.wait_for_verdict("owner", Verdict::Held)?;
    drift(lab, &owner)?;
    wait_for_event(lab, &owner, "CPUPromiseBroken", "cpuset_drift")?;
    wait_for_event(lab, &owner, "BadAnnotation", "noise-budget")?;

    lab.kill_agent()?;
    lab.sh(&format!(r#"printf '{{"v":1,"span":{{"id' >> {STATE_DIR}/journal.jsonl"#))?;
    stays_true(
        GAP,
        "the incident can be read with the agent dead",
        || Ok(list(&report(lab)?["incidents"]).len() == 1),
    )?;
    ensure_gap_is_unknown(&report(lab)?)?;

    lab.start_agent("")?;
    lab.wait_for_finding("owner", FindingKind::CpusetDrift)?;
    mend(lab, &owner)?;
    wait_for_event(lab, &owner, "CPUIncidentEnded", "ended")?;
    let after = report(lab)?;
    ensure_gap_is_unknown(&after)?;
    ensure!(list(&after["incidents"]).len() == 1 && after["incidents"][0]["closed"].is_string(), "{after:#}");
    ensure!(after["damaged_records"] == 1, "the torn record cost {}", after["damaged_records"]);
    ensure!(events(lab, &owner, "CPUPromiseBroken")?.len() == 1, "the incident was announced twice");

    full_disk(lab, &owner)
}

/// Proves that an incident keeps its writers over a restart. `manage` undoes each write, so each is a new finding.
pub fn keeps_every_writer(lab: &Lab) -> Result<()> {
    const FLAGS: &str = "--mode manage --reserved-cpus 0-1 --clear-after 2m";
    let writers = || {
        let incidents = report(lab)?["incidents"].take();
        ensure!(list(&incidents).len() <= 1, "{incidents:#}");
        let drift = &incidents[0]["findings"][0];
        let causes = list(&drift["other_causes"]).iter().chain([&drift["cause"]]);
        Ok(causes.filter_map(|cause| Some(cause["comm"].as_str()?.to_owned())).collect::<Vec<_>>())
    };
    lab.start_agent(FLAGS)?;
    let owner = lab.run(&Pod::exclusive("owner", 2, ""))?;
    let promise = lab.wait_for_verdict("owner", Verdict::Held)?.promise;
    lab.write(&owner.file("cpuset.cpus"), ALL_CPUS)?;
    wait_until("the first writer is on record", || Ok(writers()? == ["lab-guest"]))?;
    wait_for_cpus(lab, &owner, &promise)?;

    lab.stop_agent()?;
    lab.start_agent(FLAGS)?;
    lab.wait_for_verdict("owner", Verdict::Held)?;
    lab.sh(&format!("echo {ALL_CPUS} | tee {}", owner.file("cpuset.cpus")))?;
    wait_until("both writers are on record", || Ok(writers()? == ["lab-guest", "tee"]))
}

/// Checks that the journal reports a full disk, and catches up once there is space.
fn full_disk(lab: &Lab, owner: &Running) -> Result<()> {
    // Pad the journal with blank lines to the end of its page, so that the next record needs a new page.
    lab.try_sh(&format!("cd {STATE_DIR}; cat /dev/zero > filler || yes '' | dd bs=1 >> journal.jsonl"))?;
    drift(lab, owner)?;
    lab.wait_for_status("the journal says that the disk is full", |status| {
        matches!(&status.sources[&Source::Journal], SourceState::Down(why) if why.raw().contains("No space"))
            .then_some(())
    })?;
    mend(lab, owner)?;
    lab.sh(&format!("rm {STATE_DIR}/filler"))?;
    lab.wait_for_status("the journal is up", |status| {
        (status.sources[&Source::Journal] == SourceState::Up).then_some(())
    })?;
    wait_for("the journal has caught up", || Ok(report(lab)?["incidents"][1]["closed"].as_str().map(drop)))?;
    lab.stop_agent()?;
    std::fs::write(lab.logs().join("report.txt"), lab.pinwarden("report")?.stdout)?;
    Ok(())
}

/// Widens the owner's cpuset, and waits until its promise is broken.
pub(super) fn drift(lab: &Lab, owner: &Running) -> Result<()> {
    lab.write(&owner.file("cpuset.cpus"), ALL_CPUS)?;
    lab.wait_for_verdict("owner", Verdict::Broken).map(drop)
}

/// Restores the owner's cpuset, and waits until its promise is held.
pub(super) fn mend(lab: &Lab, owner: &Running) -> Result<()> {
    lab.write(&owner.file("cpuset.cpus"), owner.cpus.to_string())?;
    lab.wait_for_verdict("owner", Verdict::Held).map(drop)
}

/// The JSON of `pinwarden report`.
pub(super) fn report(lab: &Lab) -> Result<Value> {
    lab.pinwarden_json("report")
}

/// Checks that the report counts the agent's downtime as `unknown`.
fn ensure_gap_is_unknown(report: &Value) -> Result<()> {
    let seconds = |verdict: &str| report["promises"][0]["seconds"][verdict].as_f64().unwrap_or_default();
    let is_whole = list(&report["promises"]).len() == 1 && seconds("held") > 0.0;
    ensure!(is_whole && seconds("unknown") >= GAP.as_secs_f64() - 1.0, "{report:#}");
    Ok(())
}
