//! Looking up offsets in any BTF neither panics nor hangs.
#![no_main]

// The one file, so that the rest of the agent need not be built with instrumentation.
#[path = "../../agent/src/probes/btf.rs"]
#[allow(dead_code, reason = "the agent uses more of it")]
mod btf;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if let Ok(btf) = btf::Btf::parse(bytes) {
        for member in ["pid", "thread_info.cpu", "absent"] {
            let _ = btf.offset("task_struct", member);
        }
    }
});
