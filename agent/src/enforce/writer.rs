//! The only code that changes a container's cpuset or quota, in the cgroup or in systemd. Every call blocks.

use std::fs::OpenOptions;
use std::io::Write;
use std::path::Path;
use std::thread;
use std::time::Duration;

use agent_engine::cgroup_path::{self, CgroupKind};
use agent_engine::cpuset::CpuSet;
use agent_engine::enforce::OrderOutcome;
use agent_engine::ids::CgroupPath;
use agent_engine::text::Text;

use super::systemd::{Property, Systemd, SystemdReply};
use crate::sources::cgroups::Cgroupfs;
use cli_common::input::{InputError, Problem};

/// systemd replies first and writes the cgroup afterwards, so the cgroup is polled for up to two seconds.
const SYSTEMD_POLLS: u32 = 200;
const SYSTEMD_POLL_PERIOD: Duration = Duration::from_millis(10);
/// Kubelet's default CFS period, in microseconds.
const QUOTA_PERIOD: usize = 100_000;

/// Whether a property had to be set in systemd.
#[derive(PartialEq)]
enum SystemdUpdate {
    Applied,
    NotNeeded,
}

/// Writes one batch of cpusets.
pub(super) struct Writer<'a> {
    cgroups: &'a Cgroupfs,
    socket: Option<&'a Path>,
    /// Connected on first use. An error is cached for the batch, so that a hung systemd is waited for only once.
    systemd: Option<Result<Systemd, Text>>,
}

impl<'a> Writer<'a> {
    /// With `socket`, each write also goes to systemd, which would otherwise restore its own value on a reload.
    pub(super) fn new(cgroups: &'a Cgroupfs, socket: Option<&'a Path>) -> Self {
        Self { cgroups, socket, systemd: None }
    }

    /// Sets a container's cpuset, first setting the parent scope's if that lacks any of `cpus`.
    pub(super) fn set(&mut self, cgroup: &CgroupPath, cpus: &CpuSet) -> OrderOutcome {
        let Some(root) = cgroup_path::container_root(cgroup).filter(|_| !cpus.is_empty()) else {
            return OrderOutcome::Failed("only a container's cpuset is ever written, and never an empty one".into());
        };
        // crun keeps the cpuset in a child of the scope, and a child gets no CPU that its parent lacks.
        let is_narrower = |above: CpuSet| !above.is_empty() && !cpus.is_subset(&above);
        match (root != *cgroup).then(|| self.cgroups.configured(&root).map(is_narrower)) {
            Some(Ok(true)) => {}
            Some(Err(error)) if !error.is_gone() => return OrderOutcome::Failed(error.to_string().into()),
            _ => return self.set_one(cgroup, cpus),
        }
        match (self.set_one(&root, cpus), self.set_one(cgroup, cpus)) {
            (failure @ (OrderOutcome::Failed(_) | OrderOutcome::Unsaved(_)), _) => failure,
            (above, OrderOutcome::Unneeded) => above,
            (_, own) => own,
        }
    }

    /// Lifts the CFS quota of a container and of its pod, as kubelet's static policy does for an owner.
    pub(super) fn lift_quota(&mut self, cgroup: &CgroupPath) -> Result<(), Text> {
        let root = cgroup_path::container_root(cgroup).ok_or("only a container's quota is ever lifted")?;
        let pod = cgroup_path::parent(&root).filter(|above| matches!(cgroup_path::classify(above), CgroupKind::Pod(_)));
        let subgroup = Some(cgroup).filter(|&cgroup| *cgroup != root);
        subgroup.into_iter().chain([&root]).chain(&pod).try_for_each(|cgroup| self.set_quota(cgroup, None))
    }

    /// Sets the CFS quota to `cpus` whole CPUs, or lifts it for `None`. cgroup v2 only.
    pub(super) fn set_quota(&mut self, cgroup: &CgroupPath, cpus: Option<usize>) -> Result<(), Text> {
        let systemd_update = self.update_systemd(cgroup, Property::Quota(cpus));
        let value = cpus.map_or_else(|| "max".to_owned(), |cpus| format!("{} {QUOTA_PERIOD}", cpus * QUOTA_PERIOD));
        match self.write_file(cgroup, "cpu.max", &value) {
            Err(error) if error.is_gone() => Ok(()),
            Err(error) => Err(error.to_string().into()),
            Ok(()) => systemd_update.map(drop),
        }
    }

