//! Types shared by the probes and user space.
#![no_std]
