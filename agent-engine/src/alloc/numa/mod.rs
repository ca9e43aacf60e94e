//! Which NUMA nodes to take them from.

pub(super) mod hints;
pub(super) mod misalignment;
