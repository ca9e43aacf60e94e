//! Compares each promise with what the node did.
