//! Draws sockets, NUMA nodes, cores and owners as plain text: one character for each CPU, one group for each core.
//!
//! ```text
//!                  cpu  0  2  4  6
//! socket 0  NUMA 0      #. AA AB ..
//! ```

use std::collections::BTreeMap;
use std::fmt::Display;

use agent_engine::cpuset::{Cpu, CpuSet};
use agent_engine::topology::Topology;

const WIDTH: usize = 100;
/// Up to this many cores, each core is headed by its first CPU's number. With more cores, only each row is.
const NUMBERED_CORES: usize = 64;
/// The symbols for owners, without the letters and digits that look alike.
const OWNER_SYMBOLS: &str = "ABCDEFGHJKLMNPQRSTUVWXYZabcdefghijkmnopqrstuvwxyz23456789";
const FURTHER_OWNER: char = '*';
const CONTESTED: char = '!';
const RESERVED: char = '#';
const SHARED: char = '.';
const UNUSED: char = '_';
const LABEL_LIMIT: usize = 56;

/// Who has which CPUs at one moment.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct CpuMap {
    shared: CpuSet,
    reserved: CpuSet,
    owners: Vec<(String, CpuSet)>,
}

impl CpuMap {
    pub(crate) fn new(shared: &CpuSet, reserved: &CpuSet) -> Self {
        Self { shared: shared.clone(), reserved: reserved.clone(), owners: Vec::new() }
    }

    /// Adds an owner. The label is printed as it is, so names from pods must come as `Text`.
    pub(crate) fn own(&mut self, label: impl Display, cpus: &CpuSet) {
        if !cpus.is_empty() {
            self.owners.push((label.to_string(), cpus.clone()));
        }
    }

    /// Draws the map and its legend.
    pub fn draw(&self, topology: &Topology) -> String {
        Drawing::new(&[("", self)]).render(topology)
    }

    /// Draws this map with `after` beneath each row, under one legend.
    pub fn draw_change(&self, after: &Self, topology: &Topology) -> String {
        Drawing::new(&[("before", self), ("after", after)]).render(topology)
    }

    /// The character drawn for `cpu`. `symbols` maps each owner's label to its character.
    fn symbol(&self, cpu: Cpu, symbols: &BTreeMap<&str, char>) -> char {
        let mut owners = self.owners.iter().filter(|(_, cpus)| cpus.contains(cpu));
        match (owners.next(), owners.next()) {
            (Some(_), Some(_)) => CONTESTED,
            (Some((label, _)), None) => symbols.get(label.as_str()).copied().unwrap_or(FURTHER_OWNER),
            _ if self.reserved.contains(cpu) => RESERVED,
            _ if self.shared.contains(cpu) => SHARED,
            _ => UNUSED,
        }
    }

    /// The CPUs of the owner with this label.
    fn cpus_of(&self, label: &str) -> CpuSet {
        self.owners.iter().filter(|(owner, _)| owner == label).map(|(_, cpus)| cpus).collect()
    }
}

/// One or more captioned maps in which each owner keeps its symbol.
struct Drawing<'a> {
    maps: &'a [(&'a str, &'a CpuMap)],
    labels: Vec<&'a str>,
    symbols: BTreeMap<&'a str, char>,
}

impl<'a> Drawing<'a> {
    /// Prepares to draw one or more CPU maps, each with its title, under one legend.
    fn new(maps: &'a [(&'a str, &'a CpuMap)]) -> Self {
        let (mut labels, mut symbols) = (Vec::new(), BTreeMap::new());
        let mut unused = OWNER_SYMBOLS.chars();
        for (label, _) in maps.iter().flat_map(|(_, map)| &map.owners) {
            symbols.entry(label.as_str()).or_insert_with(|| {
                labels.push(label.as_str());
                unused.next().unwrap_or(FURTHER_OWNER)
            });
        }
        Self { maps, labels, symbols }
    }

