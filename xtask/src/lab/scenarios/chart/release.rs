//! A Helm release of the chart, and the checks that every way of installing must pass.

use std::path::Path;

use agent_engine::status::{FindingKind, Verdict};
use agent_engine::view::{Source, SourceState};
use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use crate::dist;
use crate::host::process::output;
use crate::host::workspace;
use crate::lab::{Guest, Lab, Running, wait_until};

pub const NAMESPACE: &str = "--namespace=pinwarden";
pub const EVERY_CPU: &str = "0-11";

/// Uninstalled when dropped, so that a failed scenario leaves nothing to the next.
pub struct Release<'a>(&'a Lab);

impl<'a> Release<'a> {
    /// Installs the development build. `values` is the argument of `--set`.
    pub fn install(lab: &'a Lab, values: &str) -> Result<Self> {
        import_image(lab, &dist::debug_binary())?;
        let release = Self::without_image(lab, values)?;
        wait_for_agent(lab)?;
        Ok(release)
    }

    /// Installs the chart without importing the image or waiting for an agent.
    pub fn without_image(lab: &'a Lab, values: &str) -> Result<Self> {
        let release = Self(lab);
        let flags = format!("--create-namespace --set image.pullPolicy=Never,clearAfter=2s,{values}");
        release.helm(&format!("install pinwarden {} {flags}", dist::sources::CHART))?;
        Ok(release)
    }

    /// Upgrades the release with `--set values`, and waits for the new agent.
    pub fn upgrade(&self, values: &str) -> Result<()> {
        self.start_upgrade(values)?;
        wait_for_agent(self.0)
    }

    /// Starts `helm upgrade`, without waiting for the new agent.
    pub fn start_upgrade(&self, values: &str) -> Result<()> {
        self.helm(&format!("upgrade pinwarden {} --reset-then-reuse-values --set {values}", dist::sources::CHART))
    }

    /// Runs `helm uninstall`.
    pub fn uninstall(&self) -> Result<()> {
        self.helm("uninstall pinwarden --ignore-not-found")
    }

    /// The release's object of that kind, as the API server holds it.
    pub fn object(&self, kind: &str) -> Result<Value> {
        self.0.get(&[kind, "pinwarden", NAMESPACE])
    }

    /// The log of the agent's container.
    pub fn agent_log(&self) -> Result<String> {
        self.0.sh("cat /var/log/containers/pinwarden-*_pinwarden_agent-*.log")
    }

    /// Runs `pinwarden ARGUMENTS` in the agent's container, as `kubectl exec` would if the lab's kubelet served it.
    pub fn exec(&self, arguments: &str) -> Result<String> {
        let pods = self.0.get(&["pods", NAMESPACE])?;
        let id = pods["items"][0]["status"]["containerStatuses"][0]["containerID"].as_str();
        let id = id.and_then(|id| id.strip_prefix("containerd://")).context("the agent has no container")?;
        self.0.sh(&format!("ctr -n k8s.io tasks exec --exec-id lab-$$ {id} pinwarden {arguments}"))
    }

    /// Runs `helm ARGUMENTS` in the release's namespace.
    fn helm(&self, arguments: &str) -> Result<()> {
        output(self.0.helm().current_dir(workspace()).args(arguments.split(' ')).arg(NAMESPACE)).map(drop)
    }
}

impl Drop for Release<'_> {
    fn drop(&mut self) {
        // Save the pod's log before the pod goes. Ignore errors, since the scenario's own error matters more.
        let _ = std::fs::write(self.0.logs().join("pod.log"), self.agent_log().unwrap_or_default());
        let _ = self.helm("uninstall pinwarden --ignore-not-found --no-hooks");
    }
}

/// Packs `binary` as the agent's image, and imports that into the guest's containerd.
pub fn import_image(lab: &Lab, binary: &Path) -> Result<()> {
    let mut archive = tempfile::NamedTempFile::new()?;
    std::io::Write::write_all(&mut archive, &dist::image::archive(binary, None)?)?;
    lab.import_image(archive.path())
}

