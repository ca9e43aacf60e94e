//! Answers kubectl's request for completions, which comes through the script `kubectl_complete-pinwarden`.

use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use cli_common::output::print;
use cli_common::paging::list_all;
use k8s_openapi::api::core::v1::{Namespace, Node, Pod};
use kube::api::{Api, ListParams};
use kube::config::Kubeconfig;
use kube::{Resource, ResourceExt};

use super::replies::safe;
use crate::cluster::{Cluster, ClusterFlags};

const TIMEOUT: Duration = Duration::from_secs(3);
/// The last line tells the shell whether to offer files.
const WITH_FILES: &str = ":0";
const WITHOUT_FILES: &str = ":4";

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The last is the one being typed.
    #[arg(last = true)]
    words: Vec<String>,
}

impl Args {
    /// Prints the completions of the last word, one a line, and then the directive for the shell.
    pub(crate) async fn run(self, flags: &ClusterFlags, mut root: clap::Command) -> Result<ExitCode> {
        root.build();
        let (typed, earlier) = self.words.split_last().map_or(("", &[][..]), |(typed, earlier)| (typed, earlier));
        let chosen = earlier.iter().find_map(|word| root.find_subcommand(word));
        let command = chosen.unwrap_or(&root);
        let flag_named = |word: &str| {
            let is_it = |flag: &&clap::Arg| {
                flag.get_long().is_some_and(|long| word.strip_prefix("--") == Some(long))
                    || flag.get_short().is_some_and(|short| word == format!("-{short}"))
            };
            command.get_arguments().find(is_it).filter(|flag| flag.get_action().takes_values())
        };
        let given = |id: &str| {
            let words: Vec<&str> = earlier.iter().flat_map(|word| word.splitn(2, '=')).collect();
            words
                .windows(2)
                .rfind(|pair| flag_named(pair[0]).is_some_and(|flag| flag.get_id() == id))
                .map(|pair| pair[1].to_owned())
        };
        let flags = ClusterFlags {
            kubeconfig: given("kubeconfig").map(Into::into),
            context: given("context"),
            namespace: given("namespace"),
            ..flags.clone()
        };

        let awaited = earlier.last().and_then(|word| flag_named(word));
        let argument = awaited.or(command.get_positionals().next()).filter(|_| !typed.starts_with('-'));
        let candidates = match argument {
            // Ignore errors: with no cluster there is nothing to offer, and nowhere to print why.
            Some(argument) => tokio::time::timeout(TIMEOUT, values(argument, &flags))
                .await
                .ok()
                .and_then(Result::ok)
                .unwrap_or_default(),
            None if chosen.is_some() || typed.starts_with('-') => {
                command.get_arguments().filter_map(|flag| Some(format!("--{}", flag.get_long()?))).collect()
            }
            None => {
                root.get_subcommands().filter(|one| !one.is_hide_set()).map(|one| one.get_name().to_owned()).collect()
            }
        };
        let takes_files =
            argument.is_some_and(|argument| matches!(argument.get_id().as_str(), "file" | "files" | "kubeconfig"));
        let matching =
            candidates.iter().filter(|candidate| candidate.starts_with(typed)).map(|candidate| safe(candidate));
        let lines: Vec<_> = matching.chain([if takes_files { WITH_FILES } else { WITHOUT_FILES }.to_owned()]).collect();
        print(&(lines.join("\n") + "\n"))?;
        Ok(ExitCode::SUCCESS)
    }
}

/// The candidate values of `argument`: names from the cluster or the kubeconfig, or else its fixed choices.
async fn values(argument: &clap::Arg, flags: &ClusterFlags) -> Result<Vec<String>> {
    let client = async || Ok::<_, anyhow::Error>(Cluster::connect(flags).await?.client);
    match argument.get_id().as_str() {
        "pod" => {
            let client = client().await?;
            let namespace = flags.namespace.clone().unwrap_or_else(|| client.default_namespace().into());
            names(Api::<Pod>::namespaced(client, &namespace)).await
        }
        "node" => names(Api::<Node>::all(client().await?)).await,
        "namespace" | "agent_namespace" => names(Api::<Namespace>::all(client().await?)).await,
        "context" => Ok(flags
            .kubeconfig
            .as_ref()
            .map_or_else(Kubeconfig::read, Kubeconfig::read_from)?
            .contexts
            .into_iter()
            .map(|context| context.name)
            .collect()),
        _ => Ok(argument.get_possible_values().iter().map(|value| value.get_name().to_owned()).collect()),
    }
}

/// Lists the names of the objects in `api`.
async fn names<K: Resource<DynamicType = ()> + Clone + serde::de::DeserializeOwned + std::fmt::Debug>(
    api: Api<K>,
) -> Result<Vec<String>> {
    Ok(list_all(&api, ListParams::default()).await?.iter().map(ResourceExt::name_any).collect())
}
