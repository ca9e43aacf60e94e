//! Accepts connections within limits on their number, their lifetime and the size of a request.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use hyper::server::conn::http1;
use hyper::service::{Service, service_fn};
use hyper_util::rt::TokioIo;
use hyper_util::service::TowerToHyperService;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::task::JoinHandle;

/// The size limit for the request line and headers.
const REQUEST_BYTES: usize = 16 << 10;
const PAUSE_AFTER_ERROR: Duration = Duration::from_millis(100);

#[derive(Clone, Copy, Debug)]
pub(super) struct Limits {
    pub connections: usize,
    /// From accepting a connection to the end of its one response.
    pub lifetime: Duration,
}

/// Serves `routes` forever. At the limit a new connection evicts the oldest that is not being answered, so clients that
/// hold connections open cannot lock out a scrape or a health check. Only if all are being answered is the oldest of
/// them cancelled.
pub(super) async fn serve<S>(accept: impl AsyncFn() -> io::Result<Option<S>>, routes: Router, limits: Limits)
where
    S: AsyncRead + AsyncWrite + Unpin + Send + 'static,
{
    let mut http = http1::Builder::new();
    http.keep_alive(false).half_close(true).header_read_timeout(None);
    http.max_buf_size(REQUEST_BYTES).max_header_size(REQUEST_BYTES);
    let mut open = VecDeque::<(JoinHandle<_>, Arc<()>)>::new();
    loop {
        let stream = match accept().await {
            Ok(Some(stream)) => stream,
            Ok(None) => continue,
            Err(error) => {
                // Such as too many open files, which an immediate retry would meet again.
                tracing::debug!("cannot accept a connection: {error}");
                tokio::time::sleep(PAUSE_AFTER_ERROR).await;
                continue;
            }
        };
        open.retain(|(connection, _)| !connection.is_finished());
        if open.len() >= limits.connections {
            let idle = open.iter().position(|(_, handlers)| Arc::strong_count(handlers) == 1);
            open.remove(idle.unwrap_or(0)).inspect(|(oldest, _)| oldest.abort());
        }
        // Each running handler holds a reference.
        let handlers = Arc::new(());
        let (service, count) = (TowerToHyperService::new(routes.clone()), Arc::downgrade(&handlers));
        let counted = service_fn(move |request| {
            let (response, running) = (service.call(request), count.upgrade());
            async move { (response.await, running).0 }
        });
        let connection = http.serve_connection(TokioIo::new(stream), counted);
        open.push_back((tokio::spawn(tokio::time::timeout(limits.lifetime, connection)), handlers));
        // Let this connection be served before a flood of others can evict it.
        tokio::task::yield_now().await;
    }
}
