//! Each owner's account of escaped and foreign time, and the `noise` finding with its budget.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::runs::{Account, Charge};
use crate::cpuset::{Cpu, CpuSet};
use crate::ids::ContainerKey;
use crate::judge::Share;
use crate::judge::context::{Owner, RuleContext};
use crate::judge::evidence::{Evidence, Root, RuleOutput};
use crate::model::{FindingKind, Severity, Tally};
use crate::status::{Effect, ForeignClass, NoiseKind, NoiseShare};
use crate::text::Text;
use crate::time::{Duration, Timestamp, after, format_duration};

/// A budget is a share of this much time on each CPU.
const BUDGET_PERIOD: Duration = Duration::from_secs(10);
const SOURCES_KEPT: usize = 32;
const SOURCES_NAMED: usize = 3;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(in crate::judge) struct NoiseAccounts(BTreeMap<ContainerKey, NoiseAccount>);

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
struct NoiseAccount {
    effect: Effect,
    period_start: Timestamp,
    period_noise: BTreeMap<Cpu, Duration>,
    period_sources: Vec<NoiseShare>,
    /// The CPUs that had noise in this judgement, and how much.
    #[serde(skip)]
    latest: (CpuSet, Tally),
}

impl NoiseAccounts {
    /// The container's accumulated escaped time, foreign time, migrations and noise.
    pub(crate) fn of(&self, key: &ContainerKey) -> Effect {
        self.0.get(key).map(|record| record.effect.clone()).unwrap_or_default()
    }

    /// Adds this view's runs, interrupts and migrations to the owners' accounts, and reports `noise`.
    pub(crate) fn charge(&mut self, context: &RuleContext, charges: Vec<Charge>, output: &mut RuleOutput) {
        self.0.retain(|key, _| context.history.baseline(key).is_some());
        for owner in context.owners.iter().filter(|owner| !owner.promise.is_empty()) {
            self.0.entry(owner.key.clone()).or_default().begin(context.now);
        }
        for charge in charges {
            if let Some(record) = self.0.get_mut(&charge.owner) {
                record.charge(charge);
            }
        }
        self.count_interrupts(context);
        for migrations in &context.view.activity.migrations {
            if let Some(record) = context.member(&migrations.container).and_then(|member| self.0.get_mut(&member.key)) {
                let count = record.effect.migrations.entry(migrations.scope).or_default();
                *count = count.saturating_add(migrations.count);
            }
        }
        for owner in &context.owners {
            if let Some(record) = self.0.get_mut(&owner.key) {
                rank(&mut record.effect.noise);
                rank(&mut record.period_sources);
                output.evidence.extend(record.noise(context, owner).filter(|_| owner.is_judged()));
            }
        }
    }

    /// Adds this view's interrupt counts and interrupt time to the owners of the interrupted CPUs.
    fn count_interrupts(&mut self, context: &RuleContext) {
        for interrupts in &context.view.activity.interrupts {
            for owner in context.owners_of(interrupts.cpu) {
                let Some(record) = self.0.get_mut(&owner.key) else { continue };
                record.add_to_source(
                    NoiseKind::Interrupt,
                    &interrupts.name,
                    Tally { count: interrupts.count, ..Tally::default() },
                );
                // Device interrupts are numbered. The rest, the tick and scheduler IPIs, the owner causes itself.
                if interrupts.name.raw().starts_with(|character: char| character.is_ascii_digit()) {
                    record.latest.0.insert(interrupts.cpu);
                }
            }
        }
        for (&cpu, load) in context.view.activity.load.iter().filter(|(_, load)| !load.interrupted.is_zero()) {
            for owner in context.owners_of(cpu) {
                if let Some(record) = self.0.get_mut(&owner.key) {
                    record.add_noise(cpu, Tally { time: load.interrupted, ..Tally::default() });
                    record.add_to_source(
                        NoiseKind::Interrupt,
                        &"all interrupts".into(),
                        Tally { time: load.interrupted, ..Tally::default() },
                    );
                }
            }
        }
    }
}

