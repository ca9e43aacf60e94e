//! Looking up offsets in any BTF neither panics nor hangs, and its outline is BTF too.
#![no_main]

// Include only this file, so that the rest of the agent need not be built with instrumentation.
#[path = "../../../agent/src/probes/btf.rs"]
#[allow(dead_code, reason = "the agent uses more of it")]
mod btf;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if let Ok(btf) = btf::Btf::parse(bytes) {
        for member in ["pid", "thread_info.cpu", "absent"] {
            let _ = btf.offset("task_struct", member);
        }
        let outline = btf.outline(&["btf_trace_sched_switch".to_owned(), "task_struct".to_owned()]);
        assert!(btf::Btf::parse(&outline).is_ok());
    }
});
