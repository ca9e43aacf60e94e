//! Expands Kubernetes workload objects into pods.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use super::input::POD_LIMIT;

/// Namespace, kind and name.
type Identity = (String, String, String);

/// What a Kubernetes object contributes to a scenario.
pub(super) enum Classification {
    /// `count` replicas of `template`; `count` is `None` for a plain Pod.
    Pods { template: Value, count: Option<u64> },
    /// The object is ignored, for this reason.
    LeftOut(&'static str),
    /// The object is not a workload.
    Other,
}

/// The objects whose own pods or replica sets are given too, as by `kubectl get all`.
#[derive(Default)]
pub(super) struct Owners(BTreeSet<Identity>);

impl Owners {
    /// Records the controllers in the `ownerReferences` of `object`, unless it has finished, so that their pods are not
    /// counted twice.
    pub(super) fn note(&mut self, object: &Value) {
        if matches!(object["status"]["phase"].as_str(), Some("Succeeded" | "Failed")) {
            return;
        }
        let metadata = &object["metadata"];
        for owner in metadata["ownerReferences"].as_array().into_iter().flatten() {
            let (namespace, name) = (namespace_of(object), text(&owner["name"]));
            let suffix = format!("-{}", text(&metadata["labels"]["pod-template-hash"]));
            self.0.extend(
                name.strip_suffix(&suffix)
                    .map(|deployment| (namespace.clone(), "Deployment".into(), deployment.into())),
            );
            self.0.insert((namespace, text(&owner["kind"]), name));
        }
    }

    /// Works out which pods `object` runs. Fails if it may use CPUs but its pods cannot be derived.
    pub(super) fn classify(&self, object: &Value) -> Result<Classification, String> {
        let (kind, spec, status) = (text(&object["kind"]), &object["spec"], &object["status"]);
        let number = |field: &str, default: u64| match &spec[field] {
            Value::Null => Ok(default),
            value => value.as_u64().ok_or_else(|| format!("spec.{field}: expected a whole number")),
        };
        let has_ended = |condition: &Value| {
            matches!(condition["type"].as_str(), Some("Complete" | "Failed")) && condition["status"] == "True"
        };
        let is_virtual_machine =
            text(&object["apiVersion"]).contains("kubevirt.io/") && kind.starts_with("VirtualMachine");
        let count = match kind.as_str() {
            "Pod" if status["phase"] == "Succeeded" => return Ok(Classification::LeftOut("has finished")),
            "Pod" if status["phase"] == "Failed" => return Ok(Classification::LeftOut("has failed or was rejected")),
            "Pod" => return Ok(Classification::Pods { template: object.clone(), count: None }),
            _ if self.0.contains(&(namespace_of(object), kind.clone(), text(&object["metadata"]["name"]))) => {
                return Ok(Classification::LeftOut("is counted by the objects that it owns"));
            }
            "Deployment" | "StatefulSet" | "ReplicaSet" | "ReplicationController" | "DeploymentConfig" => {
                number("replicas", 1)?
            }
            "DaemonSet" => 1,
            "Job"
                if spec["suspend"] == true
                    || status["conditions"].as_array().is_some_and(|all| all.iter().any(has_ended)) =>
            {
                0
            }
            "Job" => number("parallelism", 1)?.min(number("completions", u64::MAX)?),
            "CronJob" => return Err(
                "it holds CPUs only at times; to count one run, give its Job, as `kubectl create job --from` makes it"
                    .into(),
            ),
            "CustomResourceDefinition" => return Ok(Classification::LeftOut("takes no CPUs")),
            _ if is_virtual_machine
                && (spec.get("domain").is_some()
                    || spec.get("template").is_some()
                    || spec.get("virtualMachineTemplate").is_some()) =>
            {
                return Err("KubeVirt decides how many CPUs it takes; give its virt-launcher pod in its place".into());
            }
            "HelmChart" | "HelmRelease" => {
                return Err("it installs a chart; give what `helm template` prints in its place".into());
            }
            _ if asks_for_cpus(spec) || asks_for_cpus(&object["objects"]) => {
                return Err("it may take CPUs, and its kind is not known; give its pods in its place".into());
            }
            _ => return Ok(Classification::Other),
        };
        if count > POD_LIMIT as u64 {
            return Err(format!("{count} pods are more than the limit of {POD_LIMIT} on the node"));
        }
        if count == 0 {
            return Ok(Classification::LeftOut("runs no pod"));
        }
        if !spec["template"].is_object() {
            return Err("spec.template: expected the template of its pods".into());
        }
        let (metadata, template) = (&object["metadata"], &spec["template"]);
        if text(&metadata["name"]).is_empty() {
            return Err("metadata.name: expected its name".into());
        }
        let [annotations, labels] = ["annotations", "labels"].map(|field| &template["metadata"][field]);
        let metadata = json!({"name": metadata["name"], "namespace": metadata["namespace"], "annotations": annotations, "labels": labels});
        Ok(Classification::Pods {
            template: json!({"metadata": metadata, "spec": template["spec"]}),
            count: Some(count),
        })
    }
}

/// Whether the pod's status says that the scheduler has found no node for it.
pub(super) fn is_unscheduled(object: &Value) -> bool {
    let mut conditions = object["status"]["conditions"].as_array().into_iter().flatten();
    conditions.any(|condition| condition["type"] == "PodScheduled" && condition["status"] == "False")
}

/// Whether `value` has containers, cores or a CPU amount at any depth, as an operator's custom resource may.
fn asks_for_cpus(value: &Value) -> bool {
    let has_amount = || ["requests", "limits"].iter().any(|bound| value["resources"][bound].get("cpu").is_some());
    match value {
        Value::Object(fields) => {
            value["containers"].is_array()
                || value["cores"].is_number()
                || has_amount()
                || fields.values().any(asks_for_cpus)
        }
        Value::Array(items) => items.iter().any(asks_for_cpus),
        _ => false,
    }
}

/// The namespace of a Kubernetes object.
fn namespace_of(object: &Value) -> String {
    object["metadata"]["namespace"].as_str().unwrap_or("default").to_owned()
}

/// A JSON string or number as text; empty for any other value.
pub(super) fn text(value: &Value) -> String {
    match value {
        Value::String(text) => text.clone(),
        Value::Number(number) => number.to_string(),
        _ => String::new(),
    }
}