impl NoiseAccount {
    /// Readies a container's noise account for a judgement, and starts a new budget period if the last one is over.
    fn begin(&mut self, now: Timestamp) {
        self.latest = Default::default();
        if after(self.period_start, BUDGET_PERIOD) <= now {
            self.period_start = now;
            self.period_noise.clear();
            self.period_sources.clear();
        }
    }

    /// Adds one run's time to the escaped, foreign or noise totals.
    fn charge(&mut self, Charge { cpu, tally, account, .. }: Charge) {
        match account {
            Account::Escaped => self.effect.escaped.add(tally),
            Account::Intruded => self.effect.foreign.entry(ForeignClass::Container).or_default().add(tally),
            Account::Noise { class, kind, name } => {
                self.effect.foreign.entry(class).or_default().add(tally);
                self.add_noise(cpu, tally);
                self.add_to_source(kind, &name, tally);
            }
        }
    }

    /// Counts noise on `cpu` against the budget.
    fn add_noise(&mut self, cpu: Cpu, tally: Tally) {
        let noise = self.period_noise.entry(cpu).or_default();
        *noise = noise.saturating_add(tally.time);
        self.latest.0.insert(cpu);
        self.latest.1.add(tally);
    }

    /// Adds noise to the named source's totals, overall and for this budget period.
    fn add_to_source(&mut self, kind: NoiseKind, name: &Text, tally: Tally) {
        for sources in [&mut self.effect.noise, &mut self.period_sources] {
            match sources.iter_mut().find(|source| source.kind == kind && source.name == *name) {
                Some(source) => source.tally.add(tally),
                None => sources.push(NoiseShare { kind, name: name.clone(), tally }),
            }
        }
    }

    /// Reports `noise` if this judgement saw any: a violation when over budget, otherwise an advisory.
    fn noise(&self, context: &RuleContext, owner: &Owner) -> Option<Evidence> {
        let (cpus, tally) = self.latest.clone();
        if cpus.is_empty() {
            return None;
        }
        let sources: Vec<String> = self.period_sources.iter().take(SOURCES_NAMED).map(describe).collect();
        let evidence = |cpus, message| Evidence::new(FindingKind::Noise, &owner.subject, cpus, message).timed(tally);
        let over = |budget: Share| {
            let spent = |cpu: &Cpu| self.period_noise.get(cpu).is_some_and(|&noise| noise > budget.of(BUDGET_PERIOD));
            Some((budget, cpus.iter().filter(spent).collect::<CpuSet>())).filter(|(_, over)| !over.is_empty())
        };
        let Some((budget, over)) = context.noise_budget(&owner.key).and_then(over) else {
            return Some(evidence(cpus.clone(), format!("its CPUs were also used, lately by {}", sources.join(", "))));
        };
        let message = format!("noise is over its budget of {budget}, lately from {}", sources.join(", "));
        let loudest = self.period_sources.first()?.name.clone();
        let evidence = evidence(over, message).rooted(Root::Noise(loudest)).traced_to(&owner.key);
        Some(Evidence { severity: Severity::Violation, ..evidence })
    }
}

/// Sorts sources largest first and truncates them. Interrupts have counts but no times, so they get half the slots.
fn rank(sources: &mut Vec<NoiseShare>) {
    sources.sort_by_key(|source| std::cmp::Reverse((source.tally.time, source.tally.count)));
    let mut slots = [SOURCES_KEPT / 2; 2];
    sources.retain(|source| {
        let left = &mut slots[usize::from(source.kind == NoiseKind::Interrupt)];
        left.checked_sub(1).inspect(|&rest| *left = rest).is_some()
    });
}

/// Formats a noise source for a message, with its time or its interrupt count.
fn describe(source: &NoiseShare) -> String {
    if source.tally.time.is_zero() && source.kind == NoiseKind::Interrupt {
        format!("interrupt {} ({} times)", source.name, source.tally.count)
    } else {
        format!("{} ({})", source.name, format_duration(source.tally.time))
    }
}
