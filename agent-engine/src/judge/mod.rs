//! Compares each promise with what the node did.
//!
//! Five links must agree: what kubelet granted, the promise, the effective cpuset, the thread masks, and where the
//! threads ran. `state` remembers what came before this view, each of the `rules` checks a link and gives evidence, and
//! `findings` turns that into findings and incidents. A judgement depends only on the view, that state and the time.
//!
//! The fields' serialised names are the snapshot format.

mod blind_spots;
mod context;
mod evidence;
mod exemptions;
mod findings;
mod rules;
mod settings;
mod snapshot;
mod state;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use self::blind_spots::BlindSpots;
use self::context::{Owner, RuleContext, Standing};
use self::evidence::RuleOutput;
pub use self::exemptions::{Exemptions, Selector};
use self::findings::OpenFindings;
pub use self::findings::next_steps::usual_step;
use self::rules::advisories::Advisories;
use self::rules::locality::Locality;
use self::rules::noise::NoiseAccounts;
use self::rules::runs::RunLog;
use self::rules::stalls::StallAccounts;
use self::rules::threads::ThreadWatch;
pub use self::settings::{Settings, Share};
pub use self::snapshot::Snapshot;
use self::state::bystanders::Bystanders;
use self::state::cpuset_changes::CpusetChanges;
use self::state::promise_history::PromiseHistory;
pub use self::state::promise_history::RememberedBaseline;
use crate::ids::ContainerKey;
use crate::resizes::Timelines;
use crate::status::{Change, ContainerStatus, Incident, Started, Status, Verdict};
use crate::text::Text;
use crate::time::Timestamp;
use crate::view::NodeView;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Judge {
    settings: Settings,
    history: PromiseHistory,
    #[serde(rename = "tracks")]
    cpuset_changes: CpusetChanges,
    runs: RunLog,
    #[serde(rename = "effects")]
    noise: NoiseAccounts,
    #[serde(rename = "advisor")]
    advisories: Advisories,
    #[serde(rename = "sight")]
    blind_spots: BlindSpots,
    #[serde(rename = "book")]
    findings: OpenFindings,
    timelines: Timelines,
    locality: Locality,
    stalls: StallAccounts,
    threads: ThreadWatch,
    #[serde(skip)]
    bystanders: Bystanders,
}

#[derive(Clone, Debug)]
pub struct Judgement {
    pub status: Status,
    pub changes: Vec<Change>,
}

impl Judge {
    pub fn new(settings: Settings) -> Self {
        Self { settings, ..Self::default() }
    }

    pub fn settings(&self) -> &Settings {
        &self.settings
    }

    /// Takes over from an earlier run: its baselines, and the incidents that it left open.
    pub fn resume(
        &mut self,
        baselines: impl IntoIterator<Item = (ContainerKey, RememberedBaseline)>,
        incidents: Vec<Incident>,
        now: Timestamp,
    ) {
        self.history.remember(baselines);
        self.findings.resume(incidents, now);
    }

    /// Judges one view of the node: gives each promise's verdict and the findings, and what changed since the last
    /// view.
    pub fn judge(&mut self, view: &NodeView, now: Timestamp) -> Judgement {
        let selected = self.bystanders.select(view, &self.history);
        self.history.advance(view, &selected, self.settings.settle_window(view), now);
        self.cpuset_changes.advance(view, &selected, &self.history, self.settings.clear_after, now);
        let context = RuleContext::new(view, &selected, &self.settings, &self.history, &self.cpuset_changes, now);
        self.bystanders.remember(&selected, &context, &self.cpuset_changes);

        let mut output = RuleOutput { changes: self.timelines.advance(view, now), ..RuleOutput::default() };
        self.advisories.check_node(&context, &mut output);
        if context.assignments.is_some() {
            rules::promises::check(&context, &self.timelines, &mut output);
            rules::cpusets::check(&context, &mut output);
            self.advisories.check_containers(&context, &mut output);
            self.locality.check(&context, &mut output);
            self.threads.check(&context, &mut output);
            let charges = self.runs.check(&context, &mut output);
            self.noise.charge(&context, charges, &mut output);
        } else {
            self.runs.skip();
        }
        let changes = self.findings.update(&context, &mut output);
        let blind = self.blind_spots.find(&context);

        self.stalls.forget_ended(&context);

        let violated = self.findings.violated();
        let status_of = |owner: &Owner| {
            let (verdict, reason) = verdict(&context, owner, &violated, &output, &blind.reasons);
            ContainerStatus {
                subject: owner.subject.clone(),
                id: owner.id.clone(),
                verdict,
                reason,
                promise: owner.promise.clone(),
                authority: Some(context.authority(&owner.key)),
                baseline: self.history.baseline(&owner.key).cloned().unwrap_or_default(),
                effective: owner.container.effective.clone(),
                granted: view.granted(&owner.key),
                effect: self.noise.of(&owner.key),
                resizes: self.timelines.resizes(&owner.key),
                stalls: self.stalls.charge(&context, owner),
                started: started(&context, owner),
                pod: view.pods.get(&owner.key.pod).cloned(),
            }
        };
        let mut owners: Vec<_> = context.owners.iter().collect();
        owners.sort_by_key(|owner| &owner.subject);
        let containers = owners.into_iter().map(status_of).collect();
        let status = Status {
            node: view.node.clone(),
            mode: view.mode,
            at: now,
            policy: context.policy(),
            shared: context.shared_pool(),
            reserved: context.reserved().unwrap_or_default(),
            free: context
                .assignments
                .zip(context.reserved())
                .map(|(all, reserved)| &(&context.shared_pool() - &reserved) - &all.withheld),
            containers,
            findings: self.findings.active(),
            incidents_opened: self.findings.incidents_opened(),
            sources: view.sources.clone(),
            blind: blind.reasons,
            blind_sources: blind.sources,
            stale: false,
            topology: view.topology.clone(),
        };
        Judgement { status, changes }
    }
}

/// When the owner started: as the agent saw it, or else as kubelet reports it.
fn started(context: &RuleContext, owner: &Owner) -> Option<Started> {
    let reported = || context.pod(&owner.key)?.report(&owner.key.container)?.state.running.as_ref()?.started_at;
    match owner.container.created {
        Some(_) => owner.container.started.map(Started::Seen),
        None => reported().map(Started::Reported),
    }
}

/// An owner's verdict, with the reason if it is exempt, unknown or settling.
fn verdict(
    context: &RuleContext,
    owner: &Owner,
    violated: &BTreeSet<&ContainerKey>,
    output: &RuleOutput,
    blind: &[Text],
) -> (Verdict, Option<Text>) {
    match &owner.standing {
        Standing::Exempt => return (Verdict::Exempt, Some("an --exempt selector covers it".into())),
        Standing::InDoubt(reason) => return (Verdict::Unknown, Some(reason.clone())),
        Standing::Judged => {}
    }
    if violated.contains(&owner.key) {
        (Verdict::Broken, None)
    } else if let Some(reason) = blind.first().cloned().or_else(|| blind_spots::unverified(context, owner)) {
        (Verdict::Unknown, Some(reason))
    } else if let Some(reason) = output.settling.get(&owner.key) {
        (Verdict::Settling, Some(reason.as_str().into()))
    } else {
        (Verdict::Held, None)
    }
}
