//! Queries many agents concurrently.

use std::io::{self, IsTerminal, Write};

use agent_engine::time::format_duration;
use anyhow::{Result, bail};
use futures_util::{StreamExt, stream};

use crate::agent::{Agent, Failure};
use crate::cluster::Cluster;

const ERASE_LINE: &str = "\r\x1b[K";

/// Calls `ask` for each question with the agent on `node_of(question)`, under a timeout. Keeps the questions' order.
pub(crate) async fn ask_each<'q, Q, T>(
    cluster: &Cluster,
    questions: &'q [Q],
    node_of: impl Fn(&Q) -> String,
    ask: impl AsyncFn(&Agent, &'q Q) -> Result<T, Failure>,
) -> Result<Vec<Result<T, Failure>>> {
    let (agents, flags) = (cluster.agents().await?, &cluster.flags);
    let hint = if agents.is_empty() {
        format!(" in the namespace {}; install the chart, or give --agent-namespace", flags.agent_namespace)
    } else {
        String::new()
    };
    let ask_one = async |(index, question): (usize, &'q Q)| {
        let Some(agent) = agents.get(&node_of(question)) else {
            return (index, Err(Failure::Unknown(format!("it has no agent{hint}"))));
        };
        let late = |_| {
            Err(Failure::Unknown(format!(
                "its agent did not answer within {}; see --request-timeout",
                format_duration(flags.request_timeout)
            )))
        };
        (index, tokio::time::timeout(flags.request_timeout, ask(agent, question)).await.unwrap_or_else(late))
    };
    let mut pending = stream::iter(questions.iter().enumerate()).map(ask_one).buffer_unordered(flags.parallel.into());
    let (progress, mut answers) = (Progress(questions.len() > 1 && io::stderr().is_terminal()), Vec::new());
    progress.show(0, questions.len());
    while let Some((index, answer)) = pending.next().await {
        if let Err(Failure::Forbidden(why)) = &answer {
            bail!("{why}{}", cluster.ask_for_the_role());
        }
        answers.push((index, answer));
        progress.show(answers.len(), questions.len());
    }
    answers.sort_by_key(|(index, _)| *index);
    Ok(answers.into_iter().map(|(_, answer)| answer).collect())
}

/// A progress line on the terminal, if enabled. It is erased on drop.
struct Progress(bool);

impl Progress {
    /// Shows how many agents have answered.
    fn show(&self, done: usize, total: usize) {
        self.write(&format!("Asking the agents: {done} of {total}"));
    }

    /// Replaces the progress line with `line`.
    fn write(&self, line: &str) {
        if self.0 {
            // A failure to show progress does not affect the result.
            let _ = write!(io::stderr(), "{ERASE_LINE}{line}");
        }
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        self.write("");
    }
}
