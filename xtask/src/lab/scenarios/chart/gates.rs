//! The admission policy for resize gates, which needs no agent.

use anyhow::{Result, ensure};

use super::release::Release;
use crate::lab::{Lab, Pod, wait_for};

const GATES: &str = "pinwarden.io/resize-gates";

/// Proves that the admission policy refuses a pod's resize until all its resize gates are removed.
pub fn hold_a_resize(lab: &Lab) -> Result<()> {
    let release = Release::without_image(lab, "resizeGates.enabled=true,nodeSelector.lab=no-node")?;
    // Bound to no real node, since only the API server's answer matters.
    let pod = |name| Pod::exclusive(name, 2, "").spec("nodeName", "elsewhere".into());
    lab.create(&pod("gated").annotation(GATES, "quota, drain"))?;
    lab.create(&pod("plain"))?;

    let refusal = wait_for("the policy is in force", || Ok(lab.resize("gated", 2).err()))?.to_string();
    ensure!(refusal.contains("resize gates: quota, drain;"), "the refusal does not name the gates: {refusal}");
    lab.resize("plain", 4)?;
    for (gates, accepted) in [("drain", false), (" ", true)] {
        lab.kubectl(&["annotate", "--overwrite", "pod", "gated", &format!("{GATES}={gates}")])?;
        let outcome = lab.resize("gated", 4);
        ensure!(outcome.is_ok() == accepted, "with the gates {gates:?}: {outcome:?}");
    }
    release.uninstall()
}
