//! A node of eight CPUs under policy `none`, in a temporary directory.

use std::fs;
use std::path::PathBuf;

use agent_engine::enforce::Store;
use agent_engine::ids::CgroupPath;
use agent_engine::kubelet::checkpoint::encode_v2;
use agent_engine::kubelet::config::CpuPolicy;
use agent_engine::view::Assignments;
use clap::Parser;

use crate::config::NodeFlags;
use crate::sources::cgroups::Cgroupfs;
use crate::sources::test_tree::Tree;

pub(super) struct TestNode(pub Tree);

impl TestNode {
    /// A node with one single-container pod for each `(pod, cpuset)`.
    pub(super) fn with(pods: &[(&str, &str)]) -> Self {
        let node = Self(Tree::with(&[
            ("cgroup/cgroup.controllers", "cpuset"),
            ("sys/devices/system/cpu/online", "0-7"),
            ("state/journal", ""),
        ]));
        node.set_policy(CpuPolicy::None);
        for (pod, cpus) in pods {
            node.write(pod, "cgroup.procs", "7");
            node.write(pod, "cpuset.cpus", cpus);
        }
        node
    }

    /// The cgroup of the pod's container.
    pub(super) fn cgroup(pod: &str) -> CgroupPath {
        format!("/kubepods/pod{pod}/{}", "a".repeat(64)).into()
    }

    /// Writes a file in the cgroup of the pod's container.
    pub(super) fn write(&self, pod: &str, file: &str, content: &str) {
        self.0.write(&format!("cgroup{}/{file}", Self::cgroup(pod)), content);
    }

    /// Reads `cpuset.cpus` of the pod's container.
    pub(super) fn cpuset(&self, pod: &str) -> String {
        fs::read_to_string(self.cgroups().dir(&Self::cgroup(pod)).join("cpuset.cpus")).unwrap()
    }

    pub(super) fn set_policy(&self, policy: CpuPolicy) {
        self.0.write("kubelet/cpu_manager_state", &encode_v2(policy, &Assignments::default()));
    }

    pub(super) fn path(&self, name: &str) -> PathBuf {
        self.0.root().join(name)
    }

    pub(super) fn cgroups(&self) -> Cgroupfs {
        Cgroupfs::open(&self.path("cgroup")).unwrap()
    }

    /// Flags that point the agent at this node's directories.
    pub(super) fn flags(&self) -> NodeFlags {
        #[derive(Parser)]
        struct Line {
            #[command(flatten)]
            node: NodeFlags,
        }
        let roots = [("kubelet-dir", "kubelet"), ("cgroup-root", "cgroup"), ("proc-root", "proc"), ("sys-root", "sys")];
        let flags = roots.map(|(flag, dir)| format!("--{flag}={}", self.path(dir).display()));
        Line::parse_from(["test".to_owned()].into_iter().chain(flags)).node
    }
}

/// A store in which pod `du` owns CPUs 2-3 and pod `exempt` is left alone.
pub(super) fn store() -> Store {
    let json = r#"{"shared": "0-1,4-7", "exclusive": {"du/app": {"cpus": "2-3", "baseline": "2-3"}}, "fractional": [],
        "left_alone": ["exempt"]}"#;
    serde_json::from_str(json).unwrap()
}
