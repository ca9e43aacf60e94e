//! What keeps a pod off a node before its CPUs are looked at.

use std::collections::BTreeMap;

use agent_engine::quantity::Quantity;
use k8s_openapi::api::core::v1::{Node, NodeSelectorRequirement, NodeSelectorTerm, PodSpec, Taint};
use kube::ResourceExt;

/// Why the scheduler would filter out `node`, as a code and a message. Pod affinity, spreading and volumes are ignored.
pub(super) fn obstacle(spec: &PodSpec, node: &Node) -> Option<(&'static str, String)> {
    let (name, labels) = (node.name_any(), node.labels());
    if let Some(wanted) = spec.node_name.as_ref().filter(|wanted| **wanted != name) {
        return Some(("node_name", format!("the pod names the node {wanted}")));
    }
    if let Some((key, value)) = spec.node_selector.iter().flatten().find(|&(key, value)| labels.get(key) != Some(value))
    {
        return Some(("node_selector", format!("it lacks the label {key}={value}")));
    }
    let required = spec.affinity.as_ref().and_then(|affinity| {
        affinity.node_affinity.as_ref()?.required_during_scheduling_ignored_during_execution.as_ref()
    });
    if required.is_some_and(|selector| !selector.node_selector_terms.iter().any(|term| matches(term, node))) {
        return Some(("node_affinity", "it matches no term of the pod's node affinity".into()));
    }
    // A pod with `nodeName` bypasses the scheduler, so `NoSchedule` does not apply to it.
    let repels =
        |taint: &&Taint| taint.effect == "NoExecute" || (taint.effect == "NoSchedule" && spec.node_name.is_none());
    if let Some(taint) = node
        .spec
        .iter()
        .flat_map(|spec| spec.taints.iter().flatten())
        .filter(repels)
        .find(|taint| !tolerates(spec, taint))
    {
        return Some(("taint", format!("the pod does not tolerate {}:{}", taint.key, taint.effect)));
    }
    let containers = spec.containers.iter().chain(spec.init_containers.iter().flatten());
    let mut amounts = containers
        .flat_map(|one| &one.resources)
        .flat_map(|resources| resources.limits.iter().chain(&resources.requests))
        .flatten();
    let lacking = amounts.find(|(resource, amount)| {
        let has = allocatable(node, resource).and_then(|amount| amount.parse::<Quantity>().ok()).unwrap_or_default();
        is_extended_or_hugepages(resource) && amount.0.parse::<Quantity>().is_ok_and(|wanted| wanted > has)
    });
    lacking.map(|(resource, amount)| ("exceeds_allocatable", format!("it does not have {} of {resource}", amount.0)))
}

/// Whether this is an extended resource or huge pages, which the agent's allocator does not count.
fn is_extended_or_hugepages(resource: &str) -> bool {
    resource.contains('/') || resource.starts_with("hugepages-")
}

/// Why an admission is uncertain: something unknown here could still keep the pod off a node that has the CPUs.
pub(super) fn inexact_reason(spec: &PodSpec) -> Option<String> {
    let amounts = spec
        .containers
        .iter()
        .chain(spec.init_containers.iter().flatten())
        .flat_map(|one| &one.resources)
        .flat_map(|resources| resources.limits.iter().chain(&resources.requests));
    let resource = amounts.flat_map(BTreeMap::keys).find(|resource| is_extended_or_hugepages(resource));
    let in_use = resource.map(|resource| format!("how much {resource} other pods have left is not known"));
    in_use.or(spec
        .runtime_class_name
        .as_ref()
        .map(|class| format!("the overhead and node selector of the runtime class {class} are not known")))
}

/// The node's allocatable quantity of `resource`.
pub(super) fn allocatable<'a>(node: &'a Node, resource: &str) -> Option<&'a str> {
    Some(&node.status.as_ref()?.allocatable.as_ref()?.get(resource)?.0)
}

/// Whether `node` matches a node selector term. An empty term matches no node.
fn matches(term: &NodeSelectorTerm, node: &Node) -> bool {
    let fields = BTreeMap::from([("metadata.name".to_owned(), node.name_any())]);
    let by_label = term.match_expressions.iter().flatten().map(|rule| satisfies(rule, node.labels()));
    let verdicts: Vec<bool> =
        by_label.chain(term.match_fields.iter().flatten().map(|rule| satisfies(rule, &fields))).collect();
    !verdicts.is_empty() && !verdicts.contains(&false)
}

/// Whether `labels` satisfy one node selector requirement.
fn satisfies(rule: &NodeSelectorRequirement, labels: &BTreeMap<String, String>) -> bool {
    let (value, values) = (labels.get(&rule.key), rule.values.as_deref().unwrap_or_default());
    let number = |text: Option<&String>| text?.parse::<i64>().ok();
    let order = number(value).zip(number(values.first())).map(|(value, bound)| value.cmp(&bound));
    match rule.operator.as_str() {
        "In" => value.is_some_and(|value| values.contains(value)),
        "NotIn" => value.is_none_or(|value| !values.contains(value)),
        "Exists" => value.is_some(),
        "DoesNotExist" => value.is_none(),
        "Gt" => order.is_some_and(std::cmp::Ordering::is_gt),
        "Lt" => order.is_some_and(std::cmp::Ordering::is_lt),
        _ => false,
    }
}

/// Whether the pod's spec tolerates the taint.
fn tolerates(spec: &PodSpec, taint: &Taint) -> bool {
    let fits = |wanted: &Option<String>, actual: &str| {
        wanted.as_deref().is_none_or(|wanted| wanted.is_empty() || wanted == actual)
    };
    // The API server adds tolerations for these two taints to every pod.
    let is_by_default = taint.effect == "NoExecute"
        && ["node.kubernetes.io/not-ready", "node.kubernetes.io/unreachable"].contains(&taint.key.as_str());
    is_by_default
        || spec.tolerations.iter().flatten().any(|one| {
            let has_value = one.operator.as_deref() == Some("Exists")
                || one.value.as_deref().unwrap_or_default() == taint.value.as_deref().unwrap_or_default();
            fits(&one.key, &taint.key) && fits(&one.effect, &taint.effect) && has_value
        })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn each_obstacle_is_named_and_its_twin_passes() {
        let node = json!({
            "metadata": {"name": "n1", "labels": {"pool": "radio"}},
            "spec": {"taints": [{"key": "radio", "effect": "NoSchedule"}]},
            "status": {"allocatable": {"example.com/vf": "2"}},
        });
        let affinity = |operator| {
            let terms = json!([{"matchExpressions": [{"key": "pool", "operator": operator, "values": ["radio"]}]}]);
            json!({"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}})
        };
        let devices = |count| json!([{"name": "c", "resources": {"limits": {"example.com/vf": count}}}]);
        for (field, passing, failing, code) in [
            ("nodeName", json!("n1"), json!("n2"), "node_name"),
            ("nodeSelector", json!({"pool": "radio"}), json!({"pool": "web"}), "node_selector"),
            ("affinity", affinity("In"), affinity("NotIn"), "node_affinity"),
            ("tolerations", json!([{"key": "radio"}]), json!([{"key": "web"}]), "taint"),
            ("containers", devices("2"), devices("3"), "exceeds_allocatable"),
        ] {
            let found = [passing, failing].map(|value| {
                let mut spec = json!({"containers": [], "tolerations": [{"operator": "Exists"}]});
                spec[field] = value;
                obstacle(&serde_json::from_value(spec).unwrap(), &serde_json::from_value(node.clone()).unwrap())
                    .map(|(code, _)| code)
            });
            assert_eq!(found, [None, Some(code)]);
        }
    }
}
