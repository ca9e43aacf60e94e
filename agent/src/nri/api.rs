//! The messages of ttrpc and NRI, with only the fields that are used. Environments and arguments are never decoded.

use std::collections::BTreeMap;

pub const RUNTIME_SERVICE: &str = "nri.pkg.api.v1alpha1.Runtime";

pub const CREATE_EVENT: i32 = 4;
pub const START_EVENT: i32 = 6;
pub const UPDATE_EVENT: i32 = 8;

pub const RESOURCE_EXHAUSTED: i32 = 8;

#[derive(Clone, PartialEq, prost::Message)]
pub struct Request {
    #[prost(string, tag = "1")]
    pub service: String,
    #[prost(string, tag = "2")]
    pub method: String,
    #[prost(bytes = "vec", tag = "3")]
    pub payload: Vec<u8>,
}

#[derive(Clone, PartialEq, prost::Message)]
pub struct Response {
    #[prost(message, optional, tag = "1")]
    pub status: Option<CallStatus>,
    #[prost(bytes = "vec", tag = "2")]
    pub payload: Vec<u8>,
}

#[derive(Clone, PartialEq, prost::Message)]
pub struct CallStatus {
    #[prost(int32, tag = "1")]
    pub code: i32,
    #[prost(string, tag = "2")]
    pub message: String,
}

#[derive(Clone, PartialEq, prost::Message)]
pub struct Registration {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(string, tag = "2")]
    pub index: String,
}

#[derive(Clone, PartialEq, prost::Message)]
pub struct Configure {
    #[prost(string, tag = "2")]
    pub runtime: String,
    #[prost(string, tag = "3")]
    pub version: String,
    #[prost(int64, tag = "5")]
    pub timeout_millis: i64,
}

#[derive(Clone, PartialEq, prost::Message)]
pub struct Subscription {
    #[prost(int32, tag = "2")]
    pub events: i32,
}

#[derive(Clone, PartialEq, prost::Message)]
pub struct Synchronize {
    #[prost(bool, tag = "3")]
    pub more: bool,
}

#[derive(Clone, PartialEq, prost::Message)]
pub struct Synchronized {
    #[prost(bool, tag = "2")]
    pub more: bool,
}

/// The request of `CreateContainer`, `StartContainer` or `UpdateContainer`. Only an update has `asked`.
#[derive(Clone, PartialEq, prost::Message)]
pub struct ContainerCall {
    #[prost(message, optional, tag = "1")]
    pub pod: Option<Sandbox>,
    #[prost(message, optional, tag = "2")]
    pub container: Option<Container>,
    #[prost(message, optional, tag = "3")]
    pub asked: Option<Resources>,
}

#[derive(Clone, PartialEq, prost::Message)]
pub struct Created {
    #[prost(message, optional, tag = "1")]
    pub adjustment: Option<Adjust>,
}

/// The reply to `UpdateContainer`.
#[derive(Clone, PartialEq, prost::Message)]
pub struct Updated {
    #[prost(message, repeated, tag = "1")]
    pub updates: Vec<Update>,
}

#[derive(Clone, PartialEq, prost::Message)]
pub struct StateChange {
    #[prost(message, optional, tag = "2")]
    pub pod: Option<Sandbox>,
    #[prost(message, optional, tag = "3")]
    pub container: Option<Container>,
}

impl From<StateChange> for ContainerCall {
    fn from(StateChange { pod, container }: StateChange) -> Self {
        Self { pod, container, asked: None }
    }
}

#[derive(Clone, PartialEq, prost::Message)]
pub struct Sandbox {
    #[prost(string, tag = "1")]
    pub id: String,
    #[prost(string, tag = "2")]
    pub name: String,
    #[prost(string, tag = "3")]
    pub uid: String,
    #[prost(string, tag = "4")]
    pub namespace: String,
    #[prost(btree_map = "string, string", tag = "5")]
    pub labels: BTreeMap<String, String>,
    #[prost(btree_map = "string, string", tag = "6")]
    pub annotations: BTreeMap<String, String>,
    #[prost(message, optional, tag = "8")]
    pub linux: Option<LinuxSandbox>,
}

#[derive(Clone, PartialEq, prost::Message)]
pub struct LinuxSandbox {
    #[prost(string, tag = "3")]
    pub cgroup_parent: String,
}

#[derive(Clone, PartialEq, prost::Message)]
pub struct Container {
    #[prost(string, tag = "1")]
    pub id: String,
    #[prost(string, tag = "2")]
    pub sandbox: String,
    #[prost(string, tag = "3")]
    pub name: String,

    #[prost(message, repeated, tag = "9")]
    pub mounts: Vec<Mount>,
    #[prost(message, optional, tag = "11")]
    pub linux: Option<LinuxContainer>,
    #[prost(uint32, tag = "12")]
    pub pid: u32,
}

#[derive(Clone, PartialEq, prost::Message)]
pub struct LinuxContainer {
    #[prost(message, optional, tag = "3")]
    pub resources: Option<Resources>,
}

#[derive(Clone, PartialEq, prost::Message)]
pub struct Mount {
    #[prost(string, tag = "1")]
    pub destination: String,
    #[prost(string, tag = "2")]
    pub kind: String,
    #[prost(string, tag = "3")]
    pub source: String,
    #[prost(string, repeated, tag = "4")]
    pub options: Vec<String>,
}

#[derive(Clone, PartialEq, prost::Message)]
pub struct Resources {
    #[prost(message, optional, tag = "1")]
    pub memory: Option<Memory>,
    #[prost(message, optional, tag = "2")]
    pub cpu: Option<Cpu>,
}

#[derive(Clone, PartialEq, prost::Message)]
pub struct Memory {
    #[prost(message, optional, tag = "1")]
    pub limit: Option<Number>,
}

#[derive(Clone, PartialEq, prost::Message)]
pub struct Cpu {
    #[prost(message, optional, tag = "1")]
    pub shares: Option<Number>,
    #[prost(message, optional, tag = "2")]
    pub quota: Option<Number>,
    #[prost(message, optional, tag = "3")]
    pub period: Option<Number>,
    #[prost(string, tag = "6")]
    pub cpus: String,
    #[prost(string, tag = "7")]
    pub mems: String,
}

#[derive(Clone, Copy, PartialEq, prost::Message)]
pub struct Number {
    #[prost(int64, tag = "1")]
    pub value: i64,
}

#[derive(Clone, PartialEq, prost::Message)]
pub struct Adjust {
    #[prost(message, repeated, tag = "3")]
    pub mounts: Vec<Mount>,
    #[prost(message, optional, tag = "6")]
    pub linux: Option<LinuxAdjust>,
}

#[derive(Clone, PartialEq, prost::Message)]
pub struct LinuxAdjust {
    #[prost(message, optional, tag = "2")]
    pub resources: Option<Resources>,
}

#[derive(Clone, PartialEq, prost::Message)]
pub struct Update {
    #[prost(string, tag = "1")]
    pub container: String,
    #[prost(message, optional, tag = "2")]
    pub linux: Option<LinuxUpdate>,
    #[prost(bool, tag = "3")]
    pub ignore_failure: bool,
}

#[derive(Clone, PartialEq, prost::Message)]
pub struct LinuxUpdate {
    #[prost(message, optional, tag = "1")]
    pub resources: Option<Resources>,
}
