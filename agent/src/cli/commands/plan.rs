//! `plan`: a what-if resize on this node.

use agent_engine::alloc::parse_version;
use agent_engine::alloc::plan::{self, Question};
use agent_engine::ids::PodRef;
use agent_engine::kubelet::config::KubeletVersion;

use agent_text::allocation;
use clap::builder::BoolishValueParser;

use crate::answers::pod::{PodArgument, parse_pod};
use crate::config::StateDir;
use crate::server::client;
use cli_common::new_size::NewSize;
use cli_common::output::Output;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The pod. With no namespace it is the only one of that name, or else the one in `default`
    #[arg(value_name = "NS/POD", value_parser = parse_pod)]
    pod: PodArgument,
    #[command(flatten)]
    size: NewSize,
    /// Break ties toward quiet CPUs, which kubelet does not do [default: as the agent does]
    #[arg(long, env = "PINWARDEN_PREFER_QUIET", value_parser = BoolishValueParser::new())]
    prefer_quiet: bool,
    /// Kubelet's version, such as 1.33 [default: one from 1.34 to 1.37, which resize alike]
    #[arg(long, env = "PINWARDEN_KUBELET_VERSION", value_name = "VERSION", value_parser = version)]
    kubelet_version: Option<KubeletVersion>,
    #[command(flatten)]
    state_dir: StateDir,
    #[command(flatten)]
    output: Output,
}

/// Parses a kubelet version on the command line.
fn version(text: &str) -> Result<KubeletVersion, &'static str> {
    parse_version(text).ok_or("write a version such as 1.33")
}

impl Args {
    /// Runs `pinwarden plan`.
    pub(crate) fn run(self) -> anyhow::Result<()> {
        let PodRef { namespace, name: pod } =
            self.pod.clone().find(&self.state_dir.path).unwrap_or_else(|_| self.pod.in_default());
        let question = Question {
            namespace,
            pod,
            target: self.size.target(),
            cpus: self.size.cpus(),
            prefer_quiet: self.prefer_quiet,
            version: self.kubelet_version,
        };
        let (view, status) = (client::view(&self.state_dir.path)?, client::status(&self.state_dir.path)?);
        self.output.show(&plan::plan(&view, &status, &question)?, |plan| allocation::plan(plan, question.cpus, &view))
    }
}
