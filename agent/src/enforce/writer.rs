//! The only code that changes a cpuset, in the cgroup or in systemd. All of it blocks.

use std::fs::OpenOptions;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use agent_engine::cgroup_path::{self, Place};
use agent_engine::cpuset::CpuSet;
use agent_engine::enforce::Outcome;
use agent_engine::ids::CgroupPath;
use agent_engine::text::Text;
use tokio::runtime::{self, Runtime};
use zbus::Variant;

use crate::input::InputError;
use crate::sources::cgroups::Cgroupfs;

const SYSTEMD_PATIENCE: Duration = Duration::from_secs(5);
const NO_SUCH_UNIT: &str = "org.freedesktop.systemd1.NoSuchUnit";

/// Writes one batch of cpusets.
pub(super) struct Writer<'a> {
    cgroups: &'a Cgroupfs,
    socket: Option<&'a Path>,
    /// Made when first needed. An error lasts for the batch, so that a hung systemd is waited for only once.
    systemd: Option<Result<Systemd, Text>>,
}

impl<'a> Writer<'a> {
    /// With `socket`, systemd is told too, since on a reload it writes its own value back.
    pub fn new(cgroups: &'a Cgroupfs, socket: Option<&'a Path>) -> Self {
        Self { cgroups, socket, systemd: None }
    }

    pub fn set(&mut self, cgroup: &CgroupPath, cpus: &CpuSet) -> Outcome {
        let is_container = matches!(cgroup_path::classify(cgroup), Place::Container { root, .. } if root == *cgroup);
        if cpus.is_empty() || !is_container {
            return Outcome::Failed("only a container's cpuset is ever written, and never an empty one".into());
        }
        let had_it = match self.cgroups.configured(cgroup) {
            Err(error) if error.is_gone() => return Outcome::Unneeded,
            configured => configured.is_ok_and(|configured| configured == *cpus),
        };
        // systemd goes first, or a reload in between would undo the write. It also turns the controller on.
        let told = self.tell_systemd(cgroup, cpus);
        let written = if had_it { Ok(()) } else { self.write_file(cgroup, cpus) };
        match (written, told) {
            (Err(_), _) | (_, Err(_)) if !self.cgroups.dir(cgroup).join("cgroup.procs").exists() => Outcome::Unneeded,
            (Err(error), _) => Outcome::Failed(error.to_string().into()),
            (Ok(()), Err(error)) => {
                Outcome::Unsaved(format!("the cgroup has it, but systemd was not told: {error}").into())
            }
            (Ok(()), Ok(())) if had_it => Outcome::Unneeded,
            (Ok(()), Ok(())) => Outcome::Written,
        }
    }

    fn write_file(&self, cgroup: &CgroupPath, cpus: &CpuSet) -> Result<(), InputError> {
        let path = self.cgroups.dir(cgroup).join("cpuset.cpus");
        let file = OpenOptions::new().write(true).truncate(true).open(&path);
        file.and_then(|mut file| file.write_all(cpus.to_string().as_bytes()))
            .map_err(|error| InputError::io(&path, error))
    }

    fn tell_systemd(&mut self, cgroup: &CgroupPath, cpus: &CpuSet) -> Result<(), Text> {
        let unit = cgroup.raw().rsplit('/').next().filter(|name| name.strip_suffix(".scope").is_some());
        let (Some(socket), Some(unit)) = (self.socket, unit) else { return Ok(()) };
        let described = |error: zbus::Error| Text::from(format!("{}: {error}", socket.display()));
        let systemd = self.systemd.get_or_insert_with(|| Systemd::connect(socket.to_owned()).map_err(described));
        match systemd.as_ref().map_err(Text::clone)?.allow(unit, cpus) {
            Ok(()) => Ok(()),
            // The cgroup only looks like a scope, or the unit has just ended: either way no reload will touch it.
            Err(zbus::Error::MethodError(name, ..)) if name.as_str() == NO_SUCH_UNIT => Ok(()),
            Err(refusal @ zbus::Error::MethodError(..)) => Err(described(refusal)),
            Err(error) => self.systemd.insert(Err(described(error))).as_ref().map(drop).map_err(Text::clone),
        }
    }
}

/// A connection to systemd's private socket, which needs no D-Bus daemon.
struct Systemd {
    connection: zbus::Connection,
    runtime: Runtime,
}

