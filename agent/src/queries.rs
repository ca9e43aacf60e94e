//! What the listener for queries serves to `kubectl pinwarden`. Nothing here changes the node or attaches a probe.
//!
//! The agent works out each answer and its text, so a plugin of another version can show it.

use std::path::PathBuf;
use std::sync::Arc;

use agent_cli::moment::{self, Moment, parse_moment};
use agent_engine::alloc::parse_version;
use agent_engine::alloc::plan::{self, PlanError, Question};
use agent_engine::explain::Explanation;
use agent_engine::ids::{ContainerName, Namespace, PodName};
use agent_engine::quantity::Quantity;
use agent_engine::status::{Status, Verdict};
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
use crate::answers::{pod, report};
use crate::clock;
use crate::config::NodeFlags;
use crate::published::{Latest, Published, STALE_AFTER, is_stale};

/// For the pod that is to fit.
const BODY_LIMIT: usize = 1 << 20;

#[derive(Deserialize)]
struct Parameters {
    namespace: Option<Namespace>,
    pod: Option<PodName>,
    container: Option<ContainerName>,
    cpus: Option<String>,
    memory: Option<String>,
    kubelet: Option<String>,
    since: Option<String>,
    until: Option<String>,
    at: Option<String>,
}

struct Asked {
    published: Published,
    parameters: Parameters,
    body: Bytes,
    node: Arc<(NodeFlags, PathBuf)>,
}

type Answer = fn(&Asked) -> Result<String>;

pub(crate) fn routes(latest: &Latest, node: &NodeFlags, state_dir: PathBuf) -> Router {
    const ROUTES: [(&str, MethodFilter, Answer); 9] = [
        ("/v1/status", MethodFilter::GET, |asked| plain(&asked.status())),
        ("/v1/snapshot", MethodFilter::GET, |asked| plain(&asked.current()?.snapshot())),
        ("/v1/explain", MethodFilter::GET, |asked| told(&asked.explain()?, agent_text::explanation_text)),
        ("/v1/stall-report", MethodFilter::GET, Asked::stalls),
        ("/v1/stall-trace", MethodFilter::GET, |asked| Ok(agent_text::perfetto_trace(&asked.explain()?))),
        ("/v1/report", MethodFilter::GET, Asked::report),
        ("/v1/doctor", MethodFilter::GET, |asked| {
            told(&Diagnosis::of_agent(&asked.node.0, &asked.status()), diagnosis::as_text)
        }),
        ("/v1/plan", MethodFilter::GET, Asked::plan),
        ("/v1/fit", MethodFilter::POST, Asked::fit),
    ];
    // One at a time, since an answer can hold the whole journal in memory.
    let (node, turn) = (Arc::new((node.clone(), state_dir)), Arc::new(Semaphore::new(1)));
    let router = ROUTES.into_iter().fold(Router::new(), |router, (path, method, answer)| {
        let (latest, node, turn) = (latest.clone(), node.clone(), turn.clone());
        let handler = move |Query(parameters): Query<Parameters>, body: Bytes| async move {
            let turn = turn.acquire_owned().await;
            let Some(published) = latest.borrow().clone() else {
                return (
                    StatusCode::SERVICE_UNAVAILABLE,
                    "the agent has not judged the node yet; try again in a moment",
                )
                    .into_response();
            };
            let work = move || (answer(&Asked { published, parameters, body, node }), turn).0;
            match tokio::task::spawn_blocking(work).await.unwrap_or_else(|error| Err(error.into())) {
                Ok(json) => ([(header::CONTENT_TYPE, "application/json")], json).into_response(),
                Err(error) if is_the_nodes_fault(&error) => {
                    (StatusCode::SERVICE_UNAVAILABLE, format!("{error:#}")).into_response()
                }
                Err(error) => (StatusCode::UNPROCESSABLE_ENTITY, format!("{error:#}")).into_response(),
            }
        };
        router.route(path, on(method, handler))
    });
    router.layer(DefaultBodyLimit::max(BODY_LIMIT))
}

