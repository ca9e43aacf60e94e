//! The least-privilege variant, on the pod network, in the modes that write.

use agent_engine::status::Verdict;
use agent_engine::view::{Source, SourceState};
use anyhow::{Result, ensure};

use super::release::{EVERY_CPU, NAMESPACE, Release, catches_a_drift, wait_for_every_source};
use crate::lab::{Lab, Pod, wait_until};

/// Proves that the unprivileged agent catches a drift and posts an Event, and repairs it after an upgrade to `repair`.
pub fn repairs(lab: &Lab) -> Result<()> {
    let owner = lab.run(&Pod::exclusive("owner", 2, ""))?;
    let release = Release::install(lab, "privileged=false")?;
    catches_a_drift(lab, &owner)?;
    wait_until("the pod has an Event from the agent", || {
        let events = lab.get(&["events", "--field-selector=involvedObject.name=owner,type=Warning"])?;
        Ok(events.to_string().contains("pinwarden"))
    })?;
    release.exec("doctor")?;
    ensure!(release.exec("status")?.contains("broken"), "`status` in the agent's pod does not show the drift");

    release.upgrade("mode=repair")?;
    wait_until("the drift is repaired", || Ok(lab.effective(&owner.cgroup)? == owner.cpus))?;
    lab.wait_for_verdict("owner", Verdict::Held).map(drop)
}

/// Proves that the chart gives GKE its quota and fanotify its capability, and skips nodes of other architectures.
pub fn other_platforms(lab: &Lab) -> Result<()> {
    const CAP_SYS_ADMIN: u64 = 1 << 21;
    let release = Release::install(lab, "privileged=false,sysAdmin=true")?;
    let quota = release.object("resourcequota")?;
    let class = &lab.get(&["pods", NAMESPACE])?["items"][0]["spec"]["priorityClassName"];
    ensure!(quota["spec"]["scopeSelector"]["matchExpressions"][0]["values"][0] == *class, "{quota:#}");
    let held = lab.sh("for p in /proc/[0-9]*; do grep -qsx pinwarden $p/comm && grep CapEff $p/status; done; true")?;
    let capabilities = u64::from_str_radix(held.split_whitespace().last().unwrap_or_default(), 16)?;
    ensure!(capabilities & CAP_SYS_ADMIN != 0 && capabilities.count_ones() == 5, "the agent has {held}");
    wait_until("the kprobe is attached", || Ok(lab.status()?.sources[&Source::AffinityProbes] == SourceState::Up))?;

    release.upgrade("image.architectures={s390x}")?;
    wait_until("the node has no agent", || {
        Ok(lab.get(&["pods", NAMESPACE])?["items"].as_array().is_some_and(Vec::is_empty))
    })
}

/// Proves that the unprivileged agent pins a pod in `manage`, and that `release` undoes that.
pub fn manages_and_releases(lab: &Lab) -> Result<()> {
    let release = Release::install(lab, "privileged=false,mode=manage,manage.reservedCpus=0-1")?;
    wait_for_every_source(lab)?;
    let owner = lab.run(&Pod::exclusive("owner", 2, ""))?;
    let promise = lab.wait_for_verdict("owner", Verdict::Held)?.promise;
    let annotated = || Ok(lab.pod("owner")?["metadata"]["annotations"]["pinwarden.io/cpus"].is_string());
    wait_until("the pod is annotated", annotated)?;
    wait_until("systemd has the cpuset", || {
        let allowed = lab.sh(&format!("systemctl show --value -p AllowedCPUs {}", owner.scope()))?;
        Ok(allowed.replace(' ', ",") == promise.to_string())
    })?;

    release.upgrade("mode=observe,manage.keepAccess=true")?;
    release.exec("release")?;
    let cpus = lab.effective(&owner.cgroup)?;
    ensure!(cpus.to_string() == EVERY_CPU && !annotated()?, "after `release` the pod has {cpus}, or its annotation");
    Ok(())
}
