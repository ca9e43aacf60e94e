//! Gets a machine ready to work on pinwarden, and says how far it has got. It compiles in seconds, so that downloads
//! can run while `xtask`, which needs the engine, is still being built.

pub mod apt;
pub mod cache;
pub mod cargo;
pub mod dirs;
pub mod process;
pub mod progress;
pub mod steps;
pub mod tools;
