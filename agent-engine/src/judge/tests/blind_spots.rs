//! A promise that cannot be verified, or is exempt, is never `held`.

use super::node::*;
use crate::judge::{Exemptions, Settings};
use crate::kubelet::config::CpuPolicy;
use crate::model::Source;
use crate::time::{Duration, after};
use crate::view::{Identity, PodResourcesAnswer};

#[test]
fn only_a_source_that_could_hide_a_violation_makes_the_verdict_unknown() {
    for (source, expected) in [
        (Source::SchedulerProbes, Unknown),
        (Source::LifecycleProbes, Unknown),
        (Source::Cgroups, Unknown),
        // With no record from kubelet either, the grant is not known.
        (Source::Pods, Unknown),
        (Source::WriteProbes, Held),
        (Source::KubeletConfig, Held),
        (Source::Journal, Held),
    ] {
        assert_eq!(Node::new().fail(source).wait(1).verdict("du"), Some(expected), "{source}");
    }
}

#[test]
fn what_the_remaining_sources_prove_is_still_broken() {
    assert_eq!(
        Node::new().fail(Source::SchedulerProbes).write("du", "0-7", "tuned").wait(1).verdict("du"),
        Some(Broken)
    );
}

#[test]
fn a_checkpoint_that_was_never_readable_is_not_nothing_pinned() {
    let mut node = Node::unseen(Settings::default());
    (node.view.assignments, node.view.policy) = (None, None);
    node.fail(Source::Checkpoint).wait(2 * WINDOW);
    assert_eq!((node.verdict("du"), node.status.blind.len(), node.violations()), (Some(Unknown), 1, vec![]));
}

#[test]
fn time_that_was_not_seen_is_unknown_and_then_passes() {
    let mut node = Node::new();
    node.view.activity.gap = Some("a map was full".into());
    assert_eq!(node.wait(1).verdict("du"), Some(Unknown));
    node.assert_quiet();
}

#[test]
fn a_promise_whose_container_has_no_name_is_unknown() {
    let mut node = Node::new();
    node.container("du").identity = Identity::Unnamed;
    assert_eq!(node.wait(1).verdict("du"), Some(Unknown));
}

#[test]
fn a_pod_in_an_unknown_cgroup_layout_is_named_and_nothing_is_held() {
    let mut node = Node::new();
    node.view.unknown_pod_cgroup = Some("/kubepods/later/pod1".into());
    assert_eq!(node.wait(1).verdict("du"), Some(Unknown));
    assert!(node.status.blind[0].raw().contains("/kubepods/later/pod1"));
}

#[test]
fn promises_with_no_cgroups_at_all_are_blindness() {
    let mut node = Node::new();
    node.view.containers.clear();
    assert!(node.wait(1).status.blind[0].raw().contains("--cgroup-root"));
}

#[test]
fn a_stale_checkpoint_is_unknown_and_not_a_page() {
    let mut node = Node::new();
    node.pod("cu", "2").start("cu", "4-5");
    let containers = vec![(subject("cu"), cpus("4-5")), (subject("du"), cpus("2-3"))];
    node.view.pod_resources = Some(PodResourcesAnswer {
        asked: after(node.now, Duration::from_secs(1)),
        containers,
        allocatable: cpus("1-7"),
    });
    node.wait(2 * WINDOW);
    assert_eq!((node.verdict("cu"), node.verdict("du"), node.violations()), (Some(Unknown), Some(Held), vec![]));
}

#[test]
fn policy_none_raises_nothing() {
    let mut node = Node::new();
    node.view.policy = Some(CpuPolicy::None);
    node.fail(Source::SchedulerProbes).write("du", "0-7", "tuned").wait(2 * WINDOW);
    assert_eq!((node.verdict("du"), node.active(), node.status.blind.len()), (None, vec![], 0));
}

#[test]
fn an_exempt_pod_is_never_held_and_never_broken() {
    let mut node = Node::with(Settings { exemptions: Exemptions(vec!["ran".parse().unwrap()]), ..Settings::default() });
    assert_eq!(node.verdict("du"), Some(Exempt));
    node.write("du", "0-7", "nri").run("du", 5).wait(1);
    assert_eq!((node.verdict("du"), node.active()), (Some(Exempt), vec![]));
}

#[test]
fn a_pod_that_cannot_be_read_is_unknown_and_can_still_be_broken() {
    for (unreadable, verdict) in [("du", Unknown), ("web", Held)] {
        let mut node = Node::new();
        node.view.unverifiable.insert(unreadable.into(), "torn".into());
        assert_eq!(node.wait(1).verdict("du"), Some(verdict));
        assert_eq!(node.write("du", "0-7", "tuned").wait(1).verdict("du"), Some(Broken));
    }
}

#[test]
fn a_noise_budget_is_not_met_while_the_time_in_interrupts_is_not_known() {
    for (budget, verdict) in [("1%".parse().ok(), Unknown), (None, Held)] {
        let mut node = Node::unseen(crate::judge::Settings { noise_budget: budget, ..Default::default() });
        node.view.sources.insert(Source::CpuTimes, crate::model::SourceState::Down("empty".into()));
        assert_eq!(node.wait(2 * WINDOW).verdict("du"), Some(verdict));
    }
}
