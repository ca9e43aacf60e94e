//! The Unix socket in the state directory, and the lock that limits that directory to one agent.

use std::fs::{self, DirBuilder, File, Permissions, TryLockError};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::os::unix::net::{SocketAddr, UnixListener};
use std::path::{Path, PathBuf};

use super::error::ServerError;

pub(super) const AGENT_SOCKET: &str = "agent.sock";

#[derive(Debug)]
pub(crate) struct SocketDir {
    handle: File,
    /// Valid for as long as `handle` is open.
    socket: PathBuf,
}

/// An `flock` on the state directory, which the kernel releases however the process ends.
#[derive(Debug)]
pub(crate) struct StateDirLock(SocketDir);

impl SocketDir {
    /// Opens the state directory, and picks a path to its socket that fits in a socket address.
    pub(crate) fn open(state_dir: &Path, name: &str) -> io::Result<Self> {
        let handle = File::open(state_dir)?;
        let mut socket = state_dir.join(name);
        // A socket's address holds only 107 bytes.
        if SocketAddr::from_pathname(&socket).is_err() {
            socket = format!("/proc/self/fd/{}/{name}", handle.as_raw_fd()).into();
        }
        Ok(Self { handle, socket })
    }

    /// A path to the socket that fits in a socket address.
    pub(crate) fn socket(&self) -> &Path {
        &self.socket
    }

    /// Creates and locks the state directory, and binds its socket with mode 0600.
    pub(crate) fn claim(state_dir: &Path, name: &str) -> Result<(StateDirLock, UnixListener), ServerError> {
        let lock = StateDirLock::take(state_dir, name)?;
        let listener = lock.bind().map_err(|cause| ServerError::StateDir { path: state_dir.to_owned(), cause })?;
        Ok((lock, listener))
    }
}

impl StateDirLock {
    /// Creates and locks the state directory.
    pub(super) fn take(state_dir: &Path, name: &str) -> Result<Self, ServerError> {
        let failed = |cause| ServerError::StateDir { path: state_dir.to_owned(), cause };
        DirBuilder::new().recursive(true).mode(0o700).create(state_dir).map_err(failed)?;
        let dir = SocketDir::open(state_dir, name).map_err(failed)?;
        dir.handle.try_lock().map_err(|error| match error {
            TryLockError::WouldBlock => ServerError::StateDirInUse(state_dir.to_owned()),
            TryLockError::Error(cause) => failed(cause),
        })?;
        Ok(Self(dir))
    }

    /// Binds the socket with mode 0600. It first removes any existing socket, which under the lock can only be a killed
    /// process's.
    pub(super) fn bind(&self) -> io::Result<UnixListener> {
        let socket = self.0.socket();
        fs::remove_file(socket)
            .or_else(|error| if error.kind() == io::ErrorKind::NotFound { Ok(()) } else { Err(error) })?;
        let listener = UnixListener::bind(socket)?;
        fs::set_permissions(socket, Permissions::from_mode(0o600))?;
        Ok(listener)
    }
}

impl Drop for StateDirLock {
    fn drop(&mut self) {
        // A socket that stays is removed by the next holder of the lock.
        let _ = fs::remove_file(self.0.socket());
    }
}

/// Accepts a connection only from root or the agent's own user, since the socket's mode is set just after binding.
pub(crate) async fn accept_owner(listener: &tokio::net::UnixListener) -> io::Result<Option<tokio::net::UnixStream>> {
    let (stream, _) = listener.accept().await?;
    let user = stream.peer_cred()?.uid();
    Ok((user == 0 || user == rustix::process::geteuid().as_raw()).then_some(stream))
}
