//! What a release ships, installed on the node as an operator would install it.

mod alerts;
mod binary;
mod gates;
pub(in crate::lab) mod plugin;
mod prometheus;
pub(in crate::lab) mod release;
mod variants;

use crate::lab::{Guest, Kubelet, Scenario};

pub const SCENARIOS: &[Scenario] = &[
    Scenario::new("chart-from-install-to-uninstall", alerts::from_install_to_uninstall)
        .kubelet(Kubelet::CLAIMS_RESIZES),
    Scenario::new("chart-wrong-kubelet-dir", alerts::wrong_kubelet_dir),
    Scenario::new("chart-least-privilege", variants::repairs),
    Scenario::new("chart-other-platforms", variants::other_platforms),
    Scenario::new("chart-manage", variants::manages_and_releases).on(Guest::Nri).kubelet(Kubelet::NONE),
    Scenario::new("chart-v1-least-privilege", variants::repairs).on(Guest::CgroupV1),
    Scenario::new("chart-resize-gates", gates::hold_a_resize).core(),
    Scenario::new("plugin-asks", plugin::asks)
        .kubelet(Kubelet::STATIC.options(&["full-pcpus-only"]).topology("single-numa-node", "container").reachable())
        .core(),
    Scenario::new("plugin-resizes", plugin::resizes).on(Guest::Nri).kubelet(Kubelet::NONE.reachable()),
    Scenario::new("dist-static-image", binary::static_image_from_plain_manifests),
    Scenario::new("dist-systemd-unit", binary::unit_allows_fanotify),
    Scenario::new("dist-installed-from-git", binary::installed_from_git_under_systemd),
];
