//! The allocator's predictions, against what kubelet does.

mod options;
mod plan;
mod random;

pub(super) use self::options::with_random_options;
use self::random::compare;
use crate::lab::{Kubelet, Scenario};

const STEPS: usize = 16;
const SINGLE_NODE: Kubelet = Kubelet::STATIC.options(&["full-pcpus-only"]).topology("single-numa-node", "container");
const DISTRIBUTED: Kubelet =
    Kubelet::STATIC.options(&["distribute-cpus-across-numa"]).topology("best-effort", "container");
const POD_SCOPE: Kubelet = Kubelet::STATIC
    .options(&["prefer-align-cpus-by-uncorecache", "strict-cpu-reservation"])
    .topology("restricted", "pod");
const SPREAD: Kubelet = Kubelet::STATIC
    .options(&["distribute-cpus-across-cores"])
    .gates(&["CPUManagerPolicyAlphaOptions"])
    .reserved("")
    .extra("kubeReserved: {cpu: 1500m}");

pub const SCENARIOS: &[Scenario] = &[
    Scenario::new("admission-packed", |lab| compare(lab, 1, STEPS, "11")),
    Scenario::new("admission-single-numa-node", |lab| compare(lab, 2, STEPS, "11")).kubelet(SINGLE_NODE),
    Scenario::new("admission-distributed", |lab| compare(lab, 3, STEPS, "11")).kubelet(DISTRIBUTED),
    Scenario::new("admission-pod-scope", |lab| compare(lab, 4, STEPS, "11")).kubelet(POD_SCOPE),
    Scenario::new("admission-spread", |lab| compare(lab, 5, STEPS, "10500m")).kubelet(SPREAD),
    Scenario::new("admission-plan-refused", plan::refused),
    Scenario::new("admission-plan-claimed", plan::claimed).kubelet(Kubelet::CLAIMS_RESIZES),
];