    /// Sets one cgroup's cpuset, in systemd and in `cpuset.cpus`.
    fn set_one(&mut self, cgroup: &CgroupPath, cpus: &CpuSet) -> OrderOutcome {
        let was_already_set = match self.cgroups.configured(cgroup) {
            Err(error) if error.is_gone() => return OrderOutcome::Unneeded,
            configured => configured.is_ok_and(|configured| configured == *cpus),
        };
        // Update systemd first, or a reload in between would undo the write. systemd also enables the controller.
        let systemd_update = self.update_systemd(cgroup, Property::AllowedCpus(cpus));
        let mut written =
            if was_already_set { Ok(()) } else { self.write_file(cgroup, "cpuset.cpus", &cpus.to_string()) };
        // A container in its own cgroup namespace may not write its own cpuset, so wait for systemd to write it.
        if written.as_ref().is_err_and(is_forbidden)
            && systemd_update == Ok(SystemdUpdate::Applied)
            && self.wait_for_cpuset(cgroup, cpus)
        {
            written = Ok(());
        }
        let is_gone = || self.cgroups.dir(cgroup).join("cgroup.procs").try_exists().is_ok_and(|exists| !exists);
        match (written, systemd_update) {
            (Err(_), _) | (_, Err(_)) if is_gone() => OrderOutcome::Unneeded,
            (Err(error), _) => OrderOutcome::Failed(error.to_string().into()),
            (Ok(()), Err(error)) => {
                OrderOutcome::Unsaved(format!("the cgroup has it, but systemd was not told: {error}").into())
            }
            (Ok(()), Ok(_)) if was_already_set => OrderOutcome::Unneeded,
            (Ok(()), Ok(_)) => OrderOutcome::Written,
        }
    }

    fn write_file(&self, cgroup: &CgroupPath, name: &str, value: &str) -> Result<(), InputError> {
        let path = self.cgroups.dir(cgroup).join(name);
        let file = OpenOptions::new().write(true).truncate(true).open(&path);
        file.and_then(|mut file| file.write_all(value.as_bytes())).map_err(|error| InputError::io(&path, error))
    }

    /// Polls until the cgroup's cpuset is `cpus`. Returns false on timeout.
    fn wait_for_cpuset(&self, cgroup: &CgroupPath, cpus: &CpuSet) -> bool {
        (0..SYSTEMD_POLLS).any(|_| {
            thread::sleep(SYSTEMD_POLL_PERIOD);
            self.cgroups.configured(cgroup).is_ok_and(|configured| configured == *cpus)
        })
    }

    /// Sets `property` on the cgroup's unit, if the cgroup is a scope or a slice and there is a socket.
    fn update_systemd(&mut self, cgroup: &CgroupPath, property: Property) -> Result<SystemdUpdate, Text> {
        let unit = cgroup
            .raw()
            .rsplit('/')
            .next()
            .filter(|name| name.strip_suffix(".scope").or(name.strip_suffix(".slice")).is_some());
        let (Some(socket), Some(unit)) = (self.socket, unit) else { return Ok(SystemdUpdate::NotNeeded) };
        let described = |error: &dyn std::fmt::Display| Text::from(format!("{}: {error}", socket.display()));
        let systemd = self.systemd.get_or_insert_with(|| Systemd::connect(socket).map_err(|error| described(&error)));
        let answer = systemd.as_mut().map_err(|error| error.clone())?.set(unit, property);
        match answer {
            Ok(SystemdReply::Done) => Ok(SystemdUpdate::Applied),
            // The cgroup only looks like a unit, or the unit has just stopped, so no reload will touch it.
            Ok(SystemdReply::NoSuchUnit) => Ok(SystemdUpdate::NotNeeded),
            Ok(SystemdReply::Refused(why)) => Err(described(&why)),
            Err(error) => {
                *systemd = Err(described(&error));
                Err(described(&error))
            }
        }
    }
}

fn is_forbidden(error: &InputError) -> bool {
    matches!(&error.problem, Problem::Io(error) if error.raw_os_error() == Some(libc::EPERM))
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn each_write_has_the_outcome_that_the_cgroup_gives() {
        let root = tempfile::tempdir().unwrap();
        fs::write(root.path().join("cgroup.controllers"), "cpuset").unwrap();
        let cgroups = Cgroupfs::open(root.path()).unwrap();
        let path = |digit: &str, suffix| CgroupPath::from(format!("/kubepods/podu/{}{suffix}", digit.repeat(64)));
        let [plain, scope, no_controller, gone] = [path("a", ""), path("b", ".scope"), path("c", ""), path("d", "")];
        let subgroup = cgroup_path::runtime_subgroup(&plain);
        for cgroup in [&plain, &subgroup, &scope, &no_controller] {
            fs::create_dir_all(cgroups.dir(cgroup)).unwrap();
            fs::write(cgroups.dir(cgroup).join("cgroup.procs"), "").unwrap();
        }
        for cgroup in [&plain, &subgroup, &scope] {
            fs::write(cgroups.dir(cgroup).join("cpuset.cpus"), "0-11").unwrap();
        }
        let socket = root.path().join("no-systemd");
        let mut writer = Writer::new(&cgroups, Some(&socket));
        for (cgroup, cpus, outcome) in [
            (&plain, "8-9", "Written"),
            (&subgroup, "2-3", "Written"),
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
        for cgroup in [&plain, &subgroup, &scope] {
            assert_eq!(cgroups.configured(cgroup).unwrap().to_string(), "2-3");
        }
        // With its scope's cpuset unknown, a write to the child may have no effect.
        fs::write(cgroups.dir(&plain).join("cpuset.cpus"), "torn").unwrap();
        assert!(matches!(writer.set(&subgroup, &"4-5".parse().unwrap()), OrderOutcome::Failed(_)));
    }
}
