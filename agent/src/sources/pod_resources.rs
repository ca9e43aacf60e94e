//! Asks kubelet's pod-resources API which CPUs it holds in memory, as a cross-check of its checkpoint, and which
//! containers use dra-driver-cpu's claims.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::Duration;

use agent_engine::cpuset::{Cpu, CpuSet};
use agent_engine::promises::dra::{self, ClaimListing, ClaimRequests, is_claim};
use agent_engine::status::Subject;
use agent_engine::text::Text;
use agent_engine::view::PodResourcesAnswer;

use super::grpc::{Client, Failure};
use crate::clock;
use cli_common::input::{self, InputError, SizeLimit};
use cli_common::network_error::describe;

const SOCKET: &str = "pod-resources/kubelet.sock";
const TIMEOUT: Duration = Duration::from_secs(5);

const DRA_STATE_LIMIT: SizeLimit = SizeLimit::mib(16);

/// Queries the pod-resources API, in two calls. Kubelet allows 100 calls a second across all of its clients.
pub(crate) async fn query(kubelet_dir: &Path) -> Result<(PodResourcesAnswer, ClaimListing), InputError> {
    let socket = kubelet_dir.join(SOCKET);
    let cause = match tokio::time::timeout(TIMEOUT, fetch(socket.clone())).await {
        Ok(Ok((answer, mut listing))) => {
            if !listing.users.is_empty() {
                let unread = |error: &_| tracing::debug!("a claim's users are told by their cpusets: {error}");
                listing.requests = claim_requests(kubelet_dir).inspect_err(unread).unwrap_or_default();
            }
            return Ok((answer, listing));
        }
        Ok(Err(error)) => describe(&*error),
        Err(_) => format!("nothing came in {} s", TIMEOUT.as_secs()),
    };
    Err(InputError::invalid(&socket, format!("kubelet does not answer: {cause}")))
}

/// Reads which requests of each claim are for CPUs, which the API leaves out.
fn claim_requests(kubelet_dir: &Path) -> Result<BTreeMap<Text, ClaimRequests>, InputError> {
    let path = kubelet_dir.join("dra_manager_state");
    dra::requests(&input::read_text(&path, DRA_STATE_LIMIT)?).map_err(|error| InputError::invalid(&path, error))
}

/// Connects to kubelet and calls `List` and `GetAllocatableResources`, with no timeout.
async fn fetch(socket: PathBuf) -> Result<(PodResourcesAnswer, ClaimListing), Failure> {
    let asked = clock::now();
    let mut kubelet = Client::connect(socket).await?;
    let list: ListResponse = kubelet.call("/v1.PodResourcesLister/List", ()).await?;
    let allocatable: AllocatableResponse = kubelet.call("/v1.PodResourcesLister/GetAllocatableResources", ()).await?;

    let (mut containers, mut users) = (Vec::new(), Vec::new());
    for pod in list.pods {
        let of_pod = Subject { namespace: pod.namespace.into(), pod: pod.name.into(), ..Subject::default() };
        for container in pod.containers {
            let subject = Subject { container: container.name.into(), ..of_pod.clone() };
            let devices =
                container.claims.into_iter().flat_map(|claim| claim.resources).flat_map(|one| one.cdi_devices);
            users.extend(devices.filter(|one| is_claim(&one.name)).map(|one| (one.name.into(), subject.clone())));
            containers.push((subject, cpus(&container.cpu_ids)?));
        }
    }
    Ok((
        PodResourcesAnswer { asked, containers, allocatable: cpus(&allocatable.cpu_ids)? },
        ClaimListing { asked, users, ..ClaimListing::default() },
    ))
}

/// Converts the API's CPU IDs to a set.
fn cpus(ids: &[i64]) -> Result<CpuSet, Failure> {
    ids.iter().map(|&id| Ok(Cpu::try_from(u32::try_from(id)?)?)).collect()
}

#[derive(prost::Message)]
struct ListResponse {
    #[prost(message, repeated, tag = "1")]
    pods: Vec<PodResources>,
}

#[derive(prost::Message)]
struct PodResources {
    #[prost(string, tag = "1")]
    name: String,
    #[prost(string, tag = "2")]
    namespace: String,
    #[prost(message, repeated, tag = "3")]
    containers: Vec<ContainerResources>,
}

#[derive(prost::Message)]
struct ContainerResources {
    #[prost(string, tag = "1")]
    name: String,
    #[prost(int64, repeated, tag = "3")]
    cpu_ids: Vec<i64>,
    #[prost(message, repeated, tag = "5")]
    claims: Vec<DynamicResource>,
}

#[derive(prost::Message)]
struct DynamicResource {
    #[prost(message, repeated, tag = "4")]
    resources: Vec<ClaimResource>,
}

#[derive(prost::Message)]
struct ClaimResource {
    #[prost(message, repeated, tag = "1")]
    cdi_devices: Vec<CdiDevice>,
}

#[derive(prost::Message)]
struct CdiDevice {
    #[prost(string, tag = "1")]
    name: String,
}

#[derive(prost::Message)]
struct AllocatableResponse {
    #[prost(int64, repeated, tag = "2")]
    cpu_ids: Vec<i64>,
}

#[cfg(test)]
mod tests {
    use prost::Message;

    use super::*;
    use crate::sources::test_tree::Tree;

    #[test]
    fn unsorted_cpus_are_read_and_devices_passed_over() {
        let container = b"\x0a\x01c\x12\x03\x0a\x01d\x1a\x02\x03\x02";
        let list = [&b"\x0a\x14\x0a\x01p\x12\x01n\x1a\x0c"[..], container].concat();
        let pod = ListResponse::decode(&list[..]).unwrap().pods.remove(0);
        assert_eq!((pod.name.as_str(), pod.namespace.as_str()), ("p", "n"));
        assert_eq!(cpus(&pod.containers[0].cpu_ids).unwrap().to_string(), "2-3");
        assert!(cpus(&[-1]).is_err());
    }

    #[tokio::test]
    async fn an_absent_kubelet_is_an_error_that_names_the_socket() {
        let error = query(Tree::with(&[]).root()).await.unwrap_err().to_string();
        assert!(error.contains(SOCKET) && error.contains("No such file"), "{error}");
    }
}
