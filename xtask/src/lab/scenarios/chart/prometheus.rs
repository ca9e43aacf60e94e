//! A real Prometheus on the host, set up from the release's PodMonitor and PrometheusRule as the operator would.

use std::fs;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use tempfile::TempDir;

use super::release::Release;
use crate::host::ports::free_port;
use crate::host::process::tool;
use crate::lab::{Daemon, Lab, wait_until};

/// The values that the scrape needs, with delays short enough for a test. The forwarded port leads to the node.
pub const VALUES: &str = "hostNetwork=true,podMonitor.enabled=true,podMonitor.interval=2s,prometheusRule.enabled=true,\
    prometheusRule.alerts.PinwardenPromiseBroken.for=2s,prometheusRule.alerts.PinwardenResizeOnlyClaimed.for=2s,\
    prometheusRule.alerts.PinwardenBlind.for=6s";

pub struct Prometheus {
    _server: Daemon,
    _data: TempDir,
    port: u16,
}

impl Prometheus {
    /// Starts Prometheus with the release's scrape settings and rules, and waits for its first scrape.
    pub fn start(lab: &Lab, release: &Release<'_>) -> Result<Self> {
        let data = TempDir::new()?;
        let endpoint = &release.object("podmonitor")?["spec"]["podMetricsEndpoints"][0];
        let relabelings = endpoint["relabelings"].to_string();
        let relabelings = relabelings.replace("targetLabel", "target_label").replace("sourceLabels", "source_labels");
        let labels = json!({
            "job": "pinwarden/pinwarden", "namespace": "pinwarden", "pod": "pinwarden-x7k2p", "container": "agent",
            "__meta_kubernetes_pod_node_name": "node1",
        });
        let config = json!({
            "global": {"evaluation_interval": "1s"},
            "rule_files": ["rules.json"],
            "scrape_configs": [{
                "job_name": "podMonitor/pinwarden/pinwarden/0",
                "scrape_interval": endpoint["interval"],
                "honor_labels": endpoint["honorLabels"],
                "relabel_configs": serde_json::from_str::<Value>(&relabelings)?,
                "static_configs": [{"targets": [format!("127.0.0.1:{}", lab.agent_port())], "labels": labels}],
            }],
        });
        fs::write(data.path().join("config.json"), config.to_string())?;
        fs::write(data.path().join("rules.json"), release.object("prometheusrule")?["spec"].to_string())?;

        let port = free_port()?;
        let mut command = tool("prometheus")?;
        command.current_dir(data.path()).args(["--config.file=config.json", "--storage.tsdb.path=data"]);
        command.arg(format!("--web.listen-address=127.0.0.1:{port}"));
        let server = Daemon::start(&mut command, &lab.logs().join("prometheus.log"))?;
        let prometheus = Self { _server: server, _data: data, port };
        wait_until("Prometheus has scraped the agent", || Ok(prometheus.has_data("up == 1").unwrap_or(false)))?;
        Ok(prometheus)
    }

    /// Whether a query returns any sample that is not NaN.
    pub fn has_data(&self, expression: &str) -> Result<bool> {
        Ok(self.query(expression)?.iter().any(|series| series["value"][1] != "NaN"))
    }

    /// Waits until the alerts that fire have exactly these labels, in any order.
    pub fn wait_for_alerts(&self, expected: &[&Value]) -> Result<()> {
        let mut firing = Vec::new();
        let waited = wait_until("the expected alerts fire, and no others", || {
            firing = self.query(r#"sum without (alertstate, severity) (ALERTS{alertstate="firing"})"#)?;
            let fires = |labels: &&Value| firing.iter().any(|series| series["metric"] == **labels);
            Ok(firing.len() == expected.len() && expected.iter().all(fires))
        });
        waited.with_context(|| format!("expected {}, firing {}", json!(expected), json!(firing)))
    }

    /// Runs an instant query, and returns its series.
    fn query(&self, expression: &str) -> Result<Vec<Value>> {
        let request = ureq::get(format!("http://127.0.0.1:{}/api/v1/query", self.port)).query("query", expression);
        let request = request.config().proxy(None).http_status_as_error(false).build();
        let mut answer: Value = serde_json::from_str(&request.call()?.body_mut().read_to_string()?)?;
        ensure!(answer["status"] == "success", "{expression}: {}", answer["error"]);
        Ok(serde_json::from_value(answer["data"]["result"].take())?)
    }
}
