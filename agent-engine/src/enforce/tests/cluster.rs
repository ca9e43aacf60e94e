//! `manage` and the cluster's books: refused shrinks, pods with no room, minimum sizes and evictions.

use super::bench::Bench;
use super::placement::runtime_container;
use super::*;
use crate::enforce::{OnNoRoom, Placements, QuotaChange, RuntimeResources};

use crate::pod::YIELDS_TO_ANNOTATION;
use crate::pod::{MIN_CPUS_ANNOTATION, RESIZE_GATES_ANNOTATION, SHRINK_NOTICE_ANNOTATION, SIZES_ANNOTATION};
use crate::time::Timestamp;
use crate::view::Lifecycle;

impl Bench {
    fn count(&self, pod: &str) -> usize {
        self.manage.assignments().unwrap().get(&key(pod)).map_or(0, |entry| entry.cpus.len())
    }
}

/// The quota in the answer to kubelet's update of `du` from `recorded` CPUs to `asked`. `None` if the update fails.
fn update(placements: &Placements, recorded: usize, asked: &str) -> Option<QuotaChange> {
    let asked = RuntimeResources { cpu_request: asked.parse().ok(), has_quota: true, ..RuntimeResources::default() };
    runtime_container("du", Some(recorded)).update(&asked, placements).ok().map(|answer| answer.unwrap().quota)
}

#[test]
fn the_runtimes_update_fails_until_a_shrink_has_happened() {
    for (cpu, annotation) in [
        ("100m", None),
        ("1", None),
        ("2", Some((RESIZE_GATES_ANNOTATION, "review"))),
        ("2", Some((SHRINK_NOTICE_ANNOTATION, "1m"))),
    ] {
        let mut bench = Bench::new();
        bench.resize("du", "4");
        if let Some((name, value)) = annotation {
            bench.view.annotate("du", name, value);
        }
        bench.resize("du", cpu);
        assert_eq!([bench.placements(), bench.while_away()].map(|placements| update(&placements, 4, cpu)), [None; 2]);
        bench.view.pod("du").metadata.annotations.clear();
        bench.resize("du", "2");
        assert_eq!(update(&bench.placements(), 4, "2"), Some(QuotaChange::RecordOnly(2)));
    }
}

#[test]
fn only_a_resize_that_worked_gives_the_runtime_a_quota_and_only_while_an_agent_lifts_it() {
    let mut bench = Bench::new();
    bench.resize("du", "4");
    assert_eq!(update(&bench.placements(), 2, "4"), Some(QuotaChange::RecordOnly(4)));
    assert_eq!(update(&bench.while_away(), 2, "4"), Some(QuotaChange::Lift));
    // Kubelet resizes memory first, with the old CPU request.
    assert_eq!(update(&bench.placements(), 2, "2"), Some(QuotaChange::Lift));
    bench.resize("du", "20");
    assert_eq!(update(&bench.placements(), 4, "20"), Some(QuotaChange::Lift));
}

/// Grants `du` a new CPU request that kubelet has yet to apply, runs `manage`, and returns how many CPUs it has.
fn grant_only(bench: &mut Bench, cpu: &str) -> usize {
    let applied = bench.view.pod("du").status.container_statuses[0].resources.clone();
    bench.view.grant("du", cpu);
    bench.view.pod("du").status.container_statuses[0].resources = applied;
    bench.settle();
    bench.count("du")
}

#[test]
fn a_growth_that_kubelet_withdraws_before_applying_it_gives_no_cpus() {
    for next in ["100m", "1", "2"] {
        let mut bench = Bench::new();
        assert_eq!(["4", next].map(|cpu| grant_only(&mut bench, cpu)), [2, 2]);
    }
}

#[test]
fn a_growth_is_made_while_the_runtimes_update_waits() {
    let mut bench = Bench::new();
    let asked = RuntimeResources { cpu_request: "4".parse().ok(), ..RuntimeResources::default() };
    grant_only(&mut bench, "4");
    for (pod, cpu, count) in [("web", "4", 2), ("du", "2", 2), ("du", "4", 4)] {
        bench.manage.set_runtime_requests([(key(pod), cpu.parse().unwrap())]);
        bench.settle();
        let is_answered = runtime_container("du", Some(2)).is_resized(&bench.placements(), &asked);
        assert_eq!((bench.count("du"), is_answered), (count, count == 4));
    }
}

#[test]
fn a_container_with_no_tasks_grows_only_while_the_runtime_creates_it_at_the_new_size() {
    for (pod, before) in [("du", 2), ("web", 0)] {
        let mut bench = Bench::new();
        let applied = bench.view.pod(pod).status.container_statuses[0].resources.clone();
        bench.view.container(pod).lifecycle = Lifecycle::Exited;
        bench.view.grant(pod, "4");
        bench.view.pod(pod).status.container_statuses[0].resources = applied;
        bench.settle();
        let is_decided = |bench: &Bench, cpus| runtime_container(pod, cpus).is_decided(&bench.placements());
        assert_eq!((bench.count(pod), bench.notices()), (before, String::new()));
        assert!(is_decided(&bench, Some(before)) && !is_decided(&bench, Some(4)) && bench.manage.awaits_runtime());

        bench.manage.set_runtime_requests([(key(pod), "4".parse().unwrap())]);
        bench.manage.decide(&bench.view, bench.now);
        assert!(!is_decided(&bench, Some(4)), "the growth is not stored yet");
        bench.settle();
        assert_eq!((bench.count(pod), is_decided(&bench, Some(4)), bench.manage.awaits_runtime()), (4, true, false));
    }
}

