//! `helm uninstall` after `manage` and the shield.

use agent_engine::status::Verdict;
use anyhow::{Result, ensure};
use serde_json::json;

use super::steps::AsFound;
use crate::lab::scenarios::chart::release::Release;
use crate::lab::scenarios::enforce::nri::steps::{wait_for_nri, wait_for_promise};
use crate::lab::{APP, Container, Lab, Pod, wait_until};

/// Proves that an upgrade releases nothing and an uninstall everything, and names a node that it cannot reach.
pub(super) fn leaves_the_node_as_found(lab: &Lab) -> Result<()> {
    let found = AsFound::read(lab)?;
    let release = Release::install(lab, "privileged=false,mode=manage,manage.reservedCpus=0-1,shield={host}")?;
    wait_for_nri(lab)?;
    let small = Pod::new("small", [Container::new(APP, "200m")]);
    let [du, small, web] = lab.run_all([Pod::exclusive("du", 2, ""), small, Pod::shared("web", "")])?;
    let promise = wait_for_promise(lab, "du", APP, 2)?;
    release.upgrade("logLevel=debug")?;
    lab.wait_for_verdict("du", Verdict::Held)?;
    for cgroup in [&small.cgroup, &web.cgroup, "/sys/fs/cgroup/system.slice"] {
        ensure!(!lab.effective(cgroup)?.intersects(&promise), "{cgroup} is on {promise}");
    }

    let labels = json!({"kubernetes.io/os": "linux", "kubernetes.io/arch": "amd64"});
    lab.create_object(&json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": "gone", "labels": labels}}))?;
    let uninstalled = release.uninstall();
    lab.kubectl(&["delete", "node", "gone"])?;
    uninstalled?;
    let events = lab.get(&["events", "--field-selector=reason=CPUsNotReleased"])?["items"].take();
    ensure!(
        events.as_array().is_some_and(|all| all.len() == 1) && events[0]["involvedObject"]["name"] == "gone",
        "{events:#}"
    );
    wait_until("the hook's pods have gone", || Ok(lab.try_sh("pgrep -x pinwarden")?.code != 0))?;

    lab.resize("du", 3)?;
    lab.resize("small", "300m")?;
    wait_until("the runtime has applied both resizes", || {
        Ok(lab.read(&du.file("cpu.max"))? == "300000 100000" && lab.read(&small.file("cpu.max"))? == "30000 100000")
    })?;
    found.ensure_restored(lab)?;
    ensure!(lab.pod("du")?["metadata"]["annotations"].is_null(), "du keeps its annotations");
    let state = lab.sh("ls /var/lib/pinwarden")?;
    ensure!(state.contains("journal.jsonl") && !state.contains("assignments") && !state.contains("nri"), "{state}");
    Ok(())
}
