//! Compares each promise with what the node did.

mod exemptions;

pub use self::exemptions::{Exemptions, Selector, SelectorError};
