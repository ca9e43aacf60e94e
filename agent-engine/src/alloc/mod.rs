//! The allocation engine: which exclusive CPUs a container gets.

pub mod eligibility;
mod misalignment;
#[cfg(test)]
mod testing;

pub use self::misalignment::{Misalignment, misalignment};
