//! What the shield has changed, so that it can be given back.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::cpuset::CpuSet;
use crate::journal::sealed::{self, SealError};
use crate::text::Text;

const VERSION: u32 = 1;

/// A setting that says which CPUs something of the host's may use.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Knob {
    /// A systemd unit's `AllowedCPUs`.
    Unit(Text),
    Workqueues,
    /// The CPUs that irqbalance has not banned.
    Irqbalance,
    /// The affinity of interrupts that are set up later.
    NewIrqs,
    Irq(u32),
}

impl fmt::Display for Knob {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Unit(name) => name.fmt(out),
            Self::Workqueues => out.pad("unbound workqueues"),
            Self::Irqbalance => out.pad("irqbalance"),
            Self::NewIrqs => out.pad("new interrupts"),
            Self::Irq(line) => write!(out, "interrupt {line}"),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Narrowed {
    pub knob: Knob,
    /// What the operator had set.
    pub original: CpuSet,
    /// What the shield set last, and what it had set before if that may still be in force.
    pub written: CpuSet,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub earlier: Option<CpuSet>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ShieldStore {
    /// None of these settings outlives a boot.
    pub(super) boot: Text,
    pub(super) narrowed: Vec<Narrowed>,
}

impl ShieldStore {
    pub fn encode(&self) -> String {
        sealed::seal(VERSION, self)
    }

    pub fn decode(bytes: &[u8]) -> Result<Self, SealError> {
        sealed::unseal(VERSION, bytes)
    }

    pub fn is_empty(&self) -> bool {
        self.narrowed.is_empty()
    }
}
