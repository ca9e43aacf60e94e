//! The node's record of promises and incidents.
