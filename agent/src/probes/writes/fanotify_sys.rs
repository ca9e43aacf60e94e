//! The system calls behind [`super::fanotify`].

use std::fs::File;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::{io, mem};

use agent_engine::ids::Pid;

pub(super) enum Notification {
    Written { file: File, by: Pid },
    Overflow,
    None,
}

/// Turns a system call's negative return value into the `errno` error.
fn checked<T: Default + PartialOrd>(result: T) -> io::Result<T> {
    if result < T::default() { Err(io::Error::last_os_error()) } else { Ok(result) }
}

/// Creates a fanotify group that reports each write to the cgroup filesystem of `mount`, through any mount.
pub(super) fn watch_filesystem(mount: &File) -> io::Result<OwnedFd> {
    let kind = i128::from(rustix::fs::fstatfs(mount)?.f_type);
    if ![libc::CGROUP_SUPER_MAGIC, libc::CGROUP2_SUPER_MAGIC].map(i128::from).contains(&kind) {
        return Err(io::Error::other("--cgroup-root is not a cgroup filesystem"));
    }
    let flags = libc::FAN_CLASS_NOTIF | libc::FAN_CLOEXEC | libc::FAN_NONBLOCK;
    // SAFETY: the calls take no memory but a path that ends in NUL, and the new descriptor is nobody else's.
    unsafe {
        let group = checked(libc::fanotify_init(flags, (libc::O_RDONLY | libc::O_CLOEXEC).cast_unsigned()))?;
        let group = OwnedFd::from_raw_fd(group);
        let mark = libc::FAN_MARK_ADD | libc::FAN_MARK_FILESYSTEM;
        match checked(libc::fanotify_mark(group.as_raw_fd(), mark, libc::FAN_MODIFY, mount.as_raw_fd(), c".".as_ptr()))
        {
            Ok(_) => Ok(group),
            Err(error) => {
                crate::background::close(group);
                Err(error)
            }
        }
    }
}

/// Reads one event. Reads are not batched, because the kernel drops the error of any event but the first in a read.
pub(super) fn next(group: BorrowedFd) -> io::Result<Notification> {
    // SAFETY: it holds only integers.
    let mut event: libc::fanotify_event_metadata = unsafe { mem::zeroed() };
    // SAFETY: the length is that of `event`.
    match checked(unsafe { libc::read(group.as_raw_fd(), (&raw mut event).cast(), size_of_val(&event)) }) {
        Err(error) if error.kind() == io::ErrorKind::WouldBlock => Ok(Notification::None),
        Err(error) => Err(error),
        Ok(0) => Ok(Notification::None),
        Ok(_) if event.fd < 0 => Ok(Notification::Overflow),
        Ok(_) => {
            // SAFETY: the kernel has just opened it for this event.
            let file = unsafe { File::from_raw_fd(event.fd) };
            Ok(Notification::Written { file, by: Pid(event.pid.cast_unsigned()) })
        }
    }
}

/// Reopens a cgroup file through `mount`, by its file handle. Needs `CAP_DAC_READ_SEARCH`.
pub(super) fn reopen_under(mount: &File, file: BorrowedFd) -> io::Result<OwnedFd> {
    /// The kernel's `file_handle`, with room for a cgroup file's ID.
    #[repr(C)]
    struct Handle {
        length: u32,
        kind: i32,
        id: [u8; 8],
    }
    let (mut handle, mut mount_id) = (Handle { length: 8, kind: 0, id: [0; 8] }, 0_i32);
    let (handle, mount_id, flags) = (&raw mut handle, &raw mut mount_id, libc::O_PATH | libc::O_CLOEXEC);
    // SAFETY: `handle` has the room that it states, and the new descriptor is nobody else's.
    unsafe {
        let (file, empty) = (file.as_raw_fd(), c"".as_ptr());
        checked(libc::syscall(libc::SYS_name_to_handle_at, file, empty, handle, mount_id, libc::AT_EMPTY_PATH))?;
        let opened = checked(libc::syscall(libc::SYS_open_by_handle_at, mount.as_raw_fd(), handle, flags))?;
        Ok(OwnedFd::from_raw_fd(opened.try_into().map_err(io::Error::other)?))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_other_kind_of_filesystem_is_ever_watched() {
        let error = watch_filesystem(&File::open(std::env::temp_dir()).unwrap()).unwrap_err();
        assert_eq!(error.to_string(), "--cgroup-root is not a cgroup filesystem");
    }
}
