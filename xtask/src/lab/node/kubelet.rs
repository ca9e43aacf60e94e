//! Starts, stops and configures kubelet, and reads its checkpoint.

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use super::Lab;
use super::kubelet_config::Kubelet;
use crate::host::guest::Driver;
use crate::host::process::last_lines;
use crate::host::vm::NODE_IP;
use crate::host::wait::wait_until;

pub const CHECKPOINT: &str = "/var/lib/kubelet/cpu_manager_state";
pub(in crate::lab) const LOG: &str = "/var/log/kubelet.log";
const UPDATES_IN_FLIGHT: &str = "awk '/starting containerd/ { count = 0 }
    /UpdateContainerResources for [^ ]* with / { count++ }
    /UpdateContainerResources for [^ ]* (returns|failed)/ { count-- }
    END { print count + 0 }' /var/log/containerd.log";

impl Lab {
    /// Restarts kubelet with this configuration and no checkpoint, unless it has it already. Running pods stay.
    pub fn configure_kubelet(&self, kubelet: Kubelet) -> Result<()> {
        if self.kubelet.get() == Some(kubelet) {
            return Ok(());
        }
        self.stop_kubelet()?;
        self.sh(&format!("rm -f {CHECKPOINT} /var/lib/kubelet/memory_manager_state"))?;
        self.write(
            "/etc/kubernetes/kubelet.yaml",
            kubelet.file(self.plane.borrow().kubelet_port, self.guest.parts().driver)?,
        )?;
        self.write("/etc/kubernetes/kubelet.env", kubelet.environment())?;
        self.start_kubelet()?;
        if kubelet.is_reachable {
            self.announce_forwarded_port()?;
        }
        self.kubelet.set(Some(kubelet));
        Ok(())
    }

    /// Sets the node's `ExternalIP` to the host's loopback, so that the API server dials kubelet's forwarded port.
    fn announce_forwarded_port(&self) -> Result<()> {
        let addresses =
            json!([{"type": "InternalIP", "address": NODE_IP}, {"type": "ExternalIP", "address": "127.0.0.1"}]);
        let (status, spec) = (json!({"status": {"addresses": addresses}}), json!({"spec": {"taints": []}}));
        wait_until("the node announces its forwarded port", || {
            let patch = |flag: &str, patch: &Value| {
                self.kubectl(&["patch", "node", "node1", "--type=merge", flag, "--patch", &patch.to_string()])
            };
            let patched = patch("--subresource=status", &status).and_then(|_| patch("--output=name", &spec));
            let Ok(node) = patched.and_then(|_| self.get(&["node", "node1"])) else { return Ok(false) };
            Ok(node["status"]["daemonEndpoints"]["kubeletEndpoint"]["Port"] == self.plane.borrow().kubelet_port)
        })
    }

    /// Stops kubelet. The next scenario then gets fresh kubelet state, so this scenario may tamper with its files.
    pub fn stop_kubelet(&self) -> Result<()> {
        self.forget_kubelet_config();
        self.sh("systemctl stop kubelet").map(drop)
    }

    /// Has the next scenario configure kubelet afresh.
    pub fn forget_kubelet_config(&self) {
        self.kubelet.set(None);
    }

    pub fn start_kubelet(&self) -> Result<()> {
        self.sh(&format!("touch {LOG}; cat {LOG} >> {LOG}.old; : > {LOG}; systemctl start kubelet"))?;
        wait_until("kubelet has started", || {
            let log = self.read(LOG)?;
            let failed = log.contains("Failed to start ContainerManager") || log.contains("\"command failed\"");
            ensure!(!failed, "kubelet did not start:\n{}", last_lines(&log, 5));
            Ok(log.contains("Starting kubelet main sync loop") && log.contains(r#""SyncLoop ADD" source="api""#))
        })
    }

    pub fn restart_kubelet(&self) -> Result<()> {
        let kubelet = self.kubelet.get();
        self.stop_kubelet()?;
        self.start_kubelet()?;
        self.kubelet.set(kubelet);
        Ok(())
    }

    /// Stops kubelet with SIGSTOP, so that the scenario can act in its place while its process remains.
    pub fn freeze_kubelet(&self) -> Result<()> {
        self.kubelet.set(None);
        self.sh("systemctl kill --signal=STOP kubelet")?;
        self.wait_for_updates_in_flight()
    }

    /// Ends kubelet with none of its updates in flight. A plain stop cancels the CRI call, which containerd logs as
    /// failed while the shim's `runc update` goes on to write the old cpuset.
    pub fn kill_kubelet_between_updates(&self) -> Result<()> {
        self.freeze_kubelet()?;
        self.sh("systemctl kill --signal=KILL kubelet")?;
        self.stop_kubelet()
    }

    /// Waits until containerd has applied kubelet's pending updates, which could undo the scenario's next write.
    fn wait_for_updates_in_flight(&self) -> Result<()> {
        wait_until("the runtime has finished kubelet's updates", || Ok(self.sh(UPDATES_IN_FLIGHT)? == "0"))
    }

    /// Parses kubelet's `cpu_manager_state`.
    pub fn checkpoint(&self) -> Result<Value> {
        Ok(serde_json::from_str(&self.read(CHECKPOINT)?)?)
    }

    /// Whether no pod has a process or a promise.
    pub(super) fn is_empty(&self) -> Result<bool> {
        let unassigned = self.checkpoint()?["entries"].as_object().is_none_or(serde_json::Map::is_empty);
        if self.guest.has_cgroup_v1() && self.guest.parts().driver == Driver::Cgroupfs {
            return Ok(unassigned
                && self.sh("find /sys/fs/cgroup/cpuset/kubepods -name tasks -exec cat {} + || true")?.is_empty());
        }
        let unified = if self.guest.has_cgroup_v1() { "/sys/fs/cgroup/unified" } else { "/sys/fs/cgroup" };
        let pods = if self.guest.parts().driver == Driver::Cgroupfs { "kubepods" } else { "kubepods.slice" };
        Ok(unassigned && self.read(&format!("{unified}/{pods}/cgroup.events"))?.contains("populated 0"))
    }

    /// Kills kubelet and, under the systemd cgroup driver, every container. The next kubelet cleans up what remains.
    pub(super) fn remove_kubelet_and_its_pods(&self) -> Result<()> {
        self.sh("systemctl kill --signal=KILL kubelet || true")?;
        self.stop_kubelet()?;
        self.sh("systemctl kill --signal=KILL 'cri-containerd-*.scope' || true").map(drop)
    }
}
