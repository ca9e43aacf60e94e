//! Runs the state task on a dedicated thread. The task blocks on files and the kernel, and meanwhile the caller's
//! runtime keeps serving the pod watch, Events and signals.

use std::thread;
use std::time::Duration;

use anyhow::Context;
use tokio::runtime::Handle;
use tokio::sync::oneshot;

/// Resolves when the task should end.
pub(super) type Stop = oneshot::Receiver<()>;

/// Runs `task` to completion. Once `signalled` resolves, asks it to stop, and fails if that takes over `limit`.
pub(super) async fn run_until(
    signalled: impl Future<Output = ()>,
    limit: Duration,
    task: impl AsyncFnOnce(Stop) -> anyhow::Result<()> + Send + 'static,
) -> anyhow::Result<()> {
    let ((stop, stopped), (report, outcome)) = (oneshot::channel(), oneshot::channel());
    let runtime = Handle::current();
    thread::Builder::new().name("state".into()).spawn(move || report.send(runtime.block_on(task(stopped))))?;
    let overdue = async {
        signalled.await;
        drop(stop);
        tokio::time::sleep(limit).await;
    };
    tokio::select! {
        outcome = outcome => outcome.context("the state task has panicked")?,
        () = overdue => anyhow::bail!("a read of the disk or the kernel has not returned {limit:?} after the signal"),
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use super::*;

    #[tokio::test]
    async fn other_tasks_run_while_the_state_task_blocks() {
        let task = async |stop: Stop| {
            let (send, received) = mpsc::channel();
            tokio::spawn(async move { send.send(()) });
            received.recv()?;
            stop.await.unwrap_err();
            Ok(())
        };
        run_until(async {}, Duration::from_mins(1), task).await.unwrap();
    }

    #[tokio::test]
    async fn a_signal_ends_the_agent_though_the_state_task_hangs() {
        let (_release, hang) = mpsc::channel::<()>();
        let outcome = run_until(async {}, Duration::from_millis(1), async move |_| Ok(hang.recv()?)).await;
        assert!(outcome.unwrap_err().to_string().contains("after the signal"));
    }
}