    /// Renders the grid of CPUs and then the legend.
    fn render(&self, topology: &Topology) -> String {
        let mut lines = self.grid(topology);
        lines.push(String::new());
        lines.extend(self.legend(topology));
        lines.iter().flat_map(|line| [line.trim_end(), "\n"]).collect()
    }

    /// The map's lines: rows of cores, grouped by socket and NUMA node.
    fn grid(&self, topology: &Topology) -> Vec<String> {
        let cores = topology.grouped(|place| (place.socket, place.numa, place.core));
        let mut nodes = BTreeMap::<_, Vec<&CpuSet>>::new();
        for ((socket, numa, _), cpus) in &cores {
            nodes.entry((socket.0, numa.0)).or_default().push(cpus);
        }
        let number = |core: &CpuSet| core.first().map_or(0, Cpu::number).to_string();
        let digits = cores.values().map(|core| number(core).len()).max().unwrap_or(0);
        let threads = cores.values().map(CpuSet::len).max().unwrap_or(0);
        let numbered = cores.len() <= NUMBERED_CORES;
        let cell = if numbered { threads.max(digits) } else { threads };
        let heading = |&(socket, numa): &(u32, u32)| format!("socket {socket}  NUMA {numa}");
        let heading_width = nodes.keys().map(|node| heading(node).len()).max().unwrap_or(0);
        let caption_width = self.maps.iter().map(|(caption, _)| caption.len() + 2).max().unwrap_or(0);
        let margin = heading_width + caption_width + if numbered { 0 } else { "  cpu ".len() + digits };
        // A power of two keeps the rows in step with caches and with the CPU numbers.
        let per_row = 1 << (WIDTH.saturating_sub(margin) / (cell + 1)).max(1).ilog2();
        let cells = |row: &[&CpuSet], text: &dyn Fn(&CpuSet) -> String| {
            row.iter().map(|core| format!(" {:cell$}", text(core))).collect::<Vec<_>>().concat()
        };

        let mut lines = Vec::new();
        for (node, cores) in &nodes {
            let mut heading = heading(node);
            for row in cores.chunks(per_row) {
                let mut start = String::new();
                if numbered {
                    lines.push(format!("{:>margin$}{}", "cpu ", cells(row, &number)));
                } else {
                    start = format!("  cpu {:>digits$}", number(row[0]));
                }
                for (caption, map) in self.maps {
                    let label =
                        format!("{:heading_width$}{}", std::mem::take(&mut heading), std::mem::take(&mut start));
                    let threads = |core: &CpuSet| core.iter().map(|cpu| map.symbol(cpu, &self.symbols)).collect();
                    let (label_width, caption) = (margin - caption_width, format!("{caption} "));
                    lines.push(format!("{label:label_width$}{caption:>caption_width$}{}", cells(row, &threads)));
                }
            }
        }
        lines
    }

    /// One line for each symbol in use, with its label and its CPUs.
    fn legend(&self, topology: &Topology) -> Vec<String> {
        let online = topology.online();
        let drawn_as = |symbol: char| {
            self.history(|map| online.iter().filter(|&cpu| map.symbol(cpu, &self.symbols) == symbol).collect())
        };
        let named = self.labels.iter().map(|label| (self.symbols[label], *label)).filter(|row| row.0 != FURTHER_OWNER);
        let rows: Vec<_> = named
            .map(|(symbol, label)| (symbol, label, self.history(|map| map.cpus_of(label))))
            .chain([
                (FURTHER_OWNER, "further owners", drawn_as(FURTHER_OWNER)),
                (CONTESTED, "more than one owner", drawn_as(CONTESTED)),
                (SHARED, "shared pool", self.history(|map| map.shared.clone())),
                (RESERVED, "reserved", self.history(|map| map.reserved.clone())),
                (UNUSED, "no running owner", drawn_as(UNUSED)),
            ])
            .filter_map(|(symbol, label, cpus)| Some((symbol, shortened(label, LABEL_LIMIT), cpus?)))
            .collect();
        let width = rows.iter().map(|(_, label, _)| label.chars().count()).max().unwrap_or(0);
        rows.iter()
            .map(|(symbol, label, cpus)| shortened(&format!("{symbol}  {label:width$}  {cpus}"), WIDTH))
            .collect()
    }