impl Systemd {
    fn connect(socket: PathBuf) -> zbus::Result<Self> {
        let runtime = runtime::Builder::new_current_thread().enable_all().build()?;
        let connection = runtime.block_on(in_time(async {
            let stream = tokio::net::UnixStream::connect(socket).await?.into_std()?;
            zbus::connection::Builder::unix_stream(stream).p2p().build().await
        }))?;
        Ok(Self { connection, runtime })
    }

    fn allow(&self, unit: &str, cpus: &CpuSet) -> zbus::Result<()> {
        let mask: Vec<u8> = cpus.words().iter().flat_map(|word| word.to_le_bytes()).collect();
        let until_reboot = true;
        let arguments = (unit, until_reboot, vec![("AllowedCPUs", Variant::from(mask))]);
        let call = self.connection.call_method(
            Some("org.freedesktop.systemd1"),
            "/org/freedesktop/systemd1",
            Some("org.freedesktop.systemd1.Manager"),
            "SetUnitProperties",
            &arguments,
        );
        self.runtime.block_on(in_time(call)).map(drop)
    }
}

async fn in_time<T>(call: impl Future<Output = zbus::Result<T>>) -> zbus::Result<T> {
    tokio::time::timeout(SYSTEMD_PATIENCE, call).await.map_err(io::Error::from)?
}

#[cfg(test)]
mod tests {
    use std::fs;

    use futures_util::StreamExt;

    use super::*;

    #[test]
    fn systemd_is_sent_the_lowest_cpus_first() {
        let dir = tempfile::tempdir().unwrap();
        let socket = dir.path().join("private");
        let listener = std::os::unix::net::UnixListener::bind(&socket).unwrap();
        let serve = async move {
            let builder = zbus::connection::Builder::unix_stream(listener.accept().unwrap().0);
            let mut calls = builder.server(zbus::Guid::generate()).p2p().build_message_stream().await.unwrap();
            let call = calls.next().await.unwrap().unwrap();
            zbus::Connection::from(&calls).reply(&call.header(), &()).await.unwrap();
            call.body().deserialize::<(String, bool, Vec<(String, zbus::OwnedVariant)>)>().unwrap()
        };
        let runtime = runtime::Builder::new_current_thread().enable_all().build().unwrap();
        let systemd = std::thread::spawn(move || runtime.block_on(serve));

        Systemd::connect(socket).unwrap().allow("c.scope", &"6-11".parse().unwrap()).unwrap();
        let (unit, until_reboot, mut properties) = systemd.join().unwrap();
        let (name, mask) = properties.remove(0);
        assert_eq!((unit.as_str(), until_reboot, name.as_str()), ("c.scope", true, "AllowedCPUs"));
        assert_eq!(Vec::<u8>::try_from(mask).unwrap(), [0xc0, 0x0f, 0, 0, 0, 0, 0, 0]);
    }

    #[test]
    fn each_write_has_the_outcome_that_the_cgroup_gives() {
        let root = tempfile::tempdir().unwrap();
        fs::write(root.path().join("cgroup.controllers"), "cpuset").unwrap();
        let cgroups = Cgroupfs::open(root.path()).unwrap();
        let path = |digit: &str, suffix| CgroupPath::from(format!("/kubepods/podu/{}{suffix}", digit.repeat(64)));
        let [plain, scope, no_controller, gone] = [path("a", ""), path("b", ".scope"), path("c", ""), path("d", "")];
        for cgroup in [&plain, &scope, &no_controller] {
            fs::create_dir_all(cgroups.dir(cgroup)).unwrap();
            fs::write(cgroups.dir(cgroup).join("cgroup.procs"), "").unwrap();
        }
        for cgroup in [&plain, &scope] {
            fs::write(cgroups.dir(cgroup).join("cpuset.cpus"), "0-11").unwrap();
        }
        let socket = root.path().join("no-systemd");
        let mut writer = Writer::new(&cgroups, Some(&socket));
        for (cgroup, cpus, outcome) in [
            (&plain, "2-3", "Written"),
            (&plain, "2-3", "Unneeded"),
            (&plain, "", "Failed"),
            (&scope, "2-3", "Unsaved"),
            (&no_controller, "2-3", "Failed"),
            (&gone, "2-3", "Unneeded"),
            (&"/kubepods/podu".into(), "2-3", "Failed"),
        ] {
            let found = format!("{:?}", writer.set(cgroup, &cpus.parse().unwrap()));
            assert!(found.starts_with(outcome), "{cgroup} to {cpus:?}: {found}");
        }
        for cgroup in [&plain, &scope] {
            assert_eq!(cgroups.configured(cgroup).unwrap().to_string(), "2-3");
        }
    }
}
