//! Reads the output of `lscpu` as the rows of a topology.

mod summary;
mod table;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Value, json};

/// One CPU's cells by the lower-case names of their columns.
type Cells = BTreeMap<String, String>;

const USE_PARSABLE: &str = "give the output of `lscpu -p`";

/// What the output does not tell, and was guessed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, strum::Display)]
pub(super) enum Guess {
    #[strum(to_string = "lscpu's summary does not say which CPU is where; give the output of `lscpu -p`")]
    Numbering,
    #[strum(to_string = "lscpu's output has no column of sockets, so one is assumed")]
    Sockets,
    #[strum(to_string = "on a kernel without NUMA, lscpu's sockets may not be the packages that kubelet sees")]
    Packages,
    #[strum(to_string = "lscpu's output has no column of NUMA nodes, so one is assumed")]
    Nodes,
    #[strum(to_string = "lscpu's output has no map of the last-level caches, so each socket is taken for one")]
    Caches,
}

#[derive(Debug, PartialEq)]
pub(super) struct Listing {
    /// A scenario's `topology`.
    pub rows: Value,
    pub guesses: BTreeSet<Guess>,
}

/// Reads any output of `lscpu`, which is a string unless it is JSON; `None` if the document is something else.
pub(super) fn read(document: &Value) -> Option<Result<Listing, String>> {
    let text = |value: &Value| value.as_str().map_or_else(|| value.to_string(), String::from);
    if let Some(output) = document.as_str() {
        let from_table = table::cells(output).map(|cpus| listing(&cpus?));
        return from_table.or_else(|| Some(summary::listing(&summary::fields(output)?)));
    }
    if let Some(cpus) = document["cpus"].as_array().filter(|cpus| cpus.iter().all(Value::is_object)) {
        let cells = |cpu: &Value| {
            let fields = cpu.as_object().into_iter().flatten();
            fields.map(|(name, value)| (name.to_ascii_lowercase(), text(value))).collect()
        };
        return Some(listing(&cpus.iter().map(cells).collect::<Vec<_>>()));
    }
    let (mut pending, mut fields): (Vec<&Value>, Vec<_>) = (document["lscpu"].as_array()?.iter().collect(), Vec::new());
    while let Some(entry) = pending.pop() {
        fields.push((text(&entry["field"]).trim_end_matches(':').to_owned(), text(&entry["data"])));
        pending.extend(entry["children"].as_array().into_iter().flatten());
    }
    Some(summary::listing(&fields))
}

/// Whether `text` is output of `lscpu` that is not JSON.
pub(super) fn is_text(text: &str) -> bool {
    table::cells(text).is_some() || summary::fields(text).is_some()
}

