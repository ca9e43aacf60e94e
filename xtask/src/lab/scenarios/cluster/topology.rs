//! The node's `NodeResourceTopology`, against a stand-in for its definition.

use agent_engine::status::FindingKind;
use anyhow::{Result, ensure};
use serde_json::{Value, json};

use crate::lab::scenarios::chart::release::{Release, define_resource};
use crate::lab::scenarios::enforce::nri::steps::{wait_for_nri, wait_for_promise};
use crate::lab::scenarios::enforce::steps::list;
use crate::lab::{APP, Lab, Pod, wait_until};

const RESOURCE: &str = "noderesourcetopologies.topology.node.k8s.io";

/// Proves that the `NodeResourceTopology` follows a pod's start and resize, is left to another publisher, and is
/// deleted by `helm uninstall`.
pub(super) fn is_published(lab: &Lab) -> Result<()> {
    define_resource(lab, "NodeResourceTopology", RESOURCE, "v1alpha2", "Cluster")?;
    let release = Release::install(
        lab,
        "mode=manage,manage.topologyPolicy=single-numa-node,publishTopology=true,hostNetwork=true",
    )?;
    wait_for_nri(lab)?;
    let available = || {
        let object = lab.get(&[RESOURCE, "node1"]).unwrap_or_default();
        list(&object["zones"]).iter().map(|zone| zone["resources"][0]["available"].clone()).collect::<Value>()
    };
    let wait_for_available =
        |cpus: [&str; 2]| wait_until(&format!("it offers {cpus:?}"), || Ok(available() == json!(cpus)));
    wait_for_available(["5", "6"])?;
    lab.run(&Pod::exclusive("du", 2, ""))?;
    wait_for_available(["3", "6"])?;
    lab.resize("du", 4)?;
    wait_for_available(["1", "6"])?;
    let free = |numa| lab.metrics()?.sum("pinwarden_free_cores", &[("numa", numa)]);
    ensure!(free("0")? < 1.0 && free("1")? > 2.0, "the free cores are wrong");

    lab.kubectl(&["patch", RESOURCE, "node1", "--type=merge", "--field-manager=rte", "--patch", r#"{"zones": []}"#])?;
    lab.resize("du", 2)?;
    wait_for_promise(lab, "du", APP, 2)?;
    lab.wait_for_finding("", FindingKind::TopologyUnpublished)?;
    ensure!(available() == json!([]), "it overwrote the other publisher");
    lab.kubectl(&["delete", RESOURCE, "node1"])?;
    wait_for_available(["3", "6"])?;

    release.uninstall()?;
    ensure!(lab.get(&[RESOURCE, "node1"]).is_err(), "the object is still there");
    Ok(())
}
