//! The device manager's `kubelet_internal_checkpoint`. Only NUMA nodes are kept: the rest can hold environment values.

use std::collections::{BTreeMap, BTreeSet};

use serde::Deserialize;
use serde::de::IgnoredAny;

use super::StateError;
use crate::ids::{ContainerKey, ContainerName, PodUid};
use crate::topology::NumaId;

/// The NUMA nodes of each container's devices. Devices with no NUMA affinity are left out.
pub type DeviceNodes = BTreeMap<ContainerKey, BTreeSet<NumaId>>;

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct File {
    data: Data,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Data {
    pod_device_entries: Option<Vec<Entry>>,
}

#[derive(Deserialize)]
struct Entry {
    #[serde(rename = "PodUID")]
    pod: PodUid,
    #[serde(rename = "ContainerName")]
    container: ContainerName,
    /// Device IDs by NUMA node, with -1 for no affinity.
    #[serde(rename = "DeviceIDs")]
    devices: Option<BTreeMap<i64, Option<IgnoredAny>>>,
}

/// Decodes the device checkpoint. Its checksum covers Go's in-memory form, so it is not verified.
pub fn decode(text: &str) -> Result<DeviceNodes, StateError> {
    let file: File =
        serde_json::from_str(text).map_err(|error| StateError::Damaged(crate::text::Text::message(error)))?;
    let mut nodes = DeviceNodes::new();
    for Entry { pod, container, devices } in file.data.pod_device_entries.into_iter().flatten() {
        for node in devices.into_iter().flatten().filter_map(|(node, _)| u32::try_from(node).ok()) {
            let key = ContainerKey { pod: pod.clone(), container: container.clone() };
            nodes.entry(key).or_default().insert(NumaId(node));
        }
    }
    Ok(nodes)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_container_has_the_nodes_of_all_its_devices() {
        let entry = |pod, ids| json!({"PodUID": pod, "ContainerName": "c", "DeviceIDs": ids, "AllocResp": "c2VjcmV0"});
        let entries =
            [entry("a", json!({"1": ["x"]})), entry("a", json!({"0": ["y"]})), entry("b", json!({"-1": ["z"]}))];
        let text = json!({"Data": {"PodDeviceEntries": entries}, "Checksum": 1}).to_string();
        let key = ContainerKey { pod: "a".into(), container: "c".into() };
        assert_eq!(decode(&text).unwrap(), [(key, [NumaId(0), NumaId(1)].into())].into());
        assert!(decode(r#"{"Data":{"PodDeviceEntries":null}}"#).unwrap().is_empty());
        for end in 0..text.len() {
            assert!(decode(&text[..end]).is_err(), "{}", &text[..end]);
        }
    }
}
