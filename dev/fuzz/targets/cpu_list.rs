//! A CPU list reads back as it prints.
#![no_main]

use agent_engine::cpuset::CpuSet;

libfuzzer_sys::fuzz_target!(|text: &str| {
    if let Ok(cpus) = text.parse::<CpuSet>() {
        assert_eq!(cpus.iter().count(), cpus.len());
        assert_eq!(cpus.to_string().parse(), Ok(cpus));
    }
});
