//! Runs the commands of the manual's runbook as they are written.

use std::process::Command;

use agent_engine::status::Verdict;
use agent_engine::view::Mode;
use anyhow::{Context, Result, ensure};

use super::workloads::create_statefulset;
use crate::host::process::output;
use crate::host::{target_dir, workspace};
use crate::lab::scenarios::chart::release::Release;
use crate::lab::scenarios::enforce::nri::steps::{wait_for_nri, wait_for_promise};
use crate::lab::scenarios::enforce::other_writers::steps::AsFound;
use crate::lab::{APP, Lab, Pod, wait_until};

/// Proves that the runbook takes a node from `static` to `manage`, where a pod is resized, and back.
pub(super) fn there_and_back(lab: &Lab) -> Result<()> {
    // The runbook edits kubelet's configuration, so the next scenario must get a new one.
    lab.forget_kubelet_config();
    let found = AsFound::read(lab)?;
    let _release = Release::install(lab, "settle=25s,hostNetwork=true,queries.enabled=true")?;
    follow(lab, "Prepare the chart")?;
    let is_in =
        |mode| wait_until(&format!("the agent is in {mode}"), || Ok(lab.status().is_ok_and(|now| now.mode == mode)));
    create_statefulset(lab, &Pod::exclusive("du", 2, "").spec("nodeName", "".into()), 1)?;
    is_in(Mode::Observe)?;
    lab.wait_for_verdict("du-0", Verdict::Held)?;

    follow(lab, "From `static` to `manage`")?;
    is_in(Mode::Manage)?;
    wait_for_nri(lab)?;
    wait_for_promise(lab, "du-0", APP, 2)?;
    lab.resize("du-0", 4)?;
    wait_for_promise(lab, "du-0", APP, 4)?;
    lab.ensure_no_violation()?;

    follow(lab, "Back to `static`")?;
    is_in(Mode::Observe)?;
    wait_for_promise(lab, "du-0", APP, 2)?;
    ensure!(lab.checkpoint()?["policyName"] == "static");
    found.ensure_restored(lab)?;
    lab.ensure_no_violation()
}

/// Runs each command of a section: `$` on the operator's machine, and `#` on the node.
fn follow(lab: &Lab, heading: &str) -> Result<()> {
    let page = std::fs::read_to_string(workspace().join("docs/switching.md"))?.replace("\\\n", "");
    let section = page.split("\n## ").find(|section| section.starts_with(heading)).context("no such section")?;
    let tools = lab.helm();
    let bin = std::path::Path::new(tools.get_program()).parent().context("helm has no directory")?;
    let path = std::env::join_paths([bin, &target_dir().join("debug"), "/usr/bin".as_ref(), "/bin".as_ref()])?;
    for (prompt, command) in section.lines().filter_map(|line| line.split_once(' ')) {
        if prompt == "#" {
            lab.sh(&format!("KUBELET_CONFIG=/etc/kubernetes/kubelet.yaml; {command}"))?;
        } else if prompt == "$" {
            let mut shell = Command::new("/usr/bin/timeout");
            shell.env_clear().envs(tools.get_envs().filter_map(|(name, value)| Some((name, value?))));
            output(
                shell
                    .env("PATH", &path)
                    .env("NODE", "node1")
                    .current_dir(workspace())
                    .args(["5m", "sh", "-ec", command]),
            )?;
        }
    }
    Ok(())
}
