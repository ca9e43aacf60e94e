//! What admission webhooks will add to a pod after its manifest was written.

use std::collections::BTreeSet;

use serde_json::Value;

use super::workloads::text;
use crate::alloc::{Caveat, Caveats};

const NETWORKS: [&str; 2] = ["k8s.v1.cni.cncf.io/networks", "v1.multus-cni.io/default-network"];
const NETWORK_DEVICE: &str = "k8s.v1.cni.cncf.io/resourceName";
/// The labels and annotations that ask for a sidecar.
const SIDECARS: [&str; 6] = [
    "sidecar.istio.io/inject",
    "linkerd.io/inject",
    "vault.hashicorp.com/agent-inject",
    "consul.hashicorp.com/connect-inject",
    "dapr.io/enabled",
    "sidecar.opentelemetry.io/inject",
];

/// The objects that decide what is added.
#[derive(Clone, Debug, Default)]
pub(super) struct Injectors {
    plain_networks: BTreeSet<String>,
    device_networks: BTreeSet<String>,
    has_limit_range: bool,
}

impl Injectors {
    /// Records a `LimitRange` or a Multus network, either of which can add resources to a pod at admission.
    pub(super) fn note(&mut self, object: &Value) {
        self.has_limit_range |= object["kind"] == "LimitRange";
        if object["kind"] == "NetworkAttachmentDefinition" {
            let has_device = object["metadata"]["annotations"].get(NETWORK_DEVICE).is_some();
            let networks = if has_device { &mut self.device_networks } else { &mut self.plain_networks };
            networks.insert(text(&object["metadata"]["name"]));
        }
    }

    /// Caveats on the resources that admission may still add to `pod`. A pod with a UID has already been through
    /// admission, so it gets no caveats.
    pub(super) fn caveats(&self, pod: &Value) -> Caveats {
        let metadata = &pod["metadata"];
        let may_have_device =
            |name: &String| !self.plain_networks.contains(name) || self.device_networks.contains(name);
        let device = NETWORKS
            .iter()
            .flat_map(|key| networks(&text(&metadata["annotations"][key])))
            .any(|name| may_have_device(&name));
        let sidecar = SIDECARS.iter().flat_map(|key| [&metadata["annotations"][key], &metadata["labels"][key]]);
        let sidecar = sidecar
            .filter(|value| !value.is_null() && **value != false)
            .any(|value| value != "false" && value != "disabled");
        let containers =
            ["containers", "initContainers"].into_iter().filter_map(|list| pod["spec"][list].as_array()).flatten();
        let lacks_limit = containers
            .flat_map(|one| ["cpu", "memory"].map(|name| &one["resources"]["limits"][name]))
            .any(Value::is_null);
        [
            (device, Caveat::InjectedDevice),
            (sidecar, Caveat::InjectedSidecar),
            (self.has_limit_range && lacks_limit, Caveat::LimitRange),
        ]
        .into_iter()
        .filter_map(|(applies, caveat)| (applies && metadata["uid"].is_null()).then_some(caveat))
        .collect()
    }
}

/// The names in Multus's list: JSON, or `NAMESPACE/NAME@INTERFACE` separated by commas.
fn networks(list: &str) -> Vec<String> {
    if let Ok(Value::Array(networks)) = serde_json::from_str(list) {
        return networks.iter().map(|network| text(&network["name"])).collect();
    }
    let name = |entry: &str| Some(entry.trim().rsplit('/').next()?.split('@').next()?.to_owned());
    list.split(',').filter_map(name).filter(|name| !name.is_empty()).collect()
}
