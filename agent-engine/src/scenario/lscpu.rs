//! Reads the output of `lscpu` as the rows of a topology.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use crate::cpuset::CpuSet;

/// One CPU's cells by the lower-case names of their columns.
type Cells = BTreeMap<String, String>;

const USE_EXTENDED: &str = "give the output of `lscpu -e -J` or `lscpu -p`";

/// Parses the output of `lscpu -p` or `lscpu -e` into topology rows; `None` if the text is neither.
pub(super) fn from_table(text: &str) -> Option<Result<Value, String>> {
    let lines: Vec<&str> = text.lines().map(str::trim).filter(|line| !line.is_empty()).collect();
    if lines.iter().any(|line| line.starts_with("Thread(s) per core:")) {
        return Some(Err(format!("lscpu's summary does not say which CPUs share a core; {USE_EXTENDED}")));
    }
    let first = lines.iter().position(|line| !line.starts_with('#'))?;
    let has_commas = lines[first].bytes().all(|byte| byte.is_ascii_alphanumeric() || b",:.-".contains(&byte))
        && lines[first].contains(',');
    let split = |line: &str| -> Vec<String> {
        let line = line.trim_start_matches('#').trim().to_ascii_lowercase();
        if has_commas {
            line.split(',').map(String::from).collect()
        } else {
            line.split_whitespace().map(String::from).collect()
        }
    };
    let (header, rows) =
        if has_commas { (lines[..first].last()?, &lines[first..]) } else { (&lines[first], &lines[first + 1..]) };
    let header = split(header);
    let is_plain = |name: &String| !name.ends_with(':');
    if !header.iter().all(is_plain) || !["cpu", "core"].iter().all(|name| header.iter().any(|column| column == name)) {
        return None;
    }
    let cells = |line: &&str| header.iter().cloned().zip(split(line)).collect();
    Some(rows_of(&rows.iter().filter(|line| !line.starts_with('#')).map(cells).collect::<Vec<_>>()))
}

/// Parses the output of `lscpu -e -J` or `lscpu -J` into topology rows; `None` if the document is neither.
pub(super) fn from_json(document: &Value) -> Option<Result<Value, String>> {
    let text = |value: &Value| value.as_str().map_or_else(|| value.to_string(), String::from);
    if let Some(cpus) = document.get("cpus").and_then(Value::as_array) {
        let cells = |cpu: &Value| {
            cpu.as_object()
                .into_iter()
                .flatten()
                .map(|(name, value)| (name.to_ascii_lowercase(), text(value)))
                .collect()
        };
        return Some(rows_of(&cpus.iter().map(cells).collect::<Vec<_>>()));
    }
    let (mut pending, mut fields): (Vec<&Value>, Cells) =
        (document.get("lscpu")?.as_array()?.iter().collect(), Cells::new());
    while let Some(entry) = pending.pop() {
        fields.insert(text(&entry["field"]).trim_end_matches(':').to_owned(), text(&entry["data"]));
        pending.extend(entry["children"].as_array().into_iter().flatten());
    }
    let unclear =
        || format!("lscpu's summary does not say which of these CPUs share a core or a socket; {USE_EXTENDED}");
    Some(from_summary(&fields).ok_or_else(unclear).and_then(|cells| rows_of(&cells)))
}

/// Infers each CPU's row from `lscpu`'s summary, if the NUMA lists allow only one numbering. Caches are not known.
fn from_summary(fields: &Cells) -> Option<Vec<Cells>> {
    let number = |name: &str| fields.get(name)?.parse::<u32>().ok().filter(|&number| number > 0);
    let (threads, sockets) = (number("Thread(s) per core")?, number("Socket(s)")?);
    let node_of = |(name, list): (&String, &String)| {
        Some((name.strip_prefix("NUMA node")?.strip_suffix(" CPU(s)")?.parse().ok()?, list.parse().ok()?))
    };
    let nodes: BTreeMap<u32, CpuSet> =
        fields.iter().filter_map(node_of).filter(|(_, cpus): &(u32, CpuSet)| !cpus.is_empty()).collect();
    let (count, cores) = (u32::try_from(nodes.len()).ok()?, number("Core(s) per socket")?.checked_mul(sockets)?);
    let total: usize = nodes.values().map(CpuSet::len).sum();
    let repeats =
        |cpus: &CpuSet| cpus.iter().all(|cpu| cpus.iter().any(|first| first.number() == cpu.number() % cores));
    let has_known_siblings = threads == 1
        || (count > 1 && nodes.values().all(repeats) && nodes.values().all(|cpus| cpus.len() == total / nodes.len()));
    if count == 0
        || !count.is_multiple_of(sockets)
        || u32::try_from(total).ok()? != cores.checked_mul(threads)?
        || !has_known_siblings
    {
        return None;
    }
    let cells = (0..).zip(&nodes).flat_map(|(nth, (&node, cpus))| {
        cpus.iter().map(move |cpu| {
            let cells = [
                ("cpu", cpu.number()),
                ("core", cpu.number() % cores),
                ("socket", nth / (count / sockets)),
                ("node", node),
            ];
            cells.map(|(name, number)| (name.to_owned(), number.to_string())).into()
        })
    });
    Some(cells.collect())
}

/// Converts `lscpu`'s cells into a scenario's `topology` rows, skipping offline CPUs.
fn rows_of(cpus: &[Cells]) -> Result<Value, String> {
    let is_blank = |cell: &str| matches!(cell, "" | "-" | "null");
    let mut rows = Vec::new();
    for cells in
        cpus.iter().filter(|cells| !matches!(cells.get("online").map(String::as_str), Some("no" | "n" | "false")))
    {
        let number = |name: &str, cell: Option<&str>| match cell.filter(|cell| !is_blank(cell)) {
            Some(cell) => cell
                .parse::<u32>()
                .map(Some)
                .map_err(|_| format!("lscpu's column {name} has \"{cell}\"; {USE_EXTENDED}")),
            None => Ok(None),
        };
        let column = |name: &str| number(name, cells.get(name).map(String::as_str));
        if let Some(missing) = ["cpu", "core", "node"].into_iter().find(|name| !cells.contains_key(*name)) {
            return Err(format!("lscpu's column {missing} is missing; {USE_EXTENDED}, with its own choice of columns"));
        }
        let cpu = column("cpu")?.ok_or_else(|| format!("a row of lscpu's has no CPU; {USE_EXTENDED}"))?;
        // An offline CPU has no core.
        let Some(core) = column("core")? else { continue };
        let third_level = |(names, ids): (&String, &'_ String)| {
            Some(ids.split(':').nth(names.split(':').position(|name| name == "l3")?)?.to_owned())
        };
        let uncore = number("l3", cells.iter().find_map(third_level).as_deref())?;
        rows.push((
            cpu,
            (column("socket")?.unwrap_or(0), column("cluster")?, core),
            column("node")?.unwrap_or(0),
            uncore,
        ));
    }
    // Kubelet names a core by its lowest CPU, and takes cores in that order.
    rows.sort_unstable();
    let mut lowest = BTreeMap::new();
    let row = |(cpu, core, numa, uncore): (u32, (u32, _, u32), u32, Option<u32>)| json!({"cpu": cpu, "core": *lowest.entry(core).or_insert(cpu), "socket": core.0, "numa": numa, "uncore": uncore});
    Ok(rows.into_iter().map(row).collect())
}
