//! Kubelet's configuration, its life and its checkpoint.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use super::Lab;
use crate::lab::host::guest::Guest;
use crate::lab::host::process::last_lines;
use crate::lab::wait::wait_until;

pub const CHECKPOINT: &str = "/var/lib/kubelet/cpu_manager_state";
pub(in crate::lab) const LOG: &str = "/var/log/kubelet.log";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Kubelet {
    policy: &'static str,
    options: &'static [&'static str],
    gates: &'static [&'static str],
    topology_policy: &'static str,
    topology_scope: &'static str,
    reserved: &'static str,
    extra: &'static str,
}

impl Kubelet {
    /// Policy `static`, with CPU 0 reserved and a reconcile period of one second.
    pub const STATIC: Self = Self {
        policy: "static",
        options: &[],
        gates: &[],
        topology_policy: "none",
        topology_scope: "container",
        reserved: "0",
        extra: "{}",
    };
    pub const NONE: Self = Self { policy: "none", ..Self::STATIC };
    /// Reports the resize of an exclusive container as complete, and leaves its CPUs as they were.
    pub const CLAIMS_RESIZES: Self = Self::STATIC.gates(&["InPlacePodVerticalScalingExclusiveCPUs"]);

    /// The `cpuManagerPolicyOptions` to turn on.
    pub const fn options(self, options: &'static [&'static str]) -> Self {
        Self { options, ..self }
    }

    /// The feature gates to turn on.
    pub const fn gates(self, gates: &'static [&'static str]) -> Self {
        Self { gates, ..self }
    }

    pub const fn topology(self, topology_policy: &'static str, topology_scope: &'static str) -> Self {
        Self { topology_policy, topology_scope, ..self }
    }

    pub const fn reserved(self, reserved: &'static str) -> Self {
        Self { reserved, ..self }
    }

    /// More fields of `KubeletConfiguration`, as YAML. They replace the lab's own.
    pub const fn extra(self, extra: &'static str) -> Self {
        Self { extra, ..self }
    }

    fn file(self) -> Result<String> {
        let mut config = json!({
            "apiVersion": "kubelet.config.k8s.io/v1beta1",
            "kind": "KubeletConfiguration",
            "cgroupDriver": "systemd",
            "containerRuntimeEndpoint": "unix:///run/containerd/containerd.sock",
            "cpuManagerPolicy": self.policy,
            "cpuManagerPolicyOptions": self.options.iter().map(|name| (name, "true")).collect::<BTreeMap<_, _>>(),
            "cpuManagerReconcilePeriod": "1s",
            "enableServer": false,
            "featureGates": self.gates.iter().map(|name| (name, true)).collect::<BTreeMap<_, _>>(),
            "localStorageCapacityIsolation": false,
            "makeIPTablesUtilChains": false,
            "reservedSystemCPUs": self.reserved,
            "staticPodPath": "/etc/kubernetes/manifests",
            "topologyManagerPolicy": self.topology_policy,
            "topologyManagerScope": self.topology_scope,
        });
        for (name, value) in serde_saphyr::from_str::<BTreeMap<String, Value>>(self.extra)? {
            config[name] = value;
        }
        Ok(serde_json::to_string_pretty(&config)?)
    }
}

impl Lab {
    /// Unless kubelet already runs this way, restarts it so with no checkpoint. Running pods stay.
    pub fn configure_kubelet(&self, kubelet: Kubelet) -> Result<()> {
        if self.kubelet.get() == Some(kubelet) {
            return Ok(());
        }
        self.stop_kubelet()?;
        self.sh(&format!("rm -f {CHECKPOINT} /var/lib/kubelet/memory_manager_state"))?;
        self.write("/etc/kubernetes/kubelet.yaml", kubelet.file()?)?;
        self.start_kubelet()?;
        self.kubelet.set(Some(kubelet));
        Ok(())
    }

    /// After this, the next scenario gets a kubelet with fresh state, so this one may tamper with its files.
    pub fn stop_kubelet(&self) -> Result<()> {
        self.kubelet.set(None);
        self.sh("systemctl stop kubelet").map(drop)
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

    /// Leaves kubelet's process there but doing nothing, so that the scenario can act in its place.
    pub fn freeze_kubelet(&self) -> Result<()> {
        self.kubelet.set(None);
        self.sh("systemctl kill --signal=STOP kubelet").map(drop)
    }

    /// Kubelet's `cpu_manager_state`.
    pub fn checkpoint(&self) -> Result<Value> {
        Ok(serde_json::from_str(&self.read(CHECKPOINT)?)?)
    }

    /// No pod has a process or a promise.
    pub(super) fn is_empty(&self) -> Result<bool> {
        let unassigned = self.checkpoint()?["entries"].as_object().is_none_or(serde_json::Map::is_empty);
        let unified = if self.guest == Guest::CgroupV1 { "/sys/fs/cgroup/unified" } else { "/sys/fs/cgroup" };
        Ok(unassigned && self.read(&format!("{unified}/kubepods.slice/cgroup.events"))?.contains("populated 0"))
    }

    /// The next kubelet clears up what remains.
    pub(super) fn remove_kubelet_and_its_pods(&self) -> Result<()> {
        self.sh("systemctl kill --signal=KILL kubelet || true")?;
        self.stop_kubelet()?;
        self.sh("systemctl kill --signal=KILL 'cri-containerd-*.scope' || true").map(drop)
    }
}
