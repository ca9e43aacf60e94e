//! Tells from a cgroup's path which pod and container it belongs to.
//!
//! The match is on the pod's component, not on a prefix or a depth, which differ with the cgroup driver, the runtime
//! and kubelet's `cgroupRoot`. The outermost pod wins: whatever a workload names its own cgroups, they stay its own.

use serde::{Deserialize, Serialize};

use crate::ids::{CgroupPath, ContainerId, PodUid};

const CONTAINER_ID_DIGITS: usize = 64;
const QOS_LEVELS: [&str; 2] = ["burstable", "besteffort"];
/// KEP-5894's level between `kubepods` and the `QoS` levels, for the pods of the system's namespaces.
const SYSTEM_PARTITION: &str = "system";
/// A static pod's UID is the shortest.
const UID_LENGTH: usize = 32;
/// Kata puts this before the name that a sandbox's cgroup would have.
const KATA_PREFIX: &str = "kata_";

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum CgroupKind {
    /// Outside every pod. That includes `kubepods` and its QoS levels.
    Host,
    /// A pod's own cgroup.
    Pod(PodUid),
    /// In a pod and not in a container, such as CRI-O's conmon.
    Helper(PodUid),
    /// A container's cgroup, which is `root`, or one below it. Sandboxes look the same.
    Container { pod: PodUid, id: ContainerId, root: CgroupPath },
}

/// The cgroup that holds all pods of a `QoS` class. Guaranteed pods have none.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum QosSlice {
    Burstable,
    BestEffort,
}

/// Finds the pod and the container that a cgroup belongs to, if any.
pub fn classify(path: &CgroupPath) -> CgroupKind {
    let path = path.raw();
    let mut components = components(path);
    let mut parent = "";
    while let Some((name, through)) = components.next() {
        let name = name.strip_prefix(KATA_PREFIX).unwrap_or(name);
        // A runtime on the cgroupfs driver takes systemd's `slice:prefix:name` for one directory name.
        if let Some((slice, rest)) = name.split_once(':')
            && let Some(pod) = systemd_pod(slice)
        {
            return within(pod, rest.rsplit(':').next().unwrap_or(rest), through);
        }
        if let Some(pod) = systemd_pod(name).or_else(|| cgroupfs_pod(parent, name)) {
            return match components.next() {
                Some((child, through)) => within(pod, child, through),
                None => CgroupKind::Pod(pod),
            };
        }
        // Any other cgroup may be called `system` too.
        parent = if parent == "kubepods" && name == SYSTEM_PARTITION { parent } else { name };
    }
    CgroupKind::Host
}

/// Where crun, under systemd, puts the processes and the cpuset of the container whose cgroup is `root`.
pub fn runtime_subgroup(root: &CgroupPath) -> CgroupPath {
    format!("{}/container", root.raw()).into()
}

/// The container's top cgroup, if `path` is one that the runtime gives a cpuset.
pub fn container_root(path: &CgroupPath) -> Option<CgroupPath> {
    match classify(path) {
        CgroupKind::Container { root, .. } if root == *path || runtime_subgroup(&root) == *path => Some(root),
        _ => None,
    }
}

/// The cgroup above `path`; `None` for the root.
pub fn parent(path: &CgroupPath) -> Option<CgroupPath> {
    let (above, _) = path.raw().trim_end_matches('/').rsplit_once('/')?;
    Some(if above.is_empty() { "/" } else { above }.into())
}

/// Whether `path` is `ancestor` or lies below it.
pub fn is_within(path: &CgroupPath, ancestor: &CgroupPath) -> bool {
    let rest = path.raw().strip_prefix(ancestor.raw().trim_end_matches('/'));
    rest.is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
}

/// Whether a pod's cgroup, or one below it, is a Guaranteed pod's: the other QoS classes have a level of their own.
pub fn is_guaranteed(path: &CgroupPath) -> bool {
    qos_level(path).is_none()
}

/// The `QoS` slice that `path` is, or lies in. The system partition has its own, which do not count.
pub fn qos_slice(path: &CgroupPath) -> Option<QosSlice> {
    let is_in_partition = ["kubepods/system/", "kubepods-system-"].iter().any(|level| path.raw().contains(level));
    qos_level(path).filter(|_| !is_in_partition)
}

/// Whether `path` looks like a pod's cgroup below `kubepods`, in a layout that [`classify`] does not know.
pub fn is_pod_of_unknown_layout(path: &CgroupPath) -> bool {
    let name = path.raw().rsplit('/').next().unwrap_or_default().trim_end_matches(".slice");
    let mut uids = name.match_indices("pod").filter_map(|(start, _)| uid_in(&name[start..]));
    let is_uid = |uid: &str| {
        uid.len() >= UID_LENGTH && uid.bytes().all(|byte| byte.is_ascii_hexdigit() || b"-_".contains(&byte))
    };
    path.raw().contains("kubepods") && uids.any(is_uid) && classify(path) == CgroupKind::Host
}