/// Quotes the values that some versions of `lscpu -e -J` print bare: `-`, and numbers with a decimal comma.
pub(super) fn mend_json(text: &str) -> Option<String> {
    let mend = |line: &str| {
        let (key, rest) = line.split_once("\": ")?;
        let value = rest.trim_end().trim_end_matches(',');
        let is_bare = !value.starts_with(['"', '[', '{']) && serde_json::from_str::<Value>(value).is_err();
        (is_bare && !value.contains('"')).then(|| format!("{key}\": \"{value}\"{}", &rest[value.len()..]))
    };
    let is_listing = text.trim_start().strip_prefix('{')?.trim_start().starts_with("\"cpus\"");
    is_listing.then(|| text.split_inclusive('\n').map(|line| mend(line).unwrap_or_else(|| line.into())).collect())
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Row {
    cpu: u32,
    socket: u32,
    core: u32,
    node: u32,
    first_level: Option<u32>,
    last_level: Option<u32>,
}

impl Row {
    /// Parses one CPU's row of `lscpu`; `None` for a CPU that is offline.
    fn of(cells: &Cells) -> Result<Option<Self>, String> {
        let number = |name: &str, cell: Option<&str>| {
            let cell = cell.filter(|cell| !is_blank(cell));
            let wrong = |cell| format!("lscpu's column {name} has \"{cell}\"; {USE_PARSABLE}");
            cell.map(|cell| cell.parse::<u32>().map_err(|_| wrong(cell))).transpose()
        };
        let column = |name: &str| number(name, cells.get(name).map(String::as_str));
        // The caches share one column, such as L1d:L1i:L2:L3, except in `lscpu -p`.
        let cache = |level: &str| {
            let id = cells
                .iter()
                .find_map(|(names, ids)| ids.split(':').nth(names.split(':').position(|name| name == level)?));
            number(level, id)
        };
        if let Some(missing) = ["cpu", "core"].into_iter().find(|name| !cells.contains_key(*name)) {
            return Err(format!("lscpu's column {missing} is missing; {USE_PARSABLE}"));
        }
        let cpu = column("cpu")?.ok_or_else(|| format!("a row of lscpu's has no CPU; {USE_PARSABLE}"))?;
        // The column of yes and no is translated, but an offline CPU has no core either.
        let is_offline = matches!(cells.get("online").map(String::as_str), Some("no" | "n" | "false"));
        if !is_offline && column("core")?.is_none() && column("socket")?.is_some() {
            return Err(format!("lscpu gives CPU {cpu} no core; {USE_PARSABLE}"));
        }
        let Some(core) = column("core")?.filter(|_| !is_offline) else { return Ok(None) };
        Ok(Some(Self {
            cpu,
            // Where arm64's firmware names no sockets, lscpu calls the kernel's packages clusters.
            socket: column("socket")?.or(column("cluster")?).unwrap_or(0),
            core,
            node: column("node")?.unwrap_or(0),
            first_level: cache("l1i")?.or(cache("l1d")?),
            last_level: cache("l3")?,
        }))
    }
}

/// Whether a cell of `lscpu`'s table has no value.
fn is_blank(cell: &str) -> bool {
    matches!(cell, "" | "-" | "null")
}

/// Builds the topology from the rows of `lscpu`'s table.
fn listing(cpus: &[Cells]) -> Result<Listing, String> {
    let mut rows: Vec<Row> = cpus.iter().filter_map(|cells| Row::of(cells).transpose()).collect::<Result<_, _>>()?;
    rows.sort_unstable();
    if rows.is_empty() {
        return Err(format!("lscpu's output has no CPU that is online; {USE_PARSABLE}"));
    }
    // lscpu numbers the cores of each type from 0, so one number can be several cores, which their L1 caches tell apart.
    // Virtual machines give each thread an L1 cache, but number the threads of a core one after another.
    let mut cores = BTreeMap::<_, Vec<u32>>::new();
    for row in &rows {
        cores.entry((row.socket, row.core)).or_default().push(row.cpu);
    }
    let threads = rows.len() / cores.len();
    let are_adjacent =
        cores.values().all(|cpus| cpus.len() == threads && cpus.windows(2).all(|two| two[0] + 1 == two[1]));
    // Kubelet names a core by its lowest CPU, and takes cores in that order.
    let mut lowest = BTreeMap::new();
    let row = |&Row { cpu, socket, core, node, first_level, last_level }: &Row| {
        let core = *lowest.entry((socket, core, first_level.filter(|_| !are_adjacent))).or_insert(cpu);
        json!({"cpu": cpu, "core": core, "socket": socket, "numa": node, "uncore": last_level})
    };
    let written = rows.iter().map(row).collect();
    // Such kernels can make each type of core a package, or number no package at all.
    let has_no_numa = cpus.iter().all(|cells| cells.get("node").is_some_and(|cell| is_blank(cell)));
    let has_several_packages = lowest.len() > cores.len() || rows.iter().any(|row| row.socket != rows[0].socket);
    let lacks = |name: &str| cpus.iter().all(|cells| !cells.contains_key(name));
    let guesses = [
        (lacks("socket") && lacks("cluster"), Guess::Sockets),
        (has_no_numa && has_several_packages, Guess::Packages),
        (lacks("node"), Guess::Nodes),
        (rows.iter().any(|row| row.last_level.is_none()), Guess::Caches),
    ];
    let guesses = guesses.into_iter().filter_map(|(is_guessed, guess)| is_guessed.then_some(guess)).collect();
    Ok(Listing { rows: written, guesses })
}
