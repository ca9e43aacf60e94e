//! Promises from dra-driver-cpu: its CDI files give each claim's CPUs, and kubelet's pod-resources API gives each
//! container's claims.

use std::collections::{BTreeMap, BTreeSet};

use serde::Deserialize;

use super::{Record, RecordError, Terms, decode};
use crate::cpuset::CpuSet;
use crate::ids::{ContainerKey, PodUid};
use crate::model::{Authority, Subject};
use crate::pod::ContainerRole;
use crate::text::Text;
use crate::time::Timestamp;
use crate::view::{Container, Lifecycle, NodeView};

const KIND: &str = "dra.k8s.io/cpu";
const VARIABLE: &str = "DRA_CPUSET_";

/// CPUs by the full name of the claim's CDI device, such as `dra.k8s.io/cpu=claim-c1a1`.
pub type Claims = BTreeMap<Text, CpuSet>;

#[derive(Deserialize)]
struct Kind {
    kind: Text,
}

#[derive(Deserialize)]
struct Spec {
    devices: Option<Vec<Device>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Device {
    name: Text,
    container_edits: Edits,
}

#[derive(Deserialize)]
struct Edits {
    env: Vec<String>,
}

/// Parses the DRA driver's CPU claims in one CDI file; `None` if the file is another driver's.
pub fn claims(json: &str) -> Result<Option<Claims>, RecordError> {
    if decode::<Kind>(json)?.kind.raw() != KIND {
        return Ok(None);
    }
    let claim = |Device { name, container_edits }: Device| {
        let value = container_edits.env.iter().find_map(|entry| Some(entry.strip_prefix(VARIABLE)?.split_once('=')?.1));
        let cpus = value.and_then(|list| list.parse().ok()).filter(|cpus: &CpuSet| !cpus.is_empty());
        let unlisted =
            || RecordError::NotUnderstood(format!("{} has no list of CPUs", Text::excerpt(name.raw())).into());
        Ok((format!("{KIND}={}", name.raw()).into(), cpus.ok_or_else(unlisted)?))
    };
    decode::<Spec>(json)?.devices.into_iter().flatten().map(claim).collect::<Result<_, _>>().map(Some)
}

/// Whether kubelet's name for a CDI device is that of one of this driver's claims.
pub fn is_claim(device: &str) -> bool {
    device.split_once('=').is_some_and(|(kind, _)| kind == KIND)
}

/// Which containers use each claim, by the pod-resources API. Its subjects have no UID.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ClaimListing {
    pub asked: Timestamp,
    pub users: Vec<(Text, Subject)>,
    /// By the name of each claim's CDI device. Empty if kubelet's `dra_manager_state` cannot be read.
    pub requests: BTreeMap<Text, ClaimRequests>,
}

/// A claim's name, and those of its requests that the CPUs answer. No requests means all.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ClaimRequests {
    claim: Text,
    requests: BTreeSet<Text>,
}

/// Parses kubelet's `dra_manager_state`, for [`ClaimListing::requests`].
pub fn requests(json: &str) -> Result<BTreeMap<Text, ClaimRequests>, RecordError> {
    #[derive(Deserialize)]
    #[serde(rename_all = "PascalCase")]
    struct Envelope {
        data: String,
    }
    #[derive(Deserialize)]
    #[serde(rename_all = "PascalCase")]
    struct Checkpoint {
        claim_info_state_list: Option<Vec<Claim>>,
    }
    #[derive(Deserialize)]
    #[serde(rename_all = "PascalCase")]
    struct Claim {
        claim_name: Text,
        driver_state: BTreeMap<Text, Driver>,
    }
    #[derive(Deserialize)]
    #[serde(rename_all = "PascalCase")]
    struct Driver {
        devices: Option<Vec<Prepared>>,
    }
    #[derive(Deserialize)]
    #[serde(rename_all = "PascalCase")]
    struct Prepared {
        request_names: Option<Vec<Text>>,
        #[serde(rename = "CDIDeviceIDs")]
        cdi_devices: Option<Vec<Text>>,
    }
    let mut all = BTreeMap::<_, ClaimRequests>::new();
    for claim in decode::<Checkpoint>(&decode::<Envelope>(json)?.data)?.claim_info_state_list.into_iter().flatten() {
        for prepared in claim.driver_state.into_values().filter_map(|driver| driver.devices).flatten() {
            for device in prepared.cdi_devices.into_iter().flatten().filter(|device| is_claim(device.raw())) {
                let entry = all.entry(device).or_default();
                entry.claim.clone_from(&claim.claim_name);
                entry.requests.extend(prepared.request_names.iter().flatten().cloned());
            }
        }
    }
    Ok(all)
}

