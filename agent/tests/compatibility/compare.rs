//! Finds what an earlier release's JSON has and the current JSON lacks. New keys are always allowed.

use std::fmt::Debug;
use std::mem::discriminant;

use serde_json::Value;

/// Keys whose values are sentences for people.
const PROSE: [&str; 6] = ["message", "next_step", "detail", "consequence", "not_covered", "unknown_because"];

/// How much of a release's JSON must be unchanged.
#[derive(Clone, Copy, PartialEq)]
pub enum Keep {
    /// Every key and value.
    Everything,
    /// Every key and value, except that prose may be reworded.
    Results,
    /// Every key, with the type of its value. Each list item must have a current item of the same shape.
    Keys,
}

/// Asserts that `today` preserves as much of `released` as `keep` requires. `what` labels a failure.
#[track_caller]
pub fn assert_kept(keep: Keep, released: &Value, today: &Value, what: impl Debug) {
    let losses = losses(keep, released, today, "");
    assert!(losses.is_empty(), "{what:?}:\n{}", losses.join("\n"));
}

/// Describes each key or value of `released`, under `path`, that `today` has dropped or changed.
fn losses(keep: Keep, released: &Value, today: &Value, path: &str) -> Vec<String> {
    match (released, today) {
        (Value::Object(released), Value::Object(today)) => {
            let of_key = |(key, value): (&String, _)| {
                let Some(found) = today.get(key) else { return vec![format!("{path}/{key} is gone")] };
                // Elsewhere a `reason` is a code, such as `below_baseline`.
                let is_prose = PROSE.contains(&key.as_str()) || (key == "reason" && is_sentence(value));
                let keep = if keep == Keep::Results && is_prose { Keep::Keys } else { keep };
                losses(keep, value, found, &format!("{path}/{key}"))
            };
            released.iter().flat_map(of_key).collect()
        }
        (Value::Array(released), Value::Array(today)) if keep == Keep::Keys => {
            let of_item = |(index, item)| {
                let path = format!("{path}/{index}");
                let nearest = today.iter().map(|other| losses(keep, item, other, &path)).min_by_key(Vec::len);
                nearest.unwrap_or_else(|| vec![format!("{path} is gone")])
            };
            released.iter().enumerate().flat_map(of_item).collect()
        }
        (Value::Array(released), Value::Array(today)) if released.len() == today.len() => {
            let pairs = released.iter().zip(today).enumerate();
            pairs.flat_map(|(index, (item, other))| losses(keep, item, other, &format!("{path}/{index}"))).collect()
        }
        _ if is_same_time(released, today) => Vec::new(),
        _ if released == today || (keep == Keep::Keys && discriminant(released) == discriminant(today)) => Vec::new(),
        _ => vec![format!("{path} was {released} and is {today}")],
    }
}

/// Compares two times in seconds to the nanosecond, since parsing them as floats can change their last bit.
fn is_same_time(released: &Value, today: &Value) -> bool {
    today.is_f64() && released.as_f64().zip(today.as_f64()).is_some_and(|(old, new)| (old - new).abs() < 0.5e-9)
}

fn is_sentence(value: &Value) -> bool {
    value.as_str().is_some_and(|text| text.contains(' '))
}

#[test]
fn a_rename_or_a_changed_value_is_a_loss_and_a_new_key_is_not() {
    use serde_json::json;

    let released = json!({"list": [{"cpus": "2-3", "message": "as it was", "reason": "smt"}]});
    for (item, lost_in) in [
        (json!({"cpus": "2-3", "message": "as it was", "reason": "smt", "new": 1}), [false, false, false]),
        (json!({"cpus": "2-3", "message": "reworded", "reason": "smt"}), [true, false, false]),
        (json!({"cpus": "2-3", "message": "as it was", "reason": "numa"}), [true, true, false]),
        (json!({"cpus": "", "message": "as it was", "reason": "smt"}), [true, true, false]),
        (json!({"cpus": [2, 3], "message": "as it was", "reason": "smt"}), [true, true, true]),
        (json!({"cpuset": "2-3", "message": "as it was", "reason": "smt"}), [true, true, true]),
    ] {
        let is_lost = |keep| !losses(keep, &released, &json!({"list": [item]}), "").is_empty();
        assert_eq!([Keep::Everything, Keep::Results, Keep::Keys].map(is_lost), lost_in, "{item}");
    }
    for keep in [Keep::Everything, Keep::Results, Keep::Keys] {
        assert_eq!(losses(keep, &released, &json!({"list": []}), "").len(), 1);
    }
}
