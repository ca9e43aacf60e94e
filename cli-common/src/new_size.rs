//! The size that `plan` and `resize` are given.

use agent_engine::alloc::plan::Target;
use agent_engine::quantity::Quantity;

#[derive(clap::Args)]
pub struct NewSize {
    /// The container to resize [default: the pod's only one]
    #[arg(long, short, value_name = "NAME")]
    container: Option<String>,
    /// Its new CPU request, such as 4
    #[arg(long, value_name = "N", required_unless_present = "pod_cpus")]
    cpus: Option<Quantity>,
    /// The pod's own new CPU request, in spec.resources, instead
    #[arg(long, value_name = "N", conflicts_with_all = ["cpus", "container"])]
    pod_cpus: Option<Quantity>,
}

impl NewSize {
    /// What the flags resize: the whole pod, or one container.
    pub fn target(&self) -> Target {
        if self.pod_cpus.is_some() { Target::Pod } else { Target::Container(self.container.as_deref().map(Into::into)) }
    }

    /// The number of CPUs that the flags ask for.
    pub fn cpus(&self) -> Quantity {
        self.cpus.or(self.pod_cpus).unwrap_or_default()
    }
}
