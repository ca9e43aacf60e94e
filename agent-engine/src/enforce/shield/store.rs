//! The settings that the shield has changed, saved so that they can be restored.

use serde::{Deserialize, Serialize};

use super::knob::Knob;
use crate::cpuset::CpuSet;
use crate::enforce::masks::FoundMask;
use crate::sealed::{self, SealError};
use crate::text::Text;

const VERSION: u32 = 1;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Narrowed {
    pub knob: Knob,
    /// What the operator had set.
    pub original: CpuSet,
    /// The value that the shield set last.
    pub written: CpuSet,
    /// The value before `written`, while it may still be in force.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub earlier: Option<CpuSet>,
    /// The CPUs that were promised when the setting was last read.
    #[serde(default, skip_serializing_if = "CpuSet::is_empty")]
    pub promised: CpuSet,
    /// For a unit: its threads whose own masks a cpuset write would reset.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub masks: Vec<FoundMask>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ShieldStore {
    /// The boot ID. None of these settings survives a reboot.
    pub(super) boot: Text,
    pub(super) narrowed: Vec<Narrowed>,
}

impl ShieldStore {
    /// Encodes the shield's store as the checksummed content of its file.
    pub fn encode(&self) -> String {
        sealed::seal(VERSION, self)
    }

    /// Verifies and decodes the content of the shield's store file.
    pub fn decode(bytes: &[u8]) -> Result<Self, SealError> {
        sealed::unseal(VERSION, bytes)
    }

    pub fn is_empty(&self) -> bool {
        self.narrowed.is_empty()
    }
}
