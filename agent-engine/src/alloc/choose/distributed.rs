//! CPU selection under `distribute-cpus-across-numa`: the fewest NUMA nodes that can each give an equal share.
//! Ties go to the nodes that leave the free CPUs most evenly spread.

use super::chooser::Chooser;
use super::combination::Combination;
use super::packed::Packer;
use crate::alloc::machine::Level;
use crate::alloc::policy::{PolicyOption, Rules};
use crate::alloc::refusal::{Caveat, Caveats, Reason, Refusal};
use crate::cpuset::CpuSet;

/// The search's budget, in splits tried times NUMA nodes; past it, the best so far wins. Twelve nodes stay under it.
const SEARCH_LIMIT: usize = 2_000_000;

/// One NUMA node's free CPUs, and the CPUs that a resize keeps there.
#[derive(Clone, Copy)]
struct Supply {
    node: usize,
    free: usize,
    kept: usize,
}

/// One way to divide the request among NUMA nodes, which are given as indexes into `Search::nodes`.
struct Split {
    members: Vec<usize>,
    share: usize,
    /// The CPUs still needed after the equal shares, taken round-robin from the donors, a group at a time.
    rest: usize,
    donors: Vec<usize>,
    /// The subset of `donors` that supplies `rest`.
    givers: Combination,
    /// Lower is better: whether it crosses sockets where that counts, then the deviation in thousandths.
    rank: (bool, u64),
}

/// The state of the search for the best `Split`.
struct Search<'a> {
    chooser: &'a Chooser,
    nodes: Vec<Supply>,
    count: usize,
    group: usize,
    /// Whether to reproduce the defects that 1.38 fixed.
    emulates_old_bugs: bool,
    by_socket: bool,
    effort: usize,
    caveats: &'a mut Caveats,
}

/// Selects `count` CPUs, `kept` included, spread evenly over at least `floor` NUMA nodes where the kubelet version
/// honours that. `None` means that no even split exists, or that kubelet would hang on it. `pool` must be large enough,
/// and disjoint from `kept`.
pub(super) fn distribute(
    chooser: &Chooser,
    pool: &CpuSet,
    kept: Option<&CpuSet>,
    count: usize,
    floor: usize,
    caveats: &mut Caveats,
) -> Option<Result<CpuSet, Refusal>> {
    let (machine, group) = (&chooser.machine, chooser.group);
    if !count.is_multiple_of(group) {
        return None;
    }
    let units = machine.units(Level::Numa);
    let held = kept.cloned().unwrap_or_default();
    let holding = machine.touched(Level::Numa, &held);
    let exhausted = holding.iter().copied().filter(|&node| !units[node].intersects(pool));
    let supply =
        |node: usize| Supply { node, free: units[node].count_common(pool), kept: units[node].count_common(&held) };
    let nodes: Vec<Supply> = exhausted.chain(Packer::new(chooser, pool, kept).order(Level::Numa)).map(supply).collect();

    let emulates_old_bugs = chooser.rules == Rules::V1_36 && kept.is_none();
    let groups_per_node = machine.online.len().div_ceil(group).div_ceil(units.len());
    let most = (count / group).min(nodes.len());
    let floor = if emulates_old_bugs || floor > most { 0 } else { floor };
    let fewest = (count / group).div_ceil(groups_per_node).max(holding.len()).max(floor);
    let by_socket = !emulates_old_bugs && chooser.has(PolicyOption::AlignBySocket);
    let mut search = Search { chooser, nodes, count, group, emulates_old_bugs, by_socket, effort: 0, caveats };
    let mut split = (fewest..=most).find_map(|size| search.best_of(size))?;
    if emulates_old_bugs {
        search.apply_aliasing_bug(&mut split);
    }
    search.take(&split, pool, kept)
}

