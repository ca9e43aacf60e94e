//! Resize of exclusive CPUs and of pod sets.

use super::{POD_SETS, SINGLE_NODE, WHOLE_CORES, check, kubelet};
use crate::alloc::testing::cpus;

#[test]
fn growth_keeps_the_cpus_and_a_shrink_keeps_the_baseline() {
    check(
        &kubelet(""),
        &[
            ("admit a c=2 d=500m", "applied c=2-3"),
            ("resize a c=5", "applied c=1-5"),
            ("resize a c=4", "applied c=2-5"),
            ("resize a c=1", "infeasible below_baseline c=2-5"),
            ("resize a c=2500m", "infeasible exclusive_to_shared c=2-5"),
            ("resize a d=1", "infeasible shared_to_exclusive c=2-5"),
            ("resize a c=12", "infeasible not_enough_cpus c=2-5"),
            ("resize a c=2 d=700m", "applied c=2-3"),
        ],
    );
}

#[test]
fn whole_core_and_numa_policies_hold() {
    check(
        &kubelet(&format!("{SINGLE_NODE}, {WHOLE_CORES}")),
        &[
            ("admit a c=2", "applied c=2-3"),
            ("resize a c=3", "infeasible smt_alignment c=2-3"),
            ("resize a c=6", "infeasible topology_affinity c=2-3"),
            ("resize a c=4", "applied c=2-5"),
        ],
    );
}

#[test]
fn a_pod_resizes_whole_or_not_at_all() {
    let steps = check(
        &kubelet(""),
        &[("admit a c=2 d=2", "applied c=2-3 d=4-5"), ("resize a c=4 d=1", "infeasible below_baseline c=2-3 d=4-5")],
    );
    assert_eq!(steps[0].shared, steps[1].shared);
}

#[test]
fn a_container_cannot_grow_into_what_a_later_one_gives_up() {
    let assigned =
        "assigned: [{pod: a, container: c, cpus: '6-7'}, {pod: a, container: d, cpus: '8-11', baseline: '8-9'}]";
    for scope in ["container", "pod"] {
        check(
            &format!("{assigned}\n{}", kubelet(&format!("{SINGLE_NODE}, topologyManagerScope: {scope}"))),
            &[
                ("resize a c=4 d=2", "infeasible topology_affinity c=6-7 d=8-11"),
                ("resize a d=2", "applied c=6-7 d=8-9"),
                ("resize a c=4", "applied c=6-7,10-11 d=8-9"),
            ],
        );
    }
}

#[test]
fn an_init_container_blocks_only_its_own_resize() {
    let steps = check(
        &kubelet(""),
        &[
            ("admit a init:i=4 c=2", "applied c=2-3 i=2-5"),
            ("resize a init:i=5", "infeasible init_container c=2-3 i=2-5"),
            ("resize a c=4", "applied c=2-3,6-7 i=2-5"),
            ("resize a c=2", "applied c=2-3 i=2-5"),
        ],
    );
    assert_eq!(steps[3].shared, cpus("0-1,6-11"));
}

#[test]
fn a_baseline_outside_the_cpus_stops_any_resize() {
    let assigned = "assigned: [{pod: a, container: c, cpus: '2-3', baseline: '3-4'}]";
    check(assigned, &[("resize a c=4", "infeasible baseline_not_subset c=2-3")]);
}

#[test]
fn a_pod_set_resizes_under_the_baseline_rule() {
    check(
        &kubelet(POD_SETS),
        &[
            ("admit a cpu=4 c=2 d=-", "applied c=2-3 pool=4-5"),
            ("resize a cpu=5", "applied c=2-3 pool=1,4-5"),
            ("resize a cpu=3", "infeasible below_baseline c=2-3 pool=1,4-5"),
            ("resize a cpu=4500m", "infeasible exclusive_to_shared c=2-3 pool=1,4-5"),
            ("resize a c=3", "infeasible pod_level_resources c=2-3 pool=1,4-5"),
            ("resize a c=6", "infeasible exceeds_pod_budget c=2-3 pool=1,4-5"),
            ("resize a cpu=4", "applied c=2-3 pool=4-5"),
        ],
    );
}
