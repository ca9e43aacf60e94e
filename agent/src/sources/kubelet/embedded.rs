//! Recovers kubelet's flags where it is built into a distribution's one binary.

use std::path::Path;

use agent_engine::kubelet::settings::Flags;
use serde_json::Value;

use super::document::parse_document;
use crate::sources::files::Files;
use crate::sources::optional;
use cli_common::input::InputError;

const K3S_CONFIG: &str = "/etc/rancher/k3s/config.yaml";
const K3S_DATA: &str = "/var/lib/rancher/k3s";
const MICROK8S_ARGUMENTS: &str = "/var/snap/microk8s/current/args/kubelet";

/// Kubelet's flags under k3s: the `kubelet-arg` values in its configuration files and its visible command line.
/// Adds `--config-dir` if k3s's `kubelet.conf.d` exists.
pub(super) fn k3s_flags(own: &Flags, files: Files) -> Result<Flags, InputError> {
    let main = own.value("config").unwrap_or(K3S_CONFIG);
    let drop_ins = optional(files.walk(Path::new(&format!("{main}.d")), "yaml"))?.unwrap_or_default();
    let mut data_dir = K3S_DATA.to_owned();
    let mut arguments = Vec::new();
    for path in std::iter::once(main.into()).chain(drop_ins) {
        let Some(text) = optional(files.read(&path))? else { continue };
        let document = parse_document(&text, &path)?;
        if let Some(replacement) = document.get("kubelet-arg") {
            arguments = strings(replacement);
        }
        arguments.extend(strings(&document["kubelet-arg+"]));
        data_dir = strings(&document["data-dir"]).pop().unwrap_or(data_dir);
    }
    arguments.extend(own.values("kubelet-arg").into_iter().map(String::from));

    let mut flags = Flags(arguments.iter().map(|argument| format!("--{}", argument.trim_start_matches('-'))).collect());
    // From 1.32, k3s gathers kubelet's configuration files here.
    let gathered = format!("{}/agent/etc/kubelet.conf.d", own.value("data-dir").unwrap_or(&data_dir));
    if optional(files.walk(Path::new(&gathered), "conf"))?.is_some() {
        flags.0.push(format!("--config-dir={gathered}"));
    }
    Ok(flags)
}

/// Kubelet's flags under MicroK8s, which keeps them in a file with shell quotes and snap variables.
pub(super) fn kubelite_flags(own: &Flags, files: Files) -> Result<Flags, InputError> {
    let path = own.value("kubelet-args-file").unwrap_or(MICROK8S_ARGUMENTS);
    let data = path.strip_suffix("/args/kubelet").unwrap_or(path);
    let common = Path::new(data).with_file_name("common");
    let text = files.read(Path::new(path))?.replace(['"', '\''], "");
    let text = text.replace("${SNAP_DATA}", data).replace("${SNAP_COMMON}", &common.to_string_lossy());
    let lines = text.lines().filter(|line| !line.trim_start().starts_with('#'));
    Ok(Flags(lines.flat_map(str::split_whitespace).map(String::from).collect()))
}

/// The strings in a value that is either one string or a list.
fn strings(value: &Value) -> Vec<String> {
    let items = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
    items.iter().filter_map(Value::as_str).map(String::from).collect()
}
