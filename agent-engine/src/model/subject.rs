//! Names the container that something is about.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::ids::{ContainerKey, ContainerName, Namespace, PodName, PodRef, PodUid};

/// The container that something is about. All fields are empty when it is about the node.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(default)]
pub struct Subject {
    pub namespace: Namespace,
    pub pod: PodName,
    pub container: ContainerName,
    /// Kubelet's UID, which tells apart pods that had the same name.
    pub pod_uid: PodUid,
}

impl Subject {
    /// Whether the subject is the whole node, and no container.
    pub fn is_node(&self) -> bool {
        *self == Self::default()
    }

    /// Whether the subject is a container of `pod`.
    pub fn is_in(&self, pod: &PodRef) -> bool {
        self.namespace == pod.namespace && self.pod == pod.name
    }

    /// The container's key: its pod's UID and its name.
    pub fn key(&self) -> ContainerKey {
        ContainerKey { pod: self.pod_uid.clone(), container: self.container.clone() }
    }
}

impl fmt::Display for Subject {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.is_node() {
            return out.pad("the node");
        }
        out.pad(&format!("{}/{}/{}", self.namespace, self.pod, self.container))
    }
}