#[test]
fn a_growth_needs_no_request_to_the_runtime_once_it_is_reported_or_without_nri() {
    let cases: [fn(&mut Bench); 2] =
        [|bench| bench.view.grant("du", "4"), |bench| drop(bench.view.sources.remove(&Source::Nri))];
    for prepare in cases {
        let mut bench = Bench::new();
        prepare(&mut bench);
        assert_eq!(grant_only(&mut bench, "4"), 4);
    }
}

#[test]
fn a_container_restarts_with_no_more_cpus_than_it_is_charged() {
    for (cpu, count) in [("1", 1), ("100m", 0), ("20", 2)] {
        let mut bench = Bench::new();
        bench.resize("du", cpu);
        let mut next = runtime_container("du", None);
        next.resources.cpu_request = cpu.parse().ok();
        assert_eq!((bench.count("du"), next.is_decided(&bench.placements())), (2, count == 2));
        bench.view.container("du").lifecycle = Lifecycle::Exited;
        bench.settle();
        assert_eq!((bench.count("du"), next.is_decided(&bench.placements())), (count, true));
        assert!(count == 0 || bench.placements().due(&key("du")).is_subset(&cpus("2-3")));
    }
}

#[test]
fn a_pod_with_no_room_is_held_back_by_default_and_one_with_cpus_restarts_without_the_api_server() {
    let mut bench = Bench::new();
    bench.schedule("large", "10");
    bench.settle();
    assert!(bench.notices().starts_with("no_room: it cannot start"), "{}", bench.notices());
    assert!(runtime_container("large", Some(10)).create(&bench.placements(), OnNoRoom::default()).is_err());

    bench.view.sources.insert(Source::Pods, SourceState::Down("away".into()));
    bench.settle();
    let answer = runtime_container("du", Some(2)).create(&bench.placements(), OnNoRoom::Reject);
    assert_eq!(answer.unwrap().unwrap().cpus, cpus("2-3"));
    let mut init = runtime_container("du", Some(1));
    init.subject.container = "init".into();
    assert!(init.create(&bench.placements(), OnNoRoom::Reject).is_ok());
}

#[test]
fn min_cpus_takes_the_place_of_the_first_size() {
    for (minimum, sizes, counts) in [
        (None, "app=6/2", [6, 6]),
        (Some("3"), "app=4/2", [4, 4]),
        (Some("2"), "app=2/2", [4, 2]),
        (Some("x"), "app=6/2", [6, 6]),
    ] {
        let mut bench = Bench::new();
        bench.config().cpu_policy_options.0.insert("full-pcpus-only".into(), "true".into());
        bench.schedule("jvm", "6");
        if let Some(minimum) = minimum {
            bench.view.annotate("jvm", MIN_CPUS_ANNOTATION, minimum);
        }
        bench.settle();
        assert_eq!(bench.view.pod("jvm").annotation(SIZES_ANNOTATION).unwrap().raw(), sizes);
        let cpus = bench.placements().due(&key("jvm")).to_string();
        let annotations = bench.view.pod("jvm").metadata.annotations.clone();
        bench.view.start("jvm", "6", &cpus);
        bench.view.pod("jvm").metadata.annotations = annotations;
        assert_eq!(["4", "2"].map(|cpu| (bench.resize("jvm", cpu), bench.count("jvm")).1), counts, "{minimum:?}");
    }
}

#[test]
fn the_cpus_of_evicted_pods_go_to_the_growth_and_wait_two_minutes_at_most() {
    for is_granted in [true, false] {
        let mut bench = Bench::new();
        for pod in ["first", "second", "other"] {
            bench.schedule(pod, "3");
        }
        bench.settle();
        bench.schedule("waiting", "3");
        bench.view.pod("du").spec.containers[0].resources = serde_json::from_value(resources("8")).unwrap();
        for pod in ["first", "second"] {
            bench.view.annotate(pod, YIELDS_TO_ANNOTATION, "du");
            bench.view.pod(pod).metadata.deletion_timestamp = Some(Timestamp::default());
        }
        for pod in ["first", "second"] {
            bench.settle();
            bench.view.end(pod);
            bench.restart();
            bench.settle();
            assert_eq!(bench.count("waiting"), 0);
        }
        if is_granted {
            bench.view.grant("du", "8");
        }
        (0..6).for_each(|_| drop(bench.settle()));
        assert_eq!([bench.count("du"), bench.count("waiting")], if is_granted { [8, 0] } else { [2, 3] });
    }
}
