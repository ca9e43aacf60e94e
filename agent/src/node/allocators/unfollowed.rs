//! The allocators that pinwarden knows of, and whose promises it does not read.

use std::path::Path;

use agent_engine::text::Text;

use super::reader::{Inputs, is_of_this_boot};
use cli_common::input::InputError;

/// Each with a file that it makes. Koordinator's promises are in annotations, but a pod's author can set those, so they
/// do not even show that it is there.
const SIGNS: [(&str, &str); 3] = [
    ("Koordinator", "/var/run/koordlet"),
    ("Katalyst", "/var/lib/katalyst/qrm_advisor/cpu_plugin_state"),
    ("Katalyst", "/dev/shm/qrm/state/cpu_plugin_state"),
];

pub(super) fn search(inputs: &Inputs) -> Result<Option<Text>, InputError> {
    for (name, path) in SIGNS {
        let is_on_disk = path.starts_with("/var/lib");
        if inputs.stamp(Path::new(path))?.is_some_and(|stamp| !is_on_disk || is_of_this_boot(&stamp)) {
            return Ok(Some(complaint(name, path)));
        }
    }
    Ok(None)
}

pub(super) fn complaint(name: &str, path: &str) -> Text {
    format!("{name} assigns CPUs here, and pinwarden cannot verify its promises; if it is gone, remove {path}").into()
}
