//! Any record of another allocator is read or refused, and a claim always has CPUs.
#![no_main]

use agent_engine::promises::{dra, nri};
use agent_engine::time::Timestamp;
use agent_engine::view::NodeView;

libfuzzer_sys::fuzz_target!(|text: &str| {
    if let Ok(Some(claims)) = dra::claims(text) {
        assert!(claims.iter().all(|(name, cpus)| dra::is_claim(name.raw()) && !cpus.is_empty()));
    }
    if let Ok(nri::Cache::TopologyAware(grants)) = nri::cache(text) {
        assert!(grants.record(Timestamp::UNIX_EPOCH, &NodeView::default()).promises.is_empty());
    }
});
