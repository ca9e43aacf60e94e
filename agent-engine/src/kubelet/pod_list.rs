//! The protobuf `PodList` in version 2 of `allocated_pods_state`. Only the fields named here are decoded, so the pods'
//! environments never are.

use std::collections::BTreeMap;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use prost::Message;

use super::allocated::AllocatedPods;
use super::go_json::StateError;
use crate::model::AllocatedPod;
use crate::pod::{ResourceList, Resources};

#[derive(Message)]
struct PodList {
    #[prost(message, repeated, tag = "2")]
    items: Vec<Pod>,
}

#[derive(Message)]
struct Pod {
    #[prost(message, required, tag = "1")]
    metadata: ObjectMeta,
    #[prost(message, required, tag = "2")]
    spec: PodSpec,
}

#[derive(Message)]
struct ObjectMeta {
    #[prost(string, tag = "5")]
    uid: String,
}

#[derive(Message)]
struct PodSpec {
    #[prost(message, repeated, tag = "2")]
    containers: Vec<Container>,
    #[prost(message, repeated, tag = "20")]
    init_containers: Vec<Container>,
    #[prost(message, optional, tag = "40")]
    resources: Option<ResourceRequirements>,
}

#[derive(Message)]
struct Container {
    #[prost(string, tag = "1")]
    name: String,
    #[prost(message, required, tag = "8")]
    resources: ResourceRequirements,
}

#[derive(Message)]
struct ResourceRequirements {
    #[prost(btree_map = "string, message", tag = "1")]
    limits: BTreeMap<String, Quantity>,
    #[prost(btree_map = "string, message", tag = "2")]
    requests: BTreeMap<String, Quantity>,
}

#[derive(PartialEq, Message)]
struct Quantity {
    #[prost(string, tag = "1")]
    text: String,
}

/// Decodes allocated resources that kubelet stored as a protobuf `PodList` in base64.
pub(super) fn decode(base64: &str) -> Result<AllocatedPods, StateError> {
    let bytes = STANDARD.decode(base64).map_err(malformed)?;
    let pod = |Pod { metadata, spec }| {
        let containers = spec.init_containers.into_iter().chain(spec.containers);
        let containers = containers.map(|one| Ok((one.name.into(), resources(one.resources)?)));
        let (containers, budget) = (containers.collect::<Result<_, _>>()?, spec.resources.map(resources).transpose()?);
        Ok((metadata.uid.into(), AllocatedPod { containers, budget }))
    };
    PodList::decode(&*bytes).map_err(malformed)?.items.into_iter().map(pod).collect()
}

/// Converts protobuf resource requirements to the engine's type.
fn resources(ResourceRequirements { limits, requests }: ResourceRequirements) -> Result<Resources, StateError> {
    let list = |amounts: BTreeMap<String, Quantity>| {
        let amount = |(name, Quantity { text }): (String, _)| Ok((name.into(), text.parse().map_err(malformed)?));
        amounts.into_iter().map(amount).collect::<Result<_, StateError>>().map(ResourceList)
    };
    Ok(Resources { requests: list(requests)?, limits: list(limits)?, ..Resources::default() })
}

/// The error for a `PodList` that cannot be decoded.
fn malformed(cause: impl std::fmt::Display) -> StateError {
    StateError::unknown(format!("podList: {cause}"))
}
