//! What the agent depends on goes away or is damaged. It must raise nothing false, and recover by itself.

use agent_engine::status::FindingKind::CpusetDrift;
use agent_engine::status::Verdict;
use agent_engine::view::{Source, SourceState};
use anyhow::{Result, ensure};

use super::{ALL_CPUS, PAST_SETTLING, ensure_all_held, owner, stay_quiet, watch};
use crate::lab::{CHECKPOINT, Lab, Pod, Scenario};

pub const SCENARIOS: &[Scenario] = &[
    Scenario::new("outage-of-everything", everything_goes),
    Scenario::new("outage-of-checkpoint", checkpoint_is_damaged),
    Scenario::new("outage-of-a-silent-api-server", api_server_hangs),
];

/// Proves that the agent raises nothing while the API server, kubelet and containerd are down, and then recovers.
fn everything_goes(lab: &Lab) -> Result<()> {
    let [owner, _] = watch(lab, [owner("--threads 1"), Pod::shared("neighbour", "--threads 2 --duty 50")])?;
    lab.stop_api_server();
    lab.wait_for_status("the agent misses the API server", |status| {
        matches!(status.sources.get(&Source::Pods)?, SourceState::Down(_)).then_some(())
    })?;
    lab.stop_kubelet()?;
    lab.sh("systemctl stop containerd")?;
    stay_quiet(lab, PAST_SETTLING)?;

    lab.sh("systemctl start containerd")?;
    lab.start_api_server()?;
    lab.start_kubelet()?;
    lab.run(&Pod::exclusive("later", 2, ""))?;
    lab.wait_for_status("every source is back", |status| {
        status.sources.values().all(|state| *state == SourceState::Up).then_some(())
    })?;
    ensure_all_held(lab, &["owner", "later"])?;
    lab.write(&owner.file("cpuset.cpus"), ALL_CPUS)?;
    lab.wait_for_finding("owner", CpusetDrift).map(drop)
}

/// Proves that a connection which stays open and silent is noticed within the lab's 60 s, long before its watch ends.
fn api_server_hangs(lab: &Lab) -> Result<()> {
    watch(lab, [owner("--threads 1")])?;
    let wait_for_pods = |is_up: bool| {
        lab.wait_for_status("the source of pods changes", |status| {
            ((*status.sources.get(&Source::Pods)? == SourceState::Up) == is_up).then_some(())
        })
    };
    lab.with_api_server_frozen(|| wait_for_pods(false))?;
    wait_for_pods(true)?;
    lab.ensure_no_violation()
}

/// Proves that a truncated, corrupt or missing checkpoint gives `unknown` until it is restored.
fn checkpoint_is_damaged(lab: &Lab) -> Result<()> {
    watch(lab, [owner("")])?;
    let good = lab.read(CHECKPOINT)?;
    let wrongly_summed = good.replace(r#""defaultCpuSet":"0"#, r#""defaultCpuSet":"1"#);
    ensure!(wrongly_summed != good, "the checkpoint has an unexpected form: {good}");
    lab.undo_later(&format!("echo '{good}' > {CHECKPOINT}"));
    for damaged in [Some(&good[..good.len() / 2]), Some(&wrongly_summed), None] {
        match damaged {
            Some(text) => lab.write(CHECKPOINT, text)?,
            None => drop(lab.sh(&format!("rm {CHECKPOINT}"))?),
        }
        lab.wait_for_verdict("owner", Verdict::Unknown)?;
        lab.write(CHECKPOINT, &good)?;
        lab.wait_for_verdict("owner", Verdict::Held)?;
    }
    ensure_all_held(lab, &["owner"])
}
