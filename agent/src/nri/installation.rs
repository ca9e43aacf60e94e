//! The relay's files: its program and settings in the state directory, and the link by which the runtime starts it.

use std::fs::{self, DirBuilder, File, Permissions};
use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::unix::fs::{DirBuilderExt, PermissionsExt, symlink};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::Duration;

use agent_engine::judge::Exemptions;
use cli_common::input::{InputError, SizeLimit, read_text};
use serde::{Deserialize, Serialize};

use super::cpu_files;
use super::messages::ToRelay;
use crate::selinux::{self, Label};
use crate::server::socket::SocketDir;
use crate::store_file;

/// The subdirectory of the state directory.
pub(super) const DIR: &str = "nri";
pub(super) const PROGRAM: &str = "pinwarden";
pub(super) const SOCKET: &str = "relay.sock";
const SETTINGS: &str = "settings.json";
const SETTINGS_VERSION: u32 = 1;
const SETTINGS_LIMIT: SizeLimit = SizeLimit::mib(1);
/// The runtime starts each program here as it starts, before any container. A failure is only logged.
const PLUGIN_LINK: &str = "1/root/opt/nri/plugins/90-pinwarden";
const STOP_TIMEOUT: Duration = Duration::from_secs(30);

/// What the relay needs, besides the store, to answer while the agent is away.
#[derive(Serialize, Deserialize)]
pub(super) struct Settings {
    version: u32,
    pub exemptions: Exemptions,
    pub files_dir: PathBuf,
}

impl Settings {
    /// Reads the NRI relay's settings from the state directory.
    pub(super) fn read(state_dir: &Path) -> Result<Self, InputError> {
        let path = state_dir.join(DIR).join(SETTINGS);
        let settings: Self = serde_json::from_str(&read_text(&path, SETTINGS_LIMIT)?)
            .map_err(|error| InputError::invalid(&path, error))?;
        let is_known = settings.version == SETTINGS_VERSION;
        is_known.then_some(settings).ok_or_else(|| InputError::invalid(&path, "it is from a newer pinwarden"))
    }
}

#[derive(Clone)]
pub(crate) struct Installation {
    pub state_dir: PathBuf,
    /// The state directory's path on the node.
    pub host_state_dir: PathBuf,
    pub proc_root: PathBuf,
    pub exemptions: Exemptions,
}

impl Installation {
    /// The directory of the containers' `cpus.json` files, as a path on the node.
    pub(super) fn files_dir(&self) -> PathBuf {
        self.host_state_dir.join(cpu_files::DIR)
    }

    /// Writes the settings by which the NRI relay works while the agent is down.
    pub(super) fn write_settings(&self) -> Result<(), InputError> {
        let dir = self.state_dir.join(DIR);
        let settings =
            Settings { version: SETTINGS_VERSION, exemptions: self.exemptions.clone(), files_dir: self.files_dir() };
        let json = DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(&dir)
            .and_then(|()| Ok(serde_json::to_string(&settings)?));
        store_file::replace(&dir.join(SETTINGS), &json.map_err(|error| InputError::io(&dir, error))?)
    }

    /// Copies this program to the state directory, and returns the copy's path on the node.
    pub(super) fn copy_program(&self) -> Result<PathBuf, InputError> {
        let on_node = self.host_state_dir.join(DIR);
        // This fails if --host-state-dir is wrong, or if the node's files are out of reach.
        let seen = self.proc_root.join("1/root").join(on_node.strip_prefix("/").unwrap_or(&on_node)).join(SETTINGS);
        fs::metadata(&seen).map_err(|error| InputError::io(&seen, error))?;
        let copy = self.state_dir.join(DIR).join(PROGRAM);
        copy_if_different(Path::new("/proc/self/exe"), &copy).map_err(|error| InputError::io(&copy, error))?;
        Ok(on_node.join(PROGRAM))
    }

    /// Has the runtime start `program` from its next start on.
    pub(super) fn link_plugin(&self, program: &Path) -> Result<(), InputError> {
        let link = self.proc_root.join(PLUGIN_LINK);
        if fs::read_link(&link).is_ok_and(|target| target == program) {
            return Ok(());
        }
        store_file::remove(&link)?;
        let made = link.parent().map_or(Ok(()), fs::create_dir_all).and_then(|()| symlink(program, &link));
        made.map_err(|error| InputError::io(&link, error))
    }
}

/// Stops the relay and removes its files, if `manage` installed it with this state directory.
pub(crate) fn uninstall(state_dir: &Path, proc_root: &Path) -> Result<(), InputError> {
    let (dir, link) = (state_dir.join(DIR), proc_root.join(PLUGIN_LINK));
    if !dir.try_exists().map_err(|error| InputError::io(&dir, error))? {
        return Ok(());
    }
    if link.is_symlink() {
        store_file::remove(&link)?;
    }
    stop(&dir).and_then(|()| fs::remove_dir_all(&dir)).map_err(|error| InputError::io(&dir, error))
}

/// Tells a running relay to exit, and waits until it has.
fn stop(dir: &Path) -> io::Result<()> {
    let mut relay = match UnixStream::connect(SocketDir::open(dir, SOCKET)?.socket()) {
        Err(error) if matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::ConnectionRefused) => {
            return Ok(());
        }
        relay => relay?,
    };
    relay.set_read_timeout(Some(STOP_TIMEOUT))?;
    relay.write_all((serde_json::to_string(&ToRelay::Stop)? + "\n").as_bytes())?;
    relay.read_to_end(&mut Vec::new()).map(drop)
}

/// Copies a file, unless the destination has the same bytes already.
fn copy_if_different(from: &Path, to: &Path) -> io::Result<()> {
    if to.exists() && have_same_bytes(from, to)? {
        return Ok(());
    }
    let temporary = to.with_added_extension("new");
    fs::copy(from, &temporary)?;
    fs::set_permissions(&temporary, Permissions::from_mode(0o700))?;
    selinux::label(&temporary, Label::Program)?;
    File::open(&temporary)?.sync_all()?;
    fs::rename(temporary, to)
}

/// Whether two files are equal. It compares a buffer at a time, since the program is a good part of the agent's memory.
fn have_same_bytes(one: &Path, other: &Path) -> io::Result<bool> {
    let open = |path| File::open(path).map(|file| BufReader::with_capacity(1 << 16, file));
    let (mut one, mut other) = (open(one)?, open(other)?);
    loop {
        let (left, right) = (one.fill_buf()?, other.fill_buf()?);
        let length = left.len();
        if left != right || length == 0 {
            return Ok(left == right);
        }
        one.consume(length);
        other.consume(length);
    }
}
