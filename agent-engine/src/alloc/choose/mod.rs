//! Which CPUs to take, by the `packed` or the `distributed` method.

pub(super) mod chooser;
pub(super) mod combination;
pub(super) mod distributed;
pub(super) mod packed;
pub(super) mod take;
