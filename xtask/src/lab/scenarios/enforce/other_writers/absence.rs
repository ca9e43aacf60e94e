//! What the runtime and new pods meet while the agent starts, restarts or is away.

use agent_engine::status::FindingKind;
use agent_engine::view::{Source, SourceState};
use anyhow::{Result, ensure};
use serde_json::json;

use super::steps::slow_to_stop;
use crate::lab::scenarios::enforce::manage::MANAGE;
use crate::lab::scenarios::enforce::nri::steps::{first_cpus, start_plugin, telling, wait_for_nri, wait_for_promise};
use crate::lab::scenarios::enforce::steps::{crash, wait_for_event};
use crate::lab::{APP, Container, Lab, Pod, Running, wait_until};

const RELAY: &str = "pgrep -x pinwarden-nri";

/// Proves that pods start beside a container in its grace period, at the agent's first start and at a restart.
pub(super) fn no_start_waits(lab: &Lab) -> Result<()> {
    // Kubelet stops this one, and the API shows that only in an Event.
    let probe =
        json!({"exec": {"command": ["false"]}, "failureThreshold": 1, "periodSeconds": 5, "timeoutSeconds": 30});
    let probed = Pod::new("probed", [telling(Container::new(APP, "100m")).set("livenessProbe", probe)]);
    let probed = probed.spec("terminationGracePeriodSeconds", 240.into()).spec("restartPolicy", "Never".into());
    let [probed, deleted] = lab.run_all([probed, slow_to_stop("deleted", "1")])?;
    wait_for_event(lab, &probed, "Killing", "Stopping")?;
    lab.start_agent(MANAGE)?;
    lab.wait_for_status("the plugin waits for the pod", |status| {
        matches!(status.sources.get(&Source::Nri), Some(SourceState::Down(why)) if why.raw().contains("pod probed"))
            .then_some(())
    })?;
    starts_beside(lab, "first", &probed)?;
    lab.write(&probed.file("cgroup.kill"), "1")?;
    wait_for_nri(lab)?;

    lab.kubectl(&["delete", "pod", "deleted", "--wait=false"])?;
    wait_for_event(lab, &deleted, "Killing", "Stopping")?;
    lab.kill_agent()?;
    start_plugin(lab, "")?;
    starts_beside(lab, "second", &deleted)?;
    ensure!(first_cpus(lab, "second", APP)?.1 == wait_for_promise(lab, "second", APP, 1)?, "it started unplaced");
    lab.write(&deleted.file("cgroup.kill"), "1")
}

/// Starts an owner, and fails if `stopping` has exited by then.
fn starts_beside(lab: &Lab, name: &str, stopping: &Running) -> Result<()> {
    lab.run(&Pod::new(name, [telling(Container::new(APP, 1))]))?;
    let events = lab.read(&stopping.file("cgroup.events")).unwrap_or_default();
    ensure!(events.contains("populated 1"), "{name} started only once {} had gone", stopping.pod);
    Ok(())
}

/// Proves that while the agent is down, even after a restart of the runtime, no other container starts on promised CPUs
/// and an owner restarts on its promise. Also proves that a new binary replaces the relay in the same process.
pub(super) fn promise_holds(lab: &Lab) -> Result<()> {
    let guaranteed = |name, cpu| Pod::new(name, [telling(Container::new(APP, cpu))]);
    start_plugin(lab, "")?;
    let owner = lab.run(&guaranteed("owner", "2"))?;
    let promise = wait_for_promise(lab, "owner", APP, 2)?;
    lab.kill_agent()?;
    let first_relay = lab.sh(RELAY)?;
    lab.sh("systemctl restart containerd")?;
    let relay = lab.sh(RELAY)?;
    ensure!(relay != first_relay, "the runtime did not start the relay");

    lab.run_all([guaranteed("late", "1"), Pod::new("web", [telling(Container::unlimited(APP))])])?;
    for pod in ["late", "web"] {
        let first = first_cpus(lab, pod, APP)?.1;
        ensure!(!first.intersects(&promise), "{pod} started on {first}, with {promise} promised");
    }
    ensure!(crash(lab, &owner)?.cpus == promise, "the owner restarted on other CPUs");

    lab.undo_later("truncate -s -1 /usr/local/bin/pinwarden");
    lab.sh("echo >> /usr/local/bin/pinwarden")?;
    start_plugin(lab, "")?;
    let is_upgraded = format!("busybox cmp -s /proc/{relay}/exe /usr/local/bin/pinwarden");
    wait_until("the relay runs the new program", || Ok(lab.try_sh(&is_upgraded)?.code == 0))?;
    wait_for_nri(lab)?;
    lab.wait_for_finding("late", FindingKind::StartedUnplaced)?;
    lab.run(&guaranteed("last", "1"))?;
    ensure!(first_cpus(lab, "last", APP)?.1 == wait_for_promise(lab, "last", APP, 1)?, "it started unplaced");
    ensure!(wait_for_promise(lab, "owner", APP, 2)? == promise && lab.sh(RELAY)? == relay);
    Ok(())
}
