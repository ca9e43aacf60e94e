//! What the reader of one allocator's record is given, and what it finds.

use std::path::Path;

use agent_engine::cpuset::CpuSet;
use agent_engine::promises::Record;
use agent_engine::promises::dra::ClaimListing;
use agent_engine::status::Authority;
use agent_engine::text::Text;
use agent_engine::time::{Duration, Timestamp, between};
use agent_engine::view::NodeView;

use crate::clock;
use crate::sources::files::Files;
use crate::sources::optional;
use crate::sources::stamp::Stamp;
use cli_common::input::InputError;

/// A file's times are coarse, so one that was written as recently as this may change again and keep them.
const STILL_WARM: Duration = Duration::from_millis(50);
/// For a file that is changed in place, which its directory does not show.
const REREAD_PERIOD: Duration = Duration::from_secs(15);

pub(super) trait Reader: Send {
    fn authority(&self) -> Authority;

    /// An error means that it is not even known whether the allocator is there.
    fn read(&mut self, inputs: &Inputs) -> Result<Found, InputError>;

    /// Whether a newer answer from the pod-resources API would help.
    fn wants_claims(&self, _now: Timestamp) -> bool {
        false
    }
}

pub(super) struct Inputs<'a> {
    pub host: Files<'a>,
    pub kubelet_dir: &'a Path,
    pub claims: Option<&'a ClaimListing>,
    pub view: &'a NodeView,
    pub now: Timestamp,
}

#[derive(Debug, Default)]
pub(super) enum Found {
    #[default]
    Nothing,
    /// `set_aside` also has the CPUs whose containers are not known yet.
    Promises {
        record: Record,
        set_aside: CpuSet,
    },
    Unreadable(Text),
    /// Another allocator, which keeps its record in the same place.
    NotFollowed(Text),
}

impl Inputs<'_> {
    pub(super) fn stamp(&self, path: &Path) -> Result<Option<Stamp>, InputError> {
        optional(self.host.open(path, Stamp::of))
    }
}

/// An allocator that was removed leaves its files on the disk, and one that runs writes them again after a boot.
pub(super) fn is_of_this_boot(stamp: &Stamp) -> bool {
    stamp.modified >= clock::reading().booted
}

/// What was last parsed, for as long as its file or directory stays the same.
pub(super) struct Parsed<T>(Option<(Stamp, Timestamp, T)>);

impl<T> Default for Parsed<T> {
    fn default() -> Self {
        Self(None)
    }
}

impl<T> Parsed<T> {
    pub(super) fn get(&mut self, stamp: Stamp, now: Timestamp, parse: impl FnOnce() -> T) -> &T {
        self.0.take_if(|(old, read, _)| {
            let was_warm = || between(clock::from_file_time(stamp.modified), *read) < STILL_WARM;
            *old != stamp || between(*read, now) >= REREAD_PERIOD || was_warm()
        });
        &self.0.get_or_insert_with(|| (stamp, now, parse())).2
    }
}
