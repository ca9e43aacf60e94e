//! Keeps threads' affinity masks across a cpuset write.
//!
//! A write resets each mask to the whole cpuset: all masks before Linux 6.2, and later those that were inherited from
//! `isolcpus`. So the masks are read before the write, and those that the kernel is seen to have reset are set again.
//!
//! A write can also miss a thread that is forked during it: `css_task_iter` has passed the end of the cgroup's list
//! before the parent's mask changes. That *stray* keeps the old mask, outside its cpuset, until the cpuset next changes.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::cpuset::{CPU_LIMIT, CpuSet};
use crate::ids::{CgroupPath, Pid};

/// A thread as it is now.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ThreadMask {
    pub id: Pid,
    pub cgroup: CgroupPath,
    /// Its cgroup's effective cpuset.
    pub cpuset: CpuSet,
    pub mask: CpuSet,
}

/// Threads of one cgroup, and the mask that they had before any write of ours.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct FoundMask {
    pub cgroup: CgroupPath,
    /// Empty if they had the whole cpuset.
    pub mask: CpuSet,
    pub threads: Vec<Pid>,
}

/// The masks that threads had of their own, and the CPUs that a displaced thread must stay off.
#[derive(Clone, Debug, Default)]
pub struct OwnMasks {
    pub found: Vec<FoundMask>,
    pub isolated: CpuSet,
}

impl OwnMasks {
    /// Records each thread's affinity mask before a cpuset write. If an earlier write of ours narrowed or reset a mask,
    /// the original stays on record.
    pub fn update(&mut self, threads: &[ThreadMask]) {
        let known = self.by_thread();
        let mut groups = BTreeMap::<_, Vec<_>>::new();
        for thread in threads {
            let explains = |group: &&FoundMask| self.fit(&group.mask, &thread.cpuset) == thread.mask;
            let earlier = if let Some(&group) = known.get(&thread.id) {
                Some(group).filter(|group| explains(group) || thread.mask == thread.cpuset)
            } else {
                // A new thread has inherited its mask, most likely from one in the same cgroup.
                let parents = self.found.iter().filter(explains);
                parents.max_by_key(|group| (group.cgroup == thread.cgroup, group.threads.len()))
            };
            let own = if thread.mask == thread.cpuset { &CpuSet::new() } else { &thread.mask };
            let mask = earlier.map_or(own, |group| &group.mask);
            groups.entry((&thread.cgroup, mask.words().to_vec())).or_default().push(thread.id);
        }
        let group = |((cgroup, words), threads): ((&CgroupPath, Vec<u64>), _)| FoundMask {
            cgroup: cgroup.clone(),
            mask: CpuSet::from_words(&words),
            threads,
        };
        self.found = groups.into_iter().map(group).collect();
    }

    /// Whether any thread has an affinity mask of its own.
    pub fn has_pins(&self) -> bool {
        self.found.iter().any(|group| !group.mask.is_empty())
    }

    /// The affinity masks to put back, given the threads `before` and `after` a cpuset write. One that a thread has
    /// changed since is left.
    pub fn to_restore(&self, before: &[ThreadMask], after: &[ThreadMask]) -> Vec<(Pid, CpuSet)> {
        let known = self.by_thread();
        let before: BTreeMap<_, _> = before.iter().map(|thread| (thread.id, &thread.mask)).collect();
        let restore = |thread: &ThreadMask| {
            // A thread that was born during the write gets its cgroup's mask, if there is only one.
            let only_group = || {
                let mut groups = self.found.iter().filter(|group| group.cgroup == thread.cgroup);
                groups.next().filter(|_| groups.next().is_none())
            };
            let wanted = self.fit(&known.get(&thread.id).copied().or_else(only_group)?.mask, &thread.cpuset);
            let is_kernels = thread.mask == thread.cpuset
                || before.get(&thread.id).is_some_and(|&mask| mask & &thread.cpuset == thread.mask);
            (is_kernels && wanted != thread.mask).then_some((thread.id, wanted))
        };
        after.iter().filter_map(restore).collect()
    }

    /// The threads that a cpuset write missed, each with the affinity mask that brings it into its cpuset.
    pub fn strays(&self, before: &[ThreadMask], after: &[ThreadMask]) -> Vec<(Pid, CpuSet)> {
        let known = self.by_thread();
        // An older thread only looks like a stray, when it or its cpuset changed between the two reads.
        let is_stray = |thread: &&ThreadMask| !thread.mask.is_subset(&thread.cpuset) && !known.contains_key(&thread.id);
        let mask_for = |stray: &ThreadMask| {
            let parent = before.iter().find(|parent| parent.cgroup == stray.cgroup && parent.mask == stray.mask);
            match parent.and_then(|parent| known.get(&parent.id)).filter(|group| !group.mask.is_empty()) {
                Some(pinned) => self.fit(&pinned.mask, &stray.cpuset),
                // Every CPU, not the cpuset: from Linux 6.2 the kernel would keep that as a pin when the cpuset grows.
                None => CpuSet::from_words(&[u64::MAX; (CPU_LIMIT / u64::BITS) as usize]),
            }
        };
        after.iter().filter(is_stray).map(|stray| (stray.id, mask_for(stray))).collect()
    }

