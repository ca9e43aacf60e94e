use std::collections::BTreeSet;

use agent_engine::status::{ContainerStatus, Finding, FindingKind, Incident, IncidentId, Subject, Verdict};
use agent_engine::time::Duration;
use agent_engine::view::{Source, SourceState};
use serde_json::json;
use strum::IntoEnumIterator;

use super::*;

const NOW: Timestamp = Timestamp::constant(1_800_000_000, 0);

fn subject(pod: &str) -> Subject {
    Subject { namespace: "ran".into(), pod: pod.into(), container: "l1".into(), pod_uid: pod.into() }
}

fn container(pod: &str, verdict: Verdict) -> ContainerStatus {
    let requested = NOW - Duration::from_secs(90);
    let details = json!({
        "promise": "2-3", "baseline": "2-3", "effective": "0-7", "granted": "2", "authority": "kubelet",
        "stalls": {"threshold_seconds": 0.001},
        "effect": {"escaped": {"seconds": 1.5, "count": 1, "longest_seconds": 1.5}},
        "resizes": [{"from": "2", "to": "4", "state": "waiting",
                     "stages": [{"stage": "requested", "at": requested}, {"stage": "deferred", "at": NOW}]}],
    });
    ContainerStatus { subject: subject(pod), verdict, ..serde_json::from_value(details).unwrap() }
}

fn finding(pod: &str, kind: FindingKind, incident: u64) -> Finding {
    let details = json!({
        "kind": kind, "severity": kind.severity(), "cpus": "0-1", "since": NOW, "message": "", "next_step": "",
        "incident": incident,
    });
    Finding { subject: subject(pod), ..serde_json::from_value(details).unwrap() }
}

fn status(containers: Vec<ContainerStatus>, findings: Vec<Finding>) -> Status {
    Status { at: NOW, containers, findings, ..Status::default() }
}

fn page(metrics: &Metrics, status: &Status) -> String {
    metrics.render(Some(status), NOW, Format::Classic)
}

fn series<'a>(page: &'a str, prefix: &str) -> Vec<&'a str> {
    page.lines().filter_map(|line| line.strip_prefix("pinwarden_")).filter(|line| line.starts_with(prefix)).collect()
}

