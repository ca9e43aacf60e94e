//! What each listener serves.

use agent_engine::status::Status;
use agent_engine::text::escape_json;
use axum::Router;
use axum::http::{HeaderMap, StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::routing::{MethodRouter, get};
use serde::Serialize;

use crate::journal::stalls::UnwrittenStalls;
use crate::metrics::{Format, Metrics};
use crate::published::{Latest, Published};

pub(super) const STATUS: &str = "/v1/status";
pub(super) const VIEW: &str = "/v1/view";
pub(super) const SNAPSHOT: &str = "/v1/snapshot";
pub(super) const STALLS: &str = "/v1/stalls";

const NOT_READY: (StatusCode, &str) = (StatusCode::SERVICE_UNAVAILABLE, "the agent has not judged the node yet\n");

/// The TCP listener's routes: metrics, health and readiness.
pub(super) fn public(latest: &Latest, metrics: Metrics) -> Router {
    let health = route(latest, |published, _| match published {
        Some(published) if published.status.stale => {
            let why = format!("the agent has not judged the node for over {} s\n", Status::STALE_AFTER.as_secs());
            (StatusCode::SERVICE_UNAVAILABLE, why).into_response()
        }
        _ => "ok\n".into_response(),
    });
    let readiness = route(latest, |published, _| published.map(|_| "ok\n").ok_or(NOT_READY).into_response());
    let clock = latest.clone();
    let scrape = route(latest, move |published, headers| {
        let accept = headers.get(header::ACCEPT).and_then(|value| value.to_str().ok());
        let format = Format::accepted(accept.unwrap_or_default());
        let page = metrics.render(published.as_ref().map(|published| &*published.status), clock.now(), format);
        ([(header::CONTENT_TYPE, format.content_type())], page).into_response()
    });
    Router::new().route("/metrics", scrape).route("/healthz", health).route("/readyz", readiness)
}

/// The Unix socket's routes, whose replies name processes.
pub(super) fn private(latest: &Latest, stalls: UnwrittenStalls) -> Router {
    Router::new()
        .route(STATUS, json(latest, |published| published.dated_status()))
        .route(VIEW, json(latest, |published| published.view))
        .route(SNAPSHOT, json(latest, |published| published.snapshot()))
        .route(STALLS, json(latest, move |_| stalls.records()))
}

/// A GET route that serves what `pick` takes from the latest judgement as JSON, or 503 before the first one.
fn json<T: Serialize + 'static>(
    latest: &Latest,
    pick: impl Fn(Published) -> T + Clone + Send + Sync + 'static,
) -> MethodRouter {
    route(latest, move |published, _| match published.map(|published| serde_json::to_string(&pick(published))) {
        Some(Ok(json)) => ([(header::CONTENT_TYPE, "application/json")], escape_json(json)).into_response(),
        Some(Err(error)) => (StatusCode::INTERNAL_SERVER_ERROR, error.to_string()).into_response(),
        None => NOT_READY.into_response(),
    })
}

/// A GET route whose handler gets the latest judgement and the request's headers.
fn route(
    latest: &Latest,
    answer: impl Fn(Option<Published>, HeaderMap) -> Response + Clone + Send + Sync + 'static,
) -> MethodRouter {
    let latest = latest.clone();
    get(move |headers| std::future::ready(answer(latest.get(), headers)))
}