    /// The affinity mask to give a thread whose own was `mask`: the part of it in `cpuset`. If there is none, it is
    /// `cpuset`, less the isolated CPUs if the thread had kept off them and other CPUs remain.
    fn fit(&self, mask: &CpuSet, cpuset: &CpuSet) -> CpuSet {
        let avoided = if mask.is_empty() || mask.intersects(&self.isolated) { &CpuSet::new() } else { &self.isolated };
        [mask & cpuset, cpuset - avoided].into_iter().find(|cpus| !cpus.is_empty()).unwrap_or_else(|| cpuset.clone())
    }

    /// Each recorded affinity mask, by thread.
    fn by_thread(&self) -> BTreeMap<Pid, &FoundMask> {
        self.found.iter().flat_map(|group| group.threads.iter().map(move |&id| (id, group))).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::alloc::testing::cpus;

    /// Threads 1, 2 and so on of one cgroup, with these masks.
    fn threads(cpuset: &str, masks: &[&str]) -> Vec<ThreadMask> {
        let thread = |(id, mask): (_, &&str)| ThreadMask {
            id: Pid(id),
            cgroup: "/unit".into(),
            cpuset: cpus(cpuset),
            mask: cpus(mask),
        };
        (1..).zip(masks).map(thread).collect()
    }

    /// The masks to set after a write, each as `THREAD:CPUS`.
    fn write(own: &mut OwnMasks, before: &[ThreadMask], after: &[ThreadMask]) -> Vec<String> {
        own.update(before);
        own.to_restore(before, after).iter().map(|(id, mask)| format!("{id}:{mask}")).collect()
    }

    #[test]
    fn only_masks_that_the_kernel_reset_and_that_still_fit_are_set() {
        let before = threads("2-5", &["2-5", "3", "3-4", "5"]);
        let reset = threads("2-3", &["2-3"; 4]);
        assert_eq!(write(&mut OwnMasks::default(), &before, &reset), ["2:3", "3:3"]);
        let kept_or_pinned_again = threads("2-3", &["2-3", "3", "2", "2-3"]);
        assert!(write(&mut OwnMasks::default(), &before, &kept_or_pinned_again).is_empty());
    }

    #[test]
    fn a_thread_that_the_write_missed_is_brought_into_its_cpuset() {
        let strays = |before: &[ThreadMask], after: &[ThreadMask]| {
            let mut own = OwnMasks::default();
            own.update(before);
            own.strays(before, after).iter().map(|(id, mask)| format!("{id}:{mask}")).collect::<Vec<_>>()
        };
        let every_cpu = format!("0-{}", CPU_LIMIT - 1);
        // Threads 3 and 4 are children of 1 and 2 that were missed. Thread 5 is new too, and has pinned itself.
        let before = threads("0-11", &["0-11", "3-6"]);
        let after = threads("2-4", &["2-4", "3-4", "0-11", "3-6", "2"]);
        assert_eq!(strays(&before, &after), [format!("3:{every_cpu}"), "4:3-4".into()]);
        // The runtime's first process joined the cgroup, and forked, after the first read.
        assert_eq!(strays(&[], &threads("4", &["4", "0-11"])), [format!("2:{every_cpu}")]);
        assert!(strays(&before, &threads("2-4", &["2-4", "6"])).is_empty());
    }

    #[test]
    fn the_host_stays_off_isolated_cpus_and_gets_its_masks_back() {
        let mut own = OwnMasks { isolated: cpus("6-11"), ..OwnMasks::default() };
        let (found, narrow) = (threads("0-11", &["0-5", "2", "0-11"]), "0-1,4-11");
        assert_eq!(write(&mut own, &found, &threads(narrow, &[narrow; 3])), ["1:0-1,4-5", "2:0-1,4-5"]);

        // Thread 3 has pinned itself meanwhile. The kernel keeps the masks that we set.
        let shielded = threads(narrow, &["0-1,4-5", "0-1,4-5", "7"]);
        assert_eq!(write(&mut own, &shielded, &threads("0-11", &["0-1,4-5", "0-1,4-5", "7"])), ["1:0-5", "2:2"]);
    }

    #[test]
    fn a_thread_that_was_born_under_a_narrowed_mask_gets_the_whole_one() {
        let mut own = OwnMasks::default();
        own.update(&threads("0-11", &["0-5"]));
        let shielded = threads("0-1,4-11", &["0-1,4-5"; 2]);
        assert_eq!(write(&mut own, &shielded, &threads("0-11", &["0-11"; 3])), ["1:0-5", "2:0-5", "3:0-5"]);
    }
}
