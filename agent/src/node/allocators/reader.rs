//! The interface for reading one allocator's record: the trait, its inputs and its result.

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

/// File timestamps are coarse, so a file written this recently may change again and keep the same stamp.
const MTIME_GRANULARITY: Duration = Duration::from_millis(50);
/// Catches a file changed in place, which leaves its directory's stamp unchanged.
const REREAD_PERIOD: Duration = Duration::from_secs(15);

pub(super) trait Reader: Send {
    /// The allocator whose record this reads.
    fn authority(&self) -> Authority;

    /// Reads the allocator's record. An error means that even its presence is unknown.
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
    /// An unsupported allocator that keeps its record in the same place.
    Unsupported(Text),
}

impl Inputs<'_> {
    /// The stamp of a file on the host, or `None` if the file is missing.
    pub(super) fn stamp(&self, path: &Path) -> Result<Option<Stamp>, InputError> {
        optional(self.host.open(path, Stamp::of))
    }
}

/// Whether the file was written since boot. An uninstalled allocator leaves stale files; a live one rewrites them.
pub(super) fn is_of_this_boot(stamp: &Stamp) -> bool {
    stamp.modified >= clock::reading().booted
}

/// Caches a parsed value for as long as its file or directory is unchanged.
pub(super) struct ParseCache<T>(Option<(Stamp, Timestamp, T)>);

impl<T> Default for ParseCache<T> {
    fn default() -> Self {
        Self(None)
    }
}

impl<T> ParseCache<T> {
    /// The cached value, parsed again if the stamp changed, the value is old, or the file was too new to trust.
    pub(super) fn get(&mut self, stamp: Stamp, now: Timestamp, parse: impl FnOnce() -> T) -> &T {
        self.0.take_if(|(old, read, _)| {
            let was_too_new = || between(clock::from_file_time(stamp.modified), *read) < MTIME_GRANULARITY;
            *old != stamp || between(*read, now) >= REREAD_PERIOD || was_too_new()
        });
        &self.0.get_or_insert_with(|| (stamp, now, parse())).2
    }
}
