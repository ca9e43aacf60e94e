//! Keeps the kernel's copy of the promises, and of the followed threads, in step with the agent's.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::{io, mem};

use agent_common::{MAX_OWNERS, Migrations, Ownership, Shared, Slot};
use agent_engine::cpuset::CpuSet;
use agent_engine::ids::{CgroupId, Pid};
use agent_engine::status::MigrationScope;
use agent_engine::text::Text;

use super::load::{ProbeError, Programs};
use super::sys::{Mapped, Plain, Table};

/// A container with a promise.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct OwnedCpus {
    /// Its own cgroup, which identifies it, and then those below.
    pub cgroups: Vec<CgroupId>,
    pub cpus: CpuSet,
}

pub(super) struct Owners {
    cgroups: Mirror<u64, Ownership>,
    followed: Mirror<u32, u64>,
    owned_cpus: Mapped<Shared<u64>>,
    row_words: usize,
    migrations: Mapped<Migrations>,
    /// By the owner's own cgroup.
    rows: BTreeMap<CgroupId, Row>,
    /// The unused rows, oldest first, so that each is reused as late as possible.
    free_rows: VecDeque<u32>,
    /// What was last asked for, and whether every owner in it has a row.
    published: (Vec<OwnedCpus>, CpuSet),
    all_have_rows: bool,
}

struct Row {
    number: u32,
    /// The migration counters when they were last taken.
    taken: [u64; 3],
}

impl Owners {
    /// Opens the maps that tell the probes which cgroup owns which CPUs.
    pub(super) fn new(programs: &mut Programs) -> Result<Self, ProbeError> {
        Ok(Self {
            cgroups: Mirror::new(programs.table("OWNERS")?),
            followed: Mirror::new(programs.table("FOLLOWED")?),
            owned_cpus: programs.mapped("OWNED_CPUS")?,
            row_words: programs.row_words as usize,
            migrations: programs.mapped("MIGRATIONS")?,
            rows: BTreeMap::new(),
            free_rows: (0..MAX_OWNERS).collect(),
            published: Default::default(),
            all_have_rows: true,
        })
    }

    /// Writes the promises to the maps and slots. Returns whether anything may have changed, as it may after an error.
    pub(super) fn publish(&mut self, owners: &[OwnedCpus], promised: &CpuSet, slots: &[Slot]) -> io::Result<bool> {
        if self.published.0 == owners && self.published.1 == *promised && self.cgroups.complete {
            return Ok(false);
        }
        // A CPU is never promised while its owner is missing from the maps, or the owner would seem to intrude.
        mark_promised(slots, &(&self.published.1 - promised), 0);
        let retired = self.retire_rows(owners);
        let mut cgroups = BTreeMap::new();
        self.all_have_rows = true;
        for owner in owners {
            let Some(&root) = owner.cgroups.first() else { continue };
            let Some(row) = self.row_for(root) else {
                self.all_have_rows = false;
                continue;
            };
            let words = owner.cpus.words().iter().copied().chain(std::iter::repeat(0));
            for (word, bits) in self.cpus_of(row).iter().zip(words).filter(|(word, bits)| word.get() != *bits) {
                word.set(bits);
            }
            cgroups.extend(owner.cgroups.iter().map(|cgroup| (cgroup.0, Ownership { row, inherited: 0 })));
        }
        self.cgroups.sync(cgroups);
        // A row that a cgroup may still point to is never used again.
        let removed = self.remove_inherited(&retired).inspect(|()| self.free_rows.extend(retired));
        mark_promised(slots, &(promised - &self.published.1), 1);
        self.published = (owners.to_vec(), promised.clone());
        removed.map(|()| true)
    }

    /// Replaces the followed threads in the kernel's map. Returns whether anything changed.
    pub(super) fn follow(&mut self, threads: &BTreeMap<Pid, CgroupId>, slots: &[Slot]) -> bool {
        let changed = self.followed.sync(threads.iter().map(|(tid, home)| (tid.0, home.0)).collect());
        if changed {
            for slot in slots {
                slot.following.set((!threads.is_empty()).into());
            }
        }
        changed
    }

    /// The cgroup that a followed thread was moved out of.
    pub(super) fn home(&self, tid: u32) -> Option<u64> {
        self.followed.entries.get(&tid).copied()
    }

    /// Whether the owner of `cgroup`, if any, has `cpu`. Reads the kernel's map, which also has children not yet
    /// published.
    pub(super) fn owns(&self, cgroup: u64, cpu: u32) -> Option<bool> {
        let published = |_| self.cgroups.entries.get(&cgroup).copied();
        let word =
            self.cpus_of(self.cgroups.table.get(cgroup).unwrap_or_else(published)?.row).get((cpu / u64::BITS) as usize);
        Some(word.is_some_and(|word| word.get() >> (cpu % u64::BITS) & 1 != 0))
    }

