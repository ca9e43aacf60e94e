//! What `manage` needs in order to put a container's CPUs, devices and memory on one NUMA node.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use crate::ids::ContainerKey;
use crate::topology::NumaId;

/// The nodes of each container's devices. A device that is on none is left out.
pub type DeviceNodes = BTreeMap<ContainerKey, BTreeSet<NumaId>>;

/// An amount of memory, in bytes.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct MemoryAmount {
    pub ordinary: u64,
    /// By the size of a page.
    pub huge: BTreeMap<u64, u64>,
}
