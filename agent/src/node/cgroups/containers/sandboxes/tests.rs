use agent_engine::ids::{CgroupId, ContainerId};
use agent_engine::view::{Assignment, Assignments, Container, SourceState};
use serde_json::json;

use super::*;
use crate::node::cgroups::containers::StartsWith;
use crate::sources::test_tree;

const POD: &str = "/kubepods/podu";
const SETTLE: Duration = Duration::from_secs(5);
const SANDBOX: u64 = 1;
const APP: u64 = 2;

/// A node with one pod, whose container `app` is reported as running.
struct Node {
    files: test_tree::Tree,
    view: NodeView,
    containers: Containers,
    now: Timestamp,
}

fn id(number: u64) -> ContainerId {
    format!("{number:064x}").into()
}

fn subject(container: &str) -> Subject {
    Subject { namespace: "ns".into(), pod: "p".into(), container: container.into(), pod_uid: "u".into() }
}

impl Node {
    fn new() -> Self {
        let pod = json!({
            "metadata": {"name": "p", "namespace": "ns", "uid": "u"},
            "spec": {"containers": [{"name": "app"}]},
            "status": {"containerStatuses": [{"name": "app", "containerID": id(APP), "state": {"running": {}}}]},
        });
        let view = NodeView {
            pods: [("u".into(), Arc::new(serde_json::from_value(pod).unwrap()))].into(),
            sources: [Source::Pods, Source::PodResources].map(|source| (source, SourceState::Up)).into(),
            ..NodeView::default()
        };
        let files = test_tree::Tree::with(&[("cgroup.controllers", "cpuset")]);
        let node = Self { files, view, containers: Containers::default(), now: Timestamp::UNIX_EPOCH };
        node.fill(POD, 0);
        node
    }

    /// Writes the files of a cgroup that has this many processes.
    fn fill(&self, cgroup: &str, processes: usize) {
        let events = format!("populated {}", processes.min(1));
        for (file, content) in
            [("cgroup.procs", &*"7\n".repeat(processes)), ("cgroup.events", &events), ("cpuset.cpus.effective", "0-7")]
        {
            self.files.write(&format!("{}/{file}", &cgroup[1..]), content);
        }
    }

    /// Adds a container's cgroup with this many processes.
    fn cgroup(&mut self, number: u64, processes: usize, created: Option<Timestamp>) -> &mut Self {
        let path = CgroupPath::from(format!("{POD}/{}", id(number)));
        self.fill(path.raw(), processes);
        self.containers.add(CgroupId(number), &path, &classify(&path), created);
        self
    }

    fn pod(&mut self) -> &mut Pod {
        Arc::make_mut(self.view.pods.get_mut("u").unwrap())
    }

    /// Simulates `seconds` seconds, refreshing once a second as the agent does.
    fn wait(&mut self, seconds: u64) -> &mut Self {
        let (cgroupfs, tree) = (&Cgroupfs::open(self.files.root()).unwrap(), &CgroupIndex::default());
        for _ in 0..seconds {
            let seen_late = Some(self.now).filter(|&now| now != Timestamp::UNIX_EPOCH);
            let (view, log_dir, now) = (&self.view, self.files.root(), self.now);
            self.containers.name(|found, _| (*found == id(APP)).then(|| subject("app")), seen_late);
            self.containers.read(cgroupfs, tree, |_| false, now).unwrap();
            let search = SandboxSearch { view, cgroupfs, tree, log_dir, settle: SETTLE, seen_late, now };
            self.containers.name_sandboxes(&search).unwrap();
            self.containers.advance(tree, StartsWith::Exec, SETTLE, now);
            self.now = after(now, Duration::from_secs(1));
        }
        self
    }

    fn container(&self, number: u64) -> &Container {
        &self.containers.get(&id(number)).unwrap().container
    }

