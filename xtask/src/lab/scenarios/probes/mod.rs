//! The probes, in real kernels: alone, and inside the agent.

mod interrupts;
mod isolation;
pub(super) mod probe_check;
mod storms;

use self::probe_check::check;
use crate::lab::{Guest, Kubelet, Scenario};

pub const SCENARIOS: &[Scenario] = &[
    Scenario::new("probes-loading", |lab| check(lab, "loading")),
    Scenario::new("probes-events", |lab| check(lab, "events")).core(),
    Scenario::new("probes-runs", |lab| check(lab, "runs")),
    Scenario::new("probes-storms", |lab| check(lab, "storms")),
    Scenario::new("probes-v1-loading", |lab| check(lab, "loading")).on(Guest::CgroupV1),
    Scenario::new("probes-v1-events", |lab| check(lab, "events")).on(Guest::CgroupV1).core(),
    Scenario::new("probes-v1-runs", |lab| check(lab, "runs")).on(Guest::CgroupV1),
    Scenario::new("probes-fast-path", |lab| check(lab, "fast-path")).core(),
    Scenario::new("probes-v1-fast-path", |lab| check(lab, "fast-path")).on(Guest::CgroupV1),
    Scenario::new("probes-5.10-events", |lab| check(lab, "events")).on(Guest::OLDEST),
    Scenario::new("probes-5.10-runs", |lab| check(lab, "runs")).on(Guest::OLDEST),
    Scenario::new("probes-5.10-fast-path", |lab| check(lab, "fast-path")).on(Guest::OLDEST),
    Scenario::new("isolation-counts-interrupts", interrupts::none_while_it_runs)
        .on(Guest::Realtime)
        .kubelet(Kubelet::STATIC.reserved("0-5")),
    Scenario::new("isolation-from-promised-cpus", isolation::the_agent_leaves_promised_cpus_alone),
    Scenario::new("storms-of-writes-cgroups-and-forks", storms::the_agent_weathers_them),
];
