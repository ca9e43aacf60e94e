//! What kubelet admitted for each pod: `allocated_pods_state` from 1.33, and `pod_status_manager_state` before.

use std::collections::BTreeMap;

use serde_json::json;
use serde_json::value::RawValue;

use super::checksum;
use super::go_json::{Fields, StateError};
use crate::ids::{ContainerName, PodUid};
use crate::model::AllocatedPod;
use crate::pod::{ResourceList, Resources};
use crate::text::Text;

pub type AllocatedPods = BTreeMap<PodUid, AllocatedPod>;
type ByContainer<T> = BTreeMap<PodUid, BTreeMap<ContainerName, T>>;

/// Decodes the allocated resources, in the format of any kubelet from 1.27 on.
pub fn decode(text: &str) -> Result<AllocatedPods, StateError> {
    let mut outer = Fields::parse(text)?;
    let version: Option<String> = outer.take("version")?;
    if let Some(version) = version.as_deref().filter(|version| !["", "v1", "v2"].contains(version)) {
        return Err(StateError::unknown(format!("it is of version {}", Text::excerpt(version).raw())));
    }
    let stored: u64 = outer.require("checksum")?;
    let Some(data) = outer.take::<String>("data")? else { return decode_requests_only(outer) };
    if stored != checksum::of_string(&data) {
        return Err(StateError::damaged("its checksum is wrong"));
    }
    let mut fields = Fields::parse(&data)?;
    // The entries beside it are only for a downgrade, and may lack the pod-level resources.
    if let Some(pods) = fields.take::<String>("podList")? {
        return super::pod_list::decode(&pods);
    }
    if let Some(pods) = fields.take::<BTreeMap<PodUid, &RawValue>>("entries")? {
        return pods.into_iter().map(|(uid, pod)| Ok((uid, decode_pod(pod)?))).collect();
    }
    let pods = take_older_entries::<Resources>(fields)?;
    Ok(pods.into_iter().map(|(uid, containers)| (uid, AllocatedPod { containers, budget: None })).collect())
}

/// Encodes the allocated resources in the format of kubelet 1.33 and later.
pub fn encode(pods: &AllocatedPods) -> String {
    let entry = |pod: &AllocatedPod| json!({"ContainerResources": pod.containers, "PodLevelResources": pod.budget});
    let entries: BTreeMap<_, _> = pods.iter().map(|(uid, pod)| (uid, entry(pod))).collect();
    let data = json!({"entries": entries}).to_string();
    json!({"checksum": checksum::of_string(&data), "data": data}).to_string()
}

/// Decodes one pod's allocated resources.
fn decode_pod(entry: &RawValue) -> Result<AllocatedPod, StateError> {
    let mut fields = Fields::of(entry)?;
    Ok(AllocatedPod { containers: fields.require("ContainerResources")?, budget: fields.take("PodLevelResources")? })
}

/// Decodes the format of kubelet 1.27 to 1.31. Its checksum covers Go's in-memory quantities, so is not verified.
fn decode_requests_only(fields: Fields) -> Result<AllocatedPods, StateError> {
    let pods = take_older_entries::<ResourceList>(fields)?.into_iter().map(|(uid, containers)| {
        let resources = |(name, requests)| (name, Resources { requests, ..Resources::default() });
        (uid, AllocatedPod { containers: containers.into_iter().map(resources).collect(), budget: None })
    });
    Ok(pods.collect())
}

/// Takes `allocationEntries`. Kubelet omits an empty map, so its absence means no pods only if no unknown field is
/// left.
fn take_older_entries<T: serde::de::DeserializeOwned>(mut fields: Fields) -> Result<ByContainer<T>, StateError> {
    fields.take::<&RawValue>("resizeStatusEntries")?;
    match fields.take("allocationEntries")? {
        Some(pods) => Ok(pods),
        None if fields.remaining().next().is_none() => Ok(BTreeMap::new()),
        None => Err(StateError::unknown("it has no entries")),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::Value;

    use super::*;
    use crate::quantity::Quantity;

    /// Wraps `data` in a state file with a valid checksum.
    fn summed(data: &Value) -> String {
        json!({"data": data.to_string(), "checksum": checksum::of_string(&data.to_string())}).to_string()
    }

    #[test]
    fn every_version_gives_the_granted_request() {
        let app = json!({"app": {"requests": {"cpu": "3"}, "limits": {"cpu": "3"}}});
        for text in [
            summed(&json!({"entries": {"p": {"ContainerResources": app, "PodLevelResources": null}}})),
            summed(&json!({"allocationEntries": {"p": app}})),
            json!({"allocationEntries": {"p": {"app": {"cpu": "3"}}}, "checksum": 1}).to_string(),
        ] {
            let pods = decode(&text).unwrap();
            assert_eq!(pods["p"].containers["app"].requests.cpu(), Some(Quantity::from_whole(3)));
            assert_eq!(decode(&encode(&pods)), Ok(pods));
        }
    }

    /// One length-delimited protobuf field.
    fn field(number: u32, parts: &[&[u8]]) -> Vec<u8> {
        let mut bytes = Vec::new();
        prost::encoding::bytes::encode(number, &parts.concat(), &mut bytes);
        bytes
    }

    #[test]
    fn version_2_is_read_from_its_pod_list_and_a_later_one_is_named() {
        let cpus = |count: &[u8]| field(2, &[&field(1, &[b"cpu"]), &field(2, &[&field(1, &[count])])]);
        let container = field(2, &[&field(1, &[b"app"]), &field(2, &[b"an-image"]), &field(8, &[&cpus(b"3")])]);
        let pod = field(2, &[&field(1, &[&field(5, &[b"p"])]), &field(2, &[&container, &field(40, &[&cpus(b"5")])])]);
        let list = base64::Engine::encode(&base64::engine::general_purpose::STANDARD, pod);
        let file =
            |version: &str, data: &Value| summed(data).replacen('{', &format!("{{\"version\":\"{version}\","), 1);
        for data in [json!({"podList": list}), json!({"podList": list, "entries": {}})] {
            let pod = &decode(&file("v2", &data)).unwrap()["p"];
            assert_eq!(pod.containers["app"].requests.cpu(), Some(Quantity::from_whole(3)));
            assert_eq!(pod.budget.as_ref().unwrap().requests.cpu(), Some(Quantity::from_whole(5)));
            assert!(decode(&file("v3", &data)).unwrap_err().to_string().ends_with("version v3"));
        }
        assert_eq!(decode(&file("v2", &json!({}))), Ok(BTreeMap::new()));
        assert!(decode(&file("v2", &json!({"podList": "/w=="}))).is_err());
    }

    #[test]
    fn only_an_empty_file_of_a_known_shape_means_no_pods() {
        assert_eq!(decode(&summed(&json!({}))), Ok(BTreeMap::new()));
        for text in [
            "{}".to_owned(),
            summed(&json!({"pods": {"p": {}}})),
            summed(&json!({"entries": {"p": {"containers": {}}}})),
            summed(&json!({"entries": {}})).replace("entries", "Entries"),
        ] {
            assert!(decode(&text).is_err(), "{text}");
        }
    }
}
