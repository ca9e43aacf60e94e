use super::bench::Bench;
use super::*;
use crate::cpuset::CpuSet;
use crate::enforce::{Job, Store, StoreError};
use crate::model::AllocatedPod;
use crate::pod::{BASELINE_ANNOTATION, CPUS_ANNOTATION, RESIZE_GATES_ANNOTATION};
use crate::sealed;
use crate::time::Timestamp;

#[test]
fn the_store_comes_first_then_whoever_leaves() {
    let mut bench = Bench::new();
    assert_eq!(bench.view.cpuset("du"), "2-3");
    assert_eq!(bench.resize("du", "4"), ["store", "web 0-1,6-11", "du 2-5"]);
    assert_eq!(bench.view.pods["du"].annotation(BASELINE_ANNOTATION).unwrap().raw(), r#"{"app":"2-3"}"#);
    assert_eq!(bench.resize("du", "2"), ["store", "du 2-3", "web 0-1,4-11"]);
    assert_eq!(bench.settle(), [""; 0]);
}

#[test]
fn a_refused_resize_changes_nothing_and_says_why() {
    for (pod, cpu, back, reason) in [
        ("du", "1", "2", "below_baseline"),
        ("du", "2500m", "2", "exclusive_to_shared"),
        ("du", "12", "2", "not_enough_cpus"),
        ("web", "1", "200m", "shared_to_exclusive"),
    ] {
        let mut bench = Bench::new();
        assert_eq!(bench.resize(pod, cpu), [""; 0]);
        assert!(
            bench.notices().starts_with("resize_refused") && bench.notices().contains(reason),
            "{}",
            bench.notices()
        );
        assert_eq!((bench.resize(pod, back), bench.notices()), (vec![], String::new()));
    }
}

#[test]
fn a_grant_counts_once_the_spec_or_the_status_agrees_with_kubelets_file() {
    // `du` has 4 CPUs before each case.
    for (file, spec, status, size) in [("4", "2", "6", 4), ("2", "4", "6", 4), ("2", "2", "6", 2), ("6", "8", "6", 6)] {
        let mut bench = Bench::new();
        bench.resize("du", "4");
        let parsed = |cpu| serde_json::from_value(resources(cpu)).unwrap();
        let granted = AllocatedPod { containers: [("app".into(), parsed(file))].into(), budget: None };
        bench.view.allocated = Arc::new([("du".into(), granted)].into());
        bench.view.grant("du", status);
        bench.view.pod("du").spec.containers[0].resources = parsed(spec);
        bench.settle();
        assert_eq!(bench.view.containers["du"].effective.len(), size, "file {file}, spec {spec}, status {status}");
    }
}

#[test]
fn a_resize_waits_for_its_gates_and_for_the_disk() {
    let mut bench = Bench::new();
    bench.view.annotate("du", RESIZE_GATES_ANNOTATION, "quota");
    assert!(bench.resize("du", "4").is_empty() && bench.notices().contains("gates: quota"));
    bench.view.annotate("du", RESIZE_GATES_ANNOTATION, "");
    bench.unwritable = Some("disk");
    assert!(bench.settle().is_empty() && bench.notices().contains("until it can be stored"));
    bench.unwritable = None;
    bench.settle();
    assert_eq!((bench.view.cpuset("du"), bench.notices()), ("2-5".into(), String::new()));
}

#[test]
fn freed_cpus_go_to_the_waiting_resize_with_the_higher_priority() {
    let mut bench = Bench::new();
    bench.view.start("big", "5", "");
    bench.view.start("vip", "2", "");
    bench.view.pod("vip").spec.priority = Some(10);
    bench.settle();
    assert!(bench.resize("du", "7").is_empty() && bench.resize("vip", "7").is_empty());
    bench.view.end("big");
    bench.settle();
    assert_eq!(["du", "vip"].map(|pod| bench.view.containers[pod].effective.len()), [2, 7]);
}

#[test]
fn a_container_that_does_not_fit_shares_until_it_does() {
    let mut bench = Bench::new();
    bench.view.start("big", "10", "");
    assert_eq!(bench.settle(), ["big 0-1,4-11"]);
    assert!(bench.notices().starts_with("unpinned"), "{}", bench.notices());
    bench.view.end("du");
    bench.settle();
    assert_eq!(
        (bench.view.containers["big"].effective.len(), bench.notices()),
        (10, "started_unplaced: it started on other CPUs, before it was given 2-11".into())
    );
}

#[test]
fn the_last_shared_cpu_is_never_given_away() {
    let mut bench = Bench::new();
    bench.view.kubelet.as_mut().unwrap().reserved_cpus = CpuSet::new();
    assert!(bench.resize("du", "12").is_empty() && bench.notices().contains("no CPU would be left"));
}

#[test]
fn a_finished_init_container_gives_its_cpus_back() {
    let mut bench = Bench::new();
    bench.view.start("job", "1", "");
    bench.view.containers.remove("job");
    let init = json!([{"name": "init", "resources": resources("4")}]);
    bench.view.pod("job").spec.init_containers = serde_json::from_value(init).unwrap();
    bench.settle();
    assert!(bench.view.containers["web"].effective.len() <= 6);
    let finished = json!([{"name": "init", "state": {"terminated": {"exitCode": 0}}}]);
    bench.view.pod("job").status.init_container_statuses = serde_json::from_value(finished).unwrap();
    bench.settle();
    assert_eq!(bench.view.containers["web"].effective.len(), 9);
}

#[test]
fn a_container_is_placed_before_it_is_named_if_it_can_be_only_one() {
    for (containers, cpuset) in
        [(json!([{"name": "app"}]), "2-3"), (json!([{"name": "app"}, {"name": "other"}]), "0-1,4-11")]
    {
        let mut bench = Bench::new();
        bench.view.pod("du").spec.containers = serde_json::from_value(containers).unwrap();
        bench.view.containers.remove("du");
        for (id, second) in [("sandbox", 1), ("next", 2)] {
            let created = Timestamp::from_second(second).ok();
            bench
                .view
                .containers
                .insert(id.into(), Container { pod: "du".into(), created, ..Container::default() }.into());
        }
        let Some(Job::Write(orders)) = bench.manage.decide(&bench.view, bench.now) else { panic!("nothing is placed") };
        let placed = |id: &str| orders.iter().find(|order| order.container.raw() == id).unwrap().cpus.to_string();
        assert_eq!([placed("sandbox"), placed("next")], ["0-1,4-11", cpuset]);
    }
}

#[test]
fn an_owner_waits_for_a_neighbour_that_cannot_be_moved() {
    let mut bench = Bench { unwritable: Some("web"), ..Bench::new() };
    assert_eq!(bench.resize("du", "4"), ["store"]);
    bench.unwritable = None;
    assert_eq!(bench.settle(), ["web 0-1,6-11", "du 2-5"]);
}

#[test]
fn without_the_api_server_the_store_is_enforced_and_under_static_nothing_is() {
    for (policy, written) in [(CpuPolicy::None, vec!["du 2-3"]), (CpuPolicy::Static, vec![])] {
        let mut bench = Bench::new();
        bench.view.sources.remove(&Source::Pods);
        bench.view.policy = Some(policy);
        bench.view.set_cpuset("du", "0-11");
        assert_eq!(bench.resize("du", "4"), written);
    }
}

#[test]
fn beside_another_allocator_the_runtime_is_told_nothing() {
    let mut bench = Bench::new();
    assert!(bench.manage.placements(&bench.view).is_some());
    bench.view.other_authorities.insert(crate::model::Authority::DraDriverCpu);
    assert!(bench.manage.placements(&bench.view).is_none());
}

#[test]
fn a_rebuild_believes_only_what_the_node_bears_out() {
    for (annotation, cpuset, granted, rival, believed) in [
        (r#"{"app":"8-9"}"#, "8-9", "2", "6-7", true),
        (r#"{"app":"8-9"}"#, "10-11", "2", "6-7", false),
        (r#"{"app":"8-9"}"#, "8-9", "3", "6-7", false),
        (r#"{"app":"8-9"}"#, "8-9", "2", "7-8", false),
        (r#"{"app":"0-1"}"#, "0-1", "2", "6-7", false),
        (r#"{"app":"8-"#, "8-9", "2", "6-7", false),
    ] {
        let mut bench = Bench { disk: Some("torn".into()), ..Bench::new() };
        bench.view.start("du", granted, cpuset);
        bench.view.annotate("du", CPUS_ANNOTATION, annotation);
        bench.view.annotate("du", BASELINE_ANNOTATION, r#"{"app":"8"}"#);
        bench.view.start("rival", "2", rival);
        bench.view.annotate("rival", CPUS_ANNOTATION, &json!({"app": rival}).to_string());
        bench.view.set_cpuset("web", "");
        bench.restart();
        bench.settle();
        let entry = bench.manage.assignments().unwrap().get(&key("du")).unwrap();
        assert_eq!(
            entry.baseline == Some(cpus("8")) && entry.cpus == cpus("8-9"),
            believed,
            "{annotation} {cpuset} {rival}"
        );
        assert!(bench.notices().starts_with("store_rebuilt"));
        bench.assert_converged(annotation);
    }
}

#[test]
fn a_store_that_breaks_a_rule_is_damaged_whatever_its_checksum() {
    let reservation = |cpus, baseline| json!({"cpus": cpus, "baseline": baseline});
    for (shared, first, second, is_sound) in [
        ("0", reservation("1-2", "1"), reservation("3", "3"), true),
        ("0", reservation("1-2", "1"), reservation("2", "2"), false),
        ("0-1", reservation("1-2", "1"), reservation("3", "3"), false),
        ("", reservation("1-2", "1"), reservation("3", "3"), false),
        ("0", reservation("", ""), reservation("3", "3"), false),
        ("0", reservation("1", "1-2"), reservation("3", "3"), false),
    ] {
        let store = json!({"shared": shared, "exclusive": {"a/app": first, "b/app": second}, "fractional": []});
        assert_eq!(Store::decode(sealed::seal(1, &store).as_bytes()).is_ok(), is_sound, "{store}");
        assert_eq!(Store::decode(sealed::seal(2, &store).as_bytes()), Err(StoreError::Newer(2)));
    }
}

#[test]
fn a_resize_that_is_stopped_at_any_write_converges() {
    for (from, to, cpuset) in [("2", "4", "2-5"), ("4", "2", "2-3")] {
        // The store, and then systemd and the cgroup for each of two containers.
        for writes in 0..=5 {
            let mut bench = Bench::new();
            bench.resize("du", from);
            bench.writes_left = writes;
            bench.resize("du", to);
            assert_eq!(bench.log.len(), writes);
            bench.reload_systemd();
            bench.restart();
            bench.settle();
            assert_eq!(bench.view.cpuset("du"), cpuset);
            bench.assert_converged(&format!("{from} to {to}, stopped after {writes} writes"));
        }
    }
}

/// The bench itself checks each store and the order of each write.
#[test]
fn whatever_happens_no_cpu_has_two_owners_and_baselines_are_kept() {
    for seed in 0..30 {
        let (mut random, mut bench) = (fastrand::Rng::with_seed(seed), Bench::new());
        for _ in 0..20 {
            let before = bench.manage.assignments().unwrap().clone();
            let (pod, cpu) = (["a", "b", "c"][random.usize(..3)], ["500m", "1", "2", "3", "4", "8"][random.usize(..6)]);
            match (bench.view.pods.contains_key(pod), random.u8(..4)) {
                (false, _) => bench.view.start(pod, cpu, ""),
                (true, 0) => bench.view.end(pod),
                (true, _) => bench.view.grant(pod, cpu),
            }
            bench.writes_left = random.usize(..12);
            bench.settle();
            bench.restart();
            bench.settle();
            bench.assert_converged(&format!("seed {seed}"));
            for (key, now) in bench.manage.assignments().unwrap().iter() {
                assert!(before.get(&key).is_none_or(|then| then.baseline == now.baseline), "seed {seed}");
            }
        }
    }
}

#[test]
fn a_new_owner_is_told_that_the_disk_is_why_it_has_no_cpus() {
    for has_store in [true, false] {
        let mut bench = Bench::new();
        if !has_store {
            bench.disk = None;
            bench.restart();
        }
        bench.unwritable = Some("disk");
        bench.view.start("new", "2", "");
        bench.settle();
        let unpinned: Vec<_> = bench.manage.notices().filter_map(|notice| notice.container.clone()).collect();
        assert_eq!(unpinned, [key("new")]);
        assert!(bench.notices().contains("unpinned: ") && bench.notices().contains("state directory: full"));
        bench.unwritable = None;
        bench.settle();
        assert!(bench.view.cpuset("new") == "4-5" && !bench.notices().contains("unpinned"));
    }
}

#[test]
fn management_pods_stay_on_the_reserved_cpus_of_a_partitioned_node() {
    for (is_partitioned, etcd, web) in [(true, "0", "1,4-11"), (false, "0-1,4-11", "0-1,4-11")] {
        let mut bench = Bench::new();
        bench.view.kubelet.as_mut().unwrap().workload_partitioning = is_partitioned;
        bench.view.start("etcd", "100m", "0");
        bench.view.annotate("etcd", WORKLOAD, "");
        bench.view.start("liar", "100m", "");
        bench.view.annotate("liar", WORKLOAD, "");
        bench.settle();
        assert_eq!(["etcd", "web", "liar"].map(|pod| bench.view.cpuset(pod)), [etcd, web, "0-1,4-11"]);
        let store = Store::decode(bench.disk.unwrap().as_bytes()).unwrap();
        assert_eq!(store.manages(&"etcd".into()), !is_partitioned);
    }
}

#[test]
fn a_sandbox_with_the_workload_is_placed_as_its_container() {
    let mut bench = Bench::new();
    bench.view.start("guest", "2", "");
    bench.view.run_in_sandbox("guest");
    bench.settle();
    assert_eq!(bench.view.cpuset("guest"), "4-5");
}

#[test]
fn the_store_knows_every_cpuset_that_manage_left_wherever_it_was_stopped() {
    for writes in 0..6 {
        let mut bench = Bench::new();
        bench.writes_left = writes;
        bench.resize("du", "4");
        let store = Store::decode(bench.disk.unwrap().as_bytes()).unwrap();
        for container in bench.view.containers.values() {
            assert!(store.gave(&container.pod, &container.configured), "{} after {writes} writes", container.pod);
        }
        assert!(!store.gave(&"web".into(), &cpus("2-3")) && !store.gave(&"du".into(), &cpus("8-9")));
    }
}
