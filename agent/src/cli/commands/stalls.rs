//! `stalls`: when a pod's CPUs were taken from it, and by whom.

use std::path::Path;
use std::process::ExitCode;
use std::thread::sleep;
use std::time::Instant;

use agent_engine::explain::When;
use agent_engine::ids::PodRef;
use agent_engine::stalls::Period;
use agent_engine::time::{Duration, Timestamp, format_duration};
use anyhow::{bail, ensure};

use crate::answers::AgentState;
use crate::answers::pod::{self, PodArgument, Stalls, parse_pod};
use crate::config::StateDir;
use crate::server::client;
use crate::trace_request::TraceRequest;
use cli_common::moment::{Asked, ZoneFlag, parse_span};
use cli_common::output::{self, Output};

/// The agent looks for a request once a second, and then loads the probes.
const ATTACH_TIMEOUT: Duration = Duration::from_secs(20);
const POLL: Duration = Duration::from_millis(200);

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The pod. Its namespace can be left out if no other has that name
    #[arg(value_name = "NS/POD", value_parser = parse_pod)]
    pod: PodArgument,
    /// From when to look: a span such as 90m, a time such as 02:10, or a Grafana link
    #[arg(long, env = "PINWARDEN_SINCE", value_name = "WHEN", default_value = "1h")]
    since: String,
    /// Until when to look [default: now]
    #[arg(long, value_name = "WHEN")]
    until: Option<String>,
    #[command(flatten)]
    zone: ZoneFlag,
    /// Time its interrupts for this long from now, and show that time. Starting and ending interrupts every CPU
    #[arg(long, value_name = "SPAN", value_parser = parse_span, conflicts_with = "until")]
    trace: Option<Duration>,
    #[command(flatten)]
    state_dir: StateDir,
    /// How to print the result; trace is a file for Perfetto
    #[arg(long, short, value_name = "FORMAT", env = "PINWARDEN_OUTPUT", default_value = "text")]
    output: StallFormat,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum StallFormat {
    Text,
    Json,
    Trace,
}

impl Args {
    /// Runs `pinwarden stalls`.
    pub(crate) fn run(self) -> anyhow::Result<ExitCode> {
        let dir = &self.state_dir.path;
        let (zone, found) = (&self.zone.time_zone, self.pod.find(dir)?);
        let asked = Asked::read(&self.since, self.until.as_deref(), None, zone)?;
        let traced = self.trace.map(|length| trace(dir, &found, length)).transpose()?;
        let when = |present| traced.map_or_else(|| asked.when(present), |period| Ok(When::Between(period)));
        let explanation = pod::explain(dir, AgentState::query(dir), found, when)?;
        let answer = Stalls::from(&explanation);
        let show = |format| Output { format }.show(&answer, |_| agent_text::stalls_text(&explanation, zone));
        match self.output {
            StallFormat::Text => show(output::Format::Text)?,
            StallFormat::Json => show(output::Format::Json)?,
            StallFormat::Trace => output::print(&agent_text::perfetto_trace(&explanation))?,
        }
        Ok(ExitCode::SUCCESS)
    }
}

/// Has the agent trace the pod's interrupts for `length`, and returns the period that was traced.
fn trace(state_dir: &Path, pod: &PodRef, length: Duration) -> anyhow::Result<Period> {
    // The time of the agent's last judgement, if the pod's interrupts were being traced then.
    let timed_at = || {
        let mut status = client::status(state_dir)?;
        status.containers.retain(|one| one.subject.is_in(pod));
        ensure!(!status.containers.is_empty(), "{pod} has no running container with exclusive CPUs on this node");
        let mut watched = status.containers.iter().filter_map(|one| one.stalls.as_ref());
        Ok(watched.any(|stalls| stalls.interrupts_timed).then_some(status.at))
    };
    timed_at()?;
    let (_request, asked) = (TraceRequest::make(state_dir, pod)?, Instant::now());
    let from = loop {
        if let Some(at) = timed_at()? {
            break at;
        }
        let view = client::view(state_dir)?;
        if let Some(why) = view.tracing_refused.filter(|_| view.has_trace_request) {
            bail!("interrupts cannot be timed: {why}");
        }
        ensure!(asked.elapsed() < ATTACH_TIMEOUT, "the agent has not begun to time interrupts; see `pinwarden status`");
        sleep(POLL);
    };
    eprintln!("Timing the interrupts of {pod} for {}", format_duration(length));
    sleep(length);
    let (to, ended) = (Timestamp::now(), Instant::now());
    while ended.elapsed() < ATTACH_TIMEOUT && client::status(state_dir)?.at <= to {
        sleep(POLL);
    }
    Ok(Period { from, to })
}
