//! The least-privilege variant, on the pod network, in the modes that write.

use agent_engine::status::Verdict;
use anyhow::{Result, ensure};

use super::release::{EVERY_CPU, Release, catches_a_drift, wait_for_every_source};
use crate::lab::{Lab, Pod, wait_until};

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
