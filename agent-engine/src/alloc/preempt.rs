//! Advice for a resize that does not fit: the fewest pods of lower priority whose removal would let it through.
//!
//! The search deepens one pod at a time and asks the allocator itself, so the topology is obeyed. A branch is dropped
//! when the resize would fail even with the largest remaining pods gone from every NUMA node at once.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use super::admit::{long_running_cpus, members};
use super::allocator::{Allocator, Draft};
use super::choose::combination::Combination;
use super::eligibility::{PodRule, Resource};
use super::machine::Level;
use super::node::Node;
use super::numa::misalignment::fewest_nodes;
use super::numa_mask::is_strict;
use super::outcome::Outcome;
use super::policy::PolicyOption;
use super::request::Load;
use super::tenants::PodState;
use crate::cpuset::CpuSet;
use crate::ids::PodUid;
use crate::kubelet::config::TopologyPolicy;
use crate::pod::Pod;

/// The search's budget; past it, the result is minimal but may not be the smallest. Counting a branch's CPUs costs 1.
const EFFORT_LIMIT: usize = 16_000;
/// The cost of a trial resize.
const TRIAL_EFFORT: usize = 8;
/// With more NUMA nodes than this, there are too many sets of them to search one by one.
const ZONED_NODES: usize = 8;

/// The pods whose removal would let a resize through.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Victims {
    pub pods: Vec<PodUid>,
    /// False if the search was cut short. Each pod is then needed, but a smaller set may exist.
    pub smallest: bool,
}

/// What removing some pods frees.
#[derive(Clone, Default)]
struct Freed {
    cpus: CpuSet,
    load: Load,
}

impl Freed {
    /// The CPUs and requests that removing both sets of pods would free.
    fn and(&self, other: &Self) -> Self {
        Self { cpus: &self.cpus | &other.cpus, load: self.load.plus(other.load) }
    }
}

/// CPUs within which the resize must be met, and how many more of them must be free.
struct Zone {
    cpus: CpuSet,
    shortfall: usize,
}

/// A pod of lower priority that could be removed.
struct Candidate<'a> {
    uid: &'a PodUid,
    frees: Freed,
    /// The number of the pod's CPUs on each NUMA node.
    by_node: Vec<usize>,
}

/// The state of the search for victims.
struct Search<'a> {
    node: &'a Node,
    tenant: &'a PodState,
    desired: &'a Pod,
    /// The allocator for trial resizes.
    allocator: Allocator,
    /// Lowest priority first.
    candidates: Vec<Candidate<'a>>,
    /// For each NUMA node, the candidates with CPUs there, largest first.
    largest: Vec<Vec<usize>>,
    effort: usize,
}

impl Node {
    /// The pods to remove so that a deferred or infeasible resize fits. `None` if removing pods would not help.
    pub fn victims(&self, uid: &PodUid) -> Option<Victims> {
        let tenant = self.tenants.get(uid)?;
        let desired = &tenant.pending.as_ref().filter(|pending| pending.outcome != Outcome::Gated)?.desired;
        let mut search = Search::new(self, tenant, desired);
        let everyone: Vec<usize> = (0..search.candidates.len()).collect();
        if !search.fits(&search.freed_by(&everyone)) || search.fits(&Freed::default()) {
            return None;
        }
        let zones = zones(self, tenant, desired);
        let found = (1..=everyone.len())
            .find_map(|size| zones.iter().find_map(|zone| search.extend(zone, &Freed::default(), 0, size)));
        let smallest = found.is_some();
        let mut chosen = found.unwrap_or_else(|| search.without_unneeded(everyone));
        chosen.sort_unstable();
        Some(Victims { pods: chosen.into_iter().map(|index| search.candidates[index].uid.clone()).collect(), smallest })
    }
}

impl<'a> Search<'a> {
    /// Collects the candidates: non-static pods of lower priority whose removal frees something.
    fn new(node: &'a Node, tenant: &'a PodState, desired: &'a Pod) -> Self {
        let nodes = node.allocator.chooser.machine.units(Level::Numa);
        let mut lower: Vec<_> = node.tenants.below(tenant.priority()).collect();
        lower.retain(|(_, other)| !other.allocated.is_static());
        lower.sort_by_key(|(_, other)| (other.priority(), Reverse(other.load)));
        let candidate = |(uid, other): (&'a PodUid, &PodState)| {
            let cpus = &other.holding.cpus() - &node.allocator.reserved;
            let by_node = nodes.iter().map(|unit| unit.count_common(&cpus)).collect();
            // Only resources with an allocatable amount distinguish candidates.
            let counted =
                |resource: Resource| node.allocatable.0.get(resource.name()).map(|_| other.load.get(resource));
            Candidate {
                uid,
                by_node,
                frees: Freed { cpus, load: Load::from_fn(|resource| counted(resource).unwrap_or_default()) },
            }
        };
        let mut candidates: Vec<_> = lower.into_iter().map(candidate).collect();
        candidates.retain(|candidate| !candidate.frees.cpus.is_empty() || candidate.frees.load != Load::default());
        let largest_on = |unit: usize| {
            let mut there: Vec<usize> =
                (0..candidates.len()).filter(|&index| candidates[index].by_node[unit] > 0).collect();
            there.sort_by_key(|&index| Reverse(candidates[index].by_node[unit]));
            there
        };
        let largest = (0..nodes.len()).map(largest_on).collect();
        // Distribution is slow, and which CPUs a container gets can only decide whether a later one is aligned.
        let mut allocator = node.allocator.clone();
        let aligns = is_strict(allocator.config.topology_policy) || allocator.chooser.has(PolicyOption::FullPcpusOnly);
        if tenant.holding.containers.len() <= 1 || !aligns {
            allocator.chooser.turn_off(PolicyOption::DistributeCpusAcrossNuma);
        }
        Self { node, tenant, desired, allocator, candidates, largest, effort: 0 }
    }

