//! Which cpusets and quotas `release` undoes, and the writes that do it.

use std::sync::Arc;

use agent_engine::alloc::pod_quota;
use agent_engine::cgroup_path::{self, CgroupKind};
use agent_engine::cpuset::CpuSet;
use agent_engine::enforce::{OrderOutcome, Store, Stored};
use agent_engine::ids::{CgroupPath, ContainerId, PodUid};
use agent_engine::judge::Exemptions;
use agent_engine::pod::Pod;
use agent_engine::quantity::Quantity;
use agent_engine::status::Subject;
use agent_engine::text::Text;
use cli_common::input::InputError;

use super::runtime::Runtime;
use super::{Pods, ReleaseFlags, Released, is_annotated};
use crate::enforce::writer::Writer;
use crate::sources::cgroups::Cgroupfs;

const USE_ALL: &str = "give --all to widen every container, with --exempt for the pods that others pin";

/// A container whose cpuset is to be widened.
struct Chosen {
    id: ContainerId,
    pod: PodUid,
    cgroup: CgroupPath,
    /// For an owner: the quota that kubelet would have given it, in CPUs.
    quota: Option<usize>,
}

/// Decides which cpusets to undo.
pub(super) struct CpusetRelease<'a> {
    pub stored: &'a Stored,
    pub flags: &'a ReleaseFlags,
    pub pods: &'a Pods,
    /// OpenShift's workload partitioning; `None` if kubelet's root is out of reach.
    pub is_partitioned: Option<bool>,
    /// Whether kubelet sets CFS quotas.
    pub has_quotas: bool,
    /// `None` where there is no NRI, through which alone the runtime learns of `manage`'s cpusets.
    pub runtime: Option<Result<Runtime, Text>>,
}

