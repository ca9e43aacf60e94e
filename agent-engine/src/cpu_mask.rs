//! CPUs as the kernel's hexadecimal masks, such as `ff,0000000c`.

use crate::cpuset::{Cpu, CpuSet};

const GROUP_BITS: u32 = 32;

/// Parses a hexadecimal CPU mask; `None` if it is malformed.
pub fn parse(mask: &str) -> Option<CpuSet> {
    let mut cpus = CpuSet::new();
    for (group, digits) in (0_u32..).zip(mask.trim().rsplit(',')) {
        let bits = u32::from_str_radix(digits, 16).ok()?;
        for bit in (0..GROUP_BITS).filter(|bit| bits >> bit & 1 != 0) {
            cpus.insert(Cpu::try_from(group.checked_mul(GROUP_BITS)? + bit).ok()?);
        }
    }
    Some(cpus)
}

/// Formats CPUs as a hexadecimal mask, in comma-separated groups of 32 bits.
pub fn format(cpus: &CpuSet) -> String {
    let mut groups = vec![0_u32; cpus.iter().last().map_or(0, |cpu| cpu.index() / GROUP_BITS as usize) + 1];
    for cpu in cpus.iter() {
        groups[cpu.index() / GROUP_BITS as usize] |= 1 << (cpu.number() % GROUP_BITS);
    }
    groups.iter().rev().map(|bits| format!("{bits:08x}")).collect::<Vec<_>>().join(",")
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn the_last_group_has_the_lowest_cpus() {
        assert_eq!(parse("1,0000000c\n"), "2-3,32".parse().ok());
        assert_eq!(["", "0x3", "1,,2", "100000000"].map(parse), [None, None, None, None]);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: proptest::test_runner::RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn a_mask_reads_back(numbers in prop::collection::vec(0..700_u32, 0..20)) {
            let cpus: CpuSet = numbers.into_iter().map(|number| Cpu::try_from(number).unwrap()).collect();
            prop_assert_eq!(parse(&format(&cpus)), Some(cpus));
        }
    }
}
