//! Mocks dra-driver-cpu: prepares kubelet's claims as CDI files, and pins the container that has a claim's variable.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::{fs, thread};

use agent_engine::cpuset::CpuSet;
use anyhow::Result;
use prost::Message;
use serde_json::json;

use crate::runtime::{self, Creation, Policy};
use crate::{grpc, pick, replace};

const SOCKET: &str = "/var/lib/kubelet/plugins/dra.cpu/dra.sock";
const REGISTRATION: &str = "/var/lib/kubelet/plugins_registry/dra.cpu-reg.sock";
const CPUS_OF_A_CLAIM: usize = 2;

#[derive(Message)]
struct PluginInfo {
    #[prost(string, tag = "1")]
    kind: String,
    #[prost(string, tag = "2")]
    name: String,
    #[prost(string, tag = "3")]
    endpoint: String,
    #[prost(string, tag = "4")]
    version: String,
}

#[derive(Message)]
struct Request {
    #[prost(message, repeated, tag = "1")]
    claims: Vec<Claim>,
}

#[derive(Message)]
struct Claim {
    #[prost(string, tag = "2")]
    uid: String,
}

#[derive(Message)]
struct Response {
    #[prost(btree_map = "string, message", tag = "1")]
    claims: BTreeMap<String, PrepareResult>,
}

#[derive(Message, PartialEq)]
struct PrepareResult {
    #[prost(message, repeated, tag = "1")]
    devices: Vec<Device>,
}

#[derive(Message, PartialEq)]
struct Device {
    #[prost(string, tag = "2")]
    pool: String,
    #[prost(string, tag = "3")]
    name: String,
    #[prost(string, tag = "4")]
    cdi_name: String,
}

#[derive(Clone)]
struct Driver {
    cpus: CpuSet,
    prepared: Arc<Mutex<BTreeMap<String, CpuSet>>>,
}

/// Registers with kubelet as a DRA driver, and serves kubelet and the runtime, allocating from `cpus`.
pub fn run(cpus: CpuSet) -> Result<()> {
    let driver = Driver { cpus, prepared: Arc::default() };
    let (for_kubelet, claims, registration) = (driver.clone(), grpc::listen(SOCKET)?, grpc::listen(REGISTRATION)?);
    let info = PluginInfo {
        kind: "DRAPlugin".into(),
        name: "dra.cpu".into(),
        endpoint: SOCKET.into(),
        version: "v1.DRAPlugin".into(),
    };
    thread::spawn(move || grpc::serve(&claims, move |method, request| for_kubelet.answer(method, request)));
    thread::spawn(move || grpc::repeat(&registration, &info.encode_to_vec()));
    runtime::serve(driver)
}

impl Driver {
    /// Locks the CPUs of each prepared claim, keyed by the claim's UID.
    fn prepared(&self) -> MutexGuard<'_, BTreeMap<String, CpuSet>> {
        self.prepared.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Handles kubelet's `NodePrepareResources` or `NodeUnprepareResources` call.
    fn answer(&self, method: &str, request: &[u8]) -> Result<Vec<u8>> {
        let mut response = Response::default();
        for Claim { uid } in Request::decode(request)?.claims {
            let (file, mut outcome) =
                (PathBuf::from(format!("/var/run/cdi/dra.k8s.io-cpu_claim-{uid}.json")), PrepareResult::default());
            if method.ends_with("/NodePrepareResources") {
                let free = self.pool();
                let cpus = self.prepared().entry(uid.clone()).or_insert_with(|| pick(&free, CPUS_OF_A_CLAIM)).clone();
                let edits = json!({"env": [format!("DRA_CPUSET_{uid}={cpus}")]});
                let devices = json!([{"name": format!("claim-{uid}"), "containerEdits": edits}]);
                replace(&file, &json!({"cdiVersion": "0.5.0", "kind": "dra.k8s.io/cpu", "devices": devices}))?;
                let cdi_name = format!("dra.k8s.io/cpu=claim-{uid}");
                outcome.devices.push(Device { pool: "node1".into(), name: "cpudevnuma000".into(), cdi_name });
            } else if self.prepared().remove(&uid).is_some() {
                fs::remove_file(file)?;
            }
            response.claims.insert(uid, outcome);
        }
        Ok(response.encode_to_vec())
    }
}

impl Policy for Driver {
    fn create(&mut self, creation: &Creation) -> Result<Option<CpuSet>> {
        let claims = creation.environment.iter().filter_map(|entry| entry.strip_prefix("DRA_CPUSET_")?.split_once('='));
        let prepared = self.prepared();
        let cpus: CpuSet = claims.filter_map(|(uid, _)| prepared.get(uid)).collect();
        Ok((!cpus.is_empty()).then_some(cpus))
    }

    /// Like the real driver, does not widen the shared pool until its next update.
    fn stop(&mut self, _: &str) -> Result<bool> {
        Ok(false)
    }

    fn pool(&self) -> CpuSet {
        &self.cpus - &self.prepared().values().collect()
    }
}
