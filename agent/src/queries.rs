//! The query port's routes, which serve `kubectl pinwarden`. Nothing here changes the node or attaches a probe.
//!
//! The agent works out each answer and its text, so a plugin of another version can show it.

use std::path::PathBuf;
use std::sync::Arc;

use agent_engine::alloc::parse_version;
use agent_engine::alloc::plan::{self, PlanError, Question, Target};
use agent_engine::explain::Explanation;
use agent_engine::ids::{ContainerName, Namespace, PodName, PodRef};
use agent_engine::labels::LabelSelector;
use agent_engine::quantity::Quantity;
use agent_engine::report::Scope;
use agent_engine::scenario;
use agent_text::report::Fleet;
use agent_text::{Detail, Zone};
use cli_common::moment::{Asked, parse_zone};

use agent_engine::text::escape_json;
use agent_engine::view::Source;
use anyhow::{Context, Result, anyhow};
use axum::Router;
use axum::body::Bytes;
use axum::extract::{DefaultBodyLimit, Query};
use axum::http::{StatusCode, header};
use axum::response::IntoResponse;
use axum::routing::{MethodFilter, on};
use serde::{Deserialize, Serialize};
use serde_json::json;
use tokio::sync::Semaphore;

use crate::answers::diagnosis::{self, Diagnosis};
use crate::answers::{AgentState, pod, report};
use crate::config::NodeFlags;
use crate::journal::UnwrittenStalls;
use crate::published::{Latest, Published};

/// The largest request body, which is the pod manifest sent to `/v1/fit`.
const BODY_LIMIT: usize = 1 << 20;
/// How many queries may wait or run. Others are refused at once.
const QUEUE_LIMIT: usize = 16;

#[derive(Deserialize)]
struct Parameters {
    namespace: Option<Namespace>,
    pod: Option<PodName>,
    container: Option<ContainerName>,
    cpus: Option<String>,
    pod_cpus: Option<String>,
    memory: Option<String>,
    kubelet: Option<String>,
    since: Option<String>,
    until: Option<String>,
    at: Option<String>,
    zone: Option<String>,
    selector: Option<LabelSelector>,
    #[serde(default)]
    verbose: bool,
}

struct Request {
    published: Published,
    parameters: Parameters,
    body: Bytes,
    node: Arc<Node>,
}

/// Where the answers come from, besides the latest judgement.
struct Node {
    flags: NodeFlags,
    state_dir: PathBuf,
    unwritten: UnwrittenStalls,
}

type Handler = fn(&Request) -> Result<String>;

/// The routes of the query port.
pub fn routes(latest: &Latest, flags: &NodeFlags, state_dir: PathBuf, unwritten: UnwrittenStalls) -> Router {
    const ROUTES: [(&str, MethodFilter, Handler); 9] = [
        ("/v1/status", MethodFilter::GET, |request| to_json(&request.published.dated_status())),
        ("/v1/snapshot", MethodFilter::GET, |request| to_json(&request.published.snapshot())),
        ("/v1/explain", MethodFilter::GET, Request::explain_with_text),
        ("/v1/stall-report", MethodFilter::GET, Request::stalls),
        ("/v1/stall-trace", MethodFilter::GET, |request| Ok(agent_text::perfetto_trace(&request.explain()?))),
        ("/v1/report", MethodFilter::GET, Request::report),
        ("/v1/doctor", MethodFilter::GET, |request| {
            json_with_text(
                &Diagnosis::of_agent(&request.node.flags, &request.published.dated_status()),
                diagnosis::as_text,
            )
        }),
        ("/v1/plan", MethodFilter::GET, Request::plan),
        ("/v1/fit", MethodFilter::POST, Request::fit),
    ];
    // One at a time, since an answer can hold the whole journal in memory.
    let (node, permit) = (Arc::new(Node { flags: flags.clone(), state_dir, unwritten }), Arc::new(Semaphore::new(1)));
    let places = Arc::new(Semaphore::new(QUEUE_LIMIT));
    let router = ROUTES.into_iter().fold(Router::new(), |router, (path, method, answer)| {
        let (latest, node, permit, places) = (latest.clone(), node.clone(), permit.clone(), places.clone());
        let handler = move |Query(parameters): Query<Parameters>, body: Bytes| async move {
            let Ok(_place) = places.try_acquire() else {
                let why = "the agent is busy with other queries; try again in a moment";
                return (StatusCode::SERVICE_UNAVAILABLE, [(header::RETRY_AFTER, "1")], why).into_response();
            };
            let permit = permit.acquire_owned().await;
            let Some(published) = latest.get() else {
                return (
                    StatusCode::SERVICE_UNAVAILABLE,
                    "the agent has not judged the node yet; try again in a moment",
                )
                    .into_response();
            };
            let work = move || (answer(&Request { published, parameters, body, node }), permit).0;
            match tokio::task::spawn_blocking(work).await.unwrap_or_else(|error| Err(error.into())) {
                Ok(json) => ([(header::CONTENT_TYPE, "application/json")], json).into_response(),
                Err(error) if is_unavailable(&error) => {
                    (StatusCode::SERVICE_UNAVAILABLE, format!("{error:#}")).into_response()
                }
                Err(error) => (StatusCode::UNPROCESSABLE_ENTITY, format!("{error:#}")).into_response(),
            }
        };
        router.route(path, on(method, handler))
    });
    router.layer(DefaultBodyLimit::max(BODY_LIMIT))
}

