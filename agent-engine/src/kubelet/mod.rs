//! What kubelet writes down: its configuration and its state files.

pub mod config;