impl CpusetRelease<'_> {
    /// Resets each cpuset that is to be undone to `online`, restoring the CFS quota of former owners.
    pub(super) fn widen(
        &self,
        cgroups: &Cgroupfs,
        writer: &mut Writer,
        online: &CpuSet,
        released: &mut Released,
    ) -> Result<(), InputError> {
        if let Some(why) = self.why_unknown() {
            released.failures.push(why.into());
            return Ok(());
        }
        // Read every cpuset before writing any, since widening a child cgroup widens its scope too.
        let (mut chosen, mut slices) = (Vec::new(), Vec::new());
        for (_, cgroup) in cgroups.walk(&"/".into())? {
            if cgroup_path::is_qos_slice(&cgroup)
                && (self.flags.all || self.store().is_some_and(|store| store.slices().any(|slice| *slice == cgroup)))
            {
                slices.push(cgroup);
                continue;
            }
            let CgroupKind::Container { pod, id, .. } = cgroup_path::classify(&cgroup) else { continue };
            match cgroup_path::container_root(&cgroup).map(|_| cgroups.configured(&cgroup)) {
                Some(Ok(cpus)) if cpus.is_empty() => {}
                // A partition cannot have every CPU, and the kernel would invalidate it.
                Some(Ok(cpus)) if self.should_widen(&pod, &cpus, online) && !has_partition(cgroups, &cgroup) => {
                    let had_quota =
                        self.has_quotas && self.store().is_some_and(|store| store.gave_exclusively(&pod, &cpus));
                    chosen.push(Chosen { id, pod, cgroup, quota: had_quota.then(|| cpus.len()) });
                }
                Some(Ok(_)) => released.left_alone += 1,
                Some(Err(error)) if !error.is_gone() => released.failures.push(error.to_string().into()),
                _ => {}
            }
        }
        released.failures.extend(slices.iter().filter_map(|slice| writer.reset_slice(slice, online).err()));
        for container in chosen {
            match self.widen_one(&container, cgroups, writer, online) {
                Ok(()) => released.containers += 1,
                Err(error) => released.failures.push(error),
            }
        }
        Ok(())
    }

    /// Undoes one container's quota and cpuset: in the cgroups, in systemd and in the runtime's record.
    fn widen_one(
        &self,
        container: &Chosen,
        cgroups: &Cgroupfs,
        writer: &mut Writer,
        online: &CpuSet,
    ) -> Result<(), Text> {
        let Chosen { id, cgroup, quota, .. } = container;
        let (pod, root) =
            (self.pod(&container.pod), cgroup_path::container_root(cgroup).unwrap_or_else(|| cgroup.clone()));
        // Restore the quota first: only the cpuset limited this container's CPU use.
        if let Some(cpus) = *quota {
            writer.set_quota(cgroup, Some(Quantity::from_whole(cpus)))?;
            if let Some((above, pod)) = cgroup_path::parent(&root).zip(pod) {
                writer.set_quota(&above, Some(pod_quota(pod)))?;
            }
        }
        if let OrderOutcome::Failed(error) | OrderOutcome::Unsaved(error) = writer.set(cgroup, online) {
            return Err(error);
        }
        // Pause containers have no record, and a pod that is ending gets no more resizes.
        let is_reported = |pod: &Pod| {
            pod.reports().filter_map(|report| report.container_id.as_ref()).any(|known| known.raw().ends_with(id.raw()))
        };
        let Some(runtime) =
            self.runtime.as_ref().filter(|_| pod.is_some_and(|pod| is_reported(pod) && !pod.is_ending()))
        else {
            return Ok(());
        };
        let updated =
            writer.keeping_masks(&root, |_| runtime.as_ref().map_err(Clone::clone)?.update(id, online, *quota));
        updated.or_else(
            |error| if cgroups.populated(&root).is_ok_and(|has_tasks| has_tasks) { Err(error) } else { Ok(()) },
        )
    }

    /// The pod with this UID, if the API server listed it.
    fn pod(&self, uid: &PodUid) -> Option<&Arc<Pod>> {
        self.pods.iter().flatten().find(|pod| pod.kubelet_uid() == *uid)
    }

    /// Why the cpusets to undo cannot be identified, if there may be any.
    fn why_unknown(&self) -> Option<String> {
        let needs_pods = !self.flags.exempt.is_empty() || (self.flags.all && self.is_partitioned == Some(true));
        match (self.stored, self.pods) {
            (_, Err(why)) if needs_pods && (self.flags.all || self.store().is_some()) => {
                Some(format!("no cpuset was changed, since the pods to leave alone are not known: {why}"))
            }
            _ if self.flags.all => None,
            (Stored::Damaged(why), _) => Some(format!("no cpuset was changed: {why}; {USE_ALL}")),
            (Stored::Absent, Ok(pods)) if pods.iter().any(|pod| is_annotated(pod)) => {
                Some(format!("pods have manage's annotations, and its store is not in --state-dir; {USE_ALL}"))
            }
            _ => None,
        }
    }

    /// `manage`'s store, if it could be read.
    fn store(&self) -> Option<&Store> {
        if let Stored::Sound(store) = self.stored { Some(store) } else { None }
    }

    /// Whether to widen a container of pod `uid` whose cpuset is `cpus`.
    fn should_widen(&self, uid: &PodUid, cpus: &CpuSet, online: &CpuSet) -> bool {
        let pod = self.pod(uid);
        let is_exempt = |pod: &Arc<Pod>| {
            let subject = Subject { namespace: pod.metadata.namespace.clone(), ..Subject::default() };
            Exemptions(self.flags.exempt.clone()).covers(&subject, Some(pod))
        };
        if pod.is_some_and(is_exempt) || self.store().is_some_and(|store| !store.manages(uid)) {
            false
        } else if self.flags.all {
            match pod {
                Some(pod) => !pod.has_workload_target() || self.is_partitioned == Some(false),
                // The control plane's static pods can be missing from the API.
                None => self.is_partitioned != Some(true),
            }
        } else {
            // An earlier attempt may have widened the cgroup and failed to update systemd.
            self.store().is_some_and(|store| cpus == online || store.gave(uid, cpus))
        }
    }
}

/// Whether the cgroup or one below it is a cpuset partition.
fn has_partition(cgroups: &Cgroupfs, cgroup: &CgroupPath) -> bool {
    // A cgroup that cannot be read fails when it is written.
    cgroups.walk(cgroup).into_iter().flatten().any(|(_, one)| cgroups.is_partition(&one).is_ok_and(|is| is))
}
