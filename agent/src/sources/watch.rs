//! Waits for changes in a directory. Kubelet replaces its files by renaming, which a watch on the file would miss.

use std::fs;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::time::Duration;

use futures_util::{FutureExt, StreamExt};
use inotify::{Event, EventMask, WatchMask};
use tokio::time::{Interval, MissedTickBehavior};

use super::inotify::Events;

/// How often to check whether the directory has appeared or been replaced, and to poll without inotify.
const RECHECK: Duration = Duration::from_secs(1);

pub(crate) struct DirWatch {
    dir: PathBuf,
    /// The device and inode being watched; `None` while the directory is missing.
    identity: Option<(u64, u64)>,
    /// `None` while the directory is missing, or when the host has run out of inotify instances or watches.
    events: Option<Events>,
    spare: Option<Events>,
    recheck: Interval,
}

impl DirWatch {
    /// Starts watching `dir`. Call it inside the Tokio runtime, and before the first read so that no change is missed.
    pub(crate) fn new(dir: PathBuf) -> Self {
        let mut recheck = tokio::time::interval(RECHECK);
        recheck.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let mut watch = Self { dir, identity: None, events: None, spare: None, recheck };
        watch.attach();
        watch
    }

    /// Waits until the directory may have changed, returning once for a whole burst. Cancel-safe.
    pub(crate) async fn changed(&mut self) {
        loop {
            let next = async {
                match &mut self.events {
                    Some(events) => events.next().await,
                    None => std::future::pending().await,
                }
            };
            let has_changed = tokio::select! {
                event = next => self.drain_events(event),
                _ = self.recheck.tick() => self.reattach_if_needed(),
            };
            if has_changed {
                return;
            }
        }
    }

    /// Consumes `first` and every queued event. Returns whether any is a relevant change.
    fn drain_events(&mut self, first: Option<io::Result<Event<std::ffi::OsString>>>) -> bool {
        let mut has_changed = false;
        let mut next = Some(first);
        while let Some(item) = next {
            let Some(event) = item.and_then(Result::ok).filter(|event| !event.mask.contains(EventMask::IGNORED)) else {
                // The watch has ended. A new directory can have the old one's inode number, so forget that too.
                (self.events, self.identity) = (None, None);
                return true;
            };
            // Kubelet's temporary files start with a dot.
            has_changed |= !event.name.is_some_and(|name| name.as_encoded_bytes().starts_with(b"."));
            next = self.events.as_mut().and_then(|events| events.next().now_or_never());
        }
        has_changed
    }

    /// Renews the watch if the directory appeared, was replaced or has no inotify watch. Returns whether it tried.
    fn reattach_if_needed(&mut self) -> bool {
        let is_polling = self.identity.is_some() && self.events.is_none();
        let must_attach = is_polling || self.current_identity() != self.identity;
        if must_attach {
            self.attach();
        }
        must_attach
    }

    /// Creates a new inotify watch on the directory.
    fn attach(&mut self) {
        self.identity = self.current_identity();
        let mask = WatchMask::CLOSE_WRITE | WatchMask::CREATE | WatchMask::DELETE | WatchMask::MOVE | WatchMask::ATTRIB;
        // An instance with no watch is kept for the next try, so that closes cannot pile up.
        let events = self.spare.take().or_else(|| Events::new().ok());
        let is_watching =
            events.as_ref().is_some_and(|events| events.watches().add(&self.dir, mask | WatchMask::ONLYDIR).is_ok());
        (self.events, self.spare) = if is_watching { (events, None) } else { (None, events) };
    }

    /// The directory's device and inode, if it exists.
    fn current_identity(&self) -> Option<(u64, u64)> {
        fs::metadata(&self.dir).ok().map(|dir| (dir.dev(), dir.ino()))
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::timeout;

    use super::*;
    use crate::sources::test_tree::Tree;

    /// Whether the watch reports a change before a generous timeout.
    async fn fires(watch: &mut DirWatch) -> bool {
        timeout(RECHECK * 30, watch.changed()).await.is_ok()
    }

    /// Whether the watch reports nothing for 100 ms.
    async fn is_quiet(watch: &mut DirWatch) -> bool {
        timeout(Duration::from_millis(100), watch.changed()).await.is_err()
    }

    #[tokio::test]
    async fn a_rename_into_place_fires_and_its_temporary_file_does_not() {
        let tree = Tree::with(&[]);
        let mut watch = DirWatch::new(tree.root().into());
        tree.write(".123", "new");
        assert!(is_quiet(&mut watch).await);
        fs::rename(tree.root().join(".123"), tree.root().join("state")).unwrap();
        assert!(fires(&mut watch).await && is_quiet(&mut watch).await);
    }

    #[tokio::test]
    async fn the_directory_may_come_late_and_be_replaced() {
        let tree = Tree::with(&[]);
        let mut watch = DirWatch::new(tree.root().join("kubelet"));
        for _ in 0..2 {
            tree.write("kubelet/state", "first");
            assert!(fires(&mut watch).await && is_quiet(&mut watch).await);
            tree.write("kubelet/state", "second");
            assert!(fires(&mut watch).await);
            fs::remove_dir_all(tree.root().join("kubelet")).unwrap();
            assert!(fires(&mut watch).await);
        }
    }
}
