//! The only code that changes the cpuset or quota of a container or a `QoS` slice, in the cgroup or in systemd. Every call blocks.

use std::fs::OpenOptions;
use std::io::{self, ErrorKind, Write};
use std::path::Path;
use std::thread;
use std::time::Duration;

use agent_engine::cgroup_path::{self, CgroupKind};
use agent_engine::cpuset::CpuSet;
use agent_engine::enforce::{OrderOutcome, OwnMasks};
use agent_engine::ids::CgroupPath;
use agent_engine::quantity::Quantity;
use agent_engine::text::Text;

use super::masks;
use crate::sources::cgroups::Cgroupfs;
use crate::sources::{optional, read_value};
use crate::systemd::{self, Property, Systemd, SystemdReply};
use cli_common::input::{InputError, Problem};

/// systemd replies first and writes the cgroup afterwards, so the cgroup is polled for up to two seconds.
const SYSTEMD_POLLS: u32 = 200;
const SYSTEMD_POLL_PERIOD: Duration = Duration::from_millis(10);
/// Kubelet's default CFS period, in microseconds.
const QUOTA_PERIOD: u128 = 100_000;
/// systemd keeps a quota in steps of this share of a CPU.
const QUOTA_STEP_MILLI: u128 = 10;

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
    systemd: Option<io::Result<Systemd>>,
}

impl<'a> Writer<'a> {
    /// Makes a writer of cpusets. With `socket`, each write also goes to systemd, which would otherwise restore its own
    /// value on a reload.
    pub(super) fn new(cgroups: &'a Cgroupfs, socket: Option<&'a Path>) -> Self {
        Self { cgroups, socket, systemd: None }
    }

    /// Sets the cpuset of a container or a `QoS` slice, and keeps its threads' pins.
    pub(super) fn set(&mut self, cgroup: &CgroupPath, cpus: &CpuSet) -> OrderOutcome {
        let slice = || cgroup_path::is_qos_slice(cgroup).then(|| cgroup.clone());
        let Some(root) = cgroup_path::container_root(cgroup).or_else(slice).filter(|_| !cpus.is_empty()) else {
            return OrderOutcome::Failed(
                "only the cpuset of a container or a QoS slice is written, and never an empty one".into(),
            );
        };
        let outcome = self.keeping_masks(&root, |writer| writer.set_with_scope(&root, cgroup, cpus));
        // A cpuset that its parent leaves no CPU of gets the parent's.
        match optional(self.cgroups.effective(cgroup)) {
            _ if matches!(outcome, OrderOutcome::Failed(_)) || !self.cgroups.is_mounted() => outcome,
            Ok(Some(effective)) if !effective.is_subset(cpus) => {
                OrderOutcome::Failed(format!("it is written, and the kernel gives the cgroup {effective}").into())
            }
            Ok(_) => outcome,
            Err(error) => OrderOutcome::Failed(error.to_string().into()),
        }
    }

    /// Gives a `QoS` slice every CPU again, and has systemd forget its `AllowedCPUs`.
    pub(super) fn reset_slice(&mut self, slice: &CgroupPath, online: &CpuSet) -> Result<(), Text> {
        match self.set(slice, online) {
            OrderOutcome::Failed(error) | OrderOutcome::Unsaved(error) => Err(error),
            _ => self.update_systemd(slice, &[Property::AllowedCpus(&CpuSet::new())]).map(drop),
        }
    }

    /// Runs `write`, and then sets the masks below `root` that the kernel reset or missed.
    pub(super) fn keeping_masks<T>(&mut self, root: &CgroupPath, write: impl FnOnce(&mut Self) -> T) -> T {
        let before = masks::read(self.cgroups, root);
        let outcome = write(self);
        let restored = before.and_then(|before| {
            let mut own = OwnMasks::default();
            own.update(&before);
            masks::restore(self.cgroups, root, &own, &before)
        });
        if let Err(error) = restored {
            tracing::warn!("threads may have the wrong affinity masks: {error}");
        }
        outcome
    }

