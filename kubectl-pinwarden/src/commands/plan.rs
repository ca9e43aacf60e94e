//! `plan`: asks each pod's agent what a resize would do.

use std::process::ExitCode;

use agent_engine::alloc::plan::Target;
use agent_engine::ids::ContainerName;
use anyhow::Result;
use cli_common::new_size::NewSize;
use cli_common::output::Output;
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;

use super::replies::{self, Reply};
use crate::agent::{Agent, route};
use crate::cluster::{Cluster, NodeChoice, kubelet_version, node_of};
use crate::pods::{PodChoice, full_name};
use crate::round::ask_each;

#[derive(clap::Args)]
pub(crate) struct Plan {
    #[command(flatten)]
    pub pods: PodChoice,
    #[command(flatten)]
    pub size: NewSize,
    #[command(flatten)]
    pub output: Output,
}

impl Plan {
    /// Prints the resize plan of each chosen pod that is running.
    pub(crate) async fn run(self, cluster: &Cluster) -> Result<ExitCode> {
        replies::show(
            &self.ask(cluster, &self.pods.find_running(cluster).await?).await?,
            self.pods.is_plural(),
            self.output,
        )
    }

    /// Queries the agent on each pod's node for the plan of the resize.
    pub(super) async fn ask(&self, cluster: &Cluster, pods: &[Pod]) -> Result<Vec<Reply>> {
        let names = pods.iter().map(node_of).collect::<Result<Vec<_>>>()?;
        let only = (names.len() == 1).then(|| names[0].clone());
        let (nodes, cpus) =
            (cluster.nodes(&NodeChoice { node: only, selector: None }).await?, self.size.cpus().to_string());
        let (size, container) = match self.size.target() {
            Target::Container(name) => ("cpus", name),
            Target::Pod => ("pod_cpus", None),
        };
        let questions: Vec<_> = pods.iter().zip(names).collect();
        let ask = async |agent: &Agent, (pod, node): &(&Pod, String)| {
            let kubelet = nodes.iter().find(|known| known.name_any() == *node).and_then(kubelet_version);
            let (namespace, name) = (pod.metadata.namespace.as_deref(), pod.metadata.name.as_deref());
            let parameters = [
                ("namespace", namespace),
                ("pod", name),
                ("container", container.as_ref().map(ContainerName::raw)),
                (size, Some(&cpus)),
                ("kubelet", kubelet),
            ];
            agent.ask(&route("plan", &parameters), None).await
        };
        let answers = ask_each(cluster, &questions, |(_, node)| node.clone(), ask).await?;
        Ok(questions
            .into_iter()
            .zip(answers)
            .map(|((pod, node), answer)| Reply { node, pod: Some(full_name(pod)), answer })
            .collect())
    }
}
