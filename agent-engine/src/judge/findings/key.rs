//! What tells one finding from another.

use crate::ids::ContainerKey;
use crate::model::{FindingKind, Severity};
use crate::status::Finding;

/// A container has at most one finding of each kind and severity.
pub(in crate::judge) type Slot = (Severity, FindingKind, ContainerKey);

pub(in crate::judge) fn slot_of(finding: &Finding) -> Slot {
    (finding.severity, finding.kind, finding.subject.key())
}
