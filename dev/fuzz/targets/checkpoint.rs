//! Whatever decodes as a checkpoint survives being written as v4. Kubelet's other state files are tried too.
#![no_main]

use agent_engine::kubelet::checkpoint::{Checksum, decode, encode_v4};
use agent_engine::kubelet::config::CpuPolicy;
use agent_engine::kubelet::{allocated, devices, refusal};

libfuzzer_sys::fuzz_target!(|text: &str| {
    let _ = (allocated::decode(text), devices::decode(text));
    let Ok(checkpoint) = decode(text) else { return };
    let assignments = checkpoint.assignments;
    let _ = refusal(&assignments, CpuPolicy::Static, None, &assignments.shared);
    let again = decode(&encode_v4(CpuPolicy::Static, &assignments)).unwrap();
    assert_eq!((again.checksum, again.assignments), (Checksum::Valid, assignments));
});
