//! Gathers kubelet's file, drop-ins and flags.

use std::path::Path;

use agent_engine::kubelet::config::{CpuPolicy, KubeletConfig};
use agent_engine::kubelet::settings::Settings;

use super::document::parse_document;
use super::{Kubelet, Program};
use crate::sources::advise;
use crate::sources::files::CONFIG_LIMIT;
use cli_common::input::{self, InputError, Problem};

const SET_CONFIG: &str = "set --kubelet-config (chart value kubeletConfig) to a file with kubelet's settings";

#[derive(Debug, thiserror::Error)]
pub(crate) enum ConfigError {
    #[error("no running kubelet is in sight; start it, share the host's PID namespace, or {SET_CONFIG}")]
    NoKubelet,
    #[error("k3s hides its command line, and its files do not set the static CPU policy; {SET_CONFIG}")]
    HiddenFlags,
    #[error(transparent)]
    File(#[from] InputError),
}

/// Reads kubelet's effective configuration. `given` is `--kubelet-config`, which replaces kubelet's own file.
/// A running kubelet's drop-ins and flags still apply, where they are accessible.
pub(crate) fn read_config(kubelet: Option<&Kubelet>, given: Option<&Path>) -> Result<KubeletConfig, ConfigError> {
    let Some(given) = given else {
        let kubelet = kubelet.ok_or(ConfigError::NoKubelet)?;
        let config = merge(kubelet, None).map_err(|error| advise(&error, SET_CONFIG))?;
        if kubelet.program == Program::K3s && config.cpu_policy != CpuPolicy::Static {
            return Err(ConfigError::HiddenFlags);
        }
        return Ok(config);
    };
    let mut settings = Settings::default();
    let alone = add_file(&mut settings, &input::read_text(given, CONFIG_LIMIT)?, given)?;
    match kubelet.map(|kubelet| merge(kubelet, Some(settings))) {
        Some(Err(error)) if !is_inaccessible(&error) => Err(error.into()),
        Some(Ok(config)) => Ok(config),
        _ => Ok(alone),
    }
}

/// Merges the configuration file (or `given`), the drop-ins and the flags, in kubelet's order.
fn merge(kubelet: &Kubelet, given: Option<Settings>) -> Result<KubeletConfig, InputError> {
    let (flags, files) = (kubelet.flags()?, kubelet.files());
    let own_file = flags.value("config").filter(|_| given.is_none());
    let drop_ins = match flags.value("config-dir").map(|dir| files.walk(Path::new(dir), "conf")) {
        Some(Err(error)) if given.is_some() && is_inaccessible(&error) => Vec::new(),
        found => found.transpose()?.unwrap_or_default(),
    };
    let (is_given, mut settings) = (given.is_some(), given.unwrap_or_default());
    for path in own_file.map(Into::into).into_iter().chain(drop_ins) {
        match files.read(&path) {
            Err(error) if is_given && is_inaccessible(&error) => {}
            text => drop(add_file(&mut settings, &text?, &path)?),
        }
    }
    settings.add_flags(&flags);
    let config = settings.config().map_err(|cause| InputError::invalid(&kubelet.dir.join("cmdline"), cause))?;
    let workload_partitioning = match kubelet.partitions_workloads() {
        // The caller can infer partitioning from the checkpoint.
        Err(error) if is_inaccessible(&error) => false,
        answer => answer?,
    };
    Ok(KubeletConfig { workload_partitioning, ..config })
}

/// Merges one file into `settings` and returns the configuration so far, so that a bad value is blamed on its file.
fn add_file(settings: &mut Settings, text: &str, path: &Path) -> Result<KubeletConfig, InputError> {
    let added = settings.add_file(parse_document(text, path)?);
    added.and_then(|()| settings.config()).map_err(|cause| InputError::invalid(path, cause))
}

/// Whether the file is missing, forbidden, or behind a filtered system call: the failures `--kubelet-config` excuses.
fn is_inaccessible(error: &InputError) -> bool {
    let is_permission_denied = |code| matches!(code, libc::EACCES | libc::EPERM | libc::ENOSYS);
    error.is_gone()
        || matches!(&error.problem, Problem::Io(error) if error.raw_os_error().is_some_and(is_permission_denied))
}
