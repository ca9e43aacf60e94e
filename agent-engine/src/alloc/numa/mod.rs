//! NUMA alignment: picks the nodes for a request, and checks existing assignments.

pub(super) mod hints;
pub(super) mod misalignment;
