//! The Unix socket in the state directory, and the lock that limits that directory to one agent.

use std::fs::{self, DirBuilder, File, Permissions, TryLockError};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::os::unix::net::{SocketAddr, UnixListener};
use std::path::{Path, PathBuf};

use super::error::ServerError;

const NAME: &str = "agent.sock";

#[derive(Debug)]
pub(super) struct SocketDir {
    handle: File,
    /// Valid for as long as `handle` is open.
    socket: PathBuf,
}

/// An `flock` on the state directory, which the kernel releases however the process ends.
#[derive(Debug)]
pub(super) struct StateDirLock(SocketDir);

impl SocketDir {
    /// Opens the state directory, and picks a path to its socket that fits in a socket address.
    pub(super) fn open(state_dir: &Path) -> io::Result<Self> {
        let handle = File::open(state_dir)?;
        let mut socket = state_dir.join(NAME);
        // A socket's address holds only 107 bytes.
        if SocketAddr::from_pathname(&socket).is_err() {
            socket = format!("/proc/self/fd/{}/{NAME}", handle.as_raw_fd()).into();
        }
        Ok(Self { handle, socket })
    }

    pub(super) fn socket(&self) -> &Path {
        &self.socket
    }

    /// Creates and locks the state directory, and binds its socket with mode 0600.
    pub(super) fn claim(state_dir: &Path) -> Result<(StateDirLock, UnixListener), ServerError> {
        let failed = |cause| ServerError::StateDir { path: state_dir.to_owned(), cause };
        DirBuilder::new().recursive(true).mode(0o700).create(state_dir).map_err(failed)?;
        let dir = Self::open(state_dir).map_err(failed)?;
        dir.handle.try_lock().map_err(|error| match error {
            TryLockError::WouldBlock => ServerError::StateDirInUse(state_dir.to_owned()),
            TryLockError::Error(cause) => failed(cause),
        })?;
        let claim = StateDirLock(dir);
        claim.remove_socket();
        let listener = UnixListener::bind(claim.0.socket()).map_err(failed)?;
        fs::set_permissions(claim.0.socket(), Permissions::from_mode(0o600)).map_err(failed)?;
        Ok((claim, listener))
    }
}

impl StateDirLock {
    /// Removes the socket, which under the lock is this agent's or a killed one's. A failure shows up when binding.
    fn remove_socket(&self) {
        let _ = fs::remove_file(self.0.socket());
    }
}

impl Drop for StateDirLock {
    fn drop(&mut self) {
        self.remove_socket();
    }
}

/// Accepts a connection only from root or the agent's own user, since the socket's mode is set just after binding.
pub(super) async fn accept_owner(listener: &tokio::net::UnixListener) -> io::Result<Option<tokio::net::UnixStream>> {
    let (stream, _) = listener.accept().await?;
    let user = stream.peer_cred()?.uid();
    Ok((user == 0 || user == rustix::process::geteuid().as_raw()).then_some(stream))
}
