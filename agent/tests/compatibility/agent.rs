//! Tests the current HTTP routes while they serve a snapshot from an earlier release.

use std::time::Duration;

use crate::compare::{Keep, assert_kept};
use crate::release;
use crate::support::Agent;

#[test]
fn the_routes_answer_as_before() {
    for file in release::files("snapshots", ".json") {
        let (agent, released) = (Agent::serve(&release::text(&file), Duration::ZERO), release::json(&file));
        assert_kept(Keep::Everything, &released, &agent.private("/v1/snapshot"), &file);
        assert_kept(Keep::Everything, &released["view"], &agent.private("/v1/view"), &file);
        assert_eq!(agent.private("/v1/status")["at"], released["at"]);

        assert_eq!(agent.public("/readyz").0, 200);
        assert!(agent.public("/metrics").1.contains("\npinwarden_blind "));
        assert_eq!(agent.public("/healthz").0, 200);
        assert_eq!(agent.query("/v1/status", None).0, 200);
        assert_eq!(agent.public("/v1/status").0, 404);
    }
}
