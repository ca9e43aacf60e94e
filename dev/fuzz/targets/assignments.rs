//! A store of assignments that is accepted is written back the same.
#![no_main]

use agent_engine::enforce::Store;

mod sealing;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if let Ok(store) = Store::decode(&sealing::sealed(bytes)) {
        assert_eq!(Store::decode(store.encode().as_bytes()).unwrap(), store);
    }
});
