//! What the chart renders for clusters and nodes that the lab does not have.

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use super::sources::render;

const POD: &str = "/spec/template/spec";
const OPENSHIFT: &str = "--api-versions security.openshift.io/v1";

/// Runs the checks of the chart for other platforms.
pub(super) fn check() -> Result<()> {
    a_quota_permits_the_priority_class()?;
    the_constraints_admit_the_pod()?;
    pods_keep_to_the_images_architectures()?;
    the_write_probe_is_passed_on()?;
    queries_are_off_on_the_hosts_network()?;
    runbook_links_lead_somewhere()
}

/// Renders the chart, and returns the value at the JSON `pointer` in the object of `kind`; null if there is none.
fn rendered(flags: &str, kind: &str, pointer: &str) -> Result<Value> {
    let objects: Vec<Value> = serde_saphyr::from_multiple(&render(flags)?)?;
    let object = objects.iter().find(|object| object["kind"] == kind);
    Ok(object.and_then(|object| object.pointer(pointer)).cloned().unwrap_or_default())
}

/// The elements of a JSON array; none for any other value.
fn items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}

/// Checks that the chart renders a `ResourceQuota` only for a system priority class outside `kube-system`.
fn a_quota_permits_the_priority_class() -> Result<()> {
    for (flags, classes) in [
        ("", json!(["system-node-critical"])),
        ("--set priorityClassName=system-cluster-critical", json!(["system-cluster-critical"])),
        ("--set priorityClassName=high", Value::Null),
        ("--set priorityQuota=false", Value::Null),
        ("--namespace=kube-system", Value::Null),
    ] {
        let found = rendered(flags, "ResourceQuota", "/spec/scopeSelector/matchExpressions/0/values")?;
        ensure!(found == classes, "`{flags}` gives a quota for {found}");
    }
    Ok(())
}

/// Checks that the query port is on by default, except with `hostNetwork`.
fn queries_are_off_on_the_hosts_network() -> Result<()> {
    for (values, is_on) in [
        ("hostNetwork=false", true),
        ("queries=null", true),
        ("queries.enabled=false", false),
        ("hostNetwork=true", false),
        ("hostNetwork=true,queries.enabled=true", true),
    ] {
        let container = rendered(&format!("--set {values}"), "DaemonSet", &format!("{POD}/containers/0"))?;
        let has = |list: &str, name: &str| items(&container[list]).iter().any(|item| item["name"] == name);
        ensure!(
            [has("env", "PINWARDEN_QUERY_PORT"), has("ports", "queries")] == [is_on; 2],
            "`{values}` gives {container}"
        );
    }
    Ok(())
}

/// Checks that the `SecurityContextConstraints` allow exactly what the agent's pod needs, and only on OpenShift.
fn the_constraints_admit_the_pod() -> Result<()> {
    const KIND: &str = "SecurityContextConstraints";
    for flags in [String::new(), format!("{OPENSHIFT} --set securityContextConstraints=false")] {
        ensure!(!render(&flags)?.contains("openshift"), "`{flags}` gives objects for OpenShift");
    }
    for values in ["mode=manage", "privileged=false", "privileged=false,sysAdmin=true,hostNetwork=true"] {
        let flags = format!("{OPENSHIFT} --set {values}");
        let (allowed, pod) = (rendered(&flags, KIND, "")?, rendered(&flags, "DaemonSet", POD)?);
        let asked = &pod["containers"][0]["securityContext"];
        let is_confined = asked["seccompProfile"]["type"] == "RuntimeDefault";
        for (field, needed) in [
            ("allowPrivilegedContainer", json!(asked["privileged"] == true)),
            ("allowPrivilegeEscalation", json!(asked["allowPrivilegeEscalation"] != false)),
            ("allowedCapabilities", asked["capabilities"]["add"].clone()),
            ("requiredDropCapabilities", asked["capabilities"]["drop"].clone()),
            ("seccompProfiles", json!(is_confined.then_some(["runtime/default"]))),
            ("readOnlyRootFilesystem", asked["readOnlyRootFilesystem"].clone()),
            ("allowHostPID", pod["hostPID"].clone()),
            ("allowHostNetwork", json!(pod["hostNetwork"] == true)),
            ("allowHostPorts", json!(pod["hostNetwork"] == true)),
        ] {
            ensure!(
                allowed[field] == needed,
                "with {values}, {field} is {} and the pod needs {needed}",
                allowed[field]
            );
        }
        let is_allowed = |volume: &Value| {
            items(&allowed["volumes"]).iter().any(|kind| volume.get(kind.as_str().unwrap_or_default()).is_some())
        };
        ensure!(items(&pod["volumes"]).iter().all(is_allowed), "with {values}, a volume is not allowed");
        let grant =
            |rule: &Value| rule["verbs"] == json!(["use"]) && rule["resourceNames"][0] == allowed["metadata"]["name"];
        ensure!(
            items(&rendered(&flags, "ClusterRole", "/rules")?).iter().any(grant),
            "the agent may not use its {KIND}"
        );
    }
    Ok(())
}

