//! Finds credentials for the API server.

use std::path::Path;
use std::time::Duration;

use cli_common::network_error::describe;
use kube::config::{KubeConfigOptions, Kubeconfig};
use kube::{Client, Config};

use crate::config::NodeFlags;
use cli_common::input::{self, InputError, SizeLimit};

const KUBECONFIG_LIMIT: SizeLimit = SizeLimit::mib(4);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
const SERVICE_ACCOUNT: &str = "/var/run/secrets/kubernetes.io/serviceaccount";

/// A client from `--kubeconfig`, else from the pod's service account, else `None`. It connects when first used.
pub(crate) async fn client(flags: &NodeFlags) -> Result<Option<Client>, InputError> {
    let (path, mut config) = match &flags.kubeconfig {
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
    // Callers have their own deadlines and back-off, which hidden retries would stretch.
    config.default_retry = false;
    config.connect_timeout = Some(CONNECT_TIMEOUT);
    Client::try_from(config).map(Some).map_err(|error| InputError::invalid(path, describe(&error)))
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
