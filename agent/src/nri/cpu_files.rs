//! Writes each container's `cpus.json`, which lists its current and upcoming CPUs, on a dedicated thread.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{io, thread};

use agent_engine::cpuset::CpuSet;
use agent_engine::enforce::Placements;
use agent_engine::ids::{ContainerKey, PodUid};
use agent_engine::time::Timestamp;
use agent_engine::view::{Lifecycle, NodeView, Source};
use serde::Serialize;
use tokio::sync::watch;

use crate::clock;
use crate::selinux::{self, Label};
use cli_common::input::InputError;

/// The subdirectory of the state directory that holds the files.
pub(crate) const DIR: &str = "cpus";
const FILE: &str = "cpus.json";
const TEMP_FILE: &str = ".cpus.json.new";
const VERSION: u32 = 1;
const RETRY: Duration = Duration::from_secs(5);

#[derive(Clone, Debug, PartialEq, Serialize)]
struct CpusFile {
    version: u32,
    cpus: CpuSet,
    /// The same as `cpus`, unless a shrink is announced for the time `at`.
    coming: CpuSet,
    at: Option<Timestamp>,
}

#[derive(Clone, Default, PartialEq)]
pub(crate) struct CpusFiles {
    files: BTreeMap<ContainerKey, CpusFile>,
    /// The node's pods, if all are known. Removing a directory breaks its container's bind mount for good.
    pods: Option<BTreeSet<PodUid>>,
}

/// For each container, the CPUs in its file and the file's directory relative to [`DIR`].
pub(crate) type Written = BTreeMap<ContainerKey, (CpuSet, PathBuf)>;

impl CpusFiles {
    /// Computes the desired content of each container's file.
    pub(crate) fn new(placements: &Placements, view: &NodeView) -> Self {
        let file = |(key, placed): (&ContainerKey, &agent_engine::enforce::ContainerPlacement)| {
            let (cpus, coming) = (placements.due(key).clone(), placed.coming.clone());
            let at = coming.as_ref().map(|(_, at)| clock::to_wall().apply(*at));
            (
                key.clone(),
                CpusFile { version: VERSION, coming: coming.map_or_else(|| cpus.clone(), |(cpus, _)| cpus), cpus, at },
            )
        };
        let mut files: BTreeMap<_, _> = placements.containers.iter().map(file).collect();
        // A CPU is listed only once a thread can be pinned to it.
        for container in view.containers.values().filter(|container| container.lifecycle == Lifecycle::Running) {
            let file = container.key().and_then(|key| files.get_mut(&key));
            if let Some(file) = file.filter(|file| file.coming.intersects(&container.effective)) {
                file.cpus &= &container.effective;
                file.coming &= &container.effective;
            }
        }
        let pods = view.pods.keys().chain(view.containers.values().map(|container| &container.pod)).cloned();
        Self { files, pods: (view.is_up(Source::Pods) && view.is_up(Source::Cgroups)).then(|| pods.collect()) }
    }
}

/// Starts the writer thread, which applies the latest files sent and exits when the sender is dropped.
pub(crate) fn start(dir: PathBuf) -> io::Result<(watch::Sender<CpusFiles>, watch::Receiver<Written>)> {
    let ((sender, mut latest), (report, written)) =
        (watch::channel(CpusFiles::default()), watch::channel(Written::new()));
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build()?;
    let work = async move {
        let (mut directory, mut last_error) = (Directory { dir, on_disk: CpusFiles::default(), report }, None);
        loop {
            let desired = latest.borrow_and_update().clone();
            let error = directory.reconcile(desired).err().map(|error| error.to_string());
            if let Some(error) = error.as_ref().filter(|_| error != last_error) {
                tracing::warn!("a container's file of CPUs is out of date: {error}");
            }
            last_error = error;
            tokio::select! {
                changed = latest.changed() => if changed.is_err() { return },
                () = tokio::time::sleep(RETRY), if last_error.is_some() => {}
            }
        }
    };
    thread::Builder::new().name("cpu-files".into()).spawn(move || runtime.block_on(work))?;
    Ok((sender, written))
}

struct Directory {
    dir: PathBuf,
    on_disk: CpusFiles,
    report: watch::Sender<Written>,
}

