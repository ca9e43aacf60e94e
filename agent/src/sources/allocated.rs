//! Reads kubelet's record of the resources that it granted.

use std::path::Path;

use agent_engine::kubelet::allocated::{self, AllocatedPods};

use super::{STATE_FILE_LIMIT, optional};
use cli_common::input::{self, InputError};

/// Newest first, because an upgraded kubelet leaves the older file behind.
const FILE_NAMES: [&str; 2] = ["allocated_pods_state", "pod_status_manager_state"];

/// Reads kubelet's allocated state. `None` if there is no such file, as before 1.33 without in-place resize.
pub(crate) fn read(kubelet_dir: &Path) -> Result<Option<AllocatedPods>, InputError> {
    for name in FILE_NAMES {
        let path = kubelet_dir.join(name);
        if let Some(text) = optional(input::read_text(&path, STATE_FILE_LIMIT))? {
            return allocated::decode(&text).map(Some).map_err(|cause| InputError::invalid(&path, cause));
        }
    }
    Ok(None)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sources::test_tree::Tree;

    #[test]
    fn the_older_file_is_used_only_without_the_newer() {
        let tree = Tree::with(&[]);
        assert_eq!(read(tree.root()).unwrap(), None);
        tree.write(FILE_NAMES[1], r#"{"allocationEntries":{"p":{"c":{"cpu":"2"}}},"checksum":1}"#);
        assert!(read(tree.root()).unwrap().unwrap().contains_key("p"));
        tree.write(FILE_NAMES[0], "{");
        assert!(read(tree.root()).unwrap_err().path.ends_with(FILE_NAMES[0]));
    }
}
