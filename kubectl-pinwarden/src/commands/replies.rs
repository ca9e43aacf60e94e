//! Prints what several agents answer, and names those that did not.

use std::process::ExitCode;

use agent_engine::text::Text;
use anyhow::{Result, bail};
use cli_common::exit::UNDECIDED;
use cli_common::moment::{Asked, ZoneFlag};
use cli_common::output::Output;
use serde_json::{Value, json};

use crate::agent::{Failure, TextAndResult};

pub(super) struct Reply {
    pub node: String,
    /// `NAMESPACE/NAME`, if the query was about a pod.
    pub pod: Option<String>,
    pub answer: Result<TextAndResult, Failure>,
}

/// The query parameters for the time asked about, and for the zone in which the agent is to show times.
pub(super) fn time_parameters(asked: Asked, zone: &ZoneFlag) -> Vec<(&'static str, Option<String>)> {
    asked.parameters().into_iter().chain([("zone", Some(zone.portable()))]).collect()
}

/// Escapes each line of an agent's text for the terminal. The agent should have done so, but is not trusted to.
pub(super) fn safe(text: &str) -> String {
    text.lines().map(|line| Text::from(line).to_string()).collect::<Vec<_>>().join("\n")
}

/// Prints a single reply as the node's own command would or, if `is_plural`, a list. Exits 3 if any query failed,
/// except that an agent's rejection of a single query is an error.
pub(super) fn show(replies: &[Reply], is_plural: bool, output: Output) -> Result<ExitCode> {
    if let ([Reply { answer: Err(refusal @ Failure::Refused(_)), node, .. }], false) = (replies, is_plural) {
        bail!("{node}: {}", refusal.reason().raw());
    }
    let item = |Reply { node, pod, answer }: &Reply| match answer {
        Ok(answer) if !is_plural => answer.result.clone(),
        Ok(answer) => json!({"node": node, "pod": pod, "result": answer.result}),
        Err(failure) => json!({"node": node, "pod": pod, "unknown": failure.reason()}),
    };
    let items: Vec<Value> = replies.iter().map(item).collect();
    let json = if let ([only], false) = (&items[..], is_plural) { only.clone() } else { json!({"items": items}) };
    let paragraph = |Reply { node, pod, answer }: &Reply| match answer {
        Ok(answer) => safe(&answer.text),
        Err(failure) => safe(&format!(
            "{}{node} is unknown: {}",
            pod.as_ref().map(|pod| format!("{pod}: its node ")).unwrap_or_default(),
            failure.reason()
        )),
    };
    output.show(&json, |_| replies.iter().map(paragraph).collect::<Vec<_>>().join("\n\n---\n"))?;
    Ok(if replies.iter().any(|reply| reply.answer.is_err()) { UNDECIDED.into() } else { ExitCode::SUCCESS })
}
