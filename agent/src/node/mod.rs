//! Keeps the node view up to date.
