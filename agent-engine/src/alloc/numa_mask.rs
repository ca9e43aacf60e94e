//! Sets of NUMA nodes, and the topology manager's merge of topology hints.

use std::collections::{BTreeMap, BTreeSet};

use crate::kubelet::config::TopologyPolicy;
use crate::topology::NumaId;

/// A set of NUMA nodes. Its order is that of the bits read as an integer, which is kubelet's last tie-break.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct NumaMask(u64);

impl NumaMask {
    /// Nodes from this ID up cannot be in a mask, here or in kubelet.
    pub(super) const LIMIT: u32 = u64::BITS;

    /// This mask with `node` added.
    pub(super) fn with(self, node: NumaId) -> Self {
        Self(self.0 | 1u64.checked_shl(node.0).unwrap_or(0))
    }

    pub(super) fn contains(self, node: NumaId) -> bool {
        self.0 & Self::default().with(node).0 != 0
    }

    pub(super) fn len(self) -> usize {
        self.0.count_ones() as usize
    }

    pub(super) fn nodes(self) -> impl Iterator<Item = NumaId> {
        let nonzero = |bits: u64| (bits != 0).then_some(bits);
        std::iter::successors(nonzero(self.0), move |bits| nonzero(bits & (bits - 1)))
            .map(|bits| NumaId(bits.trailing_zeros()))
    }
}

impl FromIterator<NumaId> for NumaMask {
    fn from_iter<I: IntoIterator<Item = NumaId>>(nodes: I) -> Self {
        nodes.into_iter().fold(Self::default(), Self::with)
    }
}

/// A topology hint: NUMA nodes that can satisfy a request for one resource.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Hint {
    /// `None` for any node.
    pub mask: Option<NumaMask>,
    pub preferred: bool,
}

/// Merges hints as a node's topology manager does.
#[derive(Clone, Copy, Debug)]
pub struct Merger<'a> {
    pub policy: TopologyPolicy,
    pub all_nodes: NumaMask,
    /// Given only under `prefer-closest-numa-nodes`: each node's distance to every node, in ascending order.
    pub distances: Option<&'a BTreeMap<NumaId, Vec<u32>>>,
}

/// A partial merge: the intersection of one hint from each resource so far.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct PartialMerge {
    common: NumaMask,
    /// Whether any of the merged hints had a mask.
    explicit: bool,
    preferred: bool,
}

impl Merger<'_> {
    /// Merges the resources' lists of hints into the best hint. A resource with no preference has no list.
    pub fn merge(&self, lists: &[Vec<Hint>]) -> Hint {
        self.merge_by(lists, |_| 0)
    }

    /// Merges topology hints as [`Self::merge`] does, but the lowest `cost` breaks the ties that kubelet breaks by node
    /// number.
    pub(super) fn merge_by(&self, lists: &[Vec<Hint>], cost: impl Fn(NumaMask) -> u64) -> Hint {
        let single = self.policy == TopologyPolicy::SingleNumaNode;
        let mut candidates =
            BTreeSet::from([PartialMerge { common: self.all_nodes, explicit: false, preferred: true }]);
        let mut target = 0;
        for list in lists {
            let mut hints = if list.is_empty() { vec![Hint { mask: None, preferred: false }] } else { list.clone() };
            hints.retain(|hint| !single || (hint.preferred && hint.mask.is_none_or(|mask| mask.len() == 1)));
            target = target.max(hints.iter().filter_map(|hint| hint.mask).map(NumaMask::len).min().unwrap_or(0));
            let extended = candidates.iter().flat_map(|partial| hints.iter().map(|&hint| partial.and(hint)));
            candidates = extended.filter(|partial| partial.common.len() > 0).collect();
        }
        let best = candidates.into_iter().min_by_key(|partial| {
            let size = partial.common.len();
            let fit = if partial.preferred { (false, size) } else { (size > target, size.abs_diff(target)) };
            (
                !partial.preferred,
                fit,
                if single { 0 } else { self.total_distance(partial.common) },
                cost(partial.common),
                partial.common,
            )
        });
        let (mask, preferred) = best.map_or((self.all_nodes, false), |partial| (partial.common, partial.preferred));
        Hint { mask: (!single || mask != self.all_nodes).then_some(mask), preferred }
    }

    /// Whether the topology policy admits a pod with this merged hint.
    pub fn admits(&self, merged: Hint) -> bool {
        merged.preferred || !is_strict(self.policy)
    }

    /// The summed distance between the mask's nodes. Only masks of one size are compared, so it stands for the mean.
    fn total_distance(&self, mask: NumaMask) -> u64 {
        let Some(distances) = self.distances else { return 0 };
        let rows = mask.nodes().filter_map(|node| distances.get(&node));
        let cells = rows.flat_map(|row| distances.keys().zip(row).filter(|(to, _)| mask.contains(**to)));
        cells.map(|(_, &distance)| u64::from(distance)).sum()
    }
}

/// Whether the policy refuses what it cannot align.
pub(super) fn is_strict(policy: TopologyPolicy) -> bool {
    matches!(policy, TopologyPolicy::Restricted | TopologyPolicy::SingleNumaNode)
}

impl PartialMerge {
    /// Merges in one more resource's hint.
    fn and(self, hint: Hint) -> Self {
        let agrees = !self.explicit || hint.mask.is_none_or(|mask| mask == self.common);
        Self {
            common: hint.mask.map_or(self.common, |mask| NumaMask(mask.0 & self.common.0)),
            explicit: self.explicit || hint.mask.is_some(),
            preferred: self.preferred && hint.preferred && agrees,
        }
    }
}