/// The `QoS` slice that `path` lies in, if any.
fn qos_level(path: &CgroupPath) -> Option<QosSlice> {
    path.raw().split('/').find_map(|name| {
        // A systemd slice repeats the names of the levels above it.
        let below_kubepods = name
            .split_once("kubepods-")
            .and_then(|(_, rest)| rest.split(['-', '.']).find(|level| *level != SYSTEM_PARTITION));
        let level = QOS_LEVELS.iter().position(|&level| level == below_kubepods.unwrap_or(name))?;
        Some([QosSlice::Burstable, QosSlice::BestEffort][level])
    })
}

/// Whether `path` is a `QoS` slice itself, directly below `kubepods`.
pub fn is_qos_slice(path: &CgroupPath) -> bool {
    let is_kubepods = |above: CgroupPath| above.raw().trim_end_matches(".slice").ends_with("kubepods");
    qos_slice(path).is_some() && parent(path).is_some_and(is_kubepods) && classify(path) == CgroupKind::Host
}

/// Whether CRI-O made the container whose cgroup this is.
pub fn is_crios(path: &CgroupPath) -> bool {
    path.raw().contains("/crio-")
}

/// Whether `text` has the form of a container's ID.
pub fn is_container_id(text: &str) -> bool {
    text.len() == CONTAINER_ID_DIGITS && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

/// Each component, with the path up to and including it.
fn components(path: &str) -> impl Iterator<Item = (&str, &str)> {
    let ends = path.match_indices('/').map(|(index, _)| index).chain([path.len()]);
    path.split('/').zip(ends).filter(|(name, _)| !name.is_empty()).map(|(name, end)| (name, &path[..end]))
}

/// The pod's UID in a systemd slice name, such as `kubepods-burstable-podUID.slice`.
fn systemd_pod(name: &str) -> Option<PodUid> {
    let mut parts = name.strip_suffix(".slice")?.rsplit('-');
    let uid = uid_in(parts.next()?)?;
    (parts.find(|part| !QOS_LEVELS.contains(part) && *part != SYSTEM_PARTITION)? == "kubepods")
        .then(|| uid.replace('_', "-").into())
}

/// The pod's UID in a cgroupfs name, `podUID`. A `parent` of `..` is an ancestor that a cgroup namespace hides in
/// `/proc/PID/cgroup`.
fn cgroupfs_pod(parent: &str, name: &str) -> Option<PodUid> {
    let holds_pods = parent == "kubepods" || QOS_LEVELS.contains(&parent) || (parent == ".." && name.len() > 32);
    uid_in(name).filter(|_| holds_pods).map(PodUid::from)
}

/// The UID in a name of the form `podUID`.
fn uid_in(name: &str) -> Option<&str> {
    let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || matches!(byte, b'-' | b'_');
    name.strip_prefix("pod").filter(|uid| !uid.is_empty() && uid.bytes().all(is_allowed))
}

/// Classifies a pod's child cgroup `name`, whose path is `root`, as a container or a helper.
fn within(pod: PodUid, name: &str, root: &str) -> CgroupKind {
    let name = name.strip_prefix(KATA_PREFIX).unwrap_or(name);
    let name = name.strip_suffix(".scope").unwrap_or(name);
    let (runtime, id) = name.rsplit_once('-').unwrap_or(("", name));
    if is_container_id(id) && !runtime.ends_with("conmon") {
        CgroupKind::Container { pod, id: id.into(), root: root.into() }
    } else {
        CgroupKind::Helper(pod)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_level_below_kubepods_tells_the_qos_class() {
        let paths = [
            "/burstable-nodes/kubepods/pod12",
            "/kubepods/burstable/pod12",
            "/kubelet.slice/kubelet-kubepods.slice/kubelet-kubepods-besteffort.slice",
            "kubepods-burstable-pod12.slice",
        ];
        assert_eq!(paths.map(|path| is_guaranteed(&path.into())), [true, false, false, false]);
    }

    const UID: &str = "0b5e7c1e-41aa-4c0f-9d55-6f2f0c1d9e77";

    /// Expands the placeholders `UID`, `U_ID` and `CID` in a path.
    fn path(pattern: &str) -> CgroupPath {
        pattern.replace("U_ID", &UID.replace('-', "_")).replace("UID", UID).replace("CID", &"a1".repeat(32)).into()
    }

    #[test]
    fn containers_and_their_children_are_found_in_every_layout() {
        for root in [
            "/kubepods/podUID/CID",
            "/kubepods/burstable/podUID/crio-CID",
            "/a/b/kubepods/besteffort/podUID/CID",
            "/kubepods.slice/kubepods-podU_ID.slice/cri-containerd-CID.scope",
            "/kubepods.slice/kubepods-burstable.slice/kubepods-burstable-podU_ID.slice/crio-CID.scope",
            "/kubepods.slice/kubepods-besteffort.slice/kubepods-besteffort-podU_ID.slice/docker-CID.scope",
            "/a.slice/a-b.slice/a-b-kubepods.slice/a-b-kubepods-podU_ID.slice/cri-containerd-CID.scope",
            "/system.slice/docker-CID.scope/kubelet.slice/kubelet-kubepods.slice/kubelet-kubepods-podU_ID.slice/CID",
            "/system.slice/containerd.service/kubepods-burstable-podU_ID.slice:cri-containerd:CID",
            "/../../podUID/CID",
            "/kubepods/system/podUID/CID",
            "/kubepods/system/besteffort/podUID/CID",
            "/kubepods.slice/kubepods-system.slice/kubepods-system-podU_ID.slice/cri-containerd-CID.scope",
            "/kubepods.slice/kubepods-system.slice/kubepods-system-burstable.slice/kubepods-system-burstable-podU_ID.slice/crio-CID.scope",
            "/kubepods/burstable/podUID/kata_CID",
            "/kata_kubepods-burstable-podU_ID.slice:cri-containerd:CID",
        ] {
            let expected = CgroupKind::Container { pod: UID.into(), id: "a1".repeat(32).into(), root: path(root) };
            for below in ["", "/container", "/kubepods/podnested/CID"] {
                assert_eq!(classify(&path(&format!("{root}{below}"))), expected, "{root}{below}");
            }
        }
    }

    #[test]
    fn other_cgroups_are_not_containers() {
        let hash = "0f".repeat(16);
        for (pattern, expected) in [
            ("/", CgroupKind::Host),
            ("/kubepods/burstable", CgroupKind::Host),
            ("/kubepods.slice/kubepods-burstable.slice", CgroupKind::Host),
            ("/system.slice/docker-CID.scope", CgroupKind::Host),
            ("/machine.slice/machine-podman.slice/libpod-CID.scope", CgroupKind::Host),
            ("/../podruntime/kubelet", CgroupKind::Host),
            ("/kubepods/podUID", CgroupKind::Pod(UID.into())),
            (&format!("/kubepods.slice/kubepods-pod{hash}.slice"), CgroupKind::Pod(hash.as_str().into())),
            ("/kubepods/podUID/crio-conmon-CID", CgroupKind::Helper(UID.into())),
            ("/kubepods.slice/kubepods-podU_ID.slice/crio-conmon-CID.scope", CgroupKind::Helper(UID.into())),
        ] {
            assert_eq!(classify(&path(pattern)), expected, "{pattern}");
        }
    }

    #[test]
    fn the_system_partition_has_its_own_qos_levels() {
        for pod in ["/kubepods/system/burstable/podUID", "/kubepods.slice/kubepods-system-burstable-podU_ID.slice"] {
            assert!(!is_guaranteed(&path(pod)) && qos_slice(&path(pod)).is_none(), "{pod}");
        }
        assert!(is_guaranteed(&path("/kubepods/system/podUID")));
        assert_eq!(classify(&path("/system/podUID")), CgroupKind::Host);
    }

    #[test]
    fn a_pod_below_an_unknown_level_is_noticed() {
        for (pattern, expected) in [
            ("/kubepods/later/podUID", true),
            ("/kubepods.slice/kubepods-later.slice/kubepods-later-podU_ID.slice", true),
            ("/kubepods/later", false),
            ("/kubepods/podUID/CID/kubepods/later/podUID", false),
            ("/machine.slice/machine-libpod_podUID.slice", false),
        ] {
            assert_eq!(is_pod_of_unknown_layout(&path(pattern)), expected, "{pattern}");
        }
    }

    #[test]
    fn ancestry_goes_by_whole_components() {
        assert_eq!(parent(&"/a/b".into()), Some("/a".into()));
        assert_eq!(parent(&"/a".into()), Some("/".into()));
        assert_eq!(parent(&"/".into()), None);
        for (ancestor, expected) in [("/", true), ("/a", true), ("/a/bc", true), ("/a/b", false)] {
            assert_eq!(is_within(&"/a/bc".into(), &ancestor.into()), expected, "{ancestor}");
        }
    }
}
