//! Admission: options, topology policies, init containers and pod sets.

use super::{POD_SETS, SINGLE_NODE, WHOLE_CORES, brief, check, kubelet, run, two_nodes};
use crate::alloc::Rules;
use crate::alloc::parts::{Chooser, PolicyOption};
use crate::alloc::refusal::{Caveat, Caveats};
use crate::alloc::testing::{cpus, machine};

#[test]
fn each_option_shapes_the_choice() {
    for (rules, option, request, expected) in [
        ("1.36", "strict-cpu-reservation", "c=3", "applied c=1-3"),
        ("1.36", "strict-cpu-reservation", "c=6", "applied c=6-11"),
        ("1.36", "strict-cpu-reservation", "c=12", "rejected not_enough_cpus"),
        ("1.36", "full-pcpus-only", "c=3", "rejected smt_alignment"),
        ("1.36", "full-pcpus-only", "c=4", "applied c=2-5"),
        ("1.36", "distribute-cpus-across-numa", "c=8", "applied c=2-9"),
        ("1.36", "distribute-cpus-across-cores", "c=3", "applied c=1-3"),
        ("1.38", "distribute-cpus-across-cores", "c=3", "applied c=1-2,4"),
        ("1.36", "prefer-align-cpus-by-uncorecache", "c=4", "applied c=4-7"),
    ] {
        let settings = kubelet(&format!("cpuManagerPolicyOptions: {{{option}: true}}"));
        check(&format!("rules: {rules}\n{settings}"), &[(&format!("admit a {request}"), expected)]);
    }
}

#[test]
fn topology_policies_differ_on_a_request_that_no_node_can_hold() {
    let fragmented = "assigned: [{pod: x, container: c, cpus: '1-3,6-9'}]";
    for (policy, four, two) in [
        ("none", "applied c=4-5,10-11", "applied c=4-5"),
        ("best-effort", "applied c=4-5,10-11", "applied c=4-5"),
        ("restricted", "rejected topology_affinity", "applied c=4-5"),
        ("single-numa-node", "rejected topology_affinity", "applied c=4-5"),
    ] {
        let settings = format!("{fragmented}\n{}", kubelet(&format!("topologyManagerPolicy: {policy}")));
        check(&settings, &[("admit a c=4", four)]);
        check(&settings, &[("admit a c=2", two)]);
    }
}

#[test]
fn pod_scope_keeps_containers_together() {
    check(&kubelet(SINGLE_NODE), &[("admit a c=4 d=2", "applied c=2-5 d=6-7")]);
    check(
        &kubelet(&format!("{SINGLE_NODE}, topologyManagerScope: pod")),
        &[("admit a c=4 d=2", "applied c=6-9 d=10-11")],
    );
}

#[test]
fn the_closest_nodes_win_only_when_asked_for() {
    let distances = "distances: [[10, 30, 12], [30, 10, 30], [12, 30, 10]]";
    for (closest, expected) in [(false, "applied c=0-5"), (true, "applied c=0-3,8-9")] {
        let options = format!("topologyManagerPolicyOptions: {{prefer-closest-numa-nodes: {closest}}}");
        let rows = serde_json::to_string(&machine(1, 3, 2, 2).cpus).unwrap();
        let settings =
            format!("topology: {rows}\n{distances}\nkubelet: {{topologyManagerPolicy: restricted, {options}}}");
        check(&settings, &[("admit a c=6", expected)]);
    }
}

#[test]
fn align_by_socket_prefers_two_nodes_of_one_socket() {
    let taken = "assigned: [{pod: x, container: c, cpus: '0-1,4-5,8-9,12-13'}]";
    for (aligned, expected) in [(false, "rejected topology_affinity"), (true, "applied c=2-3,6-7")] {
        let options = format!("cpuManagerPolicyOptions: {{align-by-socket: {aligned}}}");
        let settings = format!("{taken}\nkubelet: {{topologyManagerPolicy: restricted, {options}}}");
        assert_eq!(brief(&run(&machine(2, 2, 2, 2), &settings, &["admit a c=4"])[0]), expected);
    }
}

