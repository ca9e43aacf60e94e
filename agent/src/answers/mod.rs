//! The answers that both the command line and the listener for queries give, each as a value and as text.

pub(crate) mod diagnosis;
pub(crate) mod pod;
pub(crate) mod report;