impl Search<'_> {
    /// Rounds `count` down to a multiple of the number of CPUs that are distributed together: a whole core under
    /// `full-pcpus-only`.
    fn round_down_to_group(&self, count: usize) -> usize {
        count / self.group * self.group
    }

    /// Charges one step to the search's budget. Returns true, and adds a caveat, once the budget is spent.
    fn out_of_budget(&mut self) -> bool {
        self.effort += self.nodes.len();
        if self.effort > SEARCH_LIMIT {
            self.caveats.insert(Caveat::SearchCut);
        }
        self.effort > SEARCH_LIMIT
    }

    /// The best split across exactly `size` NUMA nodes.
    fn best_of(&mut self, size: usize) -> Option<Split> {
        let share = self.round_down_to_group(self.count / size);
        let (required, mut optional): (Vec<usize>, Vec<usize>) =
            (0..self.nodes.len()).partition(|&position| self.nodes[position].kept > 0);
        optional.retain(|&position| self.by_socket || self.nodes[position].free >= share);
        let extra = size.checked_sub(required.len())?;
        let with_required = |others: &mut dyn Iterator<Item = &usize>| {
            let mut members: Vec<usize> = others.copied().chain(required.iter().copied()).collect();
            members.sort_unstable();
            members
        };
        let mut walk = Some(Combination::first(extra, optional.len())?);
        // If the nodes with the most free CPUs cannot hold the request, no others can.
        let mut emptiest = optional.clone();
        emptiest.sort_by_key(|&position| std::cmp::Reverse(self.nodes[position].free));
        let emptiest = with_required(&mut emptiest.iter().take(extra));
        if !self.can_hold(&emptiest) {
            return None;
        }
        let mut best: Option<Split> = None;
        while let Some(combination) = walk {
            let to_beat = best.as_ref().map(|split| split.rank);
            if to_beat == Some((false, 0)) {
                break;
            }
            if self.out_of_budget() {
                return self.split(emptiest, to_beat).or(best);
            }
            best = self.split(with_required(&mut combination.pick(&optional)), to_beat).or(best);
            walk = combination.next();
        }
        best
    }

    /// Whether the NUMA nodes in `members` together have room for the request, in whole groups.
    fn can_hold(&self, members: &[usize]) -> bool {
        let room = |&position: &usize| self.round_down_to_group(self.nodes[position].free + self.nodes[position].kept);
        members.iter().map(room).sum::<usize>() >= self.count
    }

    /// The best split among the NUMA nodes in `members`, if it ranks before `to_beat`.
    fn split(&mut self, members: Vec<usize>, to_beat: Option<(bool, u64)>) -> Option<Split> {
        let supplies = || members.iter().map(|&position| self.nodes[position]);
        let smallest = self.round_down_to_group(supplies().map(|node| node.free + node.kept).min()?);
        let even = self.round_down_to_group(self.count / members.len());
        if !self.can_hold(&members) || (smallest < even && !self.by_socket) {
            return None;
        }
        let share = even.min(smallest);
        let rest = self.count.checked_sub(supplies().map(|node| node.kept.max(share)).sum())?;
        let mut after: Vec<usize> = self.nodes.iter().map(|node| node.free).collect();
        for &position in &members {
            after[position] -= share.saturating_sub(self.nodes[position].kept);
        }
        let crosses = self.by_socket && {
            let units = self.chooser.machine.units(Level::Numa);
            let cpus: CpuSet = supplies().map(|supply| &units[supply.node]).collect();
            !self.chooser.machine.units(Level::Socket).iter().any(|socket| cpus.is_subset(socket))
        };
        let donors: Vec<usize> = members.iter().copied().filter(|&position| after[position] >= self.group).collect();
        let beats = |score| to_beat.is_none_or(|rank| (crosses, score) < rank);
        let (score, givers) = if rest == 0 {
            (deviation(&after), Combination::of(Vec::new(), 0))
        } else {
            self.best_givers(&after, &donors, rest, beats)?
        };
        beats(score).then_some(Split { members, share, rest, donors, givers, rank: (crosses, score) })
    }

    /// Chooses which NUMA nodes among `donors` supply the `rest` CPUs that equal shares leave over, so that the free
    /// CPUs stay most evenly spread. Returns their standard deviation too. `after` has each node's free CPUs after the
    /// equal shares.
    fn best_givers(
        &mut self,
        after: &[usize],
        donors: &[usize],
        rest: usize,
        beats: impl Fn(u64) -> bool,
    ) -> Option<(u64, Combination)> {
        let bound = self.deviation_lower_bound(after, donors, rest)?;
        let mut best: Option<(u64, Combination)> = None;
        let mut left = after.to_vec();
        for size in (1..=donors.len()).rev() {
            let mut walk = Combination::first(size, donors.len());
            while let Some(givers) = walk {
                // Kubelet tries every subset, so one that cannot win can still hang it.
                let may_hang =
                    self.emulates_old_bugs && self.group > 1 && !self.caveats.contains(&Caveat::KubeletHangs);
                let settled = !beats(bound) || best.as_ref().is_some_and(|(score, _)| *score <= bound);
                if (settled && !may_hang) || (self.out_of_budget() && best.is_some()) {
                    return best;
                }
                left.copy_from_slice(after);
                if self.take_round_robin(&mut left, || givers.pick(donors), rest, |_, _| ()) {
                    let score = deviation(&left);
                    if best.as_ref().is_none_or(|(lowest, _)| score < *lowest) {
                        best = Some((score, givers.clone()));
                    }
                } else if may_hang && givers.pick(donors).map(|&position| after[position]).sum::<usize>() >= rest {
                    self.caveats.insert(Caveat::KubeletHangs);
                }
                walk = givers.next();
            }
        }
        best
    }

    /// A lower bound on the standard deviation of the NUMA nodes' free CPUs once `donors` have supplied `rest` more:
    /// its value if each group of CPUs came from the node with the most left. `None` if they run out.
    fn deviation_lower_bound(&self, after: &[usize], donors: &[usize], mut rest: usize) -> Option<u64> {
        let mut left = after.to_vec();
        while rest > 0 {
            let amount = self.group.min(rest);
            let richest = donors.iter().copied().max_by_key(|&position| left[position])?;
            left[richest] = left[richest].checked_sub(amount)?;
            rest -= amount;
        }
        Some(deviation(&left))
    }

    /// Takes `rest` CPUs round-robin from the NUMA nodes in `givers`, a group of CPUs at a time, and passes each
    /// portion to `give`. Returns false if the nodes run out.
    fn take_round_robin<'g, I: Iterator<Item = &'g usize>>(
        &self,
        left: &mut [usize],
        givers: impl Fn() -> I,
        mut rest: usize,
        mut give: impl FnMut(usize, usize),
    ) -> bool {
        while rest > 0 {
            let before = rest;
            for &position in givers() {
                if rest > 0 && left[position] >= self.group {
                    let amount = self.group.min(rest);
                    left[position] -= amount;
                    rest -= amount;
                    give(position, amount);
                }
            }
            if rest == before {
                return false;
            }
        }
        true
    }

    /// Corrupts the winning split as the slice-aliasing bug in kubelet before 1.38 does, with a caveat if it changes.
    fn apply_aliasing_bug(&mut self, split: &mut Split) {
        let winner = Combination::of(split.members.clone(), self.nodes.len());
        let members = if split.rank.1 == 0 { winner.overwritten_by_next() } else { winner.overwritten_by_last() };
        let givers = split.givers.clone().overwritten_by_last();
        if members.positions != split.members || givers != split.givers {
            self.caveats.insert(Caveat::OverwrittenWinner);
        }
        (split.members, split.givers) = (members.positions, givers);
    }

    /// Picks the actual CPUs for `split`. `None` where kubelet would hang.
    fn take(self, split: &Split, pool: &CpuSet, kept: Option<&CpuSet>) -> Option<Result<CpuSet, Refusal>> {
        let mut left: Vec<usize> = self.nodes.iter().map(|node| node.free).collect();
        let mut portions = Vec::new();
        for &position in &split.members {
            let amount = split.share.saturating_sub(self.nodes[position].kept);
            if amount <= left[position] {
                left[position] -= amount;
                portions.push((position, amount));
            }
        }
        let givers = || split.givers.pick(&split.donors);
        if !self.take_round_robin(&mut left, givers, split.rest, |position, amount| portions.push((position, amount))) {
            self.caveats.insert(Caveat::KubeletHangs);
            return None;
        }
        let mut held = kept.cloned().unwrap_or_default();
        for (position, amount) in portions {
            let node = &self.chooser.machine.units(Level::Numa)[self.nodes[position].node];
            let kept_here = kept.map(|_| &held & node);
            held |= &Packer::new(self.chooser, &(&(pool & node) - &held), kept_here.as_ref()).pack(amount);
        }
        let message = "meets a defect of kubelet before 1.38, which picks a NUMA node with too few free CPUs";
        Some(if held.len() == self.count { Ok(held) } else { Err(Refusal::new(Reason::AccountingError, message)) })
    }
}

/// The population standard deviation in thousandths, about a mean that is itself rounded to thousandths.
#[expect(
    clippy::cast_precision_loss,
    clippy::cast_possible_truncation,
    clippy::cast_sign_loss,
    reason = "CPU counts are small"
)]
fn deviation(values: &[usize]) -> u64 {
    let count = values.len() as u64;
    let mean = (2000 * values.iter().sum::<usize>() as u64 + count) / (2 * count);
    let squares: u64 = values.iter().map(|&value| (1000 * value as u64).abs_diff(mean).pow(2)).sum();
    (squares as f64 / count as f64).sqrt().round() as u64
}
