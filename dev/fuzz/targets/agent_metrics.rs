//! Any page of metrics gives the plugin a status or an error.
#![no_main]

#[path = "../../../kubectl-pinwarden/src/from_metrics.rs"]
mod from_metrics;

libfuzzer_sys::fuzz_target!(|page: &str| {
    if let Ok(status) = from_metrics::status("node", page) {
        assert!(page.contains("pinwarden_blind"));
        serde_json::to_string(&status).unwrap();
    }
});
