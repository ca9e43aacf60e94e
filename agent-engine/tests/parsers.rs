//! Seeded properties of the parsers. `cargo xtask fuzz` searches further.

use agent_engine::cgroup_path::{CgroupKind, classify};
use agent_engine::cpuset::{Cpu, CpuSet};
use agent_engine::kubelet::checkpoint::{Checksum, decode, encode_v2, encode_v4};
use agent_engine::kubelet::config::CpuPolicy;
use agent_engine::quantity::Quantity;
use agent_engine::view::{Assignment, Assignments};
use proptest::collection::{btree_map, vec};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

/// Generates random CPU sets.
fn cpus() -> impl Strategy<Value = CpuSet> {
    vec(0..200u32, 0..12)
        .prop_map(|numbers| numbers.into_iter().filter_map(|number| Cpu::try_from(number).ok()).collect())
}

/// Generates random assignments, with baselines and pod sets.
fn assignments() -> impl Strategy<Value = Assignments> {
    let entry = (cpus(), proptest::option::of(cpus())).prop_map(|(cpus, baseline)| Assignment { cpus, baseline });
    let containers = btree_map(".{1,8}".prop_map_into(), entry, 1..3);
    let pod = || "[0-9a-f-]{1,8}".prop_map_into();
    (cpus(), btree_map(pod(), containers, 1..4), btree_map(pod(), cpus(), 0..2)).prop_map(
        |(shared, containers, pod_sets)| Assignments { shared, containers, pod_sets, ..Assignments::default() },
    )
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn a_v4_checkpoint_keeps_everything(assignments in assignments()) {
        let decoded = decode(&encode_v4(CpuPolicy::Static, &assignments))?;
        prop_assert_eq!((decoded.checksum, decoded.assignments), (Checksum::Valid, assignments));
    }

    #[test]
    fn one_damaged_byte_never_gives_other_promises(assignments in assignments(), place: prop::sample::Index, byte in 0..128u8) {
        for encode in [encode_v2, encode_v4] {
            let sound = encode(CpuPolicy::Static, &assignments);
            let mut bytes = sound.clone().into_bytes();
            *place.get_mut(&mut bytes) = byte;
            if let Ok(damaged) = decode(&String::from_utf8_lossy(&bytes)) && damaged.checksum != Checksum::Invalid {
                prop_assert_eq!(damaged.assignments.assigned(), decode(&sound)?.assignments.assigned());
            }
        }
    }

    #[test]
    fn a_label_selector_reads_back_as_it_prints(text in "(!?[ab]{0,2}(=|==|!=| in \\(| notin \\(|)[ab, ]{0,4}\\)?,?){1,3}") {
        if let Ok(selector) = text.parse::<agent_engine::labels::LabelSelector>() {
            prop_assert_eq!(selector.to_string().parse::<agent_engine::labels::LabelSelector>()?, selector);
        }
    }

    #[test]
    fn a_quantity_reads_back_as_it_prints(text in "[0-9]{1,12}(\\.[0-9]{0,5})?(m|k|Mi|Gi|e-?[0-9])?") {
        let quantity: Quantity = text.parse()?;
        prop_assert_eq!(quantity.to_string().parse::<Quantity>()?, quantity);
    }

    #[test]
    fn no_child_cgroup_leaves_its_container(below in "(/(kubepods|burstable|pod[a-f]{3}|[0-9a-f]{64}|kubepods-poda\\.slice|.{1,5})){0,6}") {
        let root = format!("/kubepods/podabc/{}", "e".repeat(64));
        let expected = CgroupKind::Container { pod: "abc".into(), id: "e".repeat(64).into(), root: root.as_str().into() };
        prop_assert_eq!(classify(&format!("{root}{below}").into()), expected);
    }
}
