//! Parses `/proc/interrupts`.

use agent_engine::cpuset::{Cpu, CpuSet};
use agent_engine::view::Interrupts;

/// Parses `/proc/interrupts`, keeping the counts of `cpus` that are not zero. `None` if the table has no CPU.
pub(super) fn parse(text: &str, cpus: &CpuSet) -> Option<Vec<Interrupts>> {
    let mut lines = text.lines();
    // Offline CPUs have no column.
    let headings = lines.next().unwrap_or_default().split_ascii_whitespace();
    let columns: Vec<Cpu> = headings.filter_map(|heading| heading.strip_prefix("CPU")?.parse().ok()).collect();
    if columns.is_empty() {
        return None;
    }
    let mut all = Vec::new();
    for (label, rest) in lines.filter_map(|line| line.split_once(':')) {
        let label = label.trim();
        // These two are totals for the machine.
        if matches!(label, "ERR" | "MIS" | "Err") {
            continue;
        }
        let (counts, description) = nonzero_counts(rest, &columns, cpus);
        if counts.is_empty() {
            continue;
        }
        let device =
            description.split_ascii_whitespace().last().filter(|_| label.bytes().all(|byte| byte.is_ascii_digit()));
        let name: agent_engine::text::Text =
            device.map_or_else(|| label.into(), |device| format!("{label} {device}").into());
        all.extend(counts.into_iter().map(|(cpu, count)| Interrupts { cpu, name: name.clone(), count }));
    }
    Some(all)
}

/// Parses one row of `/proc/interrupts`: the counts of `cpus`, and the text that follows the columns.
fn nonzero_counts<'a>(mut row: &'a str, columns: &[Cpu], cpus: &CpuSet) -> (Vec<(Cpu, u64)>, &'a str) {
    // On a large machine nearly every cell is this, and skipping it whole is what makes megabytes cheap.
    const ZERO: &[u8; 12] = b"          0 ";
    let mut counts = Vec::new();
    for &cpu in columns {
        if row.as_bytes().first_chunk() == Some(ZERO) {
            row = &row[ZERO.len() - 1..];
            continue;
        }
        let cell = row.trim_ascii_start();
        let count;
        (count, row) = cell.split_at(cell.find(' ').unwrap_or(cell.len()));
        counts.extend(count.parse().ok().filter(|&count| count > 0 && cpus.contains(cpu)).map(|count| (cpu, count)));
    }
    (counts, row)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: proptest::test_runner::RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn every_count_is_read_whatever_the_width_of_its_column(
            counts in proptest::collection::vec(prop_oneof![Just(0), 0..20_u64, any::<u64>()], 1..40),
            width in 1..14_usize,
        ) {
            let headings: Vec<_> = (0..counts.len()).map(|cpu| format!("CPU{cpu}")).collect();
            let cells: Vec<_> = counts.iter().map(|count| format!("{count:width$}")).collect();
            let text = format!("{}\n 24: {}  PCI-MSI 0 nvme0q1\n", headings.join(" "), cells.join(" "));
            let found = parse(&text, &"0-39".parse().unwrap()).unwrap();
            prop_assert!(found.iter().all(|row| row.name.raw() == "24 nvme0q1"));
            let found: Vec<_> = found.iter().map(|row| (row.cpu.index(), row.count)).collect();
            prop_assert_eq!(found, counts.into_iter().enumerate().filter(|&(_, count)| count > 0).collect::<Vec<_>>());
        }
    }
}
