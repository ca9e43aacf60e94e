//! The modes that change cpusets, and the journal.

mod clock;
mod eviction;
mod journal;
pub(in crate::lab) mod manage;
pub(in crate::lab) mod nri;
pub(in crate::lab) mod other_writers;
mod repair;
mod shield;
pub(in crate::lab) mod steps;
mod stops;

use crate::lab::{Guest, Kubelet, Scenario};

/// Kubelet with its default reconcile period, so that an immediate change cannot be kubelet's doing.
const SLOW_RECONCILE: Kubelet = Kubelet::STATIC.extra("cpuManagerReconcilePeriod: 10s");

pub const SCENARIOS: &[Scenario] = &[
    Scenario::new("journal-outlives-the-agent", journal::outlives_the_agent),
    Scenario::new("journal-keeps-every-writer", journal::keeps_every_writer).kubelet(Kubelet::NONE),
    Scenario::new("clock-stepped-between-runs", clock::between_runs),
    Scenario::new("clock-stepped-under-the-agent", clock::under_the_agent),
    Scenario::new("repair-mends", repair::mends).core(),
    Scenario::new("repair-outlasts-reloads", repair::outlasts_reloads),
    Scenario::new("repair-holds-back", repair::holds_back),
    Scenario::new("repair-ordinary-events", repair::ordinary_events),
    Scenario::new("repair-eviction-time", eviction::benchmark).kubelet(SLOW_RECONCILE),
    Scenario::new("repair-v1", repair::on_cgroup_v1).on(Guest::CgroupV1),
    Scenario::new("shield-follows-a-resize", shield::follows_a_resize).kubelet(Kubelet::NONE).core(),
    Scenario::new("shield-with-irqbalance", shield::with_irqbalance),
    Scenario::new("manage-resizes", manage::resizes).kubelet(Kubelet::NONE),
    Scenario::new("nri-stopped-at-each-write", stops::at_each_write).on(Guest::Nri).kubelet(Kubelet::NONE),
    Scenario::new("manage-survives", manage::survives).kubelet(Kubelet::NONE),
    Scenario::new("manage-stopped-at-each-write", stops::at_each_write).kubelet(Kubelet::NONE),
];
