//! Any label selector is refused, or reads back as it prints.
#![no_main]

use agent_engine::labels::LabelSelector;

libfuzzer_sys::fuzz_target!(|text: &str| {
    if let Ok(selector) = text.parse::<LabelSelector>() {
        assert_eq!(selector.to_string().parse().ok(), Some(selector));
    }
});