/// Asserts that the page has this series, written with no prefix and with `…` for the labels of pod `du`'s container.
#[track_caller]
fn assert_has(page: &str, expected: &str) {
    let expected = expected.replace('…', r#"namespace="ran",pod="du",container="l1""#);
    assert!(series(page, "").contains(&expected.as_str()), "no {expected} in\n{page}");
}

/// The page of a node with 256 CPUs on which each exclusive container has every finding at once.
pub(crate) fn worst_case(containers: u64) -> String {
    let pods: Vec<_> = (0..containers).map(|number| (number, format!("du-{number}"))).collect();
    let findings = pods.iter().flat_map(|(id, pod)| FindingKind::iter().map(move |kind| finding(pod, kind, *id)));
    let mut node = status(pods.iter().map(|(_, pod)| container(pod, Verdict::Broken)).collect(), findings.collect());
    let place = |cpu| json!({"cpu": cpu, "core": cpu, "socket": 0, "numa": 0, "uncore": 0});
    node.topology = serde_json::from_value(json!({"cpus": (0..256).map(place).collect::<Vec<_>>()})).unwrap();
    node.free = "200-255".parse().ok();
    node.sources = Source::iter().map(|source| (source, SourceState::Up)).collect();
    let metrics = Metrics::default();
    metrics.set_probe_drops([("ring_full", 0)]);
    page(&metrics, &node)
}

#[test]
fn a_large_node_with_everything_wrong_stays_under_2000_series() {
    let page = worst_case(20);
    let count = series(&page, "").len();
    assert!(count <= 2000, "{count} series");
    assert_eq!(page.matches("# TYPE").count(), catalog::ALL.len(), "some metric is never exported");
}

#[test]
fn a_container_is_described_and_its_series_go_with_it() {
    let metrics = Metrics::default();
    let findings = vec![finding("du", FindingKind::CpusetDrift, 1)];
    let with_pod = page(&metrics, &status(vec![container("du", Verdict::Broken)], findings));
    for expected in [
        r#"container_verdict{…,verdict="broken"} 1"#,
        r#"container_verdict{…,verdict="held"} 0"#,
        r#"finding_active{…,kind="cpuset_drift",severity="violation"} 1"#,
        r#"container_authority_info{…,authority="kubelet"} 1"#,
        "promised_cpus{…} 2",
        "effective_cpus{…} 8",
        "escaped_seconds_total{…} 1.5",
        r#"migrations_total{…,scope="cross_numa"} 0"#,
        r#"resize_state{…,state="waiting",stage="deferred"} 1"#,
        "resize_age_seconds{…} 90.0",
    ] {
        assert_has(&with_pod, expected);
    }
    assert!(!page(&metrics, &status(vec![], vec![])).contains(r#"pod="du""#));
}

#[test]
fn a_stall_is_counted_when_it_ends_and_a_storm_by_its_mean() {
    let stall = |ongoing| json!({"seconds": 0.004, "ongoing": ongoing, "culprit": {"class": "host"}});
    let storm = json!({"culprit": {"class": "ipi"}, "seconds": 2.0, "count": 40_000, "longest_seconds": 0.001});
    let (metrics, mut node) = (Metrics::default(), status(vec![container("du", Verdict::Held)], vec![]));
    let watch = json!({"stalls": [stall(true), stall(false)], "unlisted": [storm]});
    node.containers[0].stalls.as_mut().unwrap().latest = Some(serde_json::from_value(watch).unwrap());
    metrics.record_stalls(&node);
    for expected in [
        r#"stall_seconds_bucket{class="host",le="0.001"} 0"#,
        r#"stall_seconds_bucket{class="host",le="0.01"} 1"#,
        r#"stall_seconds_bucket{class="ipi",le="0.0001"} 40000"#,
        r#"stall_threshold_seconds{…,set_by="node"} 0.001"#,
    ] {
        assert_has(&page(&metrics, &node), expected);
    }
}

#[test]
fn counters_start_at_zero_and_count() {
    let metrics = Metrics::default();
    for count in [0, 1] {
        let page = metrics.render(None, NOW, Format::Classic);
        for name in [
            r#"findings_total{kind="escape",severity="violation"}"#,
            r#"cgroup_writes_total{file="cpuset.cpus",result="ok"}"#,
            r#"repairs_total{result="dry_run"}"#,
            r#"admission_predictions_total{result="agreed"}"#,
            r#"events_total{result="failed"}"#,
            r#"resize_stage_seconds_count{stage="allocated"}"#,
            "journal_failures_total",
        ] {
            assert_has(&page, &format!("{name} {count}"));
        }
        let stage = agent_engine::status::ResizeStage::Allocated;
        metrics.record(&[
            Change::FindingOpened(finding("du", FindingKind::Escape, 1)),
            Change::FindingClosed(finding("du", FindingKind::Escape, 1)),
            Change::ResizeReached { subject: subject("du"), stage, since_request: Duration::from_secs(1) },
        ]);
        metrics.count_write(WrittenFile::named("cpuset.cpus"), CgroupWriteResult::Ok);
        metrics.count_repair(RepairResult::DryRun);
        metrics.count_prediction(PredictionResult::Agreed);
        metrics.count_event(EventResult::Failed);
        metrics.count_journal_failure();
    }
}

#[test]
fn an_agent_that_cannot_see_or_has_stopped_judging_is_not_green() {
    let held = status(vec![container("du", Verdict::Held)], vec![]);
    let blind = Status { blind: vec!["no checkpoint".into()], ..held.clone() };
    let stale = held.clone().into_stale();
    let render = |status, now| Metrics::default().render(status, now, Format::Classic);
    for (status, now, expected) in
        [(Some(&held), NOW, 0), (Some(&blind), NOW, 1), (None, NOW, 1), (Some(&stale), NOW, 1)]
    {
        assert_has(&render(status, now), &format!("blind {expected}"));
    }
    assert_has(&render(Some(&held), NOW), r#"container_verdict{…,verdict="held"} 1"#);
    assert_has(&render(Some(&stale), NOW), r#"container_verdict{…,verdict="unknown"} 1"#);
}

#[test]
fn pods_and_findings_that_share_labels_share_a_series() {
    let mut twin = container("du", Verdict::Held);
    twin.subject.pod_uid = "another".into();
    let findings = vec![finding("du", FindingKind::Intrusion, 1), finding("du", FindingKind::Intrusion, 2)];
    let page = page(&Metrics::default(), &status(vec![container("du", Verdict::Broken), twin], findings));
    let all = series(&page, "");
    let distinct: BTreeSet<_> = all.iter().map(|line| line.rsplit_once(' ').unwrap().0).collect();
    assert_eq!(distinct.len(), all.len());
    assert_has(&page, r#"container_verdict{…,verdict="broken"} 1"#);
    assert_has(&page, r#"container_verdict{…,verdict="held"} 0"#);
}

#[test]
fn an_incident_keeps_the_labels_of_its_cause_while_that_pod_runs() {
    let metrics = Metrics::default();
    let findings = vec![finding("du", FindingKind::CpusetDrift, 1), finding("victim", FindingKind::Intrusion, 1)];
    let effect = findings[1..].to_vec();
    metrics.record(&[Change::IncidentOpened(Incident { id: IncidentId(1), opened: NOW, closed: None, findings })]);
    for (pods, expected) in [
        (&["du", "victim"][..], r#"incident_active{namespace="ran",pod="du",container="l1",kind="cpuset_drift"} 1"#),
        (&["victim"], r#"incident_active{namespace="ran",pod="victim",container="l1",kind="intrusion"} 1"#),
    ] {
        let containers = pods.iter().map(|pod| container(pod, Verdict::Broken)).collect();
        assert_eq!(series(&page(&metrics, &status(containers, effect.clone())), "incident_active"), [expected]);
    }
}

#[test]
fn an_incident_is_active_between_its_faults_and_not_after_it_closes() {
    let metrics = Metrics::default();
    let findings = vec![finding("du", FindingKind::CpusetDrift, 1)];
    let incident = Incident { id: IncidentId(1), opened: NOW, closed: None, findings };
    let quiet = status(vec![container("du", Verdict::Held)], vec![finding("du", FindingKind::Noise, 1)]);
    for (change, count) in [(Change::IncidentOpened(incident.clone()), 1), (Change::IncidentClosed(incident), 0)] {
        metrics.record(&[change]);
        assert_eq!(series(&page(&metrics, &quiet), "incident_active").len(), count);
    }
}

#[test]
fn a_name_cannot_forge_a_series() {
    let node = status(vec![container("a\"} 1\nforged{b=\"\\", Verdict::Held)], vec![]);
    for format in [Format::Classic, Format::OpenMetrics] {
        let page = Metrics::default().render(Some(&node), NOW, format);
        assert_has(&page, r#"promised_cpus{namespace="ran",pod="a\"} 1\nforged{b=\"\\",container="l1"} 2"#);
        assert_eq!(page.ends_with("# EOF\n"), format == Format::OpenMetrics);
    }
}

#[test]
fn open_metrics_is_served_only_to_those_who_prefer_it() {
    for (header, expected) in [
        ("", Format::Classic),
        ("*/*", Format::Classic),
        ("application/openmetrics-text", Format::OpenMetrics),
        ("application/openmetrics-text;version=1.0.0;q=0.75,text/plain;version=0.0.4;q=0.5", Format::OpenMetrics),
        ("text/plain, application/openmetrics-text; q=0.2", Format::Classic),
        ("application/openmetrics-text;q=0", Format::Classic),
    ] {
        assert_eq!(Format::accepted(header), expected, "{header}");
    }
}

#[test]
fn blindness_that_the_checkpoint_does_not_explain_is_told_apart() {
    let torn = [(Source::Checkpoint, SourceState::Down("torn".into()))];
    for (blind, expected) in [(&["checkpoint: torn"][..], 0), (&["checkpoint: torn", "events were lost"], 1), (&[], 0)]
    {
        let blind = blind.iter().map(|&reason| reason.into()).collect();
        let node = Status {
            blind,
            blind_sources: [Source::Checkpoint].into(),
            sources: torn.clone().into(),
            ..status(vec![], vec![])
        };
        let page = page(&Metrics::default(), &node);
        let line = series(&page, "blind_beyond_checkpoint")[0];
        assert!(line.ends_with(&format!(" {expected}")), "{line} for {:?}", node.blind);
    }
}
