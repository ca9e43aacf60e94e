//! The task that owns the agent's state: it refreshes the view, judges it, and hands out the result.

mod log;
mod state_thread;

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;

use agent_engine::alloc::Audit;
use agent_engine::judge::{Judge, Judgement, RememberedBaseline, Settings};
use agent_engine::status::{Change, Finding};
use agent_engine::time::Duration;
use agent_engine::view::{Mode, Source, SourceState};
use anyhow::Context;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::watch;
use tokio::time::{Instant, sleep_until};

use crate::clock;
use crate::config::NodeFlags;
use crate::enforce::{EnforceFlags, Enforcer};
use crate::journal::Journal;
use crate::journal::stalls::{StallJournal, UnwrittenStalls};
use crate::kube_events::Events;
use crate::metrics::Metrics;
use crate::node::{Enforcement, Pace, ViewKeeper};
use crate::published::{Latest, Published};
use crate::queries;
use crate::server::Server;
use crate::sources::api;
use crate::trace_request::TraceRequest;

/// The timeout for shutting down, well within the grace period that kubelet and systemd give by default.
const STOP_TIMEOUT: Duration = Duration::from_secs(10);

struct Watcher {
    node: ViewKeeper,
    judge: Judge,
}

impl Watcher {
    /// Refreshes the view and judges it once.
    fn step(&mut self, enforcement: Option<&dyn Enforcement>) -> (Published, Vec<Change>) {
        let (view, now) = self.node.refresh(self.judge.settings(), enforcement);
        let judge = Arc::new(self.judge.clone());
        let Judgement { status, changes } = self.judge.judge(&view, now);
        (Published { status: Arc::new(status), view, judge }, changes)
    }
}

/// Watches the node for a while and changes nothing. Gives the last judgement, and the findings that cleared before it.
pub(crate) async fn once(
    flags: &NodeFlags,
    settings: Settings,
    duration: Duration,
) -> anyhow::Result<(Published, Vec<Finding>)> {
    let node = ViewKeeper::open(flags, api::client(flags).await?, Metrics::default()).await;
    let mut watcher = Watcher { node, judge: Judge::new(settings) };
    let mut cleared = Vec::new();
    let mut end = None;
    loop {
        let (published, changes) = watcher.step(None);
        cleared.extend(changes.into_iter().filter_map(|change| match change {
            Change::FindingClosed(finding) => Some(finding),
            _ => None,
        }));
        // From the first judgement, since attaching the probes takes a while.
        let end = *end.get_or_insert_with(|| Instant::now() + duration);
        if Instant::now() >= end {
            return Ok((published, cleared));
        }
        tokio::select! {
            () = watcher.node.changed(Pace::EverySecond) => {}
            () = sleep_until(end) => {}
        }
    }
}

/// The options of `pinwarden run`.
pub(crate) struct AgentOptions {
    pub flags: NodeFlags,
    pub enforce: EnforceFlags,
    pub settings: Settings,
    pub state_dir: PathBuf,
    pub listen: SocketAddr,
    pub query_port: Option<u16>,
}

/// What the `state` thread shares with the server.
struct SharedState {
    publish: watch::Sender<Option<Published>>,
    metrics: Metrics,
    unwritten: UnwrittenStalls,
}

/// Runs the agent until SIGTERM or SIGINT.
pub(crate) async fn agent(options: AgentOptions) -> anyhow::Result<()> {
    let AgentOptions { flags, enforce, state_dir, listen, query_port, .. } = &options;
    anyhow::ensure!(
        enforce.shield.is_empty() || enforce.mode != Mode::Observe,
        "--shield changes the node, so it needs --mode repair or manage"
    );
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let signalled = async {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    };
    let metrics = Metrics::default();
    let mut server = Server::bind(*listen, state_dir)?;
    tracing::info!("pinwarden {} serves http://{}/metrics", env!("CARGO_PKG_VERSION"), server.address());
    let (publish, latest) = Latest::channel(clock::now);
    let unwritten = UnwrittenStalls::default();
    if let Some(port) = *query_port {
        let listening =
            server.listen_for_queries(port, queries::routes(&latest, flags, state_dir.clone(), unwritten.clone()));
        listening
            .with_context(|| format!("cannot listen for queries on port {port}; choose another with --query-port"))?;
    }
    let _serving = server.serve(latest, metrics.clone(), unwritten.clone())?;
    let client = api::client(flags).await?;
    let shared = SharedState { publish, metrics, unwritten };
    let keep_judging = async move |stop| Box::pin(judge_until(stop, options, client, shared)).await;
    state_thread::run_until(signalled, STOP_TIMEOUT, keep_judging).await
}

/// The main loop of the `state` thread.
async fn judge_until(
    mut stop: state_thread::Stop,
    options: AgentOptions,
    client: Option<kube::Client>,
    shared: SharedState,
) -> anyhow::Result<()> {
    let AgentOptions { ref flags, enforce, settings, ref state_dir, .. } = options;
    let SharedState { publish, metrics, unwritten } = shared;
    let mut enforcer = Enforcer::new(&enforce, flags, state_dir, client.clone(), &settings, metrics.clone())?;
    // Before the node, whose files may be dated by a clock that the journal knows to have been stepped since.
    let (mut journal, memory) = Journal::open(state_dir, metrics.clone()).context("cannot start the journal")?;
    let stalls =
        StallJournal::open(state_dir, unwritten, metrics.clone()).context("cannot start the journal of stalls")?;
    let node = tokio::select! {
        node = ViewKeeper::open(flags, client.clone(), metrics.clone()) => node,
        _ = &mut stop => return Ok(()),
    };
    let mut events = Events::start(client, &memory.open_incidents, metrics.clone());
    let mut watcher = Watcher { node, judge: Judge::new(settings) };
    let baselines =
        memory.baselines.into_iter().map(|(key, (container, cpus))| (key, RememberedBaseline { container, cpus }));
    watcher.judge.resume(baselines, memory.open_incidents, clock::now());
    let mut audit = Audit::default();

    loop {
        watcher.node.set_source(Source::Journal, journal.state());
        let requested = TraceRequest::read(state_dir);
        let state =
            requested.as_ref().map_or_else(|error| SourceState::Down(error.to_string().into()), |_| stalls.state());
        watcher.node.set_source(Source::StallJournal, state);
        watcher.node.trace(requested.ok().flatten());
        let (published, changes) = watcher.step(Some(&enforcer));
        let (view, status) = (&published.view, &published.status);
        for write in enforcer.step(view, status, status.at) {
            journal.record_write(&write);
            events.record_write(view, &write);
        }
        if enforcer.wants_pod_resources() {
            watcher.node.query_pod_resources();
        }
        log::changes(&changes);
        log::blindness(publish.borrow().as_ref().map(|last: &Published| last.status.as_ref()), status);
        metrics.record(&changes);
        metrics.record_stalls(status);
        journal.record(status, &changes);
        stalls.record(status);
        events.record(view, &changes);
        for agreement in audit.advance(view) {
            metrics.count_prediction(log::prediction(&agreement));
        }
        let pace = Pace::after(status);
        publish.send_replace(Some(published));
        tokio::select! {
            biased;
            _ = &mut stop => break,
            () = enforcer.woken() => {}
            () = watcher.node.changed(pace) => {}
        }
    }
    // First, since it is the detaching that can be slow.
    journal.close();
    stalls.close();
    drop(watcher);
    tracing::info!("stopped");
    Ok(())
}
