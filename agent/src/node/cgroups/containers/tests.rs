use agent_engine::cgroup_path::classify;

use super::*;
use crate::sources::test_tree;

const POD: &str = "kubepods/pod00000000-0000-4000-8000-000000000001";
const START: Timestamp = Timestamp::UNIX_EPOCH;

fn id(number: u64) -> ContainerId {
    format!("{number:064x}").into()
}

/// Adds a container that predates the agent.
fn add(containers: &mut Containers, number: u64) {
    let path = format!("/{POD}/{}", id(number)).into();
    containers.add(CgroupId(number), &path, &classify(&path), None);
}

#[test]
fn a_glance_notices_other_cpus_and_an_exit() {
    for (file, content, touched) in [
        ("cgroup.events", "populated 1", false),
        ("cgroup.events", "populated 0", true),
        ("cpuset.cpus.effective", "2", true),
        ("cpuset.cpus.effective", "unreadable", true),
    ] {
        let files = test_tree::Tree::with(&[("cgroup.controllers", "cpuset")]);
        let write = |file: &str, content: &str| files.write(&format!("{POD}/{}/{file}", id(1)), content);
        write("cpuset.cpus", "2-3");
        write("cpuset.cpus.effective", "2-3");
        write("cgroup.events", "populated 1");
        let (cgroupfs, mut containers) = (Cgroupfs::open(files.root()).unwrap(), Containers::default());
        add(&mut containers, 1);
        containers.read(&cgroupfs, &CgroupIndex::default(), |_| false, START).unwrap();

        write(file, content);
        containers.touch_if_changed(&id(1), &cgroupfs);
        assert_eq!(containers.stale.contains(&id(1)), touched, "{file}: {content}");
    }
}

#[test]
fn whoever_is_out_of_place_is_always_a_suspect_and_the_other_owners_take_turns() {
    let mut containers = Containers::default();
    for (number, cpus) in [(1, "1"), (2, "2"), (3, "3-4"), (5, "0"), (6, "0-1")] {
        add(&mut containers, number);
        containers.update(&id(number), |container| {
            (container.identity, container.effective) = (Identity::Named(Subject::default()), cpus.parse().unwrap());
        });
    }
    let owner =
        |number: u64| (id(number), OwnedCpus { cgroups: Vec::new(), cpus: number.to_string().parse().unwrap() });
    let owners = [1, 2, 3, 4].map(owner).into();
    let expected = |numbers: &[u64]| numbers.iter().copied().map(id).collect::<BTreeSet<_>>();
    assert_eq!(containers.suspects(&owners, 2), expected(&[2, 3, 6]));
    assert_eq!(containers.suspects(&owners, 2), expected(&[1, 3, 6]));
    assert_eq!(containers.suspects(&owners, 1), expected(&[1, 2, 3, 6]));
}

#[test]
fn the_rolling_scan_reaches_all_but_the_sandboxes() {
    let mut containers = Containers::default();
    for number in 1..=7 {
        add(&mut containers, number);
    }
    containers.update(&id(3), |container| container.identity = Identity::Sandbox);
    let reached: BTreeSet<_> = (0..3).flat_map(|_| containers.next_scan_batch(3)).collect();
    assert_eq!(reached, [1, 2, 4, 5, 6, 7].map(id).into());
}

#[test]
fn a_childs_partition_is_still_the_containers() {
    let cpus = |list: &str| list.parse::<CpuSet>().unwrap();
    for (configured, shown, child, expected) in [
        ("2-3", "2-3", "2", "2-3"),
        ("2-3", "3", "2", "2-3"),
        ("2-3", "0-1,4-7", "2-3", "2-3"),
        ("0-7", "0-1,4-7", "2-3", "0-7"),
        ("", "0-1,4-7", "2-3", "0-7"),
    ] {
        let children = [ChildCgroup { cgroup: "/child".into(), effective: cpus(child) }];
        assert_eq!(
            with_partitions(&cpus(configured), cpus(shown), &children, false),
            cpus(expected),
            "{configured} {shown}"
        );
    }
    // From CRI-O 1.36.3, with the container's main process in the partition's parent.
    let children = [ChildCgroup { cgroup: "/cgroup-child".into(), effective: cpus("4-5") }];
    assert_eq!(with_partitions(&cpus("4-5"), cpus("0-1,6-11"), &children, true), cpus("0-1,4-11"));
}

#[test]
fn a_child_that_cannot_be_read_puts_only_its_container_in_doubt() {
    for (child, content, in_doubt) in [("child", "2", false), ("child", "torn", true), ("child/deeper", "torn", false)]
    {
        let files = test_tree::Tree::with(&[("cgroup.controllers", "cpuset")]);
        let (root, mut tree) = (format!("{POD}/{}", id(1)), CgroupIndex::default());
        for (file, content) in
            [("cpuset.cpus", "2-3"), ("cpuset.cpus.effective", "2-3"), ("cgroup.events", "populated 1")]
        {
            files.write(&format!("{root}/{file}"), content);
        }
        files.write(&format!("{root}/{child}/cpuset.cpus.effective"), content);
        tree.insert(CgroupId(9), format!("/{root}/{child}").into(), START);
        let mut containers = Containers::default();
        add(&mut containers, 1);
        containers.read(&Cgroupfs::open(files.root()).unwrap(), &tree, |_| false, START).unwrap();
        assert_eq!(containers.all[&id(1)].container.unreadable.is_some(), in_doubt, "{child}: {content}");
    }
}
