//! Copies the view for its readers, touching only what has changed.

use std::sync::Arc;

use agent_engine::view::{NodeView, sync_map};

/// A double buffer of published views. Only a slow reader still holds the older copy when it is reused.
#[derive(Default)]
pub(super) struct ViewBuffer {
    older: Arc<NodeView>,
    newer: Arc<NodeView>,
}

impl ViewBuffer {
    /// Returns a copy of `view`, reusing the unchanged parts of the older buffer. It takes the view's activity.
    pub(super) fn copy_of(&mut self, view: &mut NodeView) -> Arc<NodeView> {
        std::mem::swap(&mut self.older, &mut self.newer);
        let copy = Arc::make_mut(&mut self.newer);
        let (mut pods, mut containers) = (std::mem::take(&mut copy.pods), std::mem::take(&mut copy.containers));
        sync_map(&mut pods, view.pods.iter());
        sync_map(&mut containers, view.containers.iter());
        // The query time identifies a pod-resources reply, so the contents need no comparison.
        let asked = view.pod_resources.as_ref().map(|pod_resources| pod_resources.asked);
        let pod_resources = copy.pod_resources.take().filter(|old| Some(old.asked) == asked);
        let assignments = copy.assignments.take().filter(|old| Some(old) == view.assignments.as_ref());
        *copy = NodeView {
            pods,
            containers,
            pod_resources: pod_resources.or_else(|| view.pod_resources.clone()),
            assignments: assignments.or_else(|| view.assignments.clone()),
            node: view.node.clone(),
            topology: view.topology.clone(),
            isolated: view.isolated.clone(),
            qos_slices: view.qos_slices.clone(),
            kubelet: view.kubelet.clone(),
            checkpoint_fault: view.checkpoint_fault.clone(),
            allocated: Arc::clone(&view.allocated),
            sources: view.sources.clone(),
            unverifiable: view.unverifiable.clone(),
            unknown_pod_cgroup: view.unknown_pod_cgroup.clone(),
            activity: std::mem::take(&mut view.activity),
            quietness: view.quietness.clone(),
            notices: view.notices.clone(),
            devices: view.devices.clone(),
            free_memory: view.free_memory.clone(),
            tracing_refused: view.tracing_refused.clone(),
            write_method: view.write_method.clone(),
            other_authorities: view.other_authorities.clone(),
            lagging_authorities: view.lagging_authorities.clone(),
            ..*view
        };
        Arc::clone(&self.newer)
    }
}

#[cfg(test)]
mod tests {
    use agent_engine::time::Timestamp;
    use agent_engine::view::{Assignments, PodResourcesAnswer};

    use super::*;

    #[test]
    fn each_copy_is_the_view_as_it_was_even_for_a_slow_reader() {
        let (mut buffer, mut view, mut kept) = (ViewBuffer::default(), NodeView::default(), Vec::new());
        for step in 0..40_i64 {
            let name = || format!("{}", step % 7);
            if view.pods.remove(name().as_str()).is_none() {
                view.pods.insert(name().into(), Arc::default());
            }
            Arc::make_mut(view.containers.entry(name().into()).or_default()).cgroup = format!("/{step}").into();
            let cpus = || (step / 3).to_string().parse().unwrap();
            let asked = Timestamp::from_second(step / 3).unwrap();
            view.pod_resources =
                (step % 11 != 0).then(|| PodResourcesAnswer { asked, containers: Vec::new(), allocatable: cpus() });
            view.assignments = (step % 13 != 0).then(|| Assignments { shared: cpus(), ..Assignments::default() });

            let copy = buffer.copy_of(&mut view);
            assert_eq!(*copy, view);
            kept.extend((step % 5 == 0).then(|| (copy, view.clone())));
        }
        assert!(kept.iter().all(|(copy, then)| **copy == *then));
    }
}
