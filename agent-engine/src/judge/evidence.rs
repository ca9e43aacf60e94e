//! What the rules find, before it becomes findings.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::cpuset::CpuSet;
use crate::ids::{CgroupPath, ContainerKey};
use crate::model::{Cause, FindingKind, Severity, Subject, Tally};
use crate::status::Change;
use crate::text::Text;
use crate::time::Duration;

/// Bounds a finding whose writers keep changing their names.
pub(super) const CAUSES_KEPT: usize = 16;

/// Everything that the rules found in one view.
#[derive(Default)]
pub(super) struct RuleOutput {
    pub evidence: Vec<Evidence>,
    /// The owners with a difference that is still inside its settle window, each with a description.
    pub settling: BTreeMap<ContainerKey, String>,
    pub changes: Vec<Change>,
}

/// Something that a finding traces back to. Findings with a root in common are one incident.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) enum Root {
    /// The container whose cpuset, promise or threads are wrong.
    Container(ContainerKey),
    /// The cgroup of a process that wrote, which stays the same when a script forks for each write.
    Writer(CgroupPath),
    /// A writer in the root cgroup, where every host process is on cgroup v1.
    Command(Text),
    /// The source of noise that is over budget.
    Noise(Text),
    /// Kubelet's checkpoint. It can go wrong twice, so this root groups only findings that open at about the same time.
    Checkpoint,
    /// Kubelet's policy, which running pods do not follow when it changes.
    Policy,
}

impl Root {
    /// The root cause that stands for a writing process: its cgroup, or its command name if it is in the root cgroup.
    pub(super) fn writer(cause: &Cause) -> Self {
        if cause.cgroup.raw() == "/" { Self::Command(cause.comm.clone()) } else { Self::Writer(cause.cgroup.clone()) }
    }
}

/// One observation by a rule. Evidence with the same kind, severity and container merges into one finding.
pub(super) struct Evidence {
    pub kind: FindingKind,
    pub severity: Severity,
    pub subject: Subject,
    pub cpus: CpuSet,
    pub message: String,
    /// The writers to blame, latest first.
    pub causes: Vec<Cause>,
    pub time: Option<Tally>,
    pub roots: Vec<Root>,
    /// How long the state must last before it is a finding.
    pub min_duration: Duration,
    /// How many similar observations were counted without evidence of their own.
    pub alike: usize,
}

impl RuleOutput {
    /// Adds one rule's evidence for a finding.
    pub(super) fn add(&mut self, evidence: Evidence) {
        self.evidence.push(evidence);
    }

    /// Marks the owner as settling. The first reason given is kept.
    pub(super) fn mark_settling(&mut self, owner: &ContainerKey, reason: impl FnOnce() -> String) {
        self.settling.entry(owner.clone()).or_insert_with(reason);
    }
}

impl Evidence {
    /// Evidence for a finding of `kind` about a container, on `cpus`.
    pub(super) fn new(kind: FindingKind, subject: &Subject, cpus: CpuSet, message: String) -> Self {
        Self {
            kind,
            severity: kind.severity(),
            subject: subject.clone(),
            cpus,
            message,
            causes: Vec::new(),
            time: None,
            roots: Vec::new(),
            min_duration: Duration::ZERO,
            alike: 0,
        }
    }

    /// Adds a root cause, by which findings are grouped into incidents.
    pub(super) fn rooted(mut self, root: Root) -> Self {
        self.roots.push(root);
        self
    }

    /// Adds a container as a root cause.
    pub(super) fn traced_to(self, key: &ContainerKey) -> Self {
        self.rooted(Root::Container(key.clone()))
    }

    /// Sets the writers to blame, and adds the first as a root cause.
    pub(super) fn caused_by(mut self, causes: Vec<Cause>) -> Self {
        self.roots.extend(causes.first().map(Root::writer));
        Self { causes, ..self }
    }

    /// Attaches the measured CPU time.
    pub(super) fn timed(self, time: Tally) -> Self {
        Self { time: Some(time), ..self }
    }

    /// Sets how long the state must last before it becomes a finding.
    pub(super) fn after(self, min_duration: Duration) -> Self {
        Self { min_duration, ..self }
    }
}

/// Formats a set for a message: `no CPUs`, `CPU 2` or `CPUs 2-3`.
pub(super) fn named(cpus: &CpuSet) -> String {
    match cpus.len() {
        0 => "no CPUs".to_owned(),
        1 => format!("CPU {cpus}"),
        _ => format!("CPUs {cpus}"),
    }
}
