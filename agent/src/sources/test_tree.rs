//! A directory that stands in for a part of the node.

use std::fs;
use std::path::{Path, PathBuf};

pub(crate) struct Tree(tempfile::TempDir);

impl Tree {
    /// A temporary directory with each `(path, content)` as a file.
    pub(crate) fn with(files: &[(&str, &str)]) -> Self {
        let tree = Self(tempfile::tempdir().unwrap());
        for (name, content) in files {
            tree.write(name, content);
        }
        tree
    }

    pub(crate) fn root(&self) -> &Path {
        self.0.path()
    }

    pub(crate) fn write(&self, name: &str, content: &str) {
        fs::write(self.prepare(name), content).unwrap();
    }

    pub(crate) fn link(&self, name: &str, target: &str) {
        std::os::unix::fs::symlink(target, self.prepare(name)).unwrap();
    }

    /// Nests directories below `name` until one's path is too long to list, which fails even for root.
    pub(crate) fn nest_too_deep(&self, name: &str) {
        use rustix::fs::{Mode, OFlags, mkdirat, openat};
        let part = "d".repeat(255);
        let mut dir = fs::File::open(self.prepare(&format!("{name}/x")).parent().unwrap()).unwrap();
        for _ in 0..17 {
            mkdirat(&dir, &part, Mode::RWXU).unwrap();
            dir = openat(&dir, &part, OFlags::RDONLY, Mode::empty()).unwrap().into();
        }
    }

    /// Creates the parent directories of `name`, and returns its full path.
    fn prepare(&self, name: &str) -> PathBuf {
        let path = self.root().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        path
    }
}
