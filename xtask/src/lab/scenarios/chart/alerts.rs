//! The chart with Prometheus: alerts, dashboards, an upgrade and an uninstall.

use std::fs::{self, File};

use agent_engine::status::Verdict;
use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use super::prometheus::{self, Prometheus};
use super::release::{Release, catches_a_drift, define_operator_resources};
use crate::dist::dashboards;
use crate::host::process::{run, tool};
use crate::lab::{Lab, Pod, wait_until};

const GRAFANA_VARIABLES: [(&str, &str); 6] = [
    ("$nodes", ".+"),
    ("$node", "node1"),
    ("$namespace", "default"),
    ("$pod", "owner"),
    ("$__rate_interval", "5m"),
    ("$__range", "1h"),
];

/// The labels of the alert `PinwardenBlind`.
fn blind() -> Value {
    json!({"alertname": "PinwardenBlind", "node": "node1"})
}

/// The labels of the alert `name` about the pod `owner`.
fn owner_alert(name: &str) -> Value {
    json!({"alertname": name, "node": "node1", "namespace": "default", "pod": "owner", "container": "app"})
}

/// Proves that alerts fire, dashboards have data, and the journal survives an upgrade and a clean uninstall.
pub fn from_install_to_uninstall(lab: &Lab) -> Result<()> {
    let programs = || lab.sh("bpftool prog show | grep -c ': tracing ' || true");
    let programs_before = programs()?;
    define_operator_resources(lab)?;
    let pods = [Pod::exclusive("owner", 2, "--threads 1 --duty 5"), Pod::exclusive("neighbour", 2, "")];
    let [owner, _] = lab.run_all(pods)?;
    let release = Release::install(lab, &format!("{},settle=5s,dashboards.enabled=true", prometheus::VALUES))?;
    ensure!(programs()? != programs_before, "the agent's probes are not listed");
    let prometheus = Prometheus::start(lab, &release)?;
    prometheus.wait_for_alerts(&[])?;

    // The drift breaks the neighbour's promise too, and is still one alert.
    catches_a_drift(lab, &owner)?;
    lab.wait_for_verdict("neighbour", Verdict::Broken)?;
    let mut broken = owner_alert("PinwardenPromiseBroken");
    broken["kind"] = "cpuset_drift".into();
    prometheus.wait_for_alerts(&[&broken])?;
    lab.write(&owner.file("cpuset.cpus"), owner.cpus.to_string())?;
    prometheus.wait_for_alerts(&[])?;

    lab.resize("owner", 4)?;
    prometheus.wait_for_alerts(&[&owner_alert("PinwardenResizeOnlyClaimed")])?;
    every_dashboard_query_has_data(&prometheus)?;
    let page = lab.logs().join("metrics.prom");
    fs::write(&page, lab.http("/metrics")?)?;
    run(tool("promtool")?.args(["check", "metrics"]).stdin(File::open(page)?))?;

    let has_the_drift = || Ok(lab.pinwarden_json::<Value>("report")?["incidents"].to_string().contains("cpuset_drift"));
    release.upgrade("logLevel=debug")?;
    ensure!(has_the_drift()?, "the upgrade lost the journal");

    release.uninstall()?;
    prometheus.wait_for_alerts(&[&blind()])?;
    wait_until("no process or probe is left", || {
        Ok(lab.try_sh("grep -qsx pinwarden /proc/[0-9]*/comm")?.code != 0 && programs()? == programs_before)
    })?;
    has_the_drift().and_then(|kept| kept.then_some(()).context("the uninstall lost the journal"))
}

/// Checks that each query of the dashboards gets data from the real Prometheus.
fn every_dashboard_query_has_data(prometheus: &Prometheus) -> Result<()> {
    let queries = dashboards::queries()?;
    for query in &queries {
        let substitute = |text: String, &(name, value)| text.replace::<&str>(name, value);
        let expression = GRAFANA_VARIABLES.iter().fold(query.expression.clone(), substitute);
        wait_until(&format!("{} has data: {expression}", query.place), || prometheus.has_data(&expression))?;
    }
    println!("  {} dashboard queries have data", queries.len());
    Ok(())
}

/// Proves that a wrong `kubeletDir` fires `PinwardenBlind`, and that the agent's log names the value to fix.
pub fn wrong_kubelet_dir(lab: &Lab) -> Result<()> {
    define_operator_resources(lab)?;
    lab.undo_later("rm -rf /var/lib/k0s");
    let release = Release::install(lab, &format!("{},kubeletDir=/var/lib/k0s/kubelet", prometheus::VALUES))?;
    Prometheus::start(lab, &release)?.wait_for_alerts(&[&blind()])?;
    let log = release.agent_log()?;
    ensure!(log.contains("kubeletDir"), "the log does not name the value to set:\n{log}");
    Ok(())
}