    /// Formats how a CPU set changes from map to map, such as `2-3 -> 2-5`. `None` if it is empty in every map.
    fn history(&self, set: impl Fn(&CpuMap) -> CpuSet) -> Option<String> {
        let mut sets: Vec<CpuSet> = self.maps.iter().map(|(_, map)| set(map)).collect();
        sets.dedup();
        let list = |cpus: &CpuSet| if cpus.is_empty() { "none".to_owned() } else { cpus.to_string() };
        sets.iter().any(|cpus| !cpus.is_empty()).then(|| sets.iter().map(list).collect::<Vec<_>>().join(" -> "))
    }
}

/// Truncates `text` to `limit` characters, ending with an ellipsis.
fn shortened(text: &str, limit: usize) -> String {
    if text.chars().count() <= limit { text.to_owned() } else { text.chars().take(limit - 1).chain(['…']).collect() }
}

#[cfg(test)]
mod tests {
    use agent_engine::topology::{CoreId, CpuPlace, NumaId, SocketId, UncoreId};

    use super::*;

    /// A topology of `count` CPUs, with `per_node` CPUs in each NUMA node and `threads` in each core.
    fn machine(count: u32, per_node: u32, threads: u32) -> Topology {
        let place = |cpu: u32| CpuPlace {
            cpu: cpu.try_into().unwrap(),
            core: CoreId(cpu / threads),
            socket: SocketId(cpu / per_node / 2),
            numa: NumaId(cpu / per_node),
            uncore: UncoreId(0),
        };
        Topology { cpus: (0..count).map(place).collect(), ..Topology::default() }
    }

    /// A map with CPU 0 reserved. Each owner is a label and a CPU list.
    fn map(shared: &str, owners: &[(&str, &str)]) -> CpuMap {
        let mut map = CpuMap::new(&shared.parse().unwrap(), &"0".parse().unwrap());
        for (label, cpus) in owners {
            map.own(label, &cpus.parse().unwrap());
        }
        map
    }

    #[test]
    fn a_change_is_drawn_under_one_legend() {
        let (before, after) = (map("0-1,4-7", &[("du", "2-3")]), map("0-1", &[("cu", "4-6"), ("du", "2-4")]));
        let expected = [
            "                    cpu  0  2",
            "socket 0  NUMA 0 before  #. AA",
            "                  after  #. AA",
            "                    cpu  4  6",
            "socket 0  NUMA 1 before  .. ..",
            "                  after  !B B_",
            "",
            "A  du                   2-3 -> 2-4",
            "B  cu                   none -> 4-6",
            "!  more than one owner  none -> 4",
            ".  shared pool          0-1,4-7 -> 0-1",
            "#  reserved             0",
            "_  no running owner     none -> 7",
        ];
        assert_eq!(before.draw_change(&after, &machine(8, 4, 2)).lines().collect::<Vec<_>>(), expected);
    }

    #[test]
    fn every_machine_fits_the_width() {
        for (count, per_node, threads) in [(4, 4, 1), (128, 64, 2), (256, 256, 1), (1024, 128, 2), (1024, 512, 8)] {
            let mut map = map("0", &[]);
            for cpu in 1..count {
                map.own(format!("{cpu}-{}", "x".repeat(200)), &cpu.to_string().parse().unwrap());
            }
            let drawn = map.draw_change(&map, &machine(count, per_node, threads));
            assert!(drawn.lines().all(|line| line.chars().count() <= WIDTH), "{drawn}");
        }
    }
}
