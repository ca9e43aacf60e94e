//! What the judge remembers from one view to the next.

pub(super) mod bystanders;
pub(super) mod cpuset_changes;
pub(super) mod promise_history;
