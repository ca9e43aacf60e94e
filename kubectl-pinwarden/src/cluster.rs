//! The connection to the API server, the nodes, and the agent on each.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use cli_common::input::{self, SizeLimit};
use cli_common::moment::parse_span;
use cli_common::network_error::describe;
use cli_common::paging::list_all;
use futures_util::TryFutureExt;
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::api::{Api, ListParams};
use kube::config::{KubeConfigOptions, Kubeconfig};
use kube::{Client, Config, ResourceExt};

use crate::agent::Agent;

const AGENT_LABEL: &str = "app.kubernetes.io/name=pinwarden";
const KUBECONFIG_LIMIT: SizeLimit = SizeLimit::mib(16);
/// The least timeout for an API request, since listing every node can be slow.
const API_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Clone, clap::Args)]
pub(crate) struct ClusterFlags {
    /// The kubeconfig [default: as kubectl finds it]
    #[arg(long, global = true, value_name = "FILE")]
    pub kubeconfig: Option<PathBuf>,
    /// The kubeconfig's context to use
    #[arg(long, global = true, value_name = "NAME")]
    pub context: Option<String>,
    /// The pods' namespace [default: the context's; for status and report, all]
    #[arg(long, short, global = true, value_name = "NAME")]
    pub namespace: Option<String>,
    /// Look in every namespace
    #[arg(long, short = 'A', global = true)]
    pub all_namespaces: bool,
    /// Where the agents run. No pod elsewhere is believed to be one
    #[arg(long, global = true, env = "PINWARDEN_AGENT_NAMESPACE", value_name = "NAME", default_value = "pinwarden")]
    pub agent_namespace: String,
    /// How long a node has to answer
    #[arg(long, global = true, value_name = "SPAN", default_value = "15s", value_parser = parse_span)]
    pub request_timeout: Duration,
    /// How many nodes are asked at once
    #[arg(long, global = true, value_name = "N", default_value_t = 64, value_parser = clap::value_parser!(u16).range(1..))]
    pub parallel: u16,
}

impl ClusterFlags {
    /// The namespace given with `--namespace`, unless `--all-namespaces` overrides it.
    pub(crate) fn only_namespace(&self) -> Option<&str> {
        self.namespace.as_deref().filter(|_| !self.all_namespaces)
    }
}

#[derive(Clone, clap::Args)]
pub(crate) struct NodeChoice {
    /// Only this node
    #[arg(long, value_name = "NAME")]
    pub node: Option<String>,
    /// Only the nodes with these labels
    #[arg(long, short = 'l', value_name = "SELECTOR", conflicts_with = "node")]
    pub selector: Option<String>,
}

pub(crate) struct Cluster {
    pub client: Client,
    pub flags: ClusterFlags,
}

impl Cluster {
    /// Builds a client from the kubeconfig or, failing that and with neither flag given, the in-cluster configuration.
    pub(crate) async fn connect(flags: &ClusterFlags) -> Result<Self> {
        let options = KubeConfigOptions { context: flags.context.clone(), ..KubeConfigOptions::default() };
        let config = match &flags.kubeconfig {
            Some(path) => {
                input::read_bytes(path, KUBECONFIG_LIMIT)?;
                async { Config::from_custom_kubeconfig(Kubeconfig::read_from(path)?, &options).await }.await
            }
            None => Config::from_kubeconfig(&options).await,
        };
        let in_a_pod = || Config::incluster().ok().filter(|_| flags.kubeconfig.is_none() && flags.context.is_none());
        let mut config = config.or_else(|error| in_a_pod().ok_or(error)).map_err(|error| {
            // Keep only the first line: a YAML error quotes the lines around it, which here can hold a private key.
            anyhow!(
                "cannot use the kubeconfig: {}; check `kubectl config get-contexts`, or give --kubeconfig",
                describe(&error).lines().next().unwrap_or_default()
            )
        })?;
        // A refusal by a disruption budget is a 429, and must be reported at once.
        config.default_retry = false;
        Ok(Self { client: Client::try_from(config).map_err(|error| anyhow!(describe(&error)))?, flags: flags.clone() })
    }

