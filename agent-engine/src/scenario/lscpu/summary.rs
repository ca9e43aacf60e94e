//! The summary that `lscpu` prints by default. It has counts, and the CPUs of each NUMA node, but no map.

use std::collections::BTreeMap;

use super::{Cells, Guess, Listing, USE_PARSABLE};
use crate::cpuset::CpuSet;

const THREADS: &str = "Thread(s) per core";
/// Its labels are translated, but the value of the first is not.
const ARCHITECTURES: [&str; 9] = ["x86_64", "i686", "aarch64", "armv", "ppc", "s390", "riscv", "sparc", "loongarch"];

/// Parses `lscpu`'s summary into labels and values; `None` if `text` is not one.
pub(super) fn fields(text: &str) -> Option<Vec<(String, String)>> {
    let field =
        |line: &str| line.split_once([':', '：']).map(|(label, value)| (label.trim().into(), value.trim().into()));
    let fields: Vec<(String, String)> = text.lines().filter_map(field).collect();
    let has = |wanted: &str| fields.iter().any(|(label, _)| label.contains(wanted));
    let starts_like_one =
        ARCHITECTURES.iter().any(|name| fields.first().is_some_and(|(_, value)| value.starts_with(name)));
    (!has("apiVersion") && (has(THREADS) || starts_like_one && has("CPU"))).then_some(fields)
}

/// Builds a topology from `lscpu`'s summary, numbering the CPUs as such machines mostly do.
pub(super) fn listing(fields: &[(String, String)]) -> Result<Listing, String> {
    let (cpus, is_certain) =
        cells(fields).ok_or_else(|| format!("lscpu's summary does not say which CPU is where; {USE_PARSABLE}"))?;
    let mut listing = super::listing(&cpus)?;
    listing.guesses.extend((!is_certain).then_some(Guess::Numbering));
    Ok(listing)
}

/// Derives each CPU's row from `lscpu`'s summary, and whether the summary allows no other layout.
fn cells(fields: &[(String, String)]) -> Option<(Vec<Cells>, bool)> {
    let values = |wanted: &'static str| fields.iter().filter(move |(label, _)| label == wanted).map(|(_, value)| value);
    let number = |label| values(label).filter_map(|value| value.parse::<usize>().ok()).max().filter(|&count| count > 0);
    let (threads, sockets) = (number(THREADS)?, number("Socket(s)"));
    let online: CpuSet = values("On-line CPU(s) list").next()?.parse().ok()?;
    let node = |(label, list): &(String, String)| {
        let id = label.strip_prefix("NUMA node")?.strip_suffix(" CPU(s)")?.parse().ok()?;
        Some((id, &list.parse().ok()? & &online)).filter(|(_, cpus): &(usize, CpuSet)| !cpus.is_empty())
    };
    let mut nodes: BTreeMap<_, _> = fields.iter().filter_map(node).collect();
    if nodes.is_empty() {
        nodes.insert(0, online.clone());
    }
    let per_socket = nodes.len().checked_div(sockets.unwrap_or(1)).filter(|&count| count > 0)?;
    let is_listed = nodes.values().collect::<CpuSet>() == online;
    // x86 mostly numbers the first threads of all cores first. The others keep a core's threads together.
    let is_x86 = values("Architecture").all(|name| name.starts_with("x86"));
    let mut cells = Vec::new();
    for (nth, (&node, cpus)) in nodes.iter().enumerate() {
        let cpus: Vec<usize> = cpus.iter().map(|cpu| cpu.number() as usize).collect();
        let cores = Some(cpus.len() / threads).filter(|&cores| is_listed && cores * threads == cpus.len())?;
        let is_one_range = cpus.last()? - cpus[0] + 1 == cpus.len();
        let are_apart = is_x86 && (nodes.len() == 1 || !is_one_range);
        for (index, &cpu) in cpus.iter().enumerate() {
            let core = cpus[if are_apart { index % cores } else { index / threads * threads }];
            let row = [("cpu", cpu), ("core", core), ("socket", nth / per_socket), ("node", node)];
            cells.push(row.map(|(name, number)| (name.to_owned(), number.to_string())).into());
        }
    }
    let has_one_type = values("Model name").count() <= 1 && values("NUMA node(s)").count() == 1;
    Some((cells, has_one_type && threads == 1 && (sockets == Some(1) || sockets == Some(nodes.len()))))
}
