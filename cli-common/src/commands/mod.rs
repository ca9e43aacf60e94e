//! The commands that need only files.

pub mod checkpoint;
pub mod replay;
pub mod simulate;
