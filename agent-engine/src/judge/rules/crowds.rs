//! Groups neighbours whose cpusets cover the same promised CPUs, as after a systemd reload that widens them all.
//!
//! Each such neighbour overlaps every owner, but a finding describes only one neighbour and names each writer once. So
//! only neighbours that could add to a finding produce evidence, and the rest are only counted.

use std::collections::{BTreeMap, BTreeSet};

use crate::cpuset::CpuSet;
use crate::ids::ContainerKey;
use crate::judge::context::{NamedContainer, RuleContext};
use crate::judge::evidence::{CAUSES_KEPT, Root, RuleOutput};
use crate::model::{Cause, FindingKind};

/// How many neighbours per writer produce evidence. Two, because one of them can be the victim itself.
const EVIDENCE_PER_WRITER: usize = 2;

/// What decides which of an owner's CPUs a neighbour wrongly covers, and whether the checkpoint is to blame.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct CrowdKey {
    covered: CpuSet,
    settling: CpuSet,
    due: CpuSet,
}

/// The neighbours that have the same [`CrowdKey`].
#[derive(Default)]
struct Crowd<'a> {
    /// How many neighbours have been seen for each writer. `None` is for neighbours with no known writer.
    per_writer: Vec<(Option<Cause>, usize)>,
    /// The neighbours that were only counted, each with its number of running containers.
    counted: BTreeMap<&'a ContainerKey, usize>,
    /// The sum of `counted`.
    size: usize,
    writers: BTreeSet<Root>,
}

#[derive(Default)]
pub(super) struct Crowds<'a>(BTreeMap<CrowdKey, Crowd<'a>>);

impl<'a> Crowds<'a> {
    /// Limits the evidence when many neighbours overlap the same promises: counts this one, and returns true if it need
    /// not produce its own. `promised` are the judged owners' CPUs.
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
            (self.0.entry(CrowdKey { covered, settling, due }).or_default(), neighbour.change.blame());
        let mut needs_evidence = causes.is_empty() && crowd.record_writer(None);
        for cause in &causes {
            needs_evidence |= crowd.record_writer(Some(cause));
        }
        if !needs_evidence {
            *crowd.counted.entry(&neighbour.key).or_default() += 1;
            crowd.size += 1;
            crowd.writers.extend(causes.first().map(Root::writer));
        }
        !needs_evidence
    }

    /// Adds the neighbours that were only counted to each victim's `overlap` evidence.
    pub(super) fn add_counts(self, context: &RuleContext, output: &mut RuleOutput) {
        if self.0.values().all(|crowd| crowd.size == 0) {
            return;
        }
        let overlaps = output.evidence.iter_mut().filter(|evidence| evidence.kind == FindingKind::Overlap);
        let mut by_victim: BTreeMap<_, _> = overlaps.map(|evidence| (evidence.subject.key(), evidence)).collect();
        for (CrowdKey { covered, settling, .. }, crowd) in self.0.into_iter().filter(|(_, crowd)| crowd.size > 0) {
            let wrong = &covered - &settling;
            let containers = crowd.counted.keys().map(|&key| Root::Container(key.clone()));
            // One victim gets the roots: the others join its incident through the neighbours that produced evidence.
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
    /// Counts an overlapping neighbour under its cpuset's writer, and returns whether it is among the first few, which
    /// produce evidence.
    fn record_writer(&mut self, cause: Option<&Cause>) -> bool {
        let is_same = |known: Option<&Cause>| match (known, cause) {
            (Some(known), Some(cause)) => known.is_same_writer(cause),
            (known, cause) => known.is_none() && cause.is_none(),
        };
        if let Some((_, count)) = self.per_writer.iter_mut().find(|(known, _)| is_same(known.as_ref())) {
            *count += 1;
            return *count <= EVIDENCE_PER_WRITER;
        }
        let has_room = self.per_writer.len() < CAUSES_KEPT + EVIDENCE_PER_WRITER;
        self.per_writer.extend(has_room.then(|| (cause.cloned(), 1)));
        has_room
    }
}
