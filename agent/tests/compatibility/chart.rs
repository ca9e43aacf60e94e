//! The chart still accepts the values of earlier releases.

use std::path::Path;

use serde_json::Value;

use crate::compare::{Keep, assert_kept};
use crate::release;

const CHART: &str = "deploy/helm/pinwarden";

/// Parses the `values.yaml` in `dir`.
fn values(dir: &Path) -> Value {
    serde_saphyr::from_str(&release::text(&dir.join("values.yaml"))).unwrap()
}

/// Returns the definition that `rule` refers to with `$ref`, or else `rule` itself.
fn resolved<'a>(schema: &'a Value, rule: &'a Value) -> &'a Value {
    rule["$ref"].as_str().map_or(rule, |target| schema.pointer(target.trim_start_matches('#')).unwrap())
}

/// Asserts that `value` passes `rule` of the chart's schema.
/// Helm refuses a value that the schema does not name, and `--reuse-values` brings no default for a new one.
fn assert_accepted(schema: &Value, rule: &Value, value: &Value, path: &str) {
    let rule = resolved(schema, rule);
    assert!(rule["enum"].as_array().is_none_or(|choices| choices.contains(value)), "{path} cannot be {value}");
    let Some(fields) = value.as_object() else { return };
    for needed in rule["required"].as_array().into_iter().flatten() {
        assert!(fields.contains_key(needed.as_str().unwrap()), "{path} now needs {needed}");
    }
    for (name, value) in fields {
        match rule["properties"].get(name) {
            Some(rule) => assert_accepted(schema, rule, value, &format!("{path}.{name}")),
            None => assert_ne!(rule["additionalProperties"], false, "the schema has lost {path}.{name}"),
        }
    }
}

#[test]
fn every_value_still_exists_and_passes_the_schema() {
    let chart = release::in_checkout(CHART);
    let schema = release::json(&chart.join("values.schema.json"));
    for folder in release::folders() {
        let released = values(&folder);
        assert_kept(Keep::Keys, &released, &values(&chart), &folder);
        assert_accepted(&schema, &schema, &released, "");
    }
}
