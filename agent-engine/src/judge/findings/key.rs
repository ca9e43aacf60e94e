//! What tells one finding from another.

use crate::ids::ContainerKey;
use crate::model::{FindingKind, Severity};
use crate::status::Finding;

/// A container has at most one finding of each kind and severity.
pub(in crate::judge) type FindingKey = (Severity, FindingKind, ContainerKey);

/// What identifies a finding from one judgement to the next.
pub(in crate::judge) fn key_of(finding: &Finding) -> FindingKey {
    (finding.severity, finding.kind, finding.subject.key())
}
