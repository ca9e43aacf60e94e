//! The agent's listeners. TCP serves metrics and health. Details, which name processes, go over a root-only Unix socket
//! and an optional loopback port. All share one thread and read only published state, so no client can block the judge.

pub mod client;
mod connections;
mod error;
mod routes;
mod socket;
#[cfg(test)]
mod tests;

use std::io;
use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::os::unix::net::UnixListener;
use std::path::Path;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use axum::Router;
use tokio::sync::oneshot;

use self::connections::Limits;
pub(crate) use self::error::ServerError;
use self::socket::SocketDir;
use crate::journal::stalls::UnwrittenStalls;
use crate::metrics::Metrics;
use crate::published::Latest;

const PUBLIC: Limits = Limits { connections: 64, lifetime: Duration::from_secs(10) };
/// Fewer connections and a longer lifetime than `PUBLIC`, because the view of a large node is megabytes.
const PRIVATE: Limits = Limits { connections: 16, lifetime: Duration::from_secs(30) };

/// Listeners that are bound but not yet serving.
#[derive(Debug)]
pub struct Server {
    address: SocketAddr,
    public: TcpListener,
    private: UnixListener,
    queries: Option<(TcpListener, Router)>,
    claim: socket::StateDirLock,
}

impl Server {
    /// Binds the listeners. Creates the state directory if needed, and locks it until the server is dropped.
    pub fn bind(address: SocketAddr, state_dir: &Path) -> Result<Self, ServerError> {
        let (claim, private) = SocketDir::claim(state_dir)?;
        let bound = TcpListener::bind(address).and_then(|public| Ok((public.local_addr()?, public)));
        let (address, public) = bound.map_err(|cause| match cause.kind() {
            io::ErrorKind::AddrInUse => ServerError::AddressInUse(address),
            _ => ServerError::Listen { address, cause },
        })?;
        Ok(Self { address, public, private, queries: None, claim })
    }

    /// Binds the port for `kubectl pinwarden`, and returns its address. The port is on loopback only, so permission to
    /// port-forward to the pod controls access.
    pub fn listen_for_queries(&mut self, port: u16, routes: Router) -> io::Result<SocketAddr> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, port))?;
        listener.set_nonblocking(true)?;
        let address = listener.local_addr()?;
        self.queries = Some((listener, routes));
        Ok(address)
    }

    /// The TCP address, with the port that the kernel chose if 0 was asked for.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Starts serving on a dedicated thread.
    pub fn serve(self, latest: Latest, metrics: Metrics, stalls: UnwrittenStalls) -> Result<Serving, ServerError> {
        self.spawn(latest, metrics, stalls, PUBLIC).map_err(ServerError::Start)
    }

    /// Starts the server's thread with `limits` on the public listener, and waits until it is ready.
    fn spawn(self, latest: Latest, metrics: Metrics, stalls: UnwrittenStalls, limits: Limits) -> io::Result<Serving> {
        let Self { public, private, queries, claim, .. } = self;
        public.set_nonblocking(true)?;
        private.set_nonblocking(true)?;
        let (stop, stopped) = oneshot::channel();
        let (report_start, start) = std::sync::mpsc::channel();
        // The runtime is made and dropped on its own thread, since the caller may be inside another.
        let thread = thread::Builder::new().name("server".into()).spawn(move || {
            let outcome = tokio::runtime::Builder::new_current_thread().enable_all().build().and_then(|runtime| {
                runtime.block_on(async {
                    let public = tokio::net::TcpListener::from_std(public)?;
                    let private = tokio::net::UnixListener::from_std(private)?;
                    let queries = queries
                        .map(|(listener, routes)| {
                            tokio::net::TcpListener::from_std(listener).map(|listener| (listener, routes))
                        })
                        .transpose()?;
                    let answer_queries = async {
                        let (listener, routes) = queries?;
                        connections::serve(async || Ok(Some(listener.accept().await?.0)), routes, PRIVATE).await;
                        Some(())
                    };
                    let _ = report_start.send(Ok(()));
                    let accept_public = async || Ok(Some(public.accept().await?.0));
                    let accept_private = async || socket::accept_owner(&private).await;
                    tokio::select! {
                        () = connections::serve(accept_public, routes::public(&latest, metrics), limits) => {}
                        () = connections::serve(accept_private, routes::private(&latest, stalls), PRIVATE) => {}
                        Some(()) = answer_queries => {}
                        _ = stopped => {}
                    }
                    Ok(())
                })
            });
            let _ = report_start.send(outcome);
        })?;
        start.recv().map_err(io::Error::other)??;
        Ok(Serving { running: Some((stop, thread)), _claim: claim })
    }
}

/// Dropping this closes the listeners, removes the socket and frees the state directory.
#[derive(Debug)]
#[must_use = "the server stops when this is dropped"]
pub struct Serving {
    running: Option<(oneshot::Sender<()>, JoinHandle<()>)>,
    _claim: socket::StateDirLock,
}

impl Drop for Serving {
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.running.take() {
            drop(stop);
            // A panic on that thread has been printed already.
            let _ = thread.join();
        }
    }
}