#[test]
fn an_init_container_lends_its_cpus_and_a_sidecar_does_not() {
    let steps = check(&kubelet(""), &[("admit a init:i=4 c=2", "applied c=2-3 i=2-5"), ("remove a", "applied")]);
    assert_eq!([&steps[0].shared, &steps[1].shared], [&cpus("0-1,6-11"), &cpus("0-11")]);
    check(&kubelet(""), &[("admit a sidecar:s=2 c=2 d=500m", "applied c=4-5 s=2-3")]);
}

#[test]
fn a_reserved_amount_is_picked_like_any_request() {
    check("kubelet: {kubeReserved: {cpu: 1200m}, systemReserved: {cpu: 1}}", &[("admit a c=1", "applied c=3")]);
    let strict = kubelet("cpuManagerPolicyOptions: {strict-cpu-reservation: true}");
    assert_eq!(check(&strict, &[("admit a c=2", "applied c=2-3")])[0].shared, cpus("1,4-11"));
}

#[test]
fn a_pod_set_is_divided_among_its_containers() {
    check(
        &kubelet(POD_SETS),
        &[
            ("admit a cpu=4 c=2 d=-", "applied c=2-3 pool=4-5"),
            ("admit b cpu=2 c=2 d=-", "rejected empty_pod_shared_pool"),
            ("admit c cpu=2 c=3", "rejected exceeds_pod_budget"),
        ],
    );
    check(&kubelet(""), &[("admit a cpu=4 c=2 d=-", "applied")]);
}

#[test]
fn a_prediction_is_exact_unless_another_resource_has_a_say() {
    let with_device = "{admit: {metadata: {name: a}, spec: {containers: [{name: c, resources: {limits: \
                       {cpu: 2, memory: 1Gi, example.com/nic: 1}}}]}}}";
    let memory_manager = format!("{SINGLE_NODE}, memoryManagerPolicy: Static");
    for (settings, step, exact) in [
        (SINGLE_NODE, "admit a c=2", true),
        (SINGLE_NODE, with_device, false),
        (WHOLE_CORES, with_device, true),
        (&memory_manager, "admit a c=2", false),
    ] {
        let step = &run(&two_nodes(), &kubelet(settings), &[step])[0];
        assert_eq!((step.exact, step.inexact_reason.is_none()), (exact, exact), "{settings}");
    }
}

#[test]
fn the_defects_of_distribution_are_reported_before_their_fix_only() {
    let spread = [PolicyOption::DistributeCpusAcrossNuma];
    for (topology, group, pool, count, caveat) in [
        (machine(1, 6, 4, 1), 1, "0-23", 16, Caveat::OverwrittenWinner),
        // Two nodes are left with three CPUs each: enough for the last six, but not in pairs.
        (machine(1, 4, 5, 2), 2, "0-8,10-18,20-28,30-38", 30, Caveat::KubeletHangs),
    ] {
        for rules in [Rules::V1_36, Rules::V1_38] {
            let mut caveats = Caveats::new();
            let chooser = Chooser::new(&topology, rules, spread.into()).in_groups_of(group);
            assert_eq!(chooser.take(&cpus(pool), None, count, 0, &mut caveats).unwrap().len(), count);
            assert_eq!(caveats.contains(&caveat), rules == Rules::V1_36, "{caveat:?} under {rules}");
        }
    }
}

#[test]
fn a_machine_with_very_many_nodes_is_still_answered() {
    let options = "topologyManagerPolicy: best-effort, cpuManagerPolicyOptions: {distribute-cpus-across-numa: true}, \
                   topologyManagerPolicyOptions: {max-allowable-numa-nodes: 64}";
    let steps = run(&machine(2, 32, 2, 2), &kubelet(options), &["admit a c=130"]);
    assert_eq!(steps[0].cpus["c"].len(), 130);
}

#[test]
fn quiet_cpus_win_ties_and_nothing_else() {
    let noise = "quietness: [{cpus: '1-3', noise: 0.05}]";
    let steps = check(
        &format!("{noise}\n{}", kubelet("")),
        &[("admit a c=2", "applied c=4-5"), ("admit b c=1", "applied c=1")],
    );
    assert_eq!(steps[1].quietness.len(), 1);
    check(&format!("{noise}\n{}", kubelet(SINGLE_NODE)), &[("admit a c=2", "applied c=6-7")]);
}
