//! The judge against a simulated node. Each fault is paired with a similar case in which nothing fires.

mod advisories;
mod authorities;
mod blind_spots;
mod bystanders;
mod cpusets;
mod crowds;
mod incidents;
mod node;
mod promises;
mod runs;
mod runtimes;
mod stalls;
mod threads;
