//! Why a request was refused, and why a prediction may not be what kubelet does.

use std::collections::BTreeSet;
use std::fmt;

use serde::Serialize;
use strum::{Display, IntoStaticStr};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Display, IntoStaticStr)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Reason {
    NotEnoughCpus,
    SmtAlignment,
    TopologyAffinity,
    BelowBaseline,
    BaselineNotSubset,
    SharedToExclusive,
    ExclusiveToShared,
    /// The resize changes the CPUs of an init container that has finished.
    InitContainer,
    /// The resize changes a container's number of exclusive CPUs in a pod with pod-level resources.
    PodLevelResources,
    EmptyPodSharedPool,
    ExceedsPodBudget,
    /// The pod requests more than the node's allocatable amount.
    ExceedsAllocatable,
    /// The pod requests more than other pods' requests leave.
    NodeFull,
    QosChange,
    /// The API server would not accept it, for a cause other than those above.
    Invalid,
    StaticMemoryManager,
    /// Kubelet's own distribution across NUMA nodes fails, by a defect fixed in 1.38.
    AccountingError,
    ResizeGates,
    /// The pod was rejected or removed earlier.
    NotOnNode,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, thiserror::Error)]
#[error("{message}")]
pub struct Refusal {
    pub reason: Reason,
    /// The explanation for an operator, with names already escaped.
    pub message: String,
}

impl Refusal {
    pub(crate) fn new(reason: Reason, message: impl Into<String>) -> Self {
        Self { reason, message: message.into() }
    }

    /// Puts a subject before a message that is a predicate, such as "needs 4 CPUs".
    pub(super) fn of(self, subject: impl fmt::Display) -> Self {
        Self { message: format!("{subject} {}", self.message), ..self }
    }
}

/// A reason why kubelet's choice may differ from the prediction.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Display)]
pub enum Caveat {
    #[strum(to_string = "the pod asks for devices, whose NUMA nodes also steer the topology manager")]
    Devices,
    #[strum(to_string = "the static memory manager also steers the topology manager")]
    MemoryManager,
    #[strum(to_string = "the pod has a DRA claim, whose driver may give it other CPUs")]
    Claims,
    #[strum(
        to_string = "a webhook may add a device for the pod's network, whose NUMA node also steers the topology manager"
    )]
    InjectedDevice,
    #[strum(to_string = "a webhook will add a sidecar, which can change the pod's QoS class")]
    InjectedSidecar,
    #[strum(to_string = "a LimitRange may add limits, which can change the pod's QoS class")]
    LimitRange,
    #[strum(to_string = "prefer-closest-numa-nodes goes by the NUMA distances, which are not given")]
    NoDistances,
    #[strum(to_string = "kubelet before 1.38 overwrites its best choice of NUMA nodes here; \
        this is the overwritten choice, which a patched kubelet would not make")]
    OverwrittenWinner,
    #[strum(to_string = "kubelet before 1.38 hangs on this admission; this is the choice of a patched kubelet")]
    KubeletHangs,
    #[strum(to_string = "there are too many combinations of NUMA nodes to try them all; this is the best one found")]
    SearchCut,
}

impl Caveat {
    /// Whether this caveat makes later steps of a simulation inexact too. All do but those about defects of kubelet
    /// before 1.38.
    pub(crate) fn outlasts_its_step(self) -> bool {
        !matches!(self, Self::OverwrittenWinner | Self::KubeletHangs)
    }
}

pub type Caveats = BTreeSet<Caveat>;

/// Formats a count as `1 CPU` or `4 CPUs`.
pub(super) fn cpus_phrase(count: usize) -> String {
    format!("{count} CPU{}", if count == 1 { "" } else { "s" })
}
