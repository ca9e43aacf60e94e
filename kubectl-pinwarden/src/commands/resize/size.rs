//! A new CPU request, as it is read from and patched into a pod's spec or a template's.

use agent_engine::quantity::Quantity;
use k8s_openapi::api::core::v1::{Container, Pod, PodSpec, ResourceRequirements};
use serde_json::{Value, json};

pub(super) struct Size {
    /// `None` for the pod's own request.
    pub container: Option<String>,
    pub cpus: Quantity,
}

impl Size {
    /// Whether `spec` asks for this size. A request that is left out is the limit.
    pub(super) fn is_in(&self, spec: &PodSpec) -> bool {
        self.request_in(spec) == Some(self.cpus)
    }

    /// Whether this size is less than kubelet has granted. For the pod's own request, its spec stands for the grant.
    pub(super) fn is_below_grant_of(&self, pod: &Pod) -> bool {
        let granted = match &self.container {
            Some(name) => {
                let lists = pod.status.iter().flat_map(|all| [&all.container_statuses, &all.init_container_statuses]);
                let status = lists.flatten().flatten().find(|status| status.name == *name);
                status.and_then(|status| status.allocated_resources.as_ref()?.get("cpu")?.0.parse().ok())
            }
            None => pod.spec.as_ref().and_then(|spec| self.request_in(spec)),
        };
        granted.is_some_and(|cpus: Quantity| cpus > self.cpus)
    }

    /// The CPU request in `spec` of the container, or of the pod.
    fn request_in(&self, spec: &PodSpec) -> Option<Quantity> {
        let ResourceRequirements { requests, limits, .. } = match &self.container {
            Some(name) => find(spec, name)?.1.resources.as_ref()?,
            None => spec.resources.as_ref()?,
        };
        requests.iter().chain(limits).find_map(|list| list.get("cpu"))?.0.parse().ok()
    }

    /// The strategic merge patch for `spec`. `None` if it lacks the container.
    pub(super) fn patch(&self, spec: &PodSpec) -> Option<Value> {
        let amount = json!({"cpu": self.cpus.to_string()});
        let resources = json!({"requests": amount, "limits": amount});
        let Some(name) = &self.container else { return Some(json!({"resources": resources})) };
        Some(json!({find(spec, name)?.0: [{"name": name, "resources": resources}]}))
    }
}

/// The container called `name`, with the field that lists it.
fn find<'a>(spec: &'a PodSpec, name: &str) -> Option<(&'static str, &'a Container)> {
    let lists =
        [("containers", &spec.containers[..]), ("initContainers", spec.init_containers.as_deref().unwrap_or_default())];
    lists.into_iter().find_map(|(list, all)| Some((list, all.iter().find(|one| one.name == name)?)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_size_is_read_from_and_written_to_the_place_that_it_names() {
        let limited = |cpu| json!({"limits": {"cpu": cpu}});
        let spec = json!({
            "resources": limited("6"), "containers": [], "initContainers": [{"name": "side", "resources": limited("2000m")}],
        });
        let spec: PodSpec = serde_json::from_value(spec).unwrap();
        let size =
            |name: Option<&str>, cpus| Size { container: name.map(Into::into), cpus: Quantity::from_whole(cpus) };
        assert_eq!(
            [size(None, 6), size(Some("side"), 2), size(None, 2)].map(|one| one.is_in(&spec)),
            [true, true, false]
        );
        assert_eq!(size(None, 8).patch(&spec).unwrap()["resources"]["requests"]["cpu"], "8");
        assert_eq!(size(Some("side"), 3).patch(&spec).unwrap()["initContainers"][0]["resources"]["limits"]["cpu"], "3");
        assert_eq!(size(Some("other"), 3).patch(&spec), None);

        let status = json!({"initContainerStatuses": [{"name": "side", "allocatedResources": {"cpu": "3"}}]});
        let pod: Pod = serde_json::from_value(json!({"spec": spec, "status": status})).unwrap();
        let sizes = [size(Some("side"), 2), size(Some("side"), 3), size(None, 4), size(None, 8)];
        assert_eq!(sizes.map(|one| one.is_below_grant_of(&pod)), [true, false, true, false]);
    }
}
