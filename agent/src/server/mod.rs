//! The agent's listeners. TCP serves metrics and health. Details, which name processes, go over a root-only Unix socket
//! and an optional loopback port. All share one thread and read only published state, so no client can block the judge.

pub mod client;
mod connections;
mod error;
mod routes;
pub(crate) mod socket;
#[cfg(test)]
mod tests;

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener};
use std::os::unix::net::UnixListener;
use std::path::Path;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use axum::Router;
use rustix::net;
use tokio::sync::oneshot;

use self::connections::Limits;
pub(crate) use self::error::ServerError;
use self::socket::{AGENT_SOCKET, StateDirLock};
use crate::journal::stalls::UnwrittenStalls;
use crate::metrics::Metrics;
use crate::published::Latest;

const BACKLOG: i32 = 128;
const PUBLIC: Limits = Limits { connections: 64, lifetime: Duration::from_secs(10) };
/// Fewer connections and a longer lifetime than `PUBLIC`, because the view of a large node is megabytes.
const PRIVATE: Limits = Limits { connections: 16, lifetime: Duration::from_secs(30) };

/// Far more connections than queries can wait, so that a flood evicts only those that have asked nothing.
const QUERIES: Limits = Limits { connections: 256, ..PRIVATE };

/// Listeners that are bound but not yet serving.
#[derive(Debug)]
pub struct Server {
    address: SocketAddr,
    public: TcpListener,
    /// `None` if the state directory is read-only.
    private: Option<UnixListener>,
    queries: Option<(TcpListener, Router)>,
    claim: StateDirLock,
}

impl Server {
    /// Binds the listeners. Creates the state directory if needed, and locks it until the server is dropped.
    pub fn bind(address: SocketAddr, state_dir: &Path) -> Result<Self, ServerError> {
        let claim = StateDirLock::take(state_dir, AGENT_SOCKET)?;
        let private = match claim.bind() {
            Ok(listener) => Some(listener),
            // A disk that has failed is no reason to stop watching the CPUs.
            Err(cause) if matches!(cause.kind(), io::ErrorKind::ReadOnlyFilesystem | io::ErrorKind::StorageFull) => {
                tracing::warn!("`status` and `explain` cannot reach the agent: {}: {cause}", state_dir.display());
                None
            }
            Err(cause) => return Err(ServerError::StateDir { path: state_dir.to_owned(), cause }),
        };
        let bound = listen_on(address).and_then(|public| Ok((public.local_addr()?, public)));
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
        private.iter().try_for_each(|private| private.set_nonblocking(true))?;
        let (stop, stopped) = oneshot::channel();
        let (report_start, start) = std::sync::mpsc::channel();
        // The runtime is made and dropped on its own thread, since the caller may be inside another.
        let thread = thread::Builder::new().name("server".into()).spawn(move || {
            let outcome = tokio::runtime::Builder::new_current_thread().enable_all().build().and_then(|runtime| {
                runtime.block_on(async {
                    let public = tokio::net::TcpListener::from_std(public)?;
                    let private = private.map(tokio::net::UnixListener::from_std).transpose()?;
                    let queries = queries
                        .map(|(listener, routes)| {
                            tokio::net::TcpListener::from_std(listener).map(|listener| (listener, routes))
                        })
                        .transpose()?;
                    let answer_queries = async {
                        let (listener, routes) = queries?;
                        connections::serve(async || Ok(Some(listener.accept().await?.0)), routes, QUERIES).await;
                        Some(())
                    };
                    let _ = report_start.send(Ok(()));
                    let accept_public = async || Ok(Some(public.accept().await?.0));
                    let accept_private = async || match &private {
                        Some(private) => socket::accept_owner(private).await,
                        None => std::future::pending().await,
                    };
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

/// Binds `address`. `[::]` means every address of both families, also on a node that has no IPv6.
fn listen_on(address: SocketAddr) -> io::Result<TcpListener> {
    if address.ip() != Ipv6Addr::UNSPECIFIED {
        return TcpListener::bind(address);
    }
    let socket =
        match net::socket_with(net::AddressFamily::INET6, net::SocketType::STREAM, net::SocketFlags::CLOEXEC, None) {
            Err(rustix::io::Errno::AFNOSUPPORT) => return TcpListener::bind((Ipv4Addr::UNSPECIFIED, address.port())),
            socket => socket?,
        };
    net::sockopt::set_ipv6_v6only(&socket, false)?;
    net::sockopt::set_socket_reuseaddr(&socket, true)?;
    net::bind(&socket, &address)?;
    net::listen(&socket, BACKLOG)?;
    Ok(socket.into())
}

/// Dropping this closes the listeners, removes the socket and frees the state directory.
#[derive(Debug)]
#[must_use = "the server stops when this is dropped"]
pub struct Serving {
    running: Option<(oneshot::Sender<()>, JoinHandle<()>)>,
    _claim: StateDirLock,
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
