//! The NUMA nodes of containers' devices and memory.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use crate::topology::NumaId;

/// An amount of memory, in bytes.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct MemoryAmount {
    pub ordinary: u64,
    /// Bytes in huge pages, by page size.
    pub huge: BTreeMap<u64, u64>,
}

/// Where a container's memory is, and where it may be.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct MemoryPlace {
    /// Its anonymous and huge pages, in MiB. File pages are left out, since another reader may have placed them.
    pub resident: BTreeMap<NumaId, u64>,
    /// The nodes that `cpuset.mems` allows.
    pub allowed: BTreeSet<NumaId>,
    /// The machine's nodes that have any memory.
    pub available: BTreeSet<NumaId>,
}