    /// Awaits an API request with a timeout. `doing` completes the error message "cannot …".
    pub(crate) async fn call<T>(&self, doing: &str, request: impl Future<Output = kube::Result<T>>) -> Result<T> {
        let answer = tokio::time::timeout(API_TIMEOUT.max(self.flags.request_timeout), request).await;
        let answer =
            answer.map_err(|_| anyhow!("cannot {doing}: the API server does not answer; check `kubectl version`"))?;
        answer.map_err(|error| {
            let was_reached = matches!(error, kube::Error::Api(_));
            let advice = if was_reached { "" } else { "; check that `kubectl version` reaches the API server" };
            anyhow!("cannot {doing}: {}{advice}", describe(&error))
        })
    }

    /// The API of the pods in `namespace`.
    pub(crate) fn pods_in(&self, namespace: &str) -> Api<Pod> {
        Api::namespaced(self.client.clone(), namespace)
    }

    /// The pods of the namespace that `pod` is in.
    pub(crate) fn pods_beside(&self, pod: &Pod) -> Api<Pod> {
        self.pods_in(&pod.namespace().unwrap_or_default())
    }

    /// The chosen nodes, sorted by name. Fails if there is none.
    pub(crate) async fn nodes(&self, choice: &NodeChoice) -> Result<Vec<Node>> {
        let api = Api::<Node>::all(self.client.clone());
        if let Some(name) = &choice.node {
            return Ok(vec![self.call("read the node", api.get(name)).await?]);
        }
        let selection = ListParams { label_selector: choice.selector.clone(), ..ListParams::default() };
        let mut nodes = self.call("list the nodes", list_all(&api, selection)).await?;
        ensure!(!nodes.is_empty(), "no node matches; see `kubectl get nodes --show-labels`");
        nodes.sort_by_key(ResourceExt::name_any);
        Ok(nodes)
    }

    /// The agent of each node, keyed by the node's name.
    pub(crate) async fn agents(&self) -> Result<BTreeMap<String, Agent>> {
        let (namespace, selection) = (&self.flags.agent_namespace, ListParams::default().labels(AGENT_LABEL));
        let api = Api::<Pod>::namespaced(self.client.clone(), namespace);
        let mut is_forbidden = false;
        let request = list_all(&api, selection).inspect_err(|error| {
            is_forbidden = matches!(error, kube::Error::Api(status) if status.code == http::StatusCode::FORBIDDEN);
        });
        let listed = self.call("list the agents", request).await;
        let mut pods =
            listed.map_err(|error| if is_forbidden { anyhow!("{error}{}", self.ask_for_the_role()) } else { error })?;
        // During a rollout a node can have two agents. Sort the better one last, since the map keeps the last.
        pods.sort_by_key(|pod| (Agent::is_running(pod), pod.metadata.deletion_timestamp.is_none()));
        let placed =
            pods.iter().filter_map(|pod| Some((pod.spec.as_ref()?.node_name.clone()?, Agent::new(api.clone(), pod))));
        Ok(placed.collect())
    }

    /// The advice to append to a "forbidden" error: which Role the user needs.
    pub(crate) fn ask_for_the_role(&self) -> String {
        format!("; ask to be bound to the Role pinwarden-reader in the namespace {}", self.flags.agent_namespace)
    }
}

/// The version of kubelet that the node reports.
pub(crate) fn kubelet_version(node: &Node) -> Option<&str> {
    Some(&node.status.as_ref()?.node_info.as_ref()?.kubelet_version)
}

/// The name of a pod's node. Fails if the pod is not scheduled yet.
pub(crate) fn node_of(pod: &Pod) -> Result<String> {
    let node = pod.spec.as_ref().and_then(|spec| spec.node_name.clone());
    node.with_context(|| {
        format!("{} is on no node yet; `kubectl pinwarden fit` says where it would be admitted", pod.name_any())
    })
}
