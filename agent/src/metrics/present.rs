//! The series that describe the latest judgement.

use std::collections::{BTreeMap, BTreeSet};

use agent_engine::cpuset::CpuSet;
use agent_engine::kubelet::config::CpuPolicy;
use agent_engine::stalls::CulpritClass;
use agent_engine::status::{
    ContainerStatus, ForeignClass, MigrationScope, Resize, ResizeState, Severity, Status, Subject, Verdict,
};
use agent_engine::time::{Timestamp, between};
use agent_engine::view::{Mode, SourceState};
use strum::IntoEnumIterator;

use super::catalog::{self, Metric};
use super::counts::Leads;
use super::scrape::{Scrape, Value};
use crate::clock;

/// Adds the gauges of the latest status to a scrape. With no status, the agent shows as blind.
pub(super) fn export(status: Option<&Status>, leads: &Leads, now: Timestamp, scrape: &mut Scrape) {
    scrape.set(catalog::BUILD, &[env!("CARGO_PKG_VERSION")], true);
    scrape.set(catalog::BLIND, &[], status.is_none_or(|status| !status.blind.is_empty()));
    let is_blind_anyway = status.is_none_or(Status::is_blind_beyond_checkpoint);
    scrape.set(catalog::BLIND_BEYOND_CHECKPOINT, &[], is_blind_anyway);
    let judged = status.map(|status| clock::to_wall().apply(status.at));
    scrape.set(catalog::LAST_JUDGEMENT, &[], judged.map_or(0.0, |at| at.as_duration().as_secs_f64()));
    let Some(status) = status else { return };

    export_node(status, scrape);
    for finding in &status.findings {
        let labels = [finding.kind.into(), finding.severity.into()];
        About(&finding.subject, scrape).set(catalog::FINDING_ACTIVE, &labels, true);
    }
    export_incidents(status, leads, scrape);
    for container in one_per_name(&status.containers) {
        let mut series = About(&container.subject, scrape);

        for verdict in Verdict::iter() {
            series.set(catalog::VERDICT, &[verdict.into()], verdict == container.verdict);
        }
        export_container(container, &mut series);
        if let Some(resize) = container.resizes.last() {
            export_resize(resize, now, &mut series);
        }
    }
}

/// Sets series that carry a container's labels.
struct About<'a>(&'a Subject, &'a mut Scrape);

impl About<'_> {
    /// Sets one series about this container, adding its `namespace`, `pod` and `container` labels.
    fn set(&mut self, metric: &Metric, labels: &[&str], value: impl Into<Value>) {
        self.1.set(metric, &[&names(self.0), labels].concat(), value);
    }
}

/// The values of the `namespace`, `pod` and `container` labels.
fn names(subject: &Subject) -> [&str; 3] {
    [subject.namespace.raw(), subject.pod.raw(), subject.container.raw()]
}

/// Keeps the container with the worst verdict for each name, since a pod's replacement can overlap with it.
fn one_per_name(containers: &[ContainerStatus]) -> impl Iterator<Item = &ContainerStatus> {
    let mut sorted: Vec<_> = containers.iter().collect();
    sorted.sort_by_key(|container| container.verdict.badness());
    let last_wins: BTreeMap<_, _> = sorted.into_iter().map(|it| (names(&it.subject), it)).collect();
    last_wins.into_values()
}

/// Adds the gauges about the whole node to a scrape.
fn export_node(status: &Status, scrape: &mut Scrape) {
    for mode in Mode::iter() {
        scrape.set(catalog::MODE, &[mode.into()], mode == status.mode);
    }
    for policy in CpuPolicy::iter().map(Some).chain([None]) {
        let name = policy.map_or_else(|| "unknown".to_owned(), |policy| policy.to_string());
        scrape.set(catalog::POLICY, &[&name], policy == status.policy);
    }
    for (source, state) in &status.sources {
        scrape.set(catalog::SOURCE_UP, &[source.into()], *state == SourceState::Up);
    }
    let promised: CpuSet = status.containers.iter().map(|container| &container.promise).collect();
    for (set, count) in [
        ("online", status.topology.cpus.len()),
        ("reserved", status.reserved.len()),
        ("shared", status.shared.len()),
        ("promised", promised.len()),
    ] {
        scrape.set(catalog::NODE_CPUS, &[set], count);
    }
    for (numa, cores) in status.free.iter().flat_map(|free| status.topology.whole_cores(free)) {
        let numa = numa.0.to_string();
        scrape.set(catalog::FREE_CORES, &[&numa], cores.len());
        scrape.set(catalog::FREE_CORE_CPUS, &[&numa], cores.iter().map(CpuSet::len).sum::<usize>());
    }
}