impl Directory {
    /// Writes the files that changed, and removes the directories of pods that are gone.
    fn reconcile(&mut self, CpusFiles { files, pods }: CpusFiles) -> Result<(), InputError> {
        let mut result = Ok(());
        for (key, file) in files {
            let Some(relative) = dir_of(&key).filter(|_| self.on_disk.files.get(&key) != Some(&file)) else { continue };
            let dir = self.dir.join(&relative);
            if let Err(error) = replace(&dir, &file) {
                result = Err(InputError::io(&dir, error));
                continue;
            }
            self.report.send_modify(|written| drop(written.insert(key.clone(), (file.cpus.clone(), relative))));
            self.on_disk.files.insert(key, file);
        }
        if let Some(pods) = pods.filter(|pods| self.on_disk.pods.as_ref() != Some(pods)) {
            self.on_disk.files.retain(|key, _| pods.contains(&key.pod));
            self.report.send_modify(|written| written.retain(|key, _| pods.contains(&key.pod)));
            remove_all_but(&self.dir, &pods).map_err(|error| InputError::io(&self.dir, error))?;
            self.on_disk.pods = Some(pods);
        }
        result
    }
}

/// The container's relative directory, or `None` for an unsafe name: a mirror pod's UID comes from an annotation.
pub(crate) fn dir_of(key: &ContainerKey) -> Option<PathBuf> {
    let is_plain =
        |name: &&str| !name.is_empty() && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-');
    let names = [key.pod.raw(), key.container.raw()];
    names.iter().all(is_plain).then(|| names.iter().collect())
}

/// Atomically replaces `cpus.json`, readable by any user in the container. No fsync: each agent start rewrites it.
fn replace(dir: &Path, file: &CpusFile) -> io::Result<()> {
    fs::create_dir_all(dir)?;
    fs::set_permissions(dir, Permissions::from_mode(0o755))?;
    // A new file takes its directory's label.
    selinux::label(dir, Label::ContainerFile)?;
    fs::write(dir.join(TEMP_FILE), serde_json::to_string(file)? + "\n")?;
    fs::set_permissions(dir.join(TEMP_FILE), Permissions::from_mode(0o644))?;
    fs::rename(dir.join(TEMP_FILE), dir.join(FILE))
}

/// Removes every pod directory in `dir` except those of `pods`.
pub(crate) fn remove_all_but(dir: &Path, pods: &BTreeSet<PodUid>) -> io::Result<()> {
    let entries = match fs::read_dir(dir) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(()),
        entries => entries?,
    };
    for entry in entries {
        let entry = entry?;
        if !pods.contains(&*entry.file_name().to_string_lossy()) {
            fs::remove_dir_all(entry.path())?;
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_is_replaced_in_its_directory_which_goes_only_when_its_pod_is_known_to_have() {
        let root = tempfile::tempdir().unwrap();
        let (report, written) = watch::channel(Written::new());
        let mut directory = Directory { dir: root.path().join(DIR), on_disk: CpusFiles::default(), report };
        let file = |pod: &str, coming: &str| {
            let (cpus, coming) = ("2-5".parse().unwrap(), coming.parse().unwrap());
            (
                ContainerKey { pod: pod.into(), container: "app".into() },
                CpusFile { version: VERSION, cpus, coming, at: None },
            )
        };
        for coming in ["2-5", "2-3"] {
            directory
                .reconcile(CpusFiles { files: [file("du", coming), file("../..", coming)].into(), pods: None })
                .unwrap();
        }
        let path = root.path().join("cpus/du/app/cpus.json");
        assert_eq!(
            fs::read_to_string(&path).unwrap(),
            "{\"version\":1,\"cpus\":\"2-5\",\"coming\":\"2-3\",\"at\":null}\n"
        );
        assert_eq!(written.borrow().len(), 1);

        directory.reconcile(CpusFiles::default()).unwrap();
        assert!(path.exists());
        directory.reconcile(CpusFiles { pods: Some(BTreeSet::new()), ..CpusFiles::default() }).unwrap();
        assert!(!path.exists() && written.borrow().is_empty());
    }
}
