//! `manage` beside the scheduler, quotas, controllers and the admission policy.

mod books;
mod runbook;
mod topology;
mod workloads;

use crate::lab::{Guest, Kubelet, Lab, Scenario};

/// A scenario on containerd 2, in which the API server can reach kubelet.
const fn scenario(name: &'static str, run: fn(&Lab) -> anyhow::Result<()>) -> Scenario {
    Scenario::new(name, run).on(Guest::Nri).kubelet(Kubelet::NONE.reachable())
}

pub const SCENARIOS: &[Scenario] = &[
    scenario("cluster-admission-policy", workloads::admission_policy),
    scenario("cluster-statefulset", workloads::statefulset),
    scenario("cluster-eviction", workloads::eviction),
    scenario("cluster-pod-level-plan", workloads::pod_level),
    scenario("cluster-published-topology", topology::is_published),
    scenario("cluster-random-operations", books::never_count_less),
    scenario("cluster-runbook", runbook::there_and_back).kubelet(Kubelet::STATIC.reachable()),
];
