//! Queries one agent, over a port-forward that opens no local port.

use std::time::Duration;

use agent_engine::status::Status;
use agent_engine::text::Text;
use http::{Method, Request, StatusCode, header};
use http_body_util::{BodyExt, Full, Limited};
use hyper::body::Bytes;
use hyper_util::rt::TokioIo;
use k8s_openapi::api::core::v1::Pod;
use kube::{Api, ResourceExt};
use serde::Deserialize;
use serde::de::DeserializeOwned;

use crate::from_metrics;
use cli_common::network_error::describe;

const RESPONSE_LIMIT_MIB: usize = 256;
/// How long to wait for kubelet's error, which it sends only after closing the stream of a port it cannot reach.
const REASON_TIMEOUT: Duration = Duration::from_millis(500);
pub(crate) const ONLY_METRICS: &str = "its agent is older, or has queries turned off, and gives only its metrics";

#[derive(Clone, Debug)]
pub(crate) enum Failure {
    /// The user may not forward ports, to this agent or any other.
    Forbidden(String),
    /// The agent rejected the query, with this reason.
    Refused(String),
    /// The agent gave no usable answer, so the node's state is unknown.
    Unknown(String),
}

impl Failure {
    /// Why the query to an agent failed.
    pub(crate) fn reason(&self) -> Text {
        let (Self::Forbidden(why) | Self::Refused(why) | Self::Unknown(why)) = self;
        Text::message(why)
    }
}

/// A query's result as JSON, with the agent's own text for it.
#[derive(Deserialize)]
pub(crate) struct TextAndResult {
    pub text: String,
    pub result: serde_json::Value,
}

/// Builds the URL path `/v1/NAME`, with a query string of the parameters that have a value.
pub(crate) fn route(name: &str, parameters: &[(&str, Option<&str>)]) -> String {
    let given = parameters.iter().filter_map(|&(name, value)| Some((name, value?)));
    format!("/v1/{name}?{}", form_urlencoded::Serializer::new(String::new()).extend_pairs(given).finish())
}

#[derive(Clone)]
pub(crate) struct Agent {
    api: Api<Pod>,
    name: String,
    is_running: bool,
    queries: Option<u16>,
    metrics: Option<u16>,
}

impl Agent {
    /// A handle for querying the agent in `pod`.
    pub(crate) fn new(api: Api<Pod>, pod: &Pod) -> Self {
        let ports =
            || pod.spec.iter().flat_map(|spec| &spec.containers).flat_map(|container| container.ports.iter().flatten());
        let port = |name| ports().find(|port| port.name.as_deref() == Some(name))?.container_port.try_into().ok();
        Self {
            api,
            name: pod.name_any(),
            is_running: Self::is_running(pod),
            queries: port("queries"),
            metrics: port("metrics"),
        }
    }

    /// Whether the agent's pod is running.
    pub(crate) fn is_running(pod: &Pod) -> bool {
        pod.status.as_ref().and_then(|status| status.phase.as_deref()) == Some("Running")
    }

    /// Whether the agent's pod has a query port.
    pub(crate) fn takes_queries(&self) -> bool {
        self.queries.is_some()
    }

    /// Fetches the node's status, or reconstructs it from the metrics if the agent has no query port.
    pub(crate) async fn status(&self, node: &str) -> Result<Status, Failure> {
        match self.metrics.filter(|_| !self.takes_queries()) {
            Some(port) => {
                from_metrics::status(node, &String::from_utf8_lossy(&self.request(port, "/metrics", None).await?))
                    .map_err(Failure::Unknown)
            }
            None => self.ask("/v1/status", None).await,
        }
    }

    /// Sends a query to the agent's query port, and parses the JSON response.
    pub(crate) async fn ask<T: DeserializeOwned>(&self, route: &str, body: Option<&str>) -> Result<T, Failure> {
        let port = self
            .queries
            .ok_or_else(|| Failure::Unknown(format!("{ONLY_METRICS}; upgrade it, with the chart's queries.enabled")))?;
        let unreadable = |error| {
            Failure::Unknown(format!(
                "its agent's answer cannot be read ({error}); use a plugin of the agent's version"
            ))
        };
        serde_json::from_slice(&self.request(port, route, body).await?).map_err(unreadable)
    }

    /// Sends a GET, or with a `body` a POST, over a new port-forward, and returns the response's body.
    async fn request(&self, port: u16, route: &str, body: Option<&str>) -> Result<Bytes, Failure> {
        let unreached = |why: String| Failure::Unknown(format!("its agent {} cannot be reached: {why}", self.name));
        if !self.is_running {
            return Err(Failure::Unknown(format!("its agent {} is not running", self.name)));
        }
        let mut forwarder = self.api.portforward(&self.name, &[port]).await.map_err(|error| match &error {
            // Kubelet can also refuse the API server with a 403, but that one names no pod.
            kube::Error::Api(status)
                if status.code == StatusCode::FORBIDDEN
                    && status.details.as_ref().is_some_and(|details| details.kind == "pods") =>
            {
                Failure::Forbidden(describe(&error))
            }
            _ => unreached(describe(&error)),
        })?;
        let (Some(stream), Some(reason)) = (forwarder.take_stream(port), forwarder.take_error(port)) else {
            return Err(unreached("the port was not forwarded".into()));
        };
        let exchange = async {
            let (mut sender, connection) = hyper::client::conn::http1::handshake(TokioIo::new(stream)).await?;
            tokio::spawn(connection);
            let request = Request::builder().method(if body.is_some() { Method::POST } else { Method::GET }).uri(route);
            let request = request
                .header(header::HOST, "localhost")
                .body(Full::<Bytes>::from(body.unwrap_or_default().to_owned()))?;
            let (head, body) = sender.send_request(request).await?.into_parts();
            Ok::<_, Box<dyn std::error::Error + Send + Sync>>((
                head.status,
                Limited::new(body, RESPONSE_LIMIT_MIB << 20).collect().await?.to_bytes(),
            ))
        };
        let (code, answer) = match exchange.await {
            Ok(answer) => answer,
            Err(error) => {
                let reason = tokio::time::timeout(REASON_TIMEOUT, reason).await.ok().flatten();
                return Err(unreached(reason.unwrap_or_else(|| describe(&*error))));
            }
        };
        forwarder.abort();
        let body_text = || String::from_utf8_lossy(&answer).trim().to_owned();
        match code {
            StatusCode::OK => Ok(answer),
            StatusCode::UNPROCESSABLE_ENTITY => Err(Failure::Refused(body_text())),
            StatusCode::NOT_FOUND => Err(Failure::Unknown("its agent is too old for this question; upgrade it".into())),
            _ => Err(Failure::Unknown(format!("its agent answers {code}: {}", body_text()))),
        }
    }
}
