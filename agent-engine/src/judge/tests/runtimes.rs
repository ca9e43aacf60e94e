//! Nodes on which the runtime has a say in cpusets: OpenShift, CRI-O's shared CPUs, gVisor and Kata.

use serde_json::json;

use super::node::*;
use crate::judge::Settings;
use crate::model::{Assignment, Source};
use crate::view::{ChildCgroup, Identity, Occupant};

const WORKLOAD: &str = "target.workload.openshift.io/management";
const SHARED: &str = "cpu-shared.crio.io/c";

impl Node {
    /// Adds or replaces a Guaranteed pod that has one annotation.
    fn annotated(&mut self, pod: &str, cpu: &str, name: &str, value: &str) -> &mut Self {
        self.pod_with(pod, cpu, |pod| pod["metadata"]["annotations"] = json!({name: value}))
    }

    /// Adds a container that has had `cpuset` since before the agent started.
    fn preexisting(&mut self, pod: &str, cpuset: &str) -> &mut Self {
        self.start(pod, cpuset);
        (self.container(pod).created, self.container(pod).started) = (None, None);
        self
    }

    /// Adds a sandbox, older than the agent, that holds the pod's `containers`.
    fn in_sandbox(&mut self, pod: &str, cpuset: &str, containers: &[&str]) -> &mut Self {
        self.preexisting(pod, cpuset).container(pod).stands_for = containers.iter().map(|&name| name.into()).collect();
        self
    }
}

/// A node where CPU 0 is outside the shared pool and the management pod `etcd` is pinned to it.
fn openshift(is_partitioned: bool) -> Node {
    let mut node = Node::unseen(Settings::default());
    node.view.kubelet.as_mut().unwrap().workload_partitioning = is_partitioned;
    node.assignments().shared = cpus("1,4-7");
    node.preexisting("web", "1,4-7").annotated("etcd", "1", WORKLOAD, "{}").preexisting("etcd", "0");
    node
}

/// A node where `du` asks for CRI-O's shared CPUs and has `cpuset`.
fn with_shared_cpus(cpuset: &str) -> Node {
    let mut node = Node::unseen(Settings::default());
    node.annotated("du", "2", SHARED, "enable").preexisting("du", cpuset);
    node
}

#[test]
fn a_partitioned_node_has_no_finding_and_its_twin_without_the_file_has_three() {
    let mut node = openshift(true);
    node.assert_quiet();
    assert_eq!(node.active(), []);
    assert_eq!(openshift(false).wait(2 * WINDOW).active(), [Unpinned, CheckpointInvalid, Stranded]);
}

#[test]
fn a_management_pod_on_a_promise_breaks_it() {
    let mut node = openshift(true);
    node.wait(1).write("etcd", "0-3", "tuned").run("etcd", 2).wait(1);
    assert_eq!((node.verdict("du"), node.violations()), (Some(Broken), vec![Overlap, Intrusion]));
}

#[test]
fn an_owner_may_run_on_the_shared_cpus_that_it_asked_for() {
    let mut node = with_shared_cpus("0,2-3");
    node.wait(1).run("du", 0).wait(1).write("du", "0,2-3", "crun").assert_quiet();
    assert!(node.status.containers[0].effect.escaped.time.is_zero());

    for (name, value) in [("cpu-shared.crio.io/other", "enable"), (SHARED, "disable")] {
        let mut node = with_shared_cpus("0,2-3");
        node.annotated("du", "2", name, value).wait(1).run("du", 0).wait(1);
        assert_eq!(node.violations(), [CpusetDrift, Escape], "{name}: {value}");
    }
}

#[test]
fn crios_child_cgroup_stands_in_for_the_annotation_without_the_api() {
    for (child, verdict) in [("cgroup-child", Held), ("other", Broken)] {
        let mut node = with_shared_cpus("0,2-3");
        node.view.pods.clear();
        node.view.sources.remove(&Source::Pods);
        node.container("du").children =
            vec![ChildCgroup { cgroup: format!("/du/{child}").into(), effective: cpus("2-3") }];
        assert_eq!(node.wait(2).verdict("du"), Some(verdict), "{child}");
    }
}

#[test]
fn with_shared_cpus_any_other_change_is_still_a_drift() {
    for (cpuset, wrong) in [("0,2", "3"), ("0,2-4", "4"), ("0-7", "1,4-7")] {
        let mut node = with_shared_cpus("0,2-3");
        node.wait(1).write("du", cpuset, "tuned").wait(1);
        assert_eq!((node.finding(CpusetDrift).cpus.clone(), node.writer(CpusetDrift)), (cpus(wrong), Some("tuned")));
    }
    assert_eq!(with_shared_cpus("0-7").wait(1).violations(), [CpusetDrift]);
}

#[test]
fn shared_cpus_never_include_anothers_promise() {
    let mut node = with_shared_cpus("0,2-4");
    node.promise("cu", "4-5").pod("cu", "2").preexisting("cu", "4-5").preexisting("web", "0-1,6-7").wait(2 * WINDOW);
    node.run("du", 4).wait(1);
    assert_eq!((node.verdict("cu"), node.verdict("du")), (Some(Broken), Some(Broken)));
    assert_eq!(node.active(), [CpusetDrift, Overlap, Escape, Intrusion]);
}

#[test]
fn a_sandbox_on_a_promise_is_an_intruder_only_if_it_holds_the_workload() {
    for occupant in [Occupant::Container("web".into()), Occupant::Helper("/kubepods/podweb/web".into())] {
        let mut node = Node::unseen(Settings::default());
        node.in_sandbox("web", "0-7", &["c", "d"]).wait(1).occupy(occupant.clone(), 2).wait(1);
        assert_eq!(node.violations(), [Overlap, Intrusion]);
        assert!(node.finding(Overlap).message.raw().contains("sandbox"));

        let mut node = Node::unseen(Settings::default());
        node.preexisting("web", "0-7").container("web").identity = Identity::Sandbox;
        node.wait(1).occupy(occupant, 2).wait(1);
        assert_eq!((node.verdict("du"), node.active()), (Some(Held), vec![Noise]));
    }
}

#[test]
fn owners_that_share_a_sandbox_are_listed_and_never_held() {
    for (cpuset, first) in [("2-5", Unknown), ("0-7", Broken)] {
        let mut node = Node::unseen(Settings::default());
        let entry = Assignment { cpus: cpus("4-5"), baseline: None };
        node.assignments().containers.get_mut("du").unwrap().insert("d".into(), entry);
        node.assignments().shared = cpus("0-1,6-7");
        node.preexisting("web", "0-1,6-7").in_sandbox("du", cpuset, &["c", "d"]).wait(1).run("du", 4).wait(2 * WINDOW);
        let verdicts: Vec<_> = node.status.containers.iter().map(|status| status.verdict).collect();
        assert_eq!(verdicts, [first, Unknown]);
        assert_eq!(node.active(), if first == Broken { vec![CpusetDrift] } else { vec![] });
    }
    let mut alone = Node::unseen(Settings::default());
    alone.in_sandbox("du", "2-3", &["c"]).assert_quiet();
}

#[test]
fn an_owner_with_an_unreadable_child_is_unknown() {
    let mut node = Node::new();
    node.container("du").unreadable = Some("denied".into());
    assert_eq!(node.wait(1).verdict("du"), Some(Unknown));
}
