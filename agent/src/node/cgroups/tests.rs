use agent_engine::ids::Pid;

use super::*;
use crate::sources::test_tree;

const START: Timestamp = Timestamp::UNIX_EPOCH;

/// The path of the test container's cgroup.
fn container() -> String {
    format!("kubepods/podu/{}", "a".repeat(64))
}

/// A scanned cgroup tree with one container on CPUs 2-3.
fn node() -> (test_tree::Tree, Cgroups) {
    let files =
        test_tree::Tree::with(&[("cgroup.controllers", "cpuset"), ("kubepods/podu/cpuset.cpus.effective", "0-7")]);
    files.write(&format!("{}/cpuset.cpus", container()), "2-3");
    let mut cgroups = Cgroups::new(Cgroupfs::open(files.root()).unwrap(), MovedTasks::new(files.root().join("proc")));
    cgroups.scan(None, START).unwrap();
    (files, cgroups)
}

/// The ID of the cgroup at `path`.
fn id(cgroups: &Cgroups, path: &str) -> CgroupId {
    cgroups.cgroupfs.id(&path.into()).unwrap()
}

#[test]
fn a_written_list_reads_as_the_kernel_reads_it() {
    for (value, cpus) in [("0-1 4-11", Some("0-1,4-11")), ("2, 3,", Some("2-3")), ("", Some("")), ("all", None)] {
        assert_eq!(written_cpus(&value.into()).map(|cpus| cpus.to_string()).as_deref(), cpus);
    }
}

#[test]
fn what_a_walk_cannot_list_has_not_gone() {
    for (top, is_in_pod) in [("system.slice".to_owned(), false), (container(), true)] {
        let (files, mut cgroups) = node();
        files.nest_too_deep(&top);
        let (unlisted, _) = cgroups.cgroupfs.walk_all(&"/".into()).unwrap().unlisted.remove(0);
        let [below, gone] = [u64::MAX, u64::MAX - 1].map(CgroupId);
        cgroups.tree.insert(below, format!("{}/known", unlisted.raw()).into(), START);
        cgroups.tree.insert(gone, "/gone".into(), START);

        assert_eq!(cgroups.scan(Some(START), START).is_ok(), is_in_pod);
        assert_eq!(cgroups.cgroupfs.walk(&"/".into()).is_ok(), is_in_pod);
        assert_eq!(cgroups.unverifiable().count(), usize::from(is_in_pod));
        assert!(cgroups.tree.is_live(below) && !cgroups.tree.is_live(gone));
    }
}

#[test]
fn a_new_cgroup_with_no_path_is_found_below_its_parent() {
    let (files, mut cgroups) = node();
    let (parent, child) = (id(&cgroups, &container()), format!("/{}/child", container()));
    files.write(&format!("{}/cpuset.cpus", &child[1..]), "");
    let (found, gone) = (id(&cgroups, &child), CgroupId(u64::MAX));
    let events = [found, gone]
        .map(|cgroup| Event { at: START, kind: EventKind::Created { cgroup, parent, path: CgroupPath::default() } });
    cgroups.apply(events.into(), Vec::new(), &mut Activity::default(), START).unwrap();
    assert_eq!(cgroups.tree.path(found).raw(), child);
    assert_eq!(cgroups.tree.container(gone), cgroups.tree.container(parent));
}

#[test]
fn a_value_that_was_read_back_counts_and_is_not_called_the_writers() {
    let (_files, mut cgroups) = node();
    let (own, pod) = (id(&cgroups, &container()), id(&cgroups, "kubepods/podu"));
    let control = "cgroup.subtree_control";
    let noticed = [(own, "cpuset.cpus", "0-9"), (pod, control, "cpuset cpu"), (pod, control, "cpu")].map(
        |(cgroup, file, value)| {
            let writer = Actor { pid: Pid(7), comm: "sh".into(), cgroup: pod };
            NoticedWrite { at: START, cgroup, file: file.into(), writer, read_back: Some(value.into()) }
        },
    );
    let mut activity = Activity::default();
    cgroups.apply(Vec::new(), noticed.into(), &mut activity, START).unwrap();
    let writes: Vec<_> = activity.writes.into_iter().map(|write| (write.applied, write.writer.value)).collect();
    assert_eq!(writes, [("0-7".parse().ok(), None), (None, None)]);
}
