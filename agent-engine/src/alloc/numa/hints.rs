//! The NUMA nodes that a request for CPUs should go to, under the topology policy.
//!
//! Kubelet lists every set of nodes. With CPUs as the only resource, just the narrowest sets and the preferred ones
//! can win, so only those are generated.

use std::collections::BTreeMap;

use super::misalignment::fewest_nodes;
use crate::alloc::choose::chooser::Chooser;
use crate::alloc::machine::Level;
use crate::alloc::numa_mask::{Hint, Merger, NumaMask};
use crate::alloc::policy::{CLOSEST_NODES_OPTION, PolicyOption};
use crate::alloc::refusal::{Caveat, Caveats, Reason, Refusal, cpus_phrase};
use crate::cpuset::CpuSet;
use crate::kubelet::config::{KubeletConfig, TopologyPolicy};
use crate::topology::NumaId;

/// The most masks to compare; past it, the best so far wins. Sixteen NUMA nodes stay under it.
const SEARCH_LIMIT: usize = 1 << 16;

/// A request as the topology manager sees it.
pub(in crate::alloc) struct Demand {
    pub available: CpuSet,
    /// CPUs that count toward the request, and whose nodes must be in the mask.
    pub required: CpuSet,
    pub count: usize,
    /// The count that decides how many nodes are preferred. In a resize it can include a finished init container's.
    pub peak: usize,
}

impl Demand {
    /// A request to the topology manager for `count` CPUs: the `required` ones, whose NUMA nodes must be chosen, and
    /// the rest from `available`.
    pub(crate) fn new(available: CpuSet, required: CpuSet, count: usize) -> Self {
        Self { available, required, count, peak: count }
    }
}

/// Picks the NUMA nodes to allocate from, as the topology manager would. `None` if any node will do.
pub(in crate::alloc) fn align(
    chooser: &Chooser,
    config: &KubeletConfig,
    demand: &Demand,
    caveats: &mut Caveats,
) -> Result<Option<NumaMask>, Refusal> {
    let (machine, policy) = (&chooser.machine, config.topology_policy);
    if policy == TopologyPolicy::None || demand.count == 0 {
        return Ok(None);
    }
    let merger = Merger {
        policy,
        all_nodes: machine.node_ids.iter().chain(machine.distances.keys()).copied().collect(),
        distances: Some(&machine.distances).filter(|_| config.topology_policy_options.is_on(CLOSEST_NODES_OPTION)),
    };
    let width = fewest_nodes(machine.units(Level::Numa).iter().map(CpuSet::len), demand.peak);
    let ties_matter = merger.distances.is_some() || chooser.prefers_quiet();
    let mut masks = Masks::new(chooser, demand);
    let hints = masks.contenders(width, ties_matter);
    if masks.visits > SEARCH_LIMIT {
        caveats.insert(Caveat::SearchCut);
    }
    let mean_noise = |mask| {
        let zone = &chooser.zone(mask) & &demand.available;
        chooser.noise(&zone, &zone) / zone.len().max(1) as u64
    };
    let best = merger.merge_by(&[hints], |mask| if chooser.prefers_quiet() { mean_noise(mask) } else { 0 });
    let spans_some = best.mask.is_some_and(|mask| (2..machine.node_ids.len()).contains(&mask.nodes().count()));
    if spans_some && merger.distances.is_some_and(BTreeMap::is_empty) {
        caveats.insert(Caveat::NoDistances);
    }
    if merger.admits(best) { Ok(best.mask) } else { Err(refusal(chooser, policy, demand, width)) }
}

/// Enumerates the NUMA masks that have enough CPUs for a demand.
struct Masks<'a> {
    chooser: &'a Chooser,
    required: NumaMask,
    /// The nodes that are not required, in ascending order, with the number of CPUs available on each.
    optional: Vec<(NumaId, usize)>,
    /// The CPUs still needed beyond those on the required nodes.
    shortfall: usize,
    visits: usize,
}

