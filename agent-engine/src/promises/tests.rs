use std::sync::Arc;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::{Value, json};

use super::dra::{ClaimListing, ClaimUsers, Claims};
use super::nri::Cache;
use super::*;
use crate::model::Subject;
use crate::view::{Container, Identity, Lifecycle, NodeView};

const SECRET: &str = "TOKEN=hunter2";

/// A dra-driver-cpu CDI file for one claim, with a secret in its environment.
fn cdi(claim: &str, cpus: &str) -> String {
    let device = json!({"name": format!("claim-{claim}"), "containerEdits": {"env": [SECRET, format!("DRA_CPUSET_{claim}={cpus}")]}});
    json!({"cdiVersion": "0.3.0", "kind": "dra.k8s.io/cpu", "devices": [device], "containerEdits": {}}).to_string()
}

/// Parses one CDI file for each pair of claim name and CPU list.
fn claims(all: &[(&str, &str)]) -> Claims {
    all.iter().flat_map(|(claim, cpus)| dra::claims(&cdi(claim, cpus)).unwrap().unwrap()).collect()
}

/// The container `ran/radio/l1`.
fn radio() -> Subject {
    Subject { namespace: "ran".into(), pod: "radio".into(), container: "l1".into(), ..Subject::default() }
}

/// A pod-resources listing in which `ran/radio/l1` uses all of `claims`.
fn listing(claims: &[&str]) -> ClaimListing {
    let users = claims.iter().map(|claim| (format!("dra.k8s.io/cpu=claim-{claim}").into(), radio())).collect();
    ClaimListing { asked: Timestamp::MAX, users, ..ClaimListing::default() }
}

/// A view with the container `77be` of the pod `90d1` on the CPUs `effective`.
fn node(effective: &str) -> NodeView {
    let (identity, effective) = (Identity::Named(radio()), effective.parse().unwrap());
    let container = Container { pod: "90d1".into(), identity, effective, ..Container::default() };
    let place = |cpu: u32| json!({"cpu": cpu, "core": cpu / 2, "socket": 0, "numa": 0, "uncore": 0});
    let topology = serde_json::from_value(json!({"cpus": (0..8).map(place).collect::<Vec<_>>()})).unwrap();
    NodeView { containers: [("77be".into(), Arc::new(container))].into(), topology, ..NodeView::default() }
}

/// Formats each promise as `POD/CONTAINER CPUS`.
fn promised(record: &Record) -> Vec<String> {
    record.promises.iter().map(|(key, (cpus, _))| format!("{}/{} {cpus}", key.pod, key.container)).collect()
}

/// A topology-aware cache that grants `77be` the CPUs `exclusive`, and `part` millicores of the shared pool.
fn cache(exclusive: &str, part: u32, annotations: &Value) -> Value {
    let allocations = json!({"77be": {"PrettyName": "ran/radio/l1", "Exclusive": exclusive, "Part": part}});
    json!({
        "Version": "1", "PolicyName": "topology-aware",
        "Pods": {"5a9d": {"Pod": {"id": "5a9d", "uid": "90d1", "annotations": annotations}}},
        "Containers": {"77be": {"Ctr": {
            "pod_sandbox_id": "5a9d", "name": "l1", "env": [SECRET], "linux": {"resources": {"cpu": {"cpus": exclusive}}},
        }}},
        "PolicyJSON": {"allocations": allocations.to_string()},
    })
}

/// Parses an NRI cache into its promises, and asserts that no secret was kept.
fn granted(cache: &Value, view: &NodeView) -> Record {
    let Ok(Cache::TopologyAware(grants)) = nri::cache(&cache.to_string()) else { panic!("{cache}") };
    assert!(!format!("{grants:?}").contains("hunter2"));
    grants.record(Timestamp::UNIX_EPOCH, view)
}

#[test]
fn a_promise_is_all_of_a_containers_claims_and_outlasts_kubelets_answers() {
    let (mut users, view, at) = (ClaimUsers::default(), node("2-5"), Timestamp::UNIX_EPOCH);
    let prepared = claims(&[("a", "2-3"), ("b", "4-5")]);
    for (listing, is_current) in [(Some(listing(&["a", "b"])), true), (None, false), (Some(listing(&[])), true)] {
        let record = users.record(&prepared, at, listing.as_ref(), &view).unwrap();
        assert_eq!((promised(&record), record.is_current), (vec!["90d1/l1 2-5".into()], is_current));
    }
    assert!(users.record(&Claims::new(), at, None, &view).unwrap().promises.is_empty());
}

#[test]
fn a_claim_with_no_known_container_is_an_error_only_if_it_may_hide_a_promise() {
    let record = |listing: Option<ClaimListing>, effective| {
        let prepared = claims(&[("a", "2-3")]);
        ClaimUsers::default().record(&prepared, Timestamp::UNIX_EPOCH, listing.as_ref(), &node(effective))
    };
    assert!(record(None, "0-7").unwrap_err().to_string().contains("pod-resources"));
    assert!(record(Some(listing(&[])), "2-3").unwrap_err().to_string().contains("gate"));
    assert_eq!(record(Some(listing(&[])), "0-7"), Ok(Record::default()));
}

