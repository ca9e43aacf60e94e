//! Many cpusets that are wrong at once.

use std::collections::BTreeSet;

use super::node::*;
use crate::cpuset::CpuSet;
use crate::status::Change;
use crate::topology::CpuPlace;

/// A node where pods `0` to `count - 1` own one CPU each from CPU 8 on, and the set of all its CPUs.
fn owners(count: u32) -> (Node, CpuSet) {
    let (mut node, all) = (Node::new(), cpus(&format!("0-{}", count + 7)));
    let place = node.view.topology.cpus[0];
    node.view.topology.cpus = all.iter().map(|cpu| CpuPlace { cpu, ..place }).collect();
    for number in 0..count {
        let (pod, cpu) = (number.to_string(), (number + 8).to_string());
        node.pod(&pod, "1").promise(&pod, &cpu).start(&pod, &cpu);
    }
    node.wait(WINDOW + 1);
    assert_eq!(node.violations(), []);
    (node, all)
}

#[test]
fn each_overlap_counts_every_neighbour_and_names_every_writer() {
    for seed in 0..60 {
        let (mut rng, (mut node, all)) = (fastrand::Rng::with_seed(seed), owners(12));
        let mut written = Vec::new();
        for number in (0..12).filter(|number| seed % 2 == 0 || number % 5 != 0) {
            let wide = [&all, &all, &cpus("0-13"), &cpus("11-19")][rng.usize(..4)].clone();
            let writer = ["tuned", "tuned", "tuned", "cron", "sh"][rng.usize(..5)];
            node.write(&number.to_string(), &wide.to_string(), writer);
            written.push((number.to_string(), wide, writer));
        }
        node.wait(1);
        for victim in &node.status.containers {
            let covers = |(pod, wide, _): &&(String, CpuSet, _)| {
                pod != victim.subject.pod.raw() && wide.intersects(&victim.promise)
            };
            let writers: Vec<&str> = written.iter().filter(covers).map(|(.., writer)| *writer).collect();
            let overlap =
                node.status.findings.iter().find(|one| one.kind == Overlap && one.subject == victim.subject).unwrap();
            let named: BTreeSet<_> =
                overlap.cause.iter().chain(&overlap.other_causes).map(|cause| cause.comm.raw()).collect();
            let more = format!("(and {} more like it)", writers.len() - 1);
            assert!(writers.len() == 1 || overlap.message.raw().ends_with(&more), "seed {seed}: {overlap:?}");
            assert_eq!((&overlap.cpus, named), (&victim.promise, writers.into_iter().collect()), "seed {seed}");
        }
    }
}

#[test]
fn an_incident_with_more_findings_than_it_lists_stays_open_for_the_last_of_them() {
    let (mut node, all) = owners(260);
    for number in 0..260 {
        node.write(&number.to_string(), &all.to_string(), "systemd");
    }
    node.wait(2);
    assert_eq!((node.status.findings.len(), node.status.incidents_opened.len()), (521, 1));

    // An incident lists a limited number of findings in name order, which leaves this pod out.
    node.write("99", "0", "systemd");
    for number in (0..260).filter(|&number| number != 99) {
        node.write(&number.to_string(), &(number + 8).to_string(), "sh");
    }
    node.wait(2 * CLEAR_AFTER);
    assert_eq!(node.active(), [CpusetDrift]);
    assert!(!node.changes.iter().any(|change| matches!(change, Change::IncidentClosed(_))));
    assert!(node.write("99", "107", "sh").wait(CLEAR_AFTER + 2).status.incidents_opened.is_empty());
}
