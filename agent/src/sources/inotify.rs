//! An inotify instance whose last close, which can wait for a promised CPU, happens in the background.

use std::io;
use std::ops::{Deref, DerefMut};
use std::os::fd::{AsFd, OwnedFd};

use inotify::{EventStream, Inotify};

use crate::background;

pub(crate) struct Events {
    stream: EventStream<Vec<u8>>,
    /// Dropped after `stream`.
    _last: LastReference,
}

struct LastReference(Option<OwnedFd>);

impl Events {
    /// Makes an inotify instance with no watches. Call it inside the Tokio runtime.
    pub(crate) fn new() -> io::Result<Self> {
        let inotify = Inotify::init()?;
        let last = LastReference(Some(inotify.as_fd().try_clone_to_owned()?));
        Ok(Self { stream: inotify.into_event_stream(vec![0; 4096])?, _last: last })
    }
}

impl Deref for Events {
    type Target = EventStream<Vec<u8>>;

    fn deref(&self) -> &Self::Target {
        &self.stream
    }
}

impl DerefMut for Events {
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.stream
    }
}

impl Drop for LastReference {
    fn drop(&mut self) {
        background::close(self.0.take());
    }
}
