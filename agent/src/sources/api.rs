//! The client of the API server: its credentials, and a connection that notices when it is dead.

use std::path::Path;
use std::time::Duration;

use cli_common::network_error::describe;
use hyper_rustls::{FixedServerNameResolver, HttpsConnectorBuilder};
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::{TokioExecutor, TokioTimer};
use kube::client::ConfigExt;
use kube::config::{KubeConfigOptions, Kubeconfig};
use kube::{Client, Config};
use tower::{BoxError, ServiceBuilder};

use crate::config::NodeFlags;
use cli_common::input::{self, InputError, SizeLimit};

const KUBECONFIG_LIMIT: SizeLimit = SizeLimit::mib(4);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// As in client-go: a connection that has been silent for 30 s gets an HTTP/2 ping, and has 15 s to answer.
const IDLE_BEFORE_PING: Duration = Duration::from_secs(30);
const PING_TIMEOUT: Duration = Duration::from_secs(15);
const SERVICE_ACCOUNT: &str = "/var/run/secrets/kubernetes.io/serviceaccount";

/// A client from `--kubeconfig`, else from the pod's service account, else `None`. It connects when first used.
pub(crate) async fn client(flags: &NodeFlags) -> Result<Option<Client>, InputError> {
    let (path, config) = match &flags.kubeconfig {
        Some(path) => (path.as_path(), from_file(path).await?),
        None => match Config::incluster() {
            Ok(config) => (Path::new(SERVICE_ACCOUNT), config),
            // Kubelet sets the server's address in every pod, also in those that are given no credentials.
            Err(_) if !Path::new(SERVICE_ACCOUNT).exists() => return Ok(None),
            Err(error) => {
                tracing::warn!("the pod's credentials for the API server cannot be used: {}", describe(&error));
                return Ok(None);
            }
        },
    };
    connect(&config).map(Some).map_err(|error| InputError::invalid(path, describe(&*error)))
}

/// Builds a client of the API server that uses HTTP/2 pings to notice a dead connection, and refuses a proxy. It never
/// retries, since callers have their own deadlines and back-off.
fn connect(config: &Config) -> Result<Client, BoxError> {
    const PROBES: u32 = 3;
    if config.proxy_url.is_some() {
        return Err("the agent cannot use a proxy; add the API server to NO_PROXY, or remove proxy-url".into());
    }
    let mut tcp = HttpConnector::new();
    tcp.enforce_http(false);
    tcp.set_connect_timeout(Some(CONNECT_TIMEOUT));
    // For a load balancer that speaks only HTTP/1.1, which has no ping.
    tcp.set_keepalive(Some(IDLE_BEFORE_PING));
    tcp.set_keepalive_interval(Some(PING_TIMEOUT / PROBES));
    tcp.set_keepalive_retries(Some(PROBES));
    let mut tls = HttpsConnectorBuilder::new().with_tls_config(config.rustls_client_config()?).https_or_http();
    if let Some(name) = &config.tls_server_name {
        tls = tls.with_server_name_resolver(FixedServerNameResolver::new(name.clone().try_into()?));
    }
    let http = hyper_util::client::legacy::Client::builder(TokioExecutor::new())
        .timer(TokioTimer::new())
        .pool_timer(TokioTimer::new())
        .http2_keep_alive_interval(IDLE_BEFORE_PING)
        .http2_keep_alive_timeout(PING_TIMEOUT)
        .http2_keep_alive_while_idle(true)
        .build(tls.enable_all_versions().wrap_connector(tcp));
    let layers = ServiceBuilder::new().layer(config.base_uri_layer()).option_layer(config.auth_layer()?);
    let service = layers.layer(config.extra_headers_layer()?).map_err(BoxError::from).service(http);
    Ok(Client::new(service, config.default_namespace.clone()))
}

/// Loads a client configuration from a kubeconfig file.
async fn from_file(path: &Path) -> Result<Config, InputError> {
    // Check the size first: `kube` reads the file itself, to resolve the paths in it, and has no size limit.
    input::read_bytes(path, KUBECONFIG_LIMIT)?;
    // A YAML error quotes the lines around it, which here can hold a key.
    let invalid = |error| InputError::invalid(path, describe(&error).lines().next().unwrap_or_default());
    let file = Kubeconfig::read_from(path).map_err(invalid)?;
    Config::from_custom_kubeconfig(file, &KubeConfigOptions::default()).await.map_err(invalid)
}
