//! Readers for the node's files and APIs.
