//! Finds the pods that a command line names. It needs no permission but to read pods.

use anyhow::{Result, bail, ensure};
use cli_common::paging::list_all;
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use kube::api::{Api, ListParams};

use crate::cluster::Cluster;

/// Each kind, with the names that kubectl takes for it.
const KINDS: [(&str, &[&str]); 6] = [
    ("Pod", &["po", "pod", "pods"]),
    ("Deployment", &["deploy", "deployment", "deployments"]),
    ("StatefulSet", &["sts", "statefulset", "statefulsets"]),
    ("DaemonSet", &["ds", "daemonset", "daemonsets"]),
    ("ReplicaSet", &["rs", "replicaset", "replicasets"]),
    ("Job", &["job", "jobs"]),
];

#[derive(clap::Args)]
pub(crate) struct PodChoice {
    /// NAME, NAMESPACE/NAME, or a workload's pods as deploy/NAME, sts/NAME, ds/NAME, rs/NAME or job/NAME
    #[arg(value_name = "POD", required_unless_present = "selector")]
    pub pod: Option<String>,
    /// The pods with these labels
    #[arg(long, short = 'l', value_name = "SELECTOR", conflicts_with = "pod")]
    pub selector: Option<String>,
}

/// The namespace, the kind and the name.
type Named<'a> = (Option<&'a str>, &'static str, Option<&'a str>);

impl PodChoice {
    /// Splits the `POD` argument into namespace, kind and name.
    fn named(&self) -> Named<'_> {
        let Some((prefix, name)) = self.pod.as_deref().and_then(|pod| pod.split_once('/')) else {
            return (None, "Pod", self.pod.as_deref());
        };
        // As in `deployment.apps/NAME`.
        let resource = prefix.split('.').next().unwrap_or(prefix);
        let kind = KINDS.iter().find(|(_, names)| names.contains(&resource));
        kind.map_or((Some(prefix), "Pod", Some(name)), |(kind, _)| (None, kind, Some(name)))
    }

    /// The namespace to search: from the argument, the flag or the context. `None` for all namespaces.
    fn namespace<'a>(&'a self, cluster: &'a Cluster) -> Option<&'a str> {
        let usual = || cluster.flags.namespace.as_deref().unwrap_or(cluster.client.default_namespace());
        self.named().0.or_else(|| (!cluster.flags.all_namespaces).then(usual))
    }

    /// The pod's namespace and name without an API look-up, for a pod that may have been deleted.
    pub(crate) fn as_written(&self, cluster: &Cluster) -> Result<(String, String)> {
        match (self.namespace(cluster), self.named()) {
            (Some(namespace), (_, "Pod", Some(name))) => Ok((namespace.into(), name.into())),
            _ => bail!("with --node, name one pod and its namespace"),
        }
    }

    /// The kind and name of the workload that the argument names, if any.
    pub(crate) fn workload(&self) -> Option<(&'static str, &str)> {
        let (_, kind, name) = self.named();
        name.filter(|_| kind != "Pod").map(|name| (kind, name))
    }

    /// Whether the choice is a selector or a workload, which can match several pods.
    pub(crate) fn is_plural(&self) -> bool {
        !matches!(self.named(), (_, "Pod", Some(_)))
    }

    /// Lists the matching pods. Fails if there is none, or if a single name is ambiguous.
    pub(crate) async fn find(&self, cluster: &Cluster) -> Result<Vec<Pod>> {
        let ((_, kind, name), namespace, client) = (self.named(), self.namespace(cluster), cluster.client.clone());
        let api: Api<Pod> =
            namespace.map_or_else(|| Api::all(client.clone()), |namespace| Api::namespaced(client.clone(), namespace));
        let by_name = name.filter(|_| kind == "Pod").map(|name| format!("metadata.name={name}"));
        let selection =
            ListParams { label_selector: self.selector.clone(), field_selector: by_name, ..ListParams::default() };
        let mut pods = cluster.call("list the pods", list_all(&api, selection)).await?;
        pods.retain(|pod| kind == "Pod" || name.is_some_and(|name| belongs_to(pod, kind, name)));
        let place = namespace.map_or("any namespace".to_owned(), |namespace| format!("the namespace {namespace}"));
        let wanted = self.pod.as_deref().or(self.selector.as_deref()).unwrap_or_default();
        ensure!(
            !pods.is_empty(),
            "no pod in {place} matches {wanted}; give -n or -A, or for explain and stalls of a pod that is gone, --node"
        );
        ensure!(
            pods.len() == 1 || self.is_plural(),
            "several pods are called {wanted}; write one of {}",
            full_names(&pods)
        );
        Ok(pods)
    }

    /// Lists the matching pods that run. A workload keeps its rejected and finished pods, which cannot be resized.
    pub(crate) async fn find_running(&self, cluster: &Cluster) -> Result<Vec<Pod>> {
        let mut pods = self.find(cluster).await?;
        let names = full_names(&pods);
        pods.retain(|pod| pod.status.as_ref().and_then(|status| status.phase.as_deref()) == Some("Running"));
        ensure!(
            !pods.is_empty(),
            "only a running pod can be resized, which is none of {names}; see `kubectl pinwarden fit`"
        );
        Ok(pods)
    }

    /// Finds the one matching pod that runs. Fails if there are several.
    pub(crate) async fn find_one(&self, cluster: &Cluster) -> Result<Pod> {
        let mut pods = self.find_running(cluster).await?;
        ensure!(pods.len() == 1, "that is several pods; name one of {}", full_names(&pods));
        Ok(pods.remove(0))
    }
}

/// `NAMESPACE/NAME`.
pub(crate) fn full_name(pod: &Pod) -> String {
    format!("{}/{}", pod.namespace().unwrap_or_default(), pod.name_any())
}

/// The pods' names as `NAMESPACE/NAME`, in one list.
fn full_names(pods: &[Pod]) -> String {
    pods.iter().map(full_name).collect::<Vec<_>>().join(", ")
}

/// Whether the workload owns `pod`. A Deployment's replica sets are named after it and the `pod-template-hash` label.
pub(crate) fn belongs_to(pod: &Pod, kind: &str, name: &str) -> bool {
    let owner = match pod.labels().get("pod-template-hash") {
        Some(hash) if kind == "Deployment" => ("ReplicaSet", format!("{name}-{hash}")),
        _ => (kind, name.to_owned()),
    };
    pod.owner_references().iter().any(|reference| (reference.kind.as_str(), &reference.name) == (owner.0, &owner.1))
}