    /// The migrations of each owner's threads since the last call, by scope.
    pub(super) fn take_migrations(&mut self) -> Vec<(CgroupId, MigrationScope, u64)> {
        const SCOPES: [MigrationScope; 3] =
            [MigrationScope::Inside, MigrationScope::CrossNuma, MigrationScope::Outside];
        let mut counts = Vec::new();
        for (&owner, row) in &mut self.rows {
            let now = counters(&self.migrations[row.number as usize]);
            let before = mem::replace(&mut row.taken, now);
            counts
                .extend((0..3).filter(|&at| now[at] != before[at]).map(|at| (owner, SCOPES[at], now[at] - before[at])));
        }
        counts
    }

    /// Each owner's own cgroup, and its row in the maps.
    pub(super) fn rows(&self) -> impl Iterator<Item = (CgroupId, u32)> {
        self.rows.iter().map(|(&owner, row)| (owner, row.number))
    }

    /// Why the kernel's maps lack some owners or threads, for as long as they do.
    pub(super) fn gap(&self) -> Option<Text> {
        let missing = if !self.all_have_rows {
            "containers with a promise"
        } else if !self.cgroups.complete {
            "cgroups of containers with a promise"
        } else if !self.followed.complete {
            "threads that were moved out of their containers"
        } else {
            return None;
        };
        Some(format!("the probes' map is too small for the {missing}").into())
    }

    /// The bitmap of promised CPUs in one owner's row of the map.
    fn cpus_of(&self, row: u32) -> &[Shared<u64>] {
        self.owned_cpus.chunks(self.row_words).nth(row as usize).unwrap_or_default()
    }

    /// The owner's row in the maps, allocated if it has none. `None` when all rows are taken.
    fn row_for(&mut self, root: CgroupId) -> Option<u32> {
        if !self.rows.contains_key(&root) {
            let number = self.free_rows.pop_front()?;
            self.rows.insert(root, Row { number, taken: counters(&self.migrations[number as usize]) });
        }
        self.rows.get(&root).map(|row| row.number)
    }

    /// Takes their map rows from the owners that are no longer in `owners`, and returns the rows' numbers. The caller
    /// makes them free once no cgroup points to them.
    fn retire_rows(&mut self, owners: &[OwnedCpus]) -> BTreeSet<u32> {
        let staying: BTreeSet<_> = owners.iter().filter_map(|owner| owner.cgroups.first()).collect();
        self.rows.extract_if(.., |root, _| !staying.contains(root)).map(|(_, row)| row.number).collect()
    }

    /// Removes the entries that the probe made for the children of owners that are gone.
    fn remove_inherited(&self, retired: &BTreeSet<u32>) -> io::Result<()> {
        if retired.is_empty() {
            return Ok(());
        }
        let mut entries = self.cgroups.table.entries()?;
        entries.retain(|(_, ownership)| retired.contains(&ownership.row));
        entries.into_iter().try_for_each(|(cgroup, _)| self.cgroups.table.remove(cgroup))
    }
}

/// Reads an owner's counts of migrations: inside its promise, across NUMA nodes and outside it.
fn counters(migrations: &Migrations) -> [u64; 3] {
    [&migrations.inside, &migrations.cross_numa, &migrations.outside].map(Shared::<u64>::get)
}

/// Sets or clears the flag `promised` in the slot of each of `cpus`.
fn mark_promised(slots: &[Slot], cpus: &CpuSet, promised: u32) {
    for slot in cpus.iter().filter_map(|cpu| slots.get(cpu.index())) {
        slot.promised.set(promised);
    }
}

/// A hash map in the kernel, and what has been written to it.
struct Mirror<K, V> {
    table: Table<K, V>,
    entries: BTreeMap<K, V>,
    /// Whether the last `sync` found room for everything.
    complete: bool,
}

impl<K: Plain + Copy + Ord, V: Plain + Copy + Eq> Mirror<K, V> {
    /// Wraps a BPF hash map with a copy of its contents, so that only changes are written.
    fn new(table: Table<K, V>) -> Self {
        Self { table, entries: BTreeMap::new(), complete: true }
    }

    /// Makes the BPF map equal to the wanted entries, writing only the differences. Returns whether the map changed. If
    /// an entry cannot be written or removed, as when the map is full, it clears `complete`.
    fn sync(&mut self, wanted: BTreeMap<K, V>) -> bool {
        let before = self.entries.len();
        self.entries.retain(|&key, _| wanted.contains_key(&key) || self.table.remove(key).is_err());
        let mut changed = self.entries.len() != before;
        self.complete = self.entries.keys().all(|key| wanted.contains_key(key));
        for (key, value) in wanted {
            if self.entries.get(&key) == Some(&value) {
                continue;
            }
            if self.table.insert(key, value).is_ok() {
                self.entries.insert(key, value);
                changed = true;
            } else {
                self.complete = false;
            }
        }
        changed
    }
}
