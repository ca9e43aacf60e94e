//! The kernel probes.
#![no_std]
