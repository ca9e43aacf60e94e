//! Allocation and resize of exclusive CPUs.