#[test]
fn a_pod_of_the_same_name_takes_over_a_claim_only_when_the_old_one_has_stopped() {
    let (mut users, mut view, prepared) = (ClaimUsers::default(), node("2-3"), claims(&[("a", "2-3")]));
    let mut owners = |view: &NodeView| {
        promised(&users.record(&prepared, Timestamp::UNIX_EPOCH, Some(&listing(&["a"])), view).unwrap())
    };
    assert_eq!(owners(&view), ["90d1/l1 2-3"]);
    let newer = serde_json::from_value(json!({"metadata": {"namespace": "ran", "name": "radio"}})).unwrap();
    view.pods.insert("new".into(), Arc::new(newer));
    assert_eq!(owners(&view), ["90d1/l1 2-3"]);
    view.containers.clear();
    assert_eq!(owners(&view), ["new/l1 2-3"]);
}

#[test]
fn a_sidecar_that_takes_only_the_nic_of_a_claim_is_not_promised_its_cpus() {
    let device = json!({"RequestNames": ["cpus"], "CDIDeviceIDs": ["dra.k8s.io/cpu=claim-a"]});
    let claim = json!({"ClaimName": "radio-x7", "DriverState": {"dra.cpu": {"Devices": [device]}}});
    let state = json!({"Data": json!({"ClaimInfoStateList": [claim]}).to_string()}).to_string();
    let mut listing = listing(&["a"]);
    listing.users.push((listing.users[0].0.clone(), Subject { container: "side".into(), ..radio() }));
    for (request, has_api, has_state, owners) in
        [("nic", true, true, 1), ("cpus", true, true, 2), ("nic", true, false, 1), ("nic", false, true, 1)]
    {
        let container =
            |name, request| json!({"name": name, "resources": {"claims": [{"name": "all", "request": request}]}});
        let pod = json!({
            "metadata": {"namespace": "ran", "name": "radio"},
            "spec": {"containers": [container("l1", "cpus"), container("side", request)]},
            "status": {"resourceClaimStatuses": [{"name": "all", "resourceClaimName": "radio-x7"}]},
        });
        let mut view = node("2-3");
        let uid = view.containers.values().next().unwrap().pod.clone();
        view.pods.extend(has_api.then(|| (uid, serde_json::from_value::<crate::pod::Pod>(pod).unwrap().into())));
        listing.requests = dra::requests(&state).unwrap().into_iter().filter(|_| has_state).collect();
        let record = ClaimUsers::default().record(&claims(&[("a", "2-3")]), Timestamp::MIN, Some(&listing), &view);
        assert_eq!(record.unwrap().promises.len(), owners, "{request} {has_api} {has_state}");
    }
}

#[test]
fn another_drivers_file_is_passed_over_and_a_claim_without_cpus_is_not() {
    assert_eq!(dra::claims(r#"{"kind": "nvidia.com/gpu", "devices": [{"name": "0"}]}"#), Ok(None));
    for cpus in ["", "many"] {
        assert_eq!(dra::claims(&cdi("a", cpus)).unwrap_err().to_string(), "claim-a has no list of CPUs");
    }
}

#[test]
fn a_grant_counts_while_its_container_lives_and_only_a_whole_cpuset_is_complete() {
    let mut view = node("4-5");
    for (part, is_complete) in [(0, true), (500, false)] {
        let record = granted(&cache("4-5", part, &Value::Null), &view);
        let terms = &record.promises.values().next().unwrap().1;
        assert_eq!(promised(&record), ["90d1/l1 4-5"]);
        assert_eq!((record.is_current, terms.is_complete, terms.shares_pool), (true, is_complete, !is_complete));
    }
    assert!(granted(&cache("", 500, &Value::Null), &view).promises.is_empty());

    view.containers.insert("unseen".into(), view.containers["77be"].clone());
    Arc::make_mut(view.containers.get_mut("77be").unwrap()).lifecycle = Lifecycle::Exited;
    assert_eq!(granted(&cache("4-5", 0, &Value::Null), &view), Record::default());
}

#[test]
fn hidden_siblings_are_no_part_of_the_promise() {
    let name = |scope: &str| format!("hide-hyperthreads.resource-policy.nri.io{scope}");
    for (annotations, cpus) in [
        (json!({name(""): "true"}), "4,6"),
        (json!({name("/pod"): "true", name("/container.l1"): "false"}), "4-7"),
        (json!({name("/container.other"): "true", name("/pod"): 7}), "4-7"),
    ] {
        assert_eq!(promised(&granted(&cache("4-7", 0, &annotations), &node("4-7"))), [format!("90d1/l1 {cpus}")]);
    }
}

#[test]
fn another_policy_is_named_and_another_version_refused() {
    let head = |version: &str| json!({"Version": version, "PolicyName": "balloons", "Pods": 3}).to_string();
    assert_eq!(nri::cache(&head("1")), Ok(Cache::OtherPolicy("balloons".into())));
    assert!(nri::cache(&head("2")).unwrap_err().to_string().contains("version"));
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn no_error_quotes_a_file(place: prop::sample::Index, length in 0..12_usize) {
        for mut file in [cdi("a", "2-3"), cache("4-5", 0, &json!({"a": SECRET})).to_string()] {
            let start = place.index(file.len());
            file.replace_range(start..file.len().min(start + length), &format!("\"{SECRET}\""));
            for error in dra::claims(&file).err().into_iter().chain(dra::requests(&file).err()).chain(nri::cache(&file).err()) {
                prop_assert!(!error.to_string().contains("hunter2"), "{}", error);
            }
        }
    }

    #[test]
    fn a_file_that_is_cut_short_is_never_read(place: prop::sample::Index) {
        let (claim, cache) = (cdi("a", "2-3"), cache("4-5", 0, &Value::Null).to_string());
        prop_assert!(dra::claims(&claim[..place.index(claim.len())]).is_err());
        prop_assert!(nri::cache(&cache[..place.index(cache.len())]).is_err());
    }
}
