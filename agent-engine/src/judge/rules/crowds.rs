//! Neighbours whose cpusets cover the same promised CPUs, as after a reload that widens them all.
//!
//! Each of them overlaps every owner, and a finding tells of only one and names each writer once. So only those that
//! could add to its words give evidence, and the rest are counted.

use std::collections::{BTreeMap, BTreeSet};

use crate::cpuset::CpuSet;
use crate::ids::ContainerKey;
use crate::judge::context::{NamedContainer, RuleContext};
use crate::judge::evidence::{CAUSES_KEPT, Root, RuleOutput};
use crate::model::{Cause, FindingKind};

/// One of them can be the victim itself.
const TOLD: usize = 2;

/// All that decides which of an owner's CPUs a neighbour wrongly covers, and whether the checkpoint is to blame.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Likeness {
    covered: CpuSet,
    settling: CpuSet,
    due: CpuSet,
}

#[derive(Default)]
struct Crowd<'a> {
    /// How many of those that gave evidence named each writer. `None` is for those that named none.
    told: Vec<(Option<Cause>, usize)>,
    /// With their number of running containers.
    counted: BTreeMap<&'a ContainerKey, usize>,
    size: usize,
    writers: BTreeSet<Root>,
}

#[derive(Default)]
pub(super) struct Crowds<'a>(BTreeMap<Likeness, Crowd<'a>>);

impl<'a> Crowds<'a> {
    /// Whether the neighbour is counted in place of giving evidence. `promised` are the judged owners' CPUs.
    pub(super) fn absorbs(&mut self, context: &RuleContext, neighbour: &'a NamedContainer, promised: &CpuSet) -> bool {
        let (own, covered) =
            (neighbour.promise.cloned().unwrap_or_default(), &neighbour.container.effective & promised);
        let shares_promise = own.iter().any(|cpu| context.owners_of(cpu).nth(1).is_some());
        if covered.is_subset(&own) || shares_promise || neighbour.change.lapses.iter().any(|lapse| !lapse.judged) {
            return false;
        }
        let due = context.assignments.map(|all| &(all.due(&neighbour.key) & &covered) - &own).unwrap_or_default();
        let settling = &neighbour.settling(context, context.now) & &covered;
        let (crowd, causes) =
            (self.0.entry(Likeness { covered, settling, due }).or_default(), neighbour.change.blame());
        let mut is_news = causes.is_empty() && crowd.tell(None);
        for cause in &causes {
            is_news |= crowd.tell(Some(cause));
        }
        if !is_news {
            *crowd.counted.entry(&neighbour.key).or_default() += 1;
            crowd.size += 1;
            crowd.writers.extend(causes.first().map(Root::writer));
        }
        !is_news
    }

    /// Adds those that were counted to the evidence of the others.
    pub(super) fn count_in(self, context: &RuleContext, output: &mut RuleOutput) {
        if self.0.values().all(|crowd| crowd.size == 0) {
            return;
        }
        let overlaps = output.evidence.iter_mut().filter(|evidence| evidence.kind == FindingKind::Overlap);
        let mut by_victim: BTreeMap<_, _> = overlaps.map(|evidence| (evidence.subject.key(), evidence)).collect();
        for (Likeness { covered, settling, .. }, crowd) in self.0.into_iter().filter(|(_, crowd)| crowd.size > 0) {
            let wrong = &covered - &settling;
            let containers = crowd.counted.keys().map(|&key| Root::Container(key.clone()));
            // One victim is enough: the others join its incident by the neighbours that gave evidence.
            let mut roots = Some(crowd.writers.into_iter().chain(containers));
            for victim in context.judged().filter(|victim| victim.promise.intersects(&wrong)) {
                let Some(evidence) = by_victim.get_mut(&victim.key) else { continue };
                evidence.alike += crowd.size - crowd.counted.get(&victim.key).copied().unwrap_or_default();
                evidence.roots.extend(roots.take().into_iter().flatten());
            }
        }
    }
}

impl Crowd<'_> {
    /// Whether a finding could still have use for another neighbour with this writer.
    fn tell(&mut self, cause: Option<&Cause>) -> bool {
        let is_same = |known: Option<&Cause>| match (known, cause) {
            (Some(known), Some(cause)) => known.is_same_writer(cause),
            (known, cause) => known.is_none() && cause.is_none(),
        };
        if let Some((_, count)) = self.told.iter_mut().find(|(known, _)| is_same(known.as_ref())) {
            *count += 1;
            return *count <= TOLD;
        }
        let has_room = self.told.len() < CAUSES_KEPT + TOLD;
        self.told.extend(has_room.then(|| (cause.cloned(), 1)));
        has_room
    }
}
