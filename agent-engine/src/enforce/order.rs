//! A cpuset write to perform, and its outcome.

use crate::cpuset::CpuSet;
use crate::ids::{CgroupPath, ContainerId};
use crate::journal::{Purpose, Write, WriteResult};
use crate::model::Subject;
use crate::text::Text;
use crate::time::Timestamp;

#[derive(Clone, Debug, PartialEq)]
pub struct Order {
    /// Empty for a `QoS` slice, as is `subject`.
    pub container: ContainerId,
    pub subject: Subject,
    pub cgroup: CgroupPath,
    pub purpose: Purpose,
    /// The CPUs that the container may be running on before the write.
    pub was: CpuSet,
    /// The cpuset to write. Never empty.
    pub cpus: CpuSet,
}

#[derive(Clone, Debug, PartialEq)]
pub enum OrderOutcome {
    Written,
    DryRun,
    /// The cgroup had that value already, or is gone.
    Unneeded,
    /// The cgroup has the value, but systemd could not be updated.
    Unsaved(Text),
    Failed(Text),
    /// Not tried, because a container that should have left those CPUs first could not be moved.
    Blocked,
}

impl Order {
    /// The record of this cpuset write for the journal, the Event and the metric. `None` if it was unneeded or blocked.
    pub fn record(&self, outcome: &OrderOutcome, at: Timestamp) -> Option<Write> {
        let (result, error) = match outcome {
            OrderOutcome::Written => (WriteResult::Ok, None),
            OrderOutcome::DryRun => (WriteResult::DryRun, None),
            OrderOutcome::Failed(error) | OrderOutcome::Unsaved(error) => (WriteResult::Failed, Some(error.clone())),
            OrderOutcome::Unneeded | OrderOutcome::Blocked => return None,
        };
        let Self { subject, cgroup, purpose, was, cpus, .. } = self.clone();
        Some(Write { at, subject, cgroup, purpose, was, cpus, result, error })
    }
}

/// Runs `write` on each order in turn, but blocks any order onto CPUs that an earlier container failed to leave.
pub fn carry_out(orders: Vec<Order>, mut write: impl FnMut(&Order) -> OrderOutcome) -> Vec<(Order, OrderOutcome)> {
    let mut occupied = CpuSet::new();
    let attempt = |order: Order| {
        let enters_occupied_cpus = (&order.cpus - &order.was).intersects(&occupied);
        let outcome = if enters_occupied_cpus { OrderOutcome::Blocked } else { write(&order) };
        if matches!(outcome, OrderOutcome::Failed(_) | OrderOutcome::Blocked) {
            occupied |= &(&order.was - &order.cpus);
        }
        (order, outcome)
    };
    orders.into_iter().map(attempt).collect()
}
