//! A container's root is an ancestor of the path, and belongs to the same container.
#![no_main]

use agent_engine::cgroup_path::{CgroupKind, classify, is_within, parent};

libfuzzer_sys::fuzz_target!(|text: &str| {
    let path = text.into();
    assert!(parent(&path).is_none_or(|above| is_within(&path, &above)));
    let place = classify(&path);
    if let CgroupKind::Container { root, .. } = &place {
        assert!(is_within(&path, root));
        assert_eq!(classify(root), place);
    }
});
