//! Limits a report to one tenant's pods, and takes everyone else's names out of it.

use std::collections::BTreeSet;
use std::fmt;

use serde::{Deserialize, Serialize};

use super::NodeReport;
use crate::cgroup_path::{CgroupKind, classify};
use crate::ids::{CgroupPath, Namespace, PodUid};
use crate::judge::usual_step;
use crate::labels::LabelSelector;
use crate::model::{Cause, Culprit, CulpritClass, Task};
use crate::status::Finding;

const STRANGER: &str = "another tenant's process";

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Scope {
    pub namespace: Option<Namespace>,
    pub selector: Option<LabelSelector>,
}

impl Scope {
    /// Whether the report is for the whole node, and not limited to a namespace or a selector.
    pub fn is_everything(&self) -> bool {
        *self == Self::default()
    }
}

/// Such as `pods with app=du in the namespace ran`.
impl fmt::Display for Scope {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str("pods")?;
        self.selector.iter().try_for_each(|selector| write!(out, " with {selector}"))?;
        self.namespace.iter().try_for_each(|namespace| write!(out, " in the namespace {namespace}"))
    }
}

impl NodeReport {
    /// Keeps the promises in `scope`, and names no other pod and no process of one. The host's are still named.
    pub fn limit_to(&mut self, scope: Scope) {
        if scope.is_everything() {
            return;
        }
        let report = &mut self.report;
        let in_namespace = report
            .promises
            .iter()
            .filter(|one| scope.namespace.as_ref().is_none_or(|only| one.subject.namespace == *only));
        let is_selected = |labels: Option<_>| match &scope.selector {
            Some(selector) => labels.is_some_and(|labels| selector.matches(labels)),
            None => true,
        };
        let selected = in_namespace.clone().filter(|promise| is_selected(promise.labels.as_ref()));
        let tenant = Tenant(selected.map(|promise| promise.subject.pod_uid.clone()).collect());
        self.unlabelled = in_namespace.filter(|one| one.labels.is_none() && !tenant.has(&one.subject.pod_uid)).count();

        report.promises.retain(|promise| tenant.has(&promise.subject.pod_uid));
        // A source's error can quote any pod's name or path.
        report.promises.iter_mut().for_each(|promise| promise.unknown_because.clear());
        report.exemptions.retain(|exemption| tenant.has(&exemption.subject.pod_uid));
        report.writes.retain(|write| tenant.has(&write.subject.pod_uid));
        report.incidents.retain_mut(|incident| {
            incident.findings.retain(|finding| tenant.has(&finding.subject.pod_uid));
            incident.findings.iter_mut().for_each(|finding| tenant.redact_finding(finding));
            !incident.findings.is_empty()
        });
        self.losses.retain(|loss| tenant.has(&loss.subject.pod_uid));
        for loss in &mut self.losses {
            let stalls = loss.stalls.iter_mut().chain(&mut loss.worst).map(|stall| &mut stall.culprit);
            stalls.chain(&mut loss.culprit).for_each(|culprit| tenant.redact_culprit(culprit));
        }
        self.scope = Some(scope);
    }
}

/// The pods that may be named.
struct Tenant(BTreeSet<PodUid>);

impl Tenant {
    /// Whether the pod is among those that the report is limited to.
    fn has(&self, pod: &PodUid) -> bool {
        self.0.contains(pod)
    }

    /// Whether a process in `cgroup` is known to be the host's or the tenant's.
    fn may_name(&self, cgroup: &CgroupPath) -> bool {
        match classify(cgroup) {
            CgroupKind::Host => cgroup.raw().starts_with('/'),
            CgroupKind::Pod(pod) | CgroupKind::Helper(pod) | CgroupKind::Container { pod, .. } => self.has(&pod),
        }
    }

    /// Removes other tenants' names from a finding. The message and the next step are written anew, since both quote
    /// whoever was involved.
    fn redact_finding(&self, finding: &mut Finding) {
        for cause in finding.cause.iter_mut().chain(&mut finding.other_causes) {
            if !self.may_name(&cause.cgroup) {
                *cause = Cause { comm: STRANGER.into(), at: cause.at, ..Cause::default() };
            }
        }
        let cpus = if finding.cpus.is_empty() { String::new() } else { format!(" (CPUs {})", finding.cpus) };
        finding.message = format!("{}{cpus}", finding.kind.meaning()).into();
        finding.next_step = usual_step(finding.kind).into();
    }

    /// Removes other tenants' names from a stall's culprit and its sender.
    fn redact_culprit(&self, culprit: &mut Culprit) {
        let is_kernels =
            matches!(culprit.class, CulpritClass::Kernel | CulpritClass::Interrupt | CulpritClass::Softirq);
        // These have no cgroup on record.
        if !(is_kernels || culprit.class == CulpritClass::Own) || culprit.task.cgroup.is_some() {
            self.redact_task(&mut culprit.task);
        }
        culprit.sender.iter_mut().for_each(|sender| self.redact_task(sender));
    }

    /// Replaces a task with an anonymous one if it may be another tenant's.
    fn redact_task(&self, task: &mut Task) {
        let by_cgroup = || task.cgroup.as_ref().is_some_and(|cgroup| self.may_name(cgroup));
        if *task != Task::default() && !task.pod.as_ref().map_or_else(by_cgroup, |pod| self.has(&pod.pod_uid)) {
            *task = Task { comm: Some(STRANGER.into()), ..Task::default() };
        }
    }
}
