use serde_json::{Value, json};
use strum::IntoEnumIterator;

use super::*;

fn read(status: Value) -> Status {
    serde_json::from_value(status).unwrap()
}

#[test]
fn names_from_a_newer_version_are_other() {
    let noise = json!({"kind": "ipi", "name": "x", "seconds": 1, "count": 1, "longest_seconds": 1});
    let container = json!({"verdict": "excused", "effect": {"noise": [noise]}});
    let finding = json!({"kind": "stall", "severity": "violation", "cpus": "2", "since": Timestamp::MAX,
        "message": "it stalled", "next_step": ""});
    let status = read(json!({"policy": "elastic", "containers": [container], "findings": [finding]}));
    let (ContainerStatus { verdict, effect, .. }, finding) = (&status.containers[0], &status.findings[0]);
    assert_eq!((status.policy, *verdict, effect.noise[0].kind), (None, Verdict::Unknown, NoiseKind::Other));
    assert_eq!((finding.kind, finding.severity), (FindingKind::Other, Severity::Violation));
    assert_eq!(read(json!(status)), status);
}

#[test]
fn a_newer_source_that_is_up_does_not_hide_one_that_is_down() {
    let (up, down) = (json!({"state": "up"}), json!({"state": "down", "reason": "away"}));
    let sources = json!({"a": down, "b": {"state": "slow"}, "pods": down, "z": up});
    let status = read(json!({"sources": sources}));
    let expected = [(Source::Pods, "away"), (Source::Other, "a: away; b: slow")];
    assert_eq!(status.sources, expected.map(|(source, why)| (source, SourceState::Down(why.into()))).into());
    assert_eq!(read(json!(status)), status);
    assert_eq!(read(json!({"sources": {"a": up, "b": up}})).sources, [(Source::Other, SourceState::Up)].into());
}

#[test]
fn other_has_a_name_and_is_never_listed() {
    fn check<T: IntoEnumIterator + std::fmt::Display + Serialize>(other: &T) {
        assert_eq!(other.to_string(), "other");
        assert!(T::iter().all(|value| value.to_string() != "other" && json!(value) == value.to_string()));
    }
    check(&FindingKind::Other);
    check(&Source::Other);
    assert!(Verdict::iter().all(|verdict| serde_json::from_value::<Verdict>(json!(verdict)).unwrap() == verdict));
}
