//! Promises made by allocators other than kubelet, and the differences that those allocators cause on purpose.

use super::node::*;
use crate::judge::Settings;
use crate::kubelet::config::CpuPolicy;
use crate::model::Authority::{self, DraDriverCpu, Kubelet, NriTopologyAware};
use crate::model::{Source, Terms};
use crate::promises::{Record, merge};
use crate::status::ResizeState;

/// An allocator's record of these pairs of pod and CPU list.
fn record(authority: Authority, promises: &[(&str, &str)]) -> Record {
    let terms = Terms { authority, follows_request: authority == NriTopologyAware, ..Terms::default() };
    let promises = promises.iter().map(|(pod, list)| (subject(pod).key(), (cpus(list), terms.clone())));
    Record { promises: promises.collect(), ..Record::default() }
}

/// Replaces the node's assignments with the merged `records`.
fn assign(node: &mut Node, records: &[Record]) {
    node.view.assignments = Some(merge(None, records, &cpus("0-7")));
}

/// A node where `authority` promises `du` CPUs 2-3, and `web` is on a pool without the allocator's reserved CPU.
fn node_under(authority: Authority) -> Node {
    let mut node = Node::unseen(Settings::default());
    (node.view.policy, node.view.other_authorities) = (Some(CpuPolicy::None), [authority].into());
    node.container("web").effective = cpus("1,4-7");
    assign(&mut node, &[record(authority, &[("du", "2-3")])]);
    node
}

#[test]
fn a_promise_is_held_and_a_drift_has_its_writer_whoever_made_it() {
    for authority in [DraDriverCpu, NriTopologyAware] {
        let mut node = node_under(authority);
        node.assert_quiet();
        assert_eq!((node.status.containers[0].authority, node.active()), (Some(authority), vec![]));
        node.write("du", "0-7", "tuned").wait(1);
        assert_eq!((node.verdict("du"), node.writer(CpusetDrift)), (Some(Broken), Some("tuned")));
        assert!(!node.finding(CpusetDrift).next_step.raw().contains("kubelet"));
    }
}

#[test]
fn a_neighbour_that_is_widened_is_blamed_at_once() {
    let mut node = node_under(DraDriverCpu);
    node.wait(1).write("web", "0-7", "tuned").wait(1);
    assert_eq!(node.writer(Overlap), Some("tuned"));
}

#[test]
fn neighbours_leave_only_when_the_owner_is_made_and_need_not_come_back() {
    let mut node = node_under(DraDriverCpu);
    node.wait(1);
    assign(&mut node, &[record(DraDriverCpu, &[("du", "2-3"), ("cu", "4-5")])]);
    node.pod_with("cu", "100m", |pod| pod["status"]["phase"] = "Pending".into()).wait(3 * WINDOW);
    node.start("cu", "4-5").wait(2).write("web", "1,6-7", "runc").assert_quiet();

    node.view.containers.remove("cu");
    assign(&mut node, &[record(DraDriverCpu, &[("du", "2-3")])]);
    node.pod("whole", "2").start("whole", "1,4-7").assert_quiet();
    assert_eq!((node.status.containers.len(), node.active()), (1, vec![]));
}

#[test]
fn a_resize_that_leaves_a_claim_as_it_is_ends() {
    let mut node = node_under(DraDriverCpu);
    node.wait(1).pod("du", "3").assert_quiet();
    assert_eq!(node.status.containers[0].resizes.last().map(|resize| resize.state), Some(ResizeState::Done));
}

#[test]
fn a_promise_may_move_at_a_resize_and_at_no_other_time() {
    let mut node = node_under(NriTopologyAware);
    node.wait(1).pod("du", "3").wait(1);
    assign(&mut node, &[record(NriTopologyAware, &[("du", "4-6")])]);
    node.wait(1).write("du", "4-6", "runc").write("web", "1-3,7", "runc").assert_quiet();
    assert_eq!(node.status.containers[0].resizes.last().map(|resize| resize.state), Some(ResizeState::Done));

    assign(&mut node, &[record(NriTopologyAware, &[("du", "1-3")])]);
    assert_eq!(node.wait(1).violations(), [PromiseMoved]);
}

#[test]
fn an_owner_with_a_share_of_the_pool_follows_the_pool_and_is_kept_off_other_promises() {
    let mixed = |others: &[(&str, &str)]| {
        let mut record = record(NriTopologyAware, &[&[("du", "2-3")], others].concat());
        let terms = &mut record.promises.get_mut(&subject("du").key()).unwrap().1;
        (terms.shares_pool, terms.follows_request) = (true, false);
        [record]
    };
    let mut node = node_under(NriTopologyAware);
    assign(&mut node, &mixed(&[]));
    node.container("du").effective = cpus("1-7");
    node.run("du", 6).assert_quiet();

    assign(&mut node, &mixed(&[("cu", "6-7")]));
    node.pod("cu", "2").start("cu", "6-7").write("du", "1-7", "runc").wait(2).run("du", 6).wait(1);
    node.write("du", "1-5", "runc").write("web", "1,4-5", "runc").assert_quiet();

    node.write("du", "1-7", "tuned").wait(1);
    assert_eq!(
        (node.verdict("du"), node.verdict("cu"), node.writer(Overlap)),
        (Some(Broken), Some(Broken), Some("tuned"))
    );
}

#[test]
fn two_authorities_that_promise_one_cpu_overlap() {
    let mut node = node_under(DraDriverCpu);
    assign(&mut node, &[record(DraDriverCpu, &[("du", "2-3")]), record(NriTopologyAware, &[("cu", "3")])]);
    node.pod("cu", "1").start("cu", "3").wait(2 * WINDOW);
    assert!(node.finding(Overlap).message.raw().contains("is promised CPU 3 too, by "));

    let mut node = Node::unseen(Settings::default());
    let kubelets = node.assignments().clone();
    node.view.assignments =
        Some(merge(Some((Kubelet, &kubelets)), &[record(DraDriverCpu, &[("du", "2-3")])], &cpus("0-7")));
    assert_eq!(node.wait(1).finding(Overlap).message.raw(), "both kubelet and dra-driver-cpu promise it CPUs 2-3");
}

#[test]
fn an_allocator_that_cannot_be_read_or_is_not_followed_blinds_the_node_by_name() {
    let mut node = node_under(DraDriverCpu);
    node.wait(1).fail(Source::DraDriverCpu).view.assignments = None;
    assert_eq!(node.wait(1).verdict("du"), Some(Unknown));
    assert_eq!(node.status.blind, ["dra_driver_cpu: away".into()]);

    let mut node = Node::unseen(Settings::default());
    (node.view.policy, node.view.assignments) = (Some(CpuPolicy::None), None);
    assert_eq!(node.wait(1).status.blind, []);
    assert_eq!(node.fail(Source::Allocators).wait(1).status.blind, ["allocators: away".into()]);
}
