//! Carries out what `repair` and `manage` decide.
