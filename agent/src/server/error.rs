//! Why the listeners could not be opened.

use std::io;
use std::net::SocketAddr;
use std::path::PathBuf;

#[derive(Debug, thiserror::Error)]
pub enum ServerError {
    #[error("{0} is in use: stop the program that listens there, or choose another address with --listen")]
    AddressInUse(SocketAddr),
    #[error("cannot listen on {address}: {cause}; choose another address with --listen")]
    Listen { address: SocketAddr, cause: io::Error },
    #[error("another agent is running with the state directory {}: stop it, or choose another with --state-dir", .0.display())]
    StateDirInUse(PathBuf),
    #[error(
        "cannot use the state directory {}: {cause}; run as root, or choose a writable directory with --state-dir",
        path.display()
    )]
    StateDir { path: PathBuf, cause: io::Error },
    #[error("cannot start the server's thread: {0}")]
    Start(io::Error),
}
