//! Builds the Grafana dashboards from their TypeScript, and lists their queries.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use serde_json::Value;

use super::sources::read_source;
use crate::host::process::{output, run, tool};
use crate::host::workspace;

const NAMES: [&str; 3] = ["fleet", "node", "pod"];

/// Compiles the dashboards, which checks them against `@grafana/schema`, and returns their JSON by name.
pub(super) fn build() -> Result<BTreeMap<String, Value>> {
    let dir = workspace().join("dashboards");
    output(tool("npm")?.args(["ci", "--ignore-scripts", "--no-audit", "--prefer-offline"]).current_dir(&dir))?;
    run(tool("node")?.arg("node_modules/typescript/bin/tsc").current_dir(&dir))?;
    Ok(serde_json::from_str(&output(tool("node")?.arg("node_modules/.built/main.js").current_dir(&dir))?)?)
}

pub struct Query {
    /// The dashboard, and the panel or variable.
    pub place: String,
    /// The query, with Grafana's variables not yet substituted.
    pub expression: String,
}

/// Every query of the committed dashboards. A Grafana variable's `label_values` call becomes a `PromQL` expression that
/// returns data only if the variable has a value to offer.
pub fn queries() -> Result<Vec<Query>> {
    let items = |list: &Value| list.as_array().cloned().unwrap_or_default();
    let mut queries = Vec::new();
    for name in NAMES {
        let dashboard: Value = serde_json::from_str(&read_source(&format!("dashboards/{name}.json"))?)?;
        for variable in items(&dashboard["templating"]["list"]).iter().filter(|variable| variable["type"] == "query") {
            let call =
                variable["query"].as_str().and_then(|query| query.strip_prefix("label_values(")?.strip_suffix(')'));
            let (series, label) =
                call.and_then(|call| call.rsplit_once(", ")).context("a variable is no label_values")?;
            let expression = format!("{series} unless on ({label}) vector(0)");
            queries.push(Query { place: format!("{name}, variable {}", variable["name"]), expression });
        }
        for panel in items(&dashboard["panels"]) {
            for target in items(&panel["targets"]) {
                let expression = target["expr"].as_str().context("a panel's query has no expression")?.to_owned();
                queries.push(Query { place: format!("{name}, panel {}", panel["title"]), expression });
            }
        }
    }
    Ok(queries)
}