    /// The name of the container that the running sandbox stands for.
    fn stand_in(&self) -> Option<&str> {
        let sandbox = self.container(SANDBOX);
        sandbox.subject().filter(|_| sandbox.lifecycle == Lifecycle::Running).map(|subject| subject.container.raw())
    }
}

#[test]
fn a_sandbox_stands_for_its_pod_only_if_it_has_the_processes_and_the_containers_have_none() {
    for (in_sandbox, in_app, expected) in [
        (3, None, Some("app")),
        (3, Some(0), Some("app")),
        (1, Some(1), None),
        (1, Some(0), None),
        (1, None, None),
        (3, Some(1), None),
    ] {
        let mut node = Node::new();
        node.cgroup(SANDBOX, in_sandbox, None);
        if let Some(processes) = in_app {
            node.cgroup(APP, processes, None);
        }
        assert_eq!(node.wait(1).stand_in(), expected, "{in_sandbox} {in_app:?}");
        assert_eq!(node.wait(8).stand_in(), expected, "{in_sandbox} {in_app:?}, later");
    }
}

#[test]
fn gvisors_empty_cgroup_never_runs() {
    let mut node = Node::new();
    let now = Some(node.wait(1).now);
    node.cgroup(SANDBOX, 3, now).cgroup(APP, 0, now);
    for _ in 0..8 {
        assert_ne!(node.wait(1).container(APP).lifecycle, Lifecycle::Running);
    }
    assert_eq!((node.stand_in(), node.container(APP).lifecycle), (Some("app"), Lifecycle::Exited));
}

#[test]
fn one_process_is_enough_where_a_runtime_class_says_so_for_a_whole_window() {
    for (had_tasks, kubelet_is_up, expected) in [(false, true, Some("app")), (true, true, None), (false, false, None)] {
        let mut node = Node::new();
        node.pod().spec.runtime_class_name = Some("kata".into());
        node.view.sources.retain(|_, _| kubelet_is_up);
        node.cgroup(SANDBOX, 1, None).cgroup(APP, had_tasks.into(), None);
        assert_eq!(node.wait(2).stand_in(), None);
        node.fill(&format!("{POD}/{}", id(APP)), 0);
        node.containers.touch(&id(APP));
        assert_eq!(node.wait(8).stand_in(), expected, "{had_tasks} {kubelet_is_up}");
    }
}

#[test]
fn a_sandbox_waits_for_the_first_container_and_takes_the_name_of_one_with_a_promise() {
    let mut node = Node::new();
    let reports = std::mem::take(&mut node.pod().status.container_statuses);
    node.pod().spec.containers = serde_json::from_value(json!([{"name": "app"}, {"name": "l1"}])).unwrap();
    assert_eq!(node.cgroup(SANDBOX, 3, None).wait(2).stand_in(), None);
    node.pod().status.container_statuses = reports;
    assert_eq!(node.wait(1).stand_in(), Some("app"));
    let containers = [("u".into(), [("l1".into(), Assignment::default())].into())].into();
    node.view.assignments = Some(Assignments { containers, ..Assignments::default() });
    assert_eq!(node.wait(1).stand_in(), Some("l1"));
    assert_eq!(node.container(SANDBOX).stands_for, ["app".into(), "l1".into()]);
}

#[test]
fn the_log_links_name_it_without_the_api() {
    let mut node = Node::new();
    node.view.pods.clear();
    node.files.link(&format!("containers/p_ns_app-{}.log", id(APP)), "/var/log/pods/ns_p_u/app/0.log");
    assert_eq!(node.cgroup(SANDBOX, 3, None).wait(1).stand_in(), Some("app"));
}

#[test]
fn the_workload_can_be_in_the_pods_own_cgroup() {
    let mut node = Node::new();
    node.fill(POD, 3);
    assert_eq!(node.cgroup(SANDBOX, 0, None).cgroup(APP, 0, None).wait(1).stand_in(), Some("app"));
    assert_eq!(node.container(SANDBOX).cgroup.raw(), POD);
}