/// Whether the query failed because the node's state is unknown, and not because the query was wrong.
fn is_unavailable(error: &anyhow::Error) -> bool {
    matches!(error.downcast_ref(), Some(PlanError::Blind(_)))
}

/// Serializes a query's result.
fn to_json(result: &impl Serialize) -> Result<String> {
    Ok(escape_json(serde_json::to_string(result)?))
}

/// Serializes `result` together with its text rendering.
fn json_with_text<T: Serialize>(result: &T, as_text: impl FnOnce(&T) -> String) -> Result<String> {
    to_json(&json!({"text": as_text(result), "result": result}))
}

impl Request {
    /// The pod that the query's parameters name.
    fn pod(&self) -> Result<PodRef> {
        let named = self.parameters.namespace.clone().zip(self.parameters.pod.clone());
        named.map(|(namespace, name)| PodRef { namespace, name }).context("give namespace and pod")
    }

    /// The time zone that the query asks for.
    fn zone(&self) -> Result<Zone> {
        self.parameters.zone.as_deref().map_or(Ok(Zone::UTC), parse_zone).map_err(|problem| anyhow!(problem))
    }

    /// The period or the moment that the query asks about.
    fn asked(&self) -> Result<Asked> {
        let Parameters { since, until, at, .. } = &self.parameters;
        Asked::read(since.as_deref().context("give since")?, until.as_deref(), at.as_deref(), &self.zone()?)
    }

    /// Builds the explanation of the pod that the query names.
    fn explain(&self) -> Result<Explanation> {
        let (agent, asked) = (AgentState::of(&self.published, &self.node.unwritten), self.asked()?);
        pod::explain(&self.node.state_dir, Ok(agent), self.pod()?, |present| asked.when(present))
    }

    /// Answers an `explain` query, with its JSON and its text.
    fn explain_with_text(&self) -> Result<String> {
        let (detail, zone) = (if self.parameters.verbose { Detail::Verbose } else { Detail::OneScreen }, self.zone()?);
        json_with_text(&self.explain()?, |explanation| agent_text::explanation_text(explanation, detail, &zone))
    }

    /// Answers a `stalls` query.
    fn stalls(&self) -> Result<String> {
        let (explanation, zone) = (self.explain()?, self.zone()?);
        json_with_text(&pod::Stalls::from(&explanation), |_| agent_text::stalls_text(&explanation, &zone))
    }

    /// Answers a `report` query.
    fn report(&self) -> Result<String> {
        let (Node { state_dir, unwritten, .. }, zone) = (&*self.node, self.zone()?);
        let scope = Scope { namespace: self.parameters.namespace.clone(), selector: self.parameters.selector.clone() };
        let nodes = [report::read(state_dir, Some(&self.published.status), unwritten.records(), self.asked()?, scope)?];
        json_with_text(&nodes[0], |_| Fleet::new(&nodes, &[], &zone).text())
    }

    /// Answers whether a container's resize would succeed.
    fn plan(&self) -> Result<String> {
        let (Published { view, status, .. }, Parameters { container, cpus, pod_cpus, kubelet, .. }) =
            (&self.published, &self.parameters);
        let (PodRef { namespace, name: pod }, cpus): (_, Quantity) =
            (self.pod()?, pod_cpus.as_deref().or(cpus.as_deref()).context("give cpus")?.parse()?);
        let version = kubelet.as_deref().and_then(parse_version);
        let target = if pod_cpus.is_some() { Target::Pod } else { Target::Container(container.clone()) };
        let question = Question { namespace, pod, target, cpus, prefer_quiet: false, version };
        json_with_text(&plan::plan(view, status, &question)?, |plan| agent_text::allocation::plan(plan, cpus, view))
    }

    /// Answers whether the pod in the request's body would be admitted.
    fn fit(&self) -> Result<String> {
        let (Published { view, status, .. }, Parameters { memory, kubelet, .. }) = (&self.published, &self.parameters);
        let (version, memory) =
            (kubelet.as_deref().and_then(parse_version), memory.as_deref().map(str::parse).transpose()?);
        anyhow::ensure!(view.is_up(Source::Pods), PlanError::Blind("which pods are on the node"));
        let step = plan::fit(view, status, scenario::read_pod(str::from_utf8(&self.body)?)?, version, memory)?;
        to_json(&json!({"mode": view.mode, "result": step}))
    }
}
