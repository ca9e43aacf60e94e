//! Detects the known allocators whose promises pinwarden cannot read.

use std::path::Path;

use agent_engine::text::Text;

use super::reader::{Inputs, is_of_this_boot};
use cli_common::input::InputError;

/// Each allocator and a file that it creates. Koordinator's promises are in annotations, but a pod's author can set
/// those, so they do not even prove that it is installed.
const MARKER_FILES: [(&str, &str); 3] = [
    ("Koordinator", "/var/run/koordlet"),
    ("Katalyst", "/var/lib/katalyst/qrm_advisor/cpu_plugin_state"),
    ("Katalyst", "/dev/shm/qrm/state/cpu_plugin_state"),
];

/// The message for the first unsupported allocator found on the host.
pub(super) fn search(inputs: &Inputs) -> Result<Option<Text>, InputError> {
    for (name, path) in MARKER_FILES {
        let is_on_disk = path.starts_with("/var/lib");
        if inputs.stamp(Path::new(path))?.is_some_and(|stamp| !is_on_disk || is_of_this_boot(&stamp)) {
            return Ok(Some(unsupported_message(name, path)));
        }
    }
    Ok(None)
}

/// The message that allocator `name`, detected by the file `path`, cannot be verified.
pub(super) fn unsupported_message(name: &str, path: &str) -> Text {
    format!("{name} assigns CPUs here, and pinwarden cannot verify its promises; if it is gone, remove {path}").into()
}
