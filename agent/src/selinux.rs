//! Labels the files that others must read or run, which would otherwise have the state directory's `var_lib_t`.

use std::io;
use std::path::Path;

use rustix::fs::{XattrFlags, getxattr, setxattr};
use rustix::io::Errno;

const ATTRIBUTE: &str = "security.selinux";

#[derive(Clone, Copy)]
pub(crate) enum Label {
    /// Readable by any container that has it mounted.
    ContainerFile,
    /// Executable by systemd and the runtime.
    Program,
}

/// Sets the file's label, unless the node does not label files or its policy has no such type.
pub(crate) fn label(path: &Path, label: Label) -> io::Result<()> {
    let context = match label {
        Label::ContainerFile => "system_u:object_r:container_file_t:s0",
        Label::Program => "system_u:object_r:bin_t:s0",
    };
    let labelled = getxattr(path, ATTRIBUTE, &mut [0_u8; 0][..])
        .and_then(|_| setxattr(path, ATTRIBUTE, context.as_bytes(), XattrFlags::empty()));
    match labelled {
        Ok(()) | Err(Errno::NODATA | Errno::NOTSUP | Errno::INVAL) => Ok(()),
        Err(error) => Err(error.into()),
    }
}
