//! Names containers without an API server, from the links that kubelet makes to their logs.
//!
//! `containers/POD_NAMESPACE_CONTAINER-ID.log` points to `…/pods/NAMESPACE_POD_UID/CONTAINER/N.log`. Only the links
//! are read, never the logs.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use agent_engine::cgroup_path::is_container_id;
use agent_engine::ids::ContainerId;
use agent_engine::status::Subject;

use super::{advise, list};
use cli_common::input::InputError;

/// The directory to watch for new links.
pub(crate) fn dir(log_dir: &Path) -> PathBuf {
    log_dir.join("containers")
}

/// The name of every container that has a log link.
pub(crate) fn read(log_dir: &Path) -> Result<BTreeMap<ContainerId, Subject>, InputError> {
    read_wanted(log_dir, |_| true)
}

/// Names containers from their log links as [`read`] does, but only those that `is_wanted` picks.
pub(crate) fn read_wanted(
    log_dir: &Path,
    is_wanted: impl Fn(&ContainerId) -> bool,
) -> Result<BTreeMap<ContainerId, Subject>, InputError> {
    let advice = "mount the host's /var/log/containers and set --log-dir to the directory above it";
    let links = list(&dir(log_dir)).map_err(|error| advise(&error, advice))?;
    Ok(links.iter().filter_map(|link| parse(&link.path(), &is_wanted)).collect())
}

/// Parses a log link into a container's ID and name. `None` for other files, and if kubelet truncated the ID.
fn parse(link: &Path, is_wanted: impl Fn(&ContainerId) -> bool) -> Option<(ContainerId, Subject)> {
    let name = link.file_name()?.to_str()?.strip_suffix(".log")?;
    let id = name.rsplit('-').next().filter(|id| is_container_id(id)).map(ContainerId::from).filter(is_wanted)?;
    let target = fs::read_link(link).ok()?;
    let mut upwards = target.to_str()?.rsplit('/').skip(1);
    let container = upwards.next()?.into();
    let mut pod = upwards.next()?.splitn(3, '_');
    let (namespace, pod, pod_uid) = (pod.next()?.into(), pod.next()?.into(), pod.next()?.into());
    Some((id, Subject { namespace, pod, container, pod_uid }))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sources::test_tree::Tree;

    #[test]
    fn links_name_containers_and_other_files_are_passed_over() {
        let id = "c0".repeat(32);
        let tree = Tree::with(&[(&format!("containers/file-{}.log", "d1".repeat(32)), "")]);
        tree.link(&format!("containers/du-7_ran_l1-main-{id}.log"), "/var/log/pods/ran_du-7_12-ab/l1-main/3.log");
        tree.link("containers/cut_ran_short-c0c0.log", "/var/log/pods/ran_cut_34-cd/short/0.log");
        let subject = Subject {
            namespace: "ran".into(),
            pod: "du-7".into(),
            container: "l1-main".into(),
            pod_uid: "12-ab".into(),
        };
        assert_eq!(read(tree.root()).unwrap(), [(id.into(), subject)].into());
        assert!(read_wanted(tree.root(), |_| false).unwrap().is_empty());
    }
}
