//! Hands each judgement from the `state` thread to its readers, who therefore can never block it.

use std::sync::Arc;

use agent_engine::judge::{Judge, Snapshot};
use agent_engine::status::Status;
use agent_engine::time::{Timestamp, between};
use agent_engine::view::NodeView;
use tokio::sync::watch;

use crate::clock;

/// One judgement, with what it was made from. Its times are on the steady clock.
#[derive(Clone, Debug, Default)]
pub struct Published {
    pub status: Arc<Status>,
    pub view: Arc<NodeView>,
    /// The judge before it saw this view.
    pub judge: Arc<Judge>,
}

impl Published {
    /// The status with its times on the wall clock.
    pub(crate) fn dated_status(&self) -> Status {
        Status::clone(&self.status).shifted(clock::to_wall())
    }

    /// The snapshot from which this judgement can be replayed.
    pub(crate) fn snapshot(&self) -> Snapshot {
        let snapshot = Snapshot::new(self.judge.clone(), self.view.clone(), self.status.at).shifted(clock::to_wall());
        if self.status.stale { snapshot.into_stale() } else { snapshot }
    }
}

/// The readers' end. It is the only way to the latest judgement, so none can take an old one for the present.
#[derive(Clone)]
pub struct Latest {
    receiver: watch::Receiver<Option<Published>>,
    clock: Arc<dyn Fn() -> Timestamp + Send + Sync>,
}

impl Latest {
    /// Makes the channel that carries the latest judgement to its readers. `clock` gives the present on the steady
    /// clock, by which a judgement's age is measured.
    pub fn channel(clock: impl Fn() -> Timestamp + Send + Sync + 'static) -> (watch::Sender<Option<Published>>, Self) {
        let (sender, receiver) = watch::channel(None);
        (sender, Self { receiver, clock: Arc::new(clock) })
    }

    /// The latest judgement, with every verdict `unknown` if it is stale. `None` until the first.
    pub(crate) fn get(&self) -> Option<Published> {
        // A clone, because the judge cannot publish while a borrow is held.
        let mut published = self.receiver.borrow().clone()?;
        if between(published.status.at, self.now()) > Status::STALE_AFTER {
            published.status = Arc::new(Status::clone(&published.status).into_stale());
        }
        Some(published)
    }

    /// The present, on the steady clock.
    pub(crate) fn now(&self) -> Timestamp {
        (self.clock)()
    }
}