/// Checks that the node affinity limits the agent to the image's architectures, on top of the user's own terms.
fn pods_keep_to_the_images_architectures() -> Result<()> {
    const REQUIRED: &str = "affinity.nodeAffinity.requiredDuringSchedulingIgnoredDuringExecution.nodeSelectorTerms";
    let only = |names: &[&str]| json!({"key": "kubernetes.io/arch", "operator": "In", "values": names});
    let own = json!({"key": "ran", "operator": "Exists"});
    for (flags, terms) in [
        (String::new(), json!([{"matchExpressions": [only(&["amd64"])]}])),
        ("--set image.architectures={amd64,arm64}".into(), json!([{"matchExpressions": [only(&["amd64", "arm64"])]}])),
        (
            format!("--set-json {REQUIRED}={}", json!([{"matchExpressions": [own]}, {"matchFields": [own]}])),
            json!([
                {"matchExpressions": [own, only(&["amd64"])]},
                {"matchFields": [own], "matchExpressions": [only(&["amd64"])]},
            ]),
        ),
        ("--set-json image.architectures=[]".into(), Value::Null),
        (r"--set nodeSelector.kubernetes\.io/arch=arm64".into(), Value::Null),
    ] {
        let found = rendered(&flags, "DaemonSet", &format!("{POD}/{}", REQUIRED.replace('.', "/")))?;
        ensure!(found == terms, "`{flags}` gives the node selector terms {found}");
    }
    Ok(())
}

/// Checks that `writeProbe` reaches the agent's environment, and that fanotify gets `CAP_SYS_ADMIN`.
fn the_write_probe_is_passed_on() -> Result<()> {
    for (values, setting, has_sys_admin) in [
        ("writeProbe=auto", None, false),
        ("writeProbe=on", Some("on"), false),
        ("writeProbe=off", Some("off"), false),
        // YAML parses a bare `off` in a values file as `false`.
        ("writeProbe=false", Some("off"), false),
        ("writeProbe=fanotify", Some("fanotify"), true),
        ("sysAdmin=true", None, true),
        ("extraEnv[0].name=PINWARDEN_WRITE_PROBE,extraEnv[0].value=off", Some("off"), false),
    ] {
        let agent = rendered(&format!("--set privileged=false,{values}"), "DaemonSet", &format!("{POD}/containers/0"))?;
        let variables = items(&agent["env"]).iter().filter(|variable| variable["name"] == "PINWARDEN_WRITE_PROBE");
        let settings: Vec<_> = variables.filter_map(|variable| variable["value"].as_str()).collect();
        let granted = items(&agent["securityContext"]["capabilities"]["add"]).contains(&json!("SYS_ADMIN"));
        ensure!(
            (settings.as_slice(), granted) == (setting.as_slice(), has_sys_admin),
            "{values} gives the write probe {settings:?}; SYS_ADMIN: {granted}"
        );
    }
    Ok(())
}

/// Checks that alerts link to their runbooks only when `runbookUrl` is an absolute URL.
fn runbook_links_lead_somewhere() -> Result<()> {
    for (url, is_linked) in [("", false), ("docs/alerts.md", false), ("https://example.org/alerts", true)] {
        let flags = format!("--set prometheusRule.enabled=true,prometheusRule.runbookUrl={url}");
        let rules = rendered(&flags, "PrometheusRule", "/spec/groups/0/rules")?;
        ensure!(!items(&rules).is_empty(), "the chart has no alerts");
        for rule in items(&rules) {
            let expected =
                is_linked.then(|| format!("{url}#{}", rule["alert"].as_str().unwrap_or_default().to_lowercase()));
            let link = &rule["annotations"]["runbook_url"];
            ensure!(*link == json!(expected), "with runbookUrl={url}, {} links to {link}", rule["alert"]);
        }
    }
    Ok(())
}
