//! Follows each resize through its stages.
