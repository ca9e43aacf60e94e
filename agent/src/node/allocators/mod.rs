//! Finds the allocators other than kubelet and `manage`, and adds their promises to the view.

mod dra;
mod nri;
mod reader;
#[cfg(test)]
mod tests;
mod unfollowed;

use std::borrow::Cow;
use std::path::{Path, PathBuf};

use agent_engine::cpuset::CpuSet;
use agent_engine::kubelet::config::CpuPolicy;
use agent_engine::promises::dra::ClaimListing;
use agent_engine::promises::{Record, merge};
use agent_engine::status::Authority;
use agent_engine::text::Text;
use agent_engine::time::{Duration, Timestamp};
use agent_engine::view::{Assignments, Mode, NodeView, Source, SourceState};

use self::reader::{Found, Inputs, Reader};
use super::health;
use super::periodic::Periodic;
use crate::clock;
use crate::config::NodeFlags;
use crate::sources::files::Files;
use cli_common::input::InputError;

/// How often to look for allocators that were absent the last time.
const SEARCH_PERIOD: Duration = Duration::from_secs(5);

/// One reader for each supported allocator.
fn readers() -> [Box<dyn Reader>; 2] {
    [Box::<dra::DraReader>::default(), Box::<nri::NriReader>::default()]
}

pub(crate) struct Allocators {
    /// The procfs directory of a process whose root is the host's.
    host: PathBuf,
    kubelet_dir: PathBuf,
    followed: Vec<(Box<dyn Reader>, Found)>,
    search: Periodic,
    /// Why the last search leaves the node unknown.
    doubt: Option<Text>,
}

impl Allocators {
    pub(crate) fn new(flags: &NodeFlags) -> Self {
        let first = flags.proc_root.join("1");
        // Outside a pod the agent's own root is the host's, and PID 1's root may be inaccessible.
        let is_in_pod = std::env::var_os("KUBERNETES_SERVICE_HOST").is_some();
        let uses_first = is_in_pod || Files::of(&first).exists(Path::new("/")).is_ok();
        Self {
            host: if uses_first { first } else { "/proc/self".into() },
            kubelet_dir: flags.kubelet_dir.clone(),
            followed: readers().into_iter().map(|reader| (reader, Found::Nothing)).collect(),
            search: Periodic::default(),
            doubt: None,
        }
    }

    /// Reads the allocators and updates the view. Call it after reading cgroups: an allocator writes its record first.
    pub(crate) fn refresh(&mut self, view: &mut NodeView, claims: Option<&ClaimListing>, now: Timestamp) {
        self.read_records(view, claims, now);
        self.update_view(view);
    }

    /// Rereads the allocators that are present, and searches for others every `SEARCH_PERIOD`.
    fn read_records(&mut self, view: &NodeView, claims: Option<&ClaimListing>, now: Timestamp) {
        let is_searching = self.search.is_due(SEARCH_PERIOD, now);
        let inputs = Inputs { host: Files::of(&self.host), kubelet_dir: &self.kubelet_dir, claims, view, now };
        let failed = |error: InputError| Text::from(format!("cannot look for other allocators: {error}"));
        if is_searching {
            let search = inputs.host.exists(Path::new("/")).and_then(|_| unfollowed::search(&inputs));
            self.doubt = search.unwrap_or_else(|error| Some(failed(error)));
        }
        for (reader, found) in &mut self.followed {
            let was_there = !matches!(found, Found::Nothing);
            match (was_there || is_searching).then(|| reader.read(&inputs)) {
                Some(Ok(new)) => *found = with_change_time(new, found, now),
                Some(Err(error)) if was_there => *found = Found::Unreadable(error.to_string().into()),
                Some(Err(error)) => drop(self.doubt.get_or_insert_with(|| failed(error))),
                None => {}
            }
        }
    }

    /// Records in the view which allocators are present, and the health of their sources.
    fn update_view(&self, view: &mut NodeView) {
        let mut doubt = self.doubt.clone();
        view.other_authorities.clear();
        view.lagging_authorities.clear();
        for (reader, found) in &self.followed {
            let authority = reader.authority();
            let Some(source) = authority.source() else { continue };
            let state = match found {
                Found::Promises { record, .. } => {
                    view.lagging_authorities.extend((!record.is_current).then_some(authority));
                    SourceState::Up
                }
                Found::Unreadable(why) => SourceState::Down(why.clone()),
                Found::Unsupported(why) => {
                    doubt = Some(why.clone());
                    view.sources.remove(&source);
                    continue;
                }
                Found::Nothing => {
                    view.sources.remove(&source);
                    continue;
                }
            };
            view.other_authorities.insert(authority);
            health::set(view, source, state);
            if view.mode == Mode::Manage {
                doubt =
                    Some(format!("{authority} assigns CPUs here too, so manage has stopped; leave one of them").into());
            }
        }
        health::set(view, Source::Allocators, doubt.map_or(SourceState::Up, SourceState::Down));
    }

    /// Searches once, and describes the first allocator found, or why the search failed.
    pub(crate) fn first_found(mut self) -> Option<Text> {
        self.read_records(&NodeView::default(), Some(&ClaimListing::default()), clock::now());
        let describe = |(reader, found): (Box<dyn Reader>, Found)| match found {
            Found::Nothing => None,
            Found::Unsupported(why) => Some(why),
            Found::Promises { .. } | Found::Unreadable(_) => {
                Some(format!("{} assigns CPUs here", reader.authority()).into())
            }
        };
        self.followed.into_iter().find_map(describe).or(self.doubt)
    }

    /// Whether any allocator needs a newer list of claims from the pod-resources API.
    pub(super) fn wants_claims(&self, now: Timestamp) -> bool {
        self.followed.iter().any(|(reader, found)| !matches!(found, Found::Nothing) && reader.wants_claims(now))
    }

    /// Every CPU that these allocators have assigned, whether or not its container runs.
    pub(crate) fn set_aside(&self) -> CpuSet {
        let found = self.followed.iter().map(|(_, found)| found);
        found
            .filter_map(|found| if let Found::Promises { set_aside, .. } = found { Some(set_aside) } else { None })
            .collect()
    }

    /// Merges `own` (kubelet's or `manage`'s promises) with the other allocators'. `None` while any are unknown.
    pub(super) fn added_to<'a>(&self, own: Option<&'a Assignments>, view: &NodeView) -> Option<Cow<'a, Assignments>> {
        if !view.has_other_allocator() {
            return own.map(Cow::Borrowed);
        }
        let own = match (view.mode, view.policy.or(view.kubelet.as_ref().map(|config| config.cpu_policy))) {
            (Mode::Manage, _) => Some((Authority::Manage, own?)),
            (_, Some(CpuPolicy::None)) => None,
            _ => Some((Authority::Kubelet, own?)),
        };
        let mut records: Vec<&Record> = Vec::new();
        for (_, found) in &self.followed {
            match found {
                Found::Promises { record, .. } => records.push(record),
                Found::Unreadable(_) => return None,
                Found::Nothing | Found::Unsupported(_) => {}
            }
        }
        (own.is_some() || !records.is_empty()).then(|| Cow::Owned(merge(own, records, &view.topology.online())))
    }
}

/// Sets `new`'s modification time to when its promises last changed. The file's mtime will not do: promises also change
/// as containers come and go, and the file is also rewritten with no change.
fn with_change_time(mut new: Found, old: &Found, now: Timestamp) -> Found {
    if let (Found::Promises { record, .. }, Found::Promises { record: before, .. }) = (&mut new, old) {
        record.modified = if record.promises == before.promises { before.modified } else { now };
    }
    new
}
