//! Lost pins and starved kernel work.

use serde_json::{Value, json};

use super::node::*;
use crate::status::Verdict;

/// Shows `du`'s one thread like this in `count` samples, two seconds apart. Only the first has the setter.
fn sample<'a>(node: &'a mut Node, count: u32, mask: &str, mut setter: Value, sees_calls: bool) -> &'a mut Node {
    for _ in 0..count {
        let thread = json!({"tid": 41, "comm": "poller", "mask": mask, "mask_setter": setter.take()});
        let sample = json!({"threads": [thread], "sees_affinity_calls": sees_calls});
        node.view.activity.samples.insert("du".into(), serde_json::from_value(sample).unwrap());
        node.wait(2);
    }
    node
}

fn pinned(sees_calls: bool) -> Node {
    let mut node = Node::new();
    sample(&mut node, 2, "2", Value::Null, sees_calls).assert_quiet();
    node
}

fn tuned() -> Value {
    json!({"other": process("tuned")})
}

#[test]
fn a_pin_that_another_process_takes_is_a_violation_until_it_is_back() {
    let mut node = pinned(true);
    assert_eq!(sample(&mut node, 1, "2-3", tuned(), true).verdict("du"), Some(Verdict::Settling));
    assert_eq!(sample(&mut node, 2, "2-3", Value::Null, true).writer(ThreadPinsLost), Some("tuned"));
    assert_eq!(node.verdict("du"), Some(Verdict::Broken));
    assert_eq!(sample(&mut node, 1, "3", "itself".into(), true).active(), []);
}

#[test]
fn a_pin_that_a_cpuset_write_takes_is_blamed_on_the_writer() {
    for sees_calls in [true, false] {
        let mut node = pinned(sees_calls);
        node.write("du", "2-3", "runc").wait(1);
        assert_eq!(sample(&mut node, 3, "2-3", Value::Null, sees_calls).writer(ThreadPinsLost), Some("runc"));
    }
}

#[test]
fn a_thread_that_changes_its_own_mask_raises_nothing() {
    for mask in ["3", "2-3"] {
        assert_eq!(sample(&mut pinned(true), 4, mask, "itself".into(), true).active(), []);
        assert_eq!(sample(&mut pinned(false), 4, mask, Value::Null, false).active(), [], "its call went unseen");
    }
}

#[test]
fn a_mask_that_was_never_the_threads_own_cannot_be_lost() {
    let mut node = Node::new();
    sample(&mut node, 3, "2", tuned(), true);
    assert_eq!(sample(&mut node, 4, "3", tuned(), true).active(), []);
}

#[test]
fn a_mask_that_changed_while_samples_were_missed_is_the_threads_own() {
    let mut node = pinned(true);
    let later = json!({"from": node.now, "threads": [{"tid": 41, "mask": "3"}], "sees_affinity_calls": true});
    node.view.activity.samples.insert("du".into(), serde_json::from_value(later).unwrap());
    assert_eq!(sample(node.wait(2), 4, "3", Value::Null, true).active(), []);
}

#[test]
fn a_mask_from_before_the_container_was_placed_is_no_pin() {
    let mut node = Node::new();
    sample(node.write("du", "0-7", "runc"), 3, "0-1", Value::Null, true).write("du", "2-3", "runc");
    assert!(!sample(&mut node, 4, "2-3", Value::Null, true).active().contains(&ThreadPinsLost));
}

#[test]
fn work_is_starved_only_after_seconds() {
    let mut node = Node::new();
    for (waiting, expected) in [(0.95, vec![]), (4.0, vec![KernelWorkStarved])] {
        let queued = json!([{"kind": "work", "function": "lru_add_drain_per_cpu", "sender": {"comm": "runc"}}]);
        let work = json!({"cpu": 2, "worker": "kworker/2:1", "waiting": waiting, "queued": queued, "behind": {"comm": "poller"}});
        node.view
            .activity
            .samples
            .insert("du".into(), serde_json::from_value(json!({"starved_work": [work]})).unwrap());
        assert_eq!(node.wait(2).active(), expected);
    }
    let message = "kworker/2:1 has waited 4.0 s for CPU 2 behind poller, with lru_add_drain_per_cpu, queued by runc";
    assert_eq!((node.finding(KernelWorkStarved).message.raw(), node.verdict("du")), (message, Some(Verdict::Held)));
}
