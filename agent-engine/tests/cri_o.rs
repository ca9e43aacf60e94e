//! Snapshots from CRI-O 1.36.3 beside OpenShift's kubelet 1.36.3, most of them of a fault of pinwarden 0.1.0.

use agent_engine::enforce::{Job, Manage, ManageSettings, Store, Stored};
use agent_engine::judge::Snapshot;
use agent_engine::status::{FindingKind, Severity};
use agent_engine::time::Timestamp;
use agent_engine::view::NodeView;
use anyhow::{Context, Result};
use serde_json::{Value, json};

const HOOKS_HELD: &str = include_str!("cri-o/hooks-held.json");
const PARTITION_RESIZE: &str = include_str!("cri-o/manage-partition-resize.json");
const STRIPPED_BY_MANAGE: &str = include_str!("cri-o/manage-strips-shared-cpu.json");
const LOST_UNDER_STATIC: &str = include_str!("cri-o/shared-cpu-lost-static.json");

/// The pod and the kind of each violation.
fn violations(snapshot: &str) -> Result<Vec<(String, FindingKind)>> {
    let findings = Snapshot::parse(snapshot)?.replay().findings.into_iter();
    Ok(findings
        .filter(|one| one.severity == Severity::Violation)
        .map(|one| (one.subject.pod.to_string(), one.kind))
        .collect())
}

/// The snapshot's view after `edit` has changed the container of `pod`, and that pod's UID.
fn view_with(snapshot: &str, pod: &str, edit: impl FnOnce(&mut Value)) -> Result<(NodeView, String)> {
    let mut view = serde_json::from_str::<Value>(snapshot)?["view"].take();
    let mut containers = view["containers"].as_object_mut().context("no containers")?.values_mut();
    let container = containers.find(|one| one["identity"]["named"]["pod"] == pod).context("no such pod")?;
    edit(container);
    let uid = container["pod"].as_str().context("no UID")?.to_owned();
    Ok((serde_json::from_value(view)?, uid))
}

/// `manage` with the view's assignments as its store, but for the pod `uid`, which has `cpus`.
fn manage(view: &NodeView, uid: &str, cpus: &str) -> Result<Manage> {
    let mut assignments = view.assignments.clone().context("no assignments")?;
    for entry in assignments.containers.get_mut(uid).context("no such owner")?.values_mut() {
        entry.cpus = cpus.parse()?;
    }
    let entry = |cpus| json!({"cpus": cpus, "baseline": cpus});
    let exclusive: serde_json::Map<_, _> = assignments
        .iter()
        .map(|(key, own)| (format!("{}/{}", key.pod, key.container), entry(own.cpus.clone())))
        .collect();
    let shared = &view.topology.online() - &assignments.assigned();
    let store: Store = serde_json::from_value(json!({"shared": shared, "exclusive": exclusive, "fractional": []}))?;
    Ok(Manage::new(Stored::Sound(store), ManageSettings::default(), Timestamp::UNIX_EPOCH))
}

#[test]
fn a_lost_shared_cpu_is_a_drift_and_the_hooks_alone_raise_nothing() {
    assert_eq!(violations(HOOKS_HELD).unwrap(), []);
    for snapshot in [STRIPPED_BY_MANAGE, LOST_UNDER_STATIC] {
        assert_eq!(violations(snapshot).unwrap()[0], ("mixed".into(), FindingKind::CpusetDrift));
    }
}

#[test]
fn manage_keeps_the_shared_cpu_and_leaves_dropped_infra_containers_alone() {
    let (view, uid) = view_with(STRIPPED_BY_MANAGE, "mixed", |container| {
        (container["configured"], container["effective"]) = ("1,4-5".into(), "1,4-5".into());
    })
    .unwrap();
    let Some(Job::Write(orders)) = manage(&view, &uid, "4-5").unwrap().decide(&view, Timestamp::UNIX_EPOCH) else {
        panic!("no writes")
    };
    let mixed = orders.iter().find(|order| order.subject.pod.raw() == "mixed").unwrap();
    assert_eq!(mixed.cpus.to_string(), "1,4-5");
    assert!(orders.iter().all(|order| order.subject.container.raw() != "(unnamed)"), "{orders:?}");
}

#[test]
fn the_growth_of_a_partition_is_refused_by_name() {
    let (view, uid) = view_with(PARTITION_RESIZE, "lb", |container| {
        (container["configured"], container["has_partition"]) = ("2-3".into(), true.into());
    })
    .unwrap();
    let mut manage = manage(&view, &uid, "2-3").unwrap();
    manage.decide(&view, Timestamp::UNIX_EPOCH);
    let refusal = manage.notices().find(|notice| notice.kind == FindingKind::ResizeRefused).unwrap();
    assert!(refusal.message.raw().contains("partition") && refusal.message.raw().contains("runtime_tuning"));
}