    /// Sets a cpuset, first setting that of the container's scope, `root`, if that lacks any of `cpus`.
    fn set_with_scope(&mut self, root: &CgroupPath, cgroup: &CgroupPath, cpus: &CpuSet) -> OrderOutcome {
        // crun keeps the cpuset in a child of the scope, and a child gets no CPU that its parent lacks.
        let is_narrower = |above: CpuSet| !above.is_empty() && !cpus.is_subset(&above);
        match (root != cgroup).then(|| self.cgroups.configured(root).map(is_narrower)) {
            Some(Ok(true)) => {}
            Some(Err(error)) if !error.is_gone() => return OrderOutcome::Failed(error.to_string().into()),
            _ => return self.set_one(cgroup, cpus),
        }
        match (self.set_one(root, cpus), self.set_one(cgroup, cpus)) {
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
        // The pod first, since a refused shrink leaves the quota there.
        pod.iter().chain([&root]).chain(subgroup).try_for_each(|cgroup| self.set_quota(cgroup, None))
    }

    /// Sets the CFS quota to `cpus`, or lifts it for `None`. cgroup v2 only.
    pub(super) fn set_quota(&mut self, cgroup: &CgroupPath, cpus: Option<Quantity>) -> Result<(), Text> {
        let systemd_update = self.update_systemd(cgroup, &[Property::Quota(cpus)]);
        let value = cpus
            .map_or_else(|| "max".to_owned(), |cpus| format!("{} {QUOTA_PERIOD}", cpus.milli() * QUOTA_PERIOD / 1000));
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
        let systemd_update = self.set_allowed_cpus(cgroup, cpus);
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

    /// Sets the unit's `AllowedCPUs` and keeps its quota, which systemd then writes from its own record too.
    ///
    /// That record can be wrong: crun 1.11 to 1.21 gives an overflowing one for no quota, which becomes 1% of a CPU.
    fn set_allowed_cpus(&mut self, cgroup: &CgroupPath, cpus: &CpuSet) -> Result<SystemdUpdate, Text> {
        let (cgroups, text) = (self.cgroups, |error: InputError| Text::from(error.to_string()));
        let quota =
            || optional(cgroups.own_quota(cgroup)).map(|quota| quota.flatten().map(|quota| quota.cpus)).map_err(text);
        let written: Option<String> = optional(read_value(&cgroups.dir(cgroup).join("cpu.max"))).map_err(text)?;
        let before = quota()?;
        let properties = [Property::AllowedCpus(cpus), Property::Quota(None)];
        let is_unlimited = written.is_some() && before.is_none();
        let update = self.update_systemd(cgroup, &properties[..=usize::from(is_unlimited)])?;
        // A larger change of a quota is kubelet's, for a resize.
        let is_systemds = |after: Quantity| {
            before.is_none_or(|before| before != after && before.milli().abs_diff(after.milli()) <= QUOTA_STEP_MILLI)
        };
        if let Some(written) = written.filter(|_| update == SystemdUpdate::Applied)
            && quota()?.is_some_and(is_systemds)
        {
            self.write_file(cgroup, "cpu.max", &written).map_err(text)?;
        }
        Ok(update)
    }

    /// Writes `value` to one of the cgroup's files.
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

    /// Sets `properties` on the cgroup's unit, if the cgroup is a scope or a slice and there is a socket.
    fn update_systemd(&mut self, cgroup: &CgroupPath, properties: &[Property]) -> Result<SystemdUpdate, Text> {
        let unit = cgroup
            .raw()
            .rsplit('/')
            .next()
            .filter(|name| name.strip_suffix(".scope").or(name.strip_suffix(".slice")).is_some());
        let (Some(socket), Some(unit)) = (self.socket, unit) else { return Ok(SystemdUpdate::NotNeeded) };
        let described = |error: &dyn std::fmt::Display| Text::from(format!("{}: {error}", socket.display()));
        let systemd = self.systemd.get_or_insert_with(|| Systemd::connect(socket));
        let answer = match systemd {
            Ok(systemd) => systemd.set(unit, properties).and_then(|reply| systemd.flush().map(|_| reply)),
            Err(error) if error.kind() == ErrorKind::PermissionDenied => Ok(SystemdReply::Refused(described(error))),
            Err(error) => return Err(described(error)),
        };
        match answer {
            Ok(SystemdReply::Done) => Ok(SystemdUpdate::Applied),
            // The cgroup only looks like a unit, or the unit has just stopped, so no reload will touch it.
            Ok(SystemdReply::NoSuchUnit) => Ok(SystemdUpdate::NotNeeded),
            Ok(SystemdReply::Refused(why)) => {
                systemd::note_refusal(&why);
                Ok(SystemdUpdate::NotNeeded)
            }
            Err(error) => {
                let why = described(&error);
                *systemd = Err(error);
                Err(why)
            }
        }
    }
}

/// Whether a write failed with `EPERM`.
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

    #[test]
    fn where_systemd_refuses_the_cgroup_is_written_and_nothing_is_left_to_retry() {
        let node = crate::enforce::test_node::TestNode::with(&[]);
        let scope = CgroupPath::from(format!("/kubepods/podu/{}.scope", "a".repeat(64)));
        node.0.write(&format!("cgroup{scope}/cgroup.procs"), "");
        node.0.write(&format!("cgroup{scope}/cpuset.cpus"), "0-7");
        let (cgroups, socket) = (node.cgroups(), node.path("systemd"));
        let systemd = std::os::unix::net::UnixListener::bind(&socket).unwrap();
        let refusing = thread::spawn(move || {
            let mut client = systemd.accept().unwrap().0;
            client.write_all(b"REJECTED\r\n").map(|()| client)
        });
        assert_eq!(Writer::new(&cgroups, Some(&socket)).set(&scope, &"2-3".parse().unwrap()), OrderOutcome::Written);
        refusing.join().unwrap().unwrap();
    }
}
