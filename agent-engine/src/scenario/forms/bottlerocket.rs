//! Bottlerocket's `settings.kubernetes`, from which it renders kubelet's configuration.

use serde_json::{Value, json};

use super::layers::Precedence;
use super::{Reading, plain, take};

const SAME_VALUES: [(&str, &str); 6] = [
    ("cpu-manager-policy", "cpuManagerPolicy"),
    ("topology-manager-policy", "topologyManagerPolicy"),
    ("topology-manager-scope", "topologyManagerScope"),
    ("reserved-cpus", "reservedSystemCPUs"),
    ("kube-reserved", "kubeReserved"),
    ("system-reserved", "systemReserved"),
];

impl Reading {
    /// Reads Bottlerocket's `settings.kubernetes` as kubelet's settings.
    pub(super) fn add_bottlerocket_settings(&mut self, settings: &mut Value) -> Result<(), String> {
        let mut fields = json!({});
        for (key, field) in SAME_VALUES {
            fields[field] = take(settings, key);
        }
        fields["cpuManagerPolicyOptions"] = match take(settings, "cpu-manager-policy-options") {
            Value::Array(names) => names.iter().map(|name| (plain(name), "true")).collect(),
            Value::Null => Value::Null,
            _ => return Err("cpu-manager-policy-options: expected a list of names".into()),
        };
        // The policy is rendered only together with reserved memory.
        let (policy, memory) = (take(settings, "memory-manager-policy"), &settings["memory-manager-reserved-memory"]);
        if memory.as_object().is_some_and(|nodes| nodes.values().any(|node| node["enabled"] == true)) {
            fields["memoryManagerPolicy"] = policy;
        }
        self.add_fields(&mut fields, Precedence::Main)?;
        self.check_leftovers(settings)
    }
}