/// Waits until the agent's `DaemonSet` has rolled out.
pub fn wait_for_agent(lab: &Lab) -> Result<()> {
    let rollout = lab.kubectl(&["rollout", "status", "daemonset/pinwarden", NAMESPACE, "--timeout=120s"]);
    let pods = || lab.get(&["pods", NAMESPACE]).map(|pods| pods["items"][0]["status"].clone()).unwrap_or_default();
    rollout.map(drop).with_context(|| format!("the agent's pod is not ready: {}", pods()))
}

/// Creates stand-ins for the Prometheus Operator's custom resource definitions, which accept any contents.
pub fn define_operator_resources(lab: &Lab) -> Result<()> {
    ["PodMonitor", "PrometheusRule"].into_iter().try_for_each(|kind| {
        define_resource(lab, kind, &format!("{}s.monitoring.coreos.com", kind.to_lowercase()), "v1", "Namespaced")
    })
}

/// Creates a stand-in for the custom resource definition called `name`, unless the cluster has it.
pub fn define_resource(lab: &Lab, kind: &str, name: &str, version: &str, scope: &str) -> Result<()> {
    let (plural, group) = name.split_once('.').context("it has no group")?;
    if lab.get(&["crd", name]).is_err() {
        let schema = json!({"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}});
        lab.create_object(&json!({
            "apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition",
            "metadata": {"name": name, "annotations": {"api-approved.kubernetes.io": "unapproved, a stand-in"}},
            "spec": {
                "group": group, "scope": scope, "names": {"kind": kind, "plural": plural},
                "versions": [{"name": version, "served": true, "storage": true, "schema": schema}],
            },
        }))?;
    }
    wait_until(&format!("the API server serves {kind}"), || Ok(lab.get(&[name]).is_ok()))
}

/// Waits until each of the agent's sources is up, which shows that no mount, capability or permission is missing. The
/// affinity probes and the SMI counter may lack `CAP_SYS_ADMIN`, and on the cgroup v1 guest the IPI probes must be
/// down.
pub fn wait_for_every_source(lab: &Lab) -> Result<()> {
    let mut last = None;
    let waited = wait_until("every source is up", || {
        last = lab.status().ok().map(|status| status.sources);
        let is_right = |(source, state): (&Source, &SourceState)| match (source, state) {
            // Debian's kernels refuse perf events, and so kprobes, to the least-privilege variant.
            (Source::AffinityProbes | Source::SmiCounter, SourceState::Down(why)) => {
                why.raw().contains("needs CAP_SYS_ADMIN")
            }
            _ => (*state == SourceState::Up) == (*source != Source::IpiProbes || lab.guest() != Guest::CgroupV1),
        };
        Ok(last.as_ref().is_some_and(|sources| sources.iter().all(is_right)))
    });
    waited.with_context(|| format!("{last:?}"))
}

/// Widens the owner's cpuset, and checks that the agent reports the drift with its writer. The drift is left in place.
pub fn catches_a_drift(lab: &Lab, owner: &Running) -> Result<()> {
    wait_for_every_source(lab)?;
    lab.wait_for_verdict(&owner.pod, Verdict::Held)?;
    lab.write(&owner.file("cpuset.cpus"), EVERY_CPU)?;
    let cause = lab.wait_for_finding(&owner.pod, FindingKind::CpusetDrift)?.cause;
    // In cgroup v1's cpuset hierarchy, systemd leaves its services at the root.
    let cgroup = if lab.guest() == Guest::CgroupV1 { "/" } else { "/system.slice/lab.service" };
    let writer = cause.as_ref().map(|cause| (cause.comm.raw(), cause.cgroup.raw()));
    ensure!(writer == Some(("lab-guest", cgroup)), "the cause is {cause:?}");
    Ok(())
}