    /// The CPUs and requests freed by removing the `chosen` candidates.
    fn freed_by(&self, chosen: &[usize]) -> Freed {
        chosen.iter().fold(Freed::default(), |freed, &index| freed.and(&self.candidates[index].frees))
    }

    /// Whether the resize succeeds once `freed` is released.
    fn fits(&self, freed: &Freed) -> bool {
        let mut draft = Draft::new(&self.allocator, &self.node.shared | &freed.cpus);
        self.node.fit(self.tenant, self.desired, &mut draft, self.node.load.minus(freed.load)).is_ok()
    }

    /// Searches depth-first for `more` candidates, from index `from` on, whose removal lets the resize fit.
    fn extend(&mut self, zone: &Zone, freed: &Freed, from: usize, more: usize) -> Option<Vec<usize>> {
        self.effort += 1;
        if self.effort > EFFORT_LIMIT {
            return None;
        }
        let gains = self.candidates[from..].iter().map(|candidate| candidate.frees.cpus.count_common(&zone.cpus));
        if freed.cpus.count_common(&zone.cpus) + sum_of_largest(gains, more) < zone.shortfall {
            return None;
        }
        self.effort += TRIAL_EFFORT;
        if !self.could_fit(freed, from, more) {
            return None;
        }
        if more == 0 {
            return Some(Vec::new());
        }
        let mut tried = BTreeSet::new();
        (from..self.candidates.len()).find_map(|index| {
            let Candidate { frees, by_node, .. } = &self.candidates[index];
            // A pod just like one already tried in this place would fare the same.
            if self.effort > EFFORT_LIMIT || !tried.insert((by_node.clone(), frees.load)) {
                return None;
            }
            let mut chosen = self.extend(zone, &freed.and(frees), index + 1, more - 1)?;
            chosen.push(index);
            Some(chosen)
        })
    }

    /// An optimistic bound: whether the resize fits with the `more` largest candidates gone from every NUMA node.
    fn could_fit(&self, freed: &Freed, from: usize, more: usize) -> bool {
        let remaining = || self.candidates[from..].iter().map(|candidate| &candidate.frees);
        let load = Load::from_fn(|resource| sum_of_largest(remaining().map(|frees| frees.load.get(resource)), more));
        let mut cpus = CpuSet::new();
        for (unit, largest) in self.node.allocator.chooser.machine.units(Level::Numa).iter().zip(&self.largest) {
            for &index in largest.iter().filter(|&&index| index >= from).take(more) {
                cpus |= &(unit & &self.candidates[index].frees.cpus);
            }
        }
        self.fits(&freed.and(&Freed { cpus, load }))
    }

    /// Drops from `chosen` each pod that need not be removed, highest priority first.
    fn without_unneeded(&self, mut chosen: Vec<usize>) -> Vec<usize> {
        let mut freed = self.freed_by(&chosen);
        for position in (0..chosen.len()).rev() {
            let spared = &self.candidates[chosen[position]].frees;
            let without = Freed { cpus: &freed.cpus - &spared.cpus, load: freed.load.minus(spared.load) };
            if self.fits(&without) {
                freed = without;
                chosen.remove(position);
            }
        }
        chosen
    }
}

/// The CPU sets to search in: the whole machine, unless `restricted` confines one growing set to a known number of
/// NUMA nodes. Each choice of those nodes is then a zone, and counting CPUs in it prunes nearly every branch.
fn zones(node: &Node, tenant: &PodState, desired: &Pod) -> Vec<Zone> {
    let (allocator, holding) = (&node.allocator, &tenant.holding);
    let wanted = match allocator.rule(desired) {
        PodRule::PodSet(size) => size,
        rule => long_running_cpus(&members(desired, rule)),
    };
    let (held, unassigned) = (holding.cpus(), &node.shared - &allocator.reserved);
    let zone =
        |cpus: CpuSet| Zone { shortfall: wanted.saturating_sub(held.len() + unassigned.count_common(&cpus)), cpus };
    let units = allocator.chooser.machine.units(Level::Numa);
    let confined = allocator.config.topology_policy == TopologyPolicy::Restricted
        && !allocator.chooser.has(PolicyOption::AlignBySocket)
        && (holding.pod_set.is_some() || holding.containers.len() == 1)
        && wanted > held.len();
    if !confined || units.len() > ZONED_NODES {
        return vec![zone(allocator.chooser.machine.online.clone())];
    }
    let width = fewest_nodes(units.iter().map(CpuSet::len), wanted);
    std::iter::successors(Combination::first(width, units.len()), |last| last.clone().next())
        .map(|choice| choice.pick(units).collect::<CpuSet>())
        .filter(|cpus| held.is_subset(cpus))
        .map(zone)
        .collect()
}

/// The sum of the `count` largest amounts.
fn sum_of_largest<T: Ord + std::iter::Sum>(amounts: impl Iterator<Item = T>, count: usize) -> T {
    let mut amounts: Vec<T> = amounts.collect();
    amounts.sort_unstable();
    amounts.into_iter().rev().take(count).sum()
}
