//! Compares each promise with what the node did.
//!
//! Five links must agree: what kubelet granted, the promise, the effective cpuset, the thread masks, and where the
//! threads ran. Each rule module checks some of them and gives evidence; the [`Book`] turns evidence into findings and
//! incidents. A judgement depends only on the node view, the judge's own state and the time.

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

use serde::{Deserialize, Serialize};

use self::blind_spots::Sight;
use self::context::{Owner, Scene, Standing};
use self::evidence::Dossier;
pub use self::exemptions::{Exemptions, Selector, SelectorError};
use self::findings::Book;
use self::rules::advisories::Advisor;
use self::rules::noise::Effects;
use self::rules::runs::RunLog;
pub use self::settings::{Settings, Share, ShareError};
pub use self::snapshot::{Snapshot, SnapshotError};
use self::state::cpuset_changes::Tracks;
use self::state::promise_history::History;
pub use self::state::promise_history::RememberedBaseline;
use crate::ids::ContainerKey;
use crate::resizes::Timelines;
use crate::status::{Change, ContainerStatus, Incident, Status, Verdict};
use crate::text::Text;
use crate::time::Timestamp;
use crate::view::NodeView;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Judge {
    settings: Settings,
    history: History,
    tracks: Tracks,
    runs: RunLog,
    effects: Effects,
    advisor: Advisor,
    sight: Sight,
    book: Book,
    timelines: Timelines,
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
        self.book.resume(incidents, now);
    }

    pub fn judge(&mut self, view: &NodeView, now: Timestamp) -> Judgement {
        self.history.advance(view, self.settings.settle_window(view), now);
        self.tracks.advance(view, &self.history, self.settings.clear_after, now);
        let scene = Scene::new(view, &self.settings, &self.history, &self.tracks, now);

        let mut dossier = Dossier { changes: self.timelines.advance(view, now), ..Dossier::default() };
        self.advisor.check_node(&scene, &mut dossier);
        if scene.assignments.is_some() {
            rules::promises::check(&scene, &self.timelines, &mut dossier);
            rules::cpusets::check(&scene, &mut dossier);
            self.advisor.check_containers(&scene, &mut dossier);
            let charges = self.runs.check(&scene, &mut dossier);
            self.effects.charge(&scene, charges, &mut dossier);
        } else {
            self.runs.skip();
        }
        let changes = self.book.update(&scene, &mut dossier);
        let blind = self.sight.blind_spots(&scene);

        let status_of = |owner: &Owner| {
            let (verdict, reason) = self.verdict(&scene, owner, &dossier, &blind);
            ContainerStatus {
                subject: owner.subject.clone(),
                id: owner.id.clone(),
                verdict,
                reason,
                promise: owner.promise.clone(),
                baseline: self.history.baseline(&owner.key).cloned().unwrap_or_default(),
                effective: owner.container.effective.clone(),
                granted: view.granted(&owner.key),
                effect: self.effects.of(&owner.key),
                resizes: self.timelines.resizes(&owner.key),
            }
        };
        let mut containers: Vec<_> = scene.owners.iter().map(status_of).collect();
        containers.sort_by(|left, right| left.subject.cmp(&right.subject));
        let status = Status {
            node: view.node.clone(),
            mode: view.mode,
            at: now,
            policy: scene.policy(),
            shared: scene.shared_pool(),
            reserved: scene.reserved().unwrap_or_default(),
            containers,
            findings: self.book.active(),
            sources: view.sources.clone(),
            blind,
            topology: view.topology.clone(),
        };
        Judgement { status, changes }
    }

    fn verdict(&self, scene: &Scene, owner: &Owner, dossier: &Dossier, blind: &[Text]) -> (Verdict, Option<Text>) {
        match &owner.standing {
            Standing::Exempt => return (Verdict::Exempt, Some("an --exempt selector covers it".into())),
            Standing::InDoubt(reason) => return (Verdict::Unknown, Some(reason.clone())),
            Standing::Judged => {}
        }
        if self.book.has_violation(&owner.key) {
            (Verdict::Broken, None)
        } else if let Some(reason) = blind.first().cloned().or_else(|| blind_spots::unverified(scene, owner)) {
            (Verdict::Unknown, Some(reason))
        } else if let Some(reason) = dossier.settling.get(&owner.key) {
            (Verdict::Settling, Some(reason.as_str().into()))
        } else {
            (Verdict::Held, None)
        }
    }
}