#[derive(Debug, thiserror::Error)]
#[error("the agent has stopped judging the node; see its log")]
struct Stale;

/// Then the node is unknown, and nothing was wrong with the question.
fn is_the_nodes_fault(error: &anyhow::Error) -> bool {
    error.is::<Stale>() || matches!(error.downcast_ref(), Some(PlanError::Blind(_)))
}

fn plain(result: &impl Serialize) -> Result<String> {
    Ok(escape_json(serde_json::to_string(result)?))
}

fn told<T: Serialize>(result: &T, as_text: impl FnOnce(&T) -> String) -> Result<String> {
    plain(&json!({"text": as_text(result), "result": result}))
}

impl Asked {
    /// The asker's clock cannot tell that a judgement is old.
    fn status(&self) -> Status {
        let mut status = Status::clone(&self.published.status);
        if is_stale(&status, clock::now()) {
            status.blind.push(format!("the agent has not judged the node for over {} s", STALE_AFTER.as_secs()).into());
            status
                .containers
                .iter_mut()
                .filter(|one| one.verdict != Verdict::Exempt)
                .for_each(|one| one.verdict = Verdict::Unknown);
        }
        status.shifted(clock::to_wall())
    }

    fn pod(&self) -> Result<pod::Pod> {
        self.parameters.namespace.clone().zip(self.parameters.pod.clone()).context("give namespace and pod")
    }

    fn moments(&self) -> Result<(Moment, Option<Moment>, Option<Moment>)> {
        let read =
            |text: &Option<String>| text.as_deref().map(parse_moment).transpose().map_err(|problem| anyhow!(problem));
        Ok((
            read(&self.parameters.since)?.context("give since")?,
            read(&self.parameters.until)?,
            read(&self.parameters.at)?,
        ))
    }

    fn explain(&self) -> Result<Explanation> {
        let (since, until, at) = self.moments()?;
        pod::explain(&self.node.1, self.pod()?, |present| moment::when_at(at, since, until, present))
    }

    fn stalls(&self) -> Result<String> {
        let explanation = self.explain()?;
        told(&pod::Stalls::from(&explanation), |_| agent_text::stalls_text(&explanation))
    }

    fn report(&self) -> Result<String> {
        let (since, until, _) = self.moments()?;
        let mut answer = report::Answer::read(&self.node.1, since, until)?;
        self.parameters.namespace.iter().for_each(|namespace| answer.keep_only(namespace));
        told(&answer, report::as_text)
    }

    /// Its view, unless that is too old to predict by.
    fn current(&self) -> Result<&Published> {
        anyhow::ensure!(!is_stale(&self.published.status, clock::now()), Stale);
        Ok(&self.published)
    }

    fn plan(&self) -> Result<String> {
        let (Published { view, status, .. }, Parameters { container, cpus, kubelet, .. }) =
            (self.current()?, &self.parameters);
        let ((namespace, pod), cpus): (_, Quantity) = (self.pod()?, cpus.as_deref().context("give cpus")?.parse()?);
        let version = kubelet.as_deref().and_then(parse_version);
        let question = Question { namespace, pod, container: container.clone(), cpus, prefer_quiet: false, version };
        told(&plan::plan(view, status, &question)?, |plan| agent_text::allocation::plan(plan, cpus, view))
    }

    fn fit(&self) -> Result<String> {
        let (Published { view, status, .. }, Parameters { memory, kubelet, .. }) = (self.current()?, &self.parameters);
        let (version, memory) =
            (kubelet.as_deref().and_then(parse_version), memory.as_deref().map(str::parse).transpose()?);
        anyhow::ensure!(view.is_up(Source::Pods), PlanError::Blind("which pods are on the node"));
        let step = plan::fit(view, status, serde_json::from_slice(&self.body)?, version, memory)?;
        plain(&json!({"mode": view.mode, "result": step}))
    }
}
