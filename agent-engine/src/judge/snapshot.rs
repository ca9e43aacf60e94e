//! All the inputs of one judgement, so that it can be replayed anywhere.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::Judge;
use crate::status::Status;
use crate::text::Text;
use crate::time::{Shift, Timestamp};
use crate::view::NodeView;

const VERSION: u32 = 1;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Snapshot {
    version: u32,
    at: Timestamp,
    view: Arc<NodeView>,
    /// The judge as it was before it saw this view. Without one, the view is judged with no history.
    #[serde(default)]
    judge: Arc<Judge>,
    /// The offset from the judge's clock, which every time here is on, to the wall clock.
    #[serde(default)]
    to_wall_clock: Shift,
    /// Whether the agent had long stopped judging when this was taken.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    stale: bool,
}

#[derive(Debug, thiserror::Error)]
pub enum SnapshotError {
    #[error("it is not a snapshot: {0}")]
    Malformed(Text),
    #[error("it is a snapshot of version {0}, and this pinwarden reads version {VERSION}")]
    UnknownVersion(u32),
}

impl Snapshot {
    /// A snapshot of the judge's state and a view, which replays as the judgement at time `at`.
    pub fn new(judge: Arc<Judge>, view: Arc<NodeView>, at: Timestamp) -> Self {
        Self { version: VERSION, at, view, judge, to_wall_clock: Shift::default(), stale: false }
    }

    /// Marks the snapshot as taken from an agent that had stopped judging. Its verdicts then replay as `unknown`.
    pub fn into_stale(self) -> Self {
        Self { stale: true, ..self }
    }

    /// Sets the offset to the wall clock, which is non-zero if that clock was stepped after the judge started.
    pub fn shifted(self, to_wall_clock: Shift) -> Self {
        Self { to_wall_clock, ..self }
    }

    /// Parses a snapshot file. One with any other format version is refused.
    pub fn parse(json: &str) -> Result<Self, SnapshotError> {
        #[derive(Deserialize)]
        struct Header {
            version: u32,
        }
        let malformed = |error: serde_json::Error| SnapshotError::Malformed(Text::message(error));
        match serde_json::from_str::<Header>(json).map_err(malformed)?.version {
            VERSION => serde_json::from_str(json).map_err(malformed),
            other => Err(SnapshotError::UnknownVersion(other)),
        }
    }

    pub(crate) fn view(&self) -> &NodeView {
        &self.view
    }

    /// Judges the saved view again and returns the status.
    pub fn replay(&self) -> Status {
        let status = Judge::clone(&self.judge).judge(&self.view, self.at).status.shifted(self.to_wall_clock);
        if self.stale { status.into_stale() } else { status }
    }
}