impl<'a> Masks<'a> {
    /// Prepares to enumerate the NUMA masks that could satisfy `demand`.
    fn new(chooser: &'a Chooser, demand: &Demand) -> Self {
        let shortfall = demand.count.saturating_sub(demand.required.len());
        let mut masks = Self { chooser, required: NumaMask::default(), optional: Vec::new(), shortfall, visits: 0 };
        for (&id, cpus) in chooser.machine.node_ids.iter().zip(chooser.machine.units(Level::Numa)) {
            let available = cpus.count_common(&demand.available);
            if cpus.intersects(&demand.required) {
                masks.required = masks.required.with(id);
                masks.shortfall = masks.shortfall.saturating_sub(available);
            } else {
                masks.optional.push((id, available));
            }
        }
        masks
    }

    /// The topology hints that can win, the narrowest and the narrowest preferred: all if `ties_matter`, or else the
    /// lowest.
    fn contenders(&mut self, width: usize, ties_matter: bool) -> Vec<Hint> {
        let chooser = self.chooser;
        let (nodes, sockets) = (chooser.machine.node_ids.len(), chooser.machine.units(Level::Socket));
        let by_socket = chooser.has(PolicyOption::AlignBySocket);
        let socket_nodes: Vec<NumaMask> = if by_socket {
            let touched = |socket| chooser.machine.touched(Level::Numa, socket).into_iter();
            sockets.iter().map(|socket| touched(socket).map(|node| chooser.machine.node_ids[node]).collect()).collect()
        } else {
            Vec::new()
        };
        let fewest_sockets = width.div_ceil((nodes / sockets.len()).max(1));
        let is_preferred = |mask: NumaMask| {
            let touched = socket_nodes.iter().filter(|socket| socket.nodes().any(|node| mask.contains(node)));
            mask.len() == width || touched.count() == fewest_sockets
        };
        let mut hints: Vec<Hint> = Vec::new();
        for size in self.required.len().max(1)..=nodes {
            let (narrowest, may_prefer) = (hints.is_empty(), by_socket || size == width);
            if !narrowest && !may_prefer {
                continue;
            }
            self.walk(self.required, size - self.required.len(), self.optional.len(), self.shortfall, &mut |mask| {
                let preferred = is_preferred(mask);
                if preferred || narrowest {
                    hints.push(Hint { mask: Some(mask), preferred });
                }
                ties_matter || (may_prefer && !preferred)
            });
            if hints.iter().any(|hint| hint.preferred) {
                break;
            }
        }
        hints
    }

    /// Visits, in ascending order, each mask that adds `extra` of the first `among` optional nodes and covers
    /// `shortfall`. Prunes branches that cannot cover it, and stops when `visit` returns false.
    fn walk(
        &mut self,
        mask: NumaMask,
        extra: usize,
        among: usize,
        shortfall: usize,
        visit: &mut dyn FnMut(NumaMask) -> bool,
    ) -> bool {
        let mut counts: Vec<usize> = self.optional[..among].iter().map(|(_, count)| *count).collect();
        counts.sort_unstable();
        if counts.iter().rev().take(extra).sum::<usize>() < shortfall {
            return true;
        }
        if extra == 0 {
            self.visits += 1;
            return visit(mask) && self.visits <= SEARCH_LIMIT;
        }
        (extra - 1..among).all(|highest| {
            let (id, count) = self.optional[highest];
            self.walk(mask.with(id), extra - 1, highest, shortfall.saturating_sub(count), visit)
        })
    }
}

/// The `TopologyAffinity` refusal, which lists the free CPUs on each NUMA node.
fn refusal(chooser: &Chooser, policy: TopologyPolicy, demand: &Demand, width: usize) -> Refusal {
    let nodes = || chooser.machine.node_ids.iter().zip(chooser.machine.units(Level::Numa));
    let limit = match width {
        2.. if policy == TopologyPolicy::Restricted => format!("{width} NUMA nodes"),
        _ => "one NUMA node".to_owned(),
    };
    let keeps = match &demand.required {
        none if none.is_empty() => String::new(),
        required => format!(" and must keep {required}"),
    };
    let room =
        nodes().map(|(id, cpus)| match (cpus.count_common(&demand.required), cpus.count_common(&demand.available)) {
            (0, available) => format!("node {} has {available} free", id.0),
            (kept, available) => format!("node {} has {kept} of those and {available} free", id.0),
        });
    let message = format!(
        "needs {} within {limit} (topology policy {policy}){keeps}, but {}",
        cpus_phrase(demand.count),
        room.collect::<Vec<_>>().join(", ")
    );
    Refusal::new(Reason::TopologyAffinity, message)
}
