//! The ways to configure kubelet.

use std::collections::BTreeMap;

use anyhow::Result;
use serde_json::{Value, json};

use crate::host::guest::Driver;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Kubelet {
    policy: &'static str,
    options: &'static [&'static str],
    gates: &'static [&'static str],
    topology_policy: &'static str,
    topology_scope: &'static str,
    reserved: &'static str,
    extra: &'static str,
    pub(super) is_reachable: bool,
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
        is_reachable: false,
    };
    pub const NONE: Self = Self { policy: "none", ..Self::STATIC };
    /// Reports the resize of an exclusive container as complete, and leaves its CPUs as they were.
    pub const CLAIMS_RESIZES: Self = Self::STATIC.gates(&["InPlacePodVerticalScalingExclusiveCPUs"]);

    /// Sets the `cpuManagerPolicyOptions` to turn on.
    pub const fn options(self, options: &'static [&'static str]) -> Self {
        Self { options, ..self }
    }

    /// Sets the feature gates to turn on.
    pub const fn gates(self, gates: &'static [&'static str]) -> Self {
        Self { gates, ..self }
    }

    /// Sets the topology manager's policy and scope.
    pub const fn topology(self, topology_policy: &'static str, topology_scope: &'static str) -> Self {
        Self { topology_policy, topology_scope, ..self }
    }

    /// Sets `reservedSystemCPUs`.
    pub const fn reserved(self, reserved: &'static str) -> Self {
        Self { reserved, ..self }
    }

    /// Sets more fields of `KubeletConfiguration`, as YAML. They override the lab's own.
    pub const fn extra(self, extra: &'static str) -> Self {
        Self { extra, ..self }
    }

    /// Turns on kubelet's server, which the API server needs for a port-forward.
    pub const fn reachable(self) -> Self {
        Self { is_reachable: true, ..self }
    }

    /// Kubelet's environment file. With an external cloud provider, kubelet keeps the node addresses that the lab sets.
    pub(super) fn environment(self) -> &'static str {
        if self.is_reachable { "FLAGS=--cloud-provider=external" } else { "" }
    }

    /// Renders the `KubeletConfiguration` file.
    pub(super) fn file(self, port: u16, driver: Driver) -> Result<String> {
        let mut config = json!({
            "apiVersion": "kubelet.config.k8s.io/v1beta1",
            "kind": "KubeletConfiguration",
            "cgroupDriver": driver.name(),
            "containerRuntimeEndpoint": "unix:///run/containerd/containerd.sock",
            "cpuManagerPolicy": self.policy,
            "cpuManagerPolicyOptions": self.options.iter().map(|name| (name, "true")).collect::<BTreeMap<_, _>>(),
            "cpuManagerReconcilePeriod": "1s",
            "enableServer": self.is_reachable,
            "featureGates": self.gates.iter().map(|name| (name, true)).collect::<BTreeMap<_, _>>(),
            "localStorageCapacityIsolation": false,
            "makeIPTablesUtilChains": false,
            "reservedSystemCPUs": self.reserved,
            "staticPodPath": "/etc/kubernetes/manifests",
            "topologyManagerPolicy": self.topology_policy,
            "topologyManagerScope": self.topology_scope,
        });
        if self.is_reachable {
            config["port"] = port.into();
            config["authentication"] =
                json!({"x509": {"clientCAFile": "/etc/kubernetes/ca.crt"}, "webhook": {"enabled": false}});
            config["authorization"] = json!({"mode": "AlwaysAllow"});
        }
        for (name, value) in serde_saphyr::from_str::<BTreeMap<String, Value>>(self.extra)? {
            config[name] = value;
        }
        Ok(serde_json::to_string_pretty(&config)?)
    }
}