/// Exports each open incident, also between its faults, so that a flapping fault can outlast an alert's delay. If its
/// lead finding's container has stopped, or was never seen, its first active violation gives the labels.
fn export_incidents(status: &Status, leads: &Leads, scrape: &mut Scrape) {
    let running: BTreeSet<_> = status.containers.iter().map(|container| &container.subject).collect();
    let leads = leads.iter().map(|(incident, (subject, kind))| (*incident, (subject, *kind)));
    let mut incidents: BTreeMap<_, _> = leads.filter(|(_, (subject, _))| running.contains(subject)).collect();
    let mut violations: Vec<_> = status.findings.iter().filter(|it| it.severity == Severity::Violation).collect();
    violations.sort_by_key(|finding| finding.kind);
    for finding in violations {
        if let Some(incident) = finding.incident {
            incidents.entry(incident).or_insert((&finding.subject, finding.kind));
        }
    }
    for (subject, kind) in incidents.into_values() {
        About(subject, scrape).set(catalog::INCIDENT_ACTIVE, &[kind.into()], true);
    }
}

/// Adds the series about one container's promise to a scrape.
fn export_container(container: &ContainerStatus, series: &mut About<'_>) {
    let lists = [&container.promise, &container.baseline, &container.effective].map(ToString::to_string);
    series.set(catalog::CPUSET, &lists.each_ref().map(String::as_str), true);
    if let Some(authority) = container.authority {
        series.set(catalog::AUTHORITY, &[authority.into()], true);
    }
    series.set(catalog::PROMISED, &[], container.promise.len());
    series.set(catalog::EFFECTIVE, &[], container.effective.len());
    if let Some(granted) = container.granted {
        series.set(catalog::GRANTED, &[], granted.as_f64());
    }
    if let Some(stalls) = &container.stalls {
        series.set(catalog::STALLS, &[], stalls.stalled.count);
        series.set(catalog::LOST, &[], stalls.stalled.time.saturating_add(stalls.shorter).as_secs_f64());
        series.set(
            catalog::STALL_ONGOING,
            &[],
            stalls.ongoing.as_ref().map_or(0.0, |stall| stall.length.as_secs_f64()),
        );
        for (state, time) in
            [("used", stalls.account.used), ("idle", stalls.account.idle), ("taken", stalls.account.taken)]
        {
            series.set(catalog::ACCOUNT, &[state], time.as_secs_f64());
        }
        for class in CulpritClass::iter().filter(|class| class.can_cause_wait()) {
            series.set(
                catalog::WAITED,
                &[class.into()],
                stalls.waits.get(&class).copied().unwrap_or_default().as_secs_f64(),
            );
        }
        let set_by = if stalls.own_threshold { "pod" } else { "node" };
        series.set(catalog::STALL_THRESHOLD, &[set_by], stalls.threshold.as_secs_f64());
    }
    let effect = &container.effect;
    series.set(catalog::ESCAPED, &[], effect.escaped.time.as_secs_f64());
    for class in ForeignClass::iter() {
        let tally = effect.foreign.get(&class).copied().unwrap_or_default();
        series.set(catalog::FOREIGN, &[class.into()], tally.time.as_secs_f64());
        series.set(catalog::FOREIGN_LONGEST, &[class.into()], tally.longest.as_secs_f64());
    }
    for scope in MigrationScope::iter() {
        series.set(catalog::MIGRATIONS, &[scope.into()], effect.migrations.get(&scope).copied().unwrap_or_default());
    }
}

/// Adds the series about a container's latest resize to a scrape.
fn export_resize(resize: &Resize, now: Timestamp, series: &mut About<'_>) {
    let (Some(first), Some(last)) = (resize.stages.first(), resize.stages.last()) else { return };
    series.set(catalog::RESIZE_STATE, &[resize.state.into(), last.stage.into()], true);
    series.set(catalog::RESIZE_TARGET, &[], resize.to.as_f64());
    if !matches!(resize.state, ResizeState::Done | ResizeState::Replaced) {
        series.set(catalog::RESIZE_AGE, &[], between(first.at, now).as_secs_f64());
    }
}
