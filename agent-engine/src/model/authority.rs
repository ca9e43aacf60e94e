//! Who makes a promise.

use serde::{Deserialize, Serialize};
use strum::EnumIter;

use super::source::Source;
use crate::cpuset::CpuSet;
use crate::newer::named_with_other;

#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, EnumIter, strum::VariantNames,
)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum Authority {
    #[default]
    Kubelet,
    Manage,
    DraDriverCpu,
    NriTopologyAware,
    /// One that only a newer pinwarden knows.
    #[serde(other)]
    #[strum(disabled)]
    Other,
}

named_with_other!(Authority);

impl Authority {
    /// The source that reads this allocator's record; `None` for kubelet and `manage`.
    pub fn source(self) -> Option<Source> {
        match self {
            Self::DraDriverCpu => Some(Source::DraDriverCpu),
            Self::NriTopologyAware => Some(Source::NriTopologyAware),
            Self::Kubelet | Self::Manage | Self::Other => None,
        }
    }
}

/// What another allocator's promise means, beyond its CPUs. The rules go by these and never by its name.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Terms {
    pub authority: Authority,
    /// Its cpuset has CPUs of the shared pool too.
    pub shares_pool: bool,
    /// It has as many CPUs as the container requests, so a resize should change it.
    pub follows_request: bool,
    /// The record gives the container's whole cpuset, so that can be written back.
    pub is_complete: bool,
    /// A second authority that promises the same container some of the same CPUs, with those.
    pub rival: Option<(Authority, CpuSet)>,
}
