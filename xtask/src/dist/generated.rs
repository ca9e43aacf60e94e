//! The committed files that are made from others.

use std::path::Path;

use anyhow::Result;
use serde_json::Value;

use super::dashboards;
use super::sources::{read_source, render};
use crate::host::workspace;

const HEADER: &str = "# Rendered from the Helm chart by `cargo xtask generate`.\n";
const NAMESPACE: &str = "---
apiVersion: v1
kind: Namespace
metadata:
  name: pinwarden
  labels:
    pod-security.kubernetes.io/enforce: privileged
";

/// Each plain manifest's name, what precedes the chart's objects in it, and the flags that render those.
const MANIFESTS: [(&str, &str, &str); 4] = [
    ("pinwarden", NAMESPACE, ""),
    ("pinwarden-least-privilege", NAMESPACE, "--set privileged=false"),
    (
        "monitoring",
        "",
        "--set podMonitor.enabled=true,prometheusRule.enabled=true \
         --show-only templates/podmonitor.yaml --show-only templates/prometheusrule.yaml",
    ),
    ("resize-gates", "", "--set resizeGates.enabled=true --show-only templates/resize-gates.yaml"),
];

/// Calls `visit` with each generated file's path and expected contents. No file depends on a later one.
pub(super) fn each(visit: impl Fn(&Path, &str) -> Result<()>) -> Result<()> {
    let file = |path: &str, text: &str| visit(&workspace().join(path), &format!("{}\n", text.trim_end()));
    // Helm reads nothing outside a chart's directory.
    let chart_copy =
        |name: &str, json: &Value| file(&format!("{}/files/{name}.json", super::sources::CHART), &json.to_string());
    for (name, dashboard) in dashboards::build()? {
        file(&format!("dashboards/{name}.json"), &serde_json::to_string_pretty(&dashboard)?)?;
        chart_copy(&name, &dashboard)?;
    }
    chart_copy("alerts", &serde_saphyr::from_str(&read_source("dashboards/alerts.yaml")?)?)?;
    for (name, preamble, flags) in MANIFESTS {
        // Versions of helm differ in their blank lines.
        let objects = render(flags)?;
        let lines = objects.lines().filter(|line| !line.trim().is_empty() && !line.starts_with("# Source:"));
        let objects = lines.collect::<Vec<_>>().join("\n");
        file(&format!("deploy/manifests/{name}.yaml"), &format!("{HEADER}{preamble}{objects}"))?;
    }
    Ok(())
}