impl ClaimListing {
    /// Whether the container takes the claim's CPUs. Kubelet lists it even if it takes only another request, as of a NIC.
    fn takes_cpus(&self, claim: &Text, cpus: &CpuSet, key: &ContainerKey, view: &NodeView) -> bool {
        let by_spec = || {
            let pod = view.pods.get(&key.pod)?;
            let uses = &pod.container(&key.container)?.1.resources.claims;
            if uses.iter().all(|used| used.request.is_none()) {
                return Some(true);
            }
            let ClaimRequests { claim, requests } = self.requests.get(claim)?;
            let names = pod.spec.resource_claims.iter().chain(&pod.status.resource_claim_statuses);
            let names: Vec<_> = names.filter(|one| one.resource_claim_name.as_ref() == Some(claim)).collect();
            let mut uses = uses.iter().filter(|used| names.iter().any(|one| one.name == used.name));
            Some(uses.any(|used| used.request.as_ref().is_none_or(|one| requests.is_empty() || requests.contains(one))))
        };
        by_spec().unwrap_or_else(|| {
            let sharers: BTreeSet<_> =
                self.users.iter().filter(|(used, _)| used == claim).map(|(_, user)| &user.container).collect();
            let is_on_them = |one: &Container| {
                one.key().as_ref() == Some(key)
                    && one.effective.intersects(cpus)
                    && one.effective != view.topology.online()
            };
            sharers.len() == 1 || view.containers.values().any(|one| is_on_them(one))
        })
    }
}

/// Caches each claim's containers for as long as the claim is prepared. Kubelet lists nothing while it restarts, and
/// omits a force-deleted pod that still runs.
#[derive(Debug, Default)]
pub struct ClaimUsers(BTreeMap<Text, BTreeSet<ContainerKey>>);

impl ClaimUsers {
    /// Whether some claim has no known container yet.
    pub fn has_unowned_claims(&self, claims: &Claims) -> bool {
        claims.keys().any(|claim| !self.0.contains_key(claim))
    }

    /// Updates the cache from `listing`, and returns the promises that the claims make.
    /// `listing` is `None` while kubelet does not answer. `modified` is when the claims last changed.
    pub fn record(
        &mut self,
        claims: &Claims,
        modified: Timestamp,
        listing: Option<&ClaimListing>,
        view: &NodeView,
    ) -> Result<Record, RecordError> {
        let alive = || view.containers.values().filter(|container| container.lifecycle != Lifecycle::Exited);
        self.0.retain(|claim, _| claims.contains_key(claim));
        for (claim, subject) in listing.iter().flat_map(|listing| &listing.users) {
            let Some((pod, cpus)) = uid_of(subject, view).zip(claims.get(claim)) else { continue };
            let key = ContainerKey { pod: pod.clone(), container: subject.container.clone() };
            if !listing.is_some_and(|listing| listing.takes_cpus(claim, cpus, &key, view)) {
                continue;
            }
            let users = self.0.entry(claim.clone()).or_default();
            // A pod can be replaced by one of the same name while it still runs on its claim.
            users.retain(|user| user.pod == pod || alive().any(|container| container.pod == user.pod));
            if users.iter().all(|user| user.pod == pod) {
                users.insert(key);
            }
        }

        let mut record = Record { is_current: listing.is_some(), modified, ..Record::default() };
        for (claim, cpus) in claims {
            let Some(users) = self.0.get(claim) else {
                if let Some(why) = why_unowned(cpus, listing, view) {
                    return Err(RecordError::NotUnderstood(format!("CPUs {cpus} are claimed, and {why}").into()));
                }
                continue;
            };
            for user in users {
                let terms = Terms { authority: Authority::DraDriverCpu, is_complete: true, ..Terms::default() };
                let (promise, _) = record.promises.entry(user.clone()).or_insert((CpuSet::new(), terms));
                *promise = &*promise | cpus;
            }
        }
        record.is_current &= !self.has_unowned_claims(claims);
        Ok(record)
    }
}

/// Looks up a pod's UID by namespace and name: in the API's pods, or else among the node's containers.
fn uid_of(subject: &Subject, view: &NodeView) -> Option<PodUid> {
    let wanted = (&subject.namespace, &subject.pod);
    let by_api = view.pods.iter().find(|(_, pod)| (&pod.metadata.namespace, &pod.metadata.name) == wanted);
    by_api.map(|(uid, _)| uid.clone()).or_else(|| {
        let is_in_pod = |one: &&Container| one.subject().is_some_and(|own| (&own.namespace, &own.pod) == wanted);
        let containers = view.containers.values().map(AsRef::as_ref).filter(is_in_pod);
        containers.max_by_key(|one| (one.lifecycle != Lifecycle::Exited, one.created)).map(|one| one.pod.clone())
    })
}

/// Why a claim with no known container may hide a promise. `None` if the claim is not in use yet, or is used by an
/// init container, whose claims kubelet never lists.
fn why_unowned(cpus: &CpuSet, listing: Option<&ClaimListing>, view: &NodeView) -> Option<&'static str> {
    let Some(listing) = listing else { return Some("kubelet's pod-resources API is needed to say by which container") };
    let is_init = |container: &Container| {
        let role = || Some(view.pods.get(&container.pod)?.container(&container.subject()?.container)?.0);
        role() == Some(ContainerRole::Init)
    };
    let is_pinned_there = |container: &Container| {
        container.lifecycle == Lifecycle::Running
            && container.started.is_none_or(|started| started < listing.asked)
            && container.effective == *cpus
            && !is_init(container)
    };
    view.containers.values().any(|container| is_pinned_there(container)).then_some(
        "kubelet's pod-resources API does not say by which container; it needs the gate KubeletPodResourcesDynamicResources",
    )
}
