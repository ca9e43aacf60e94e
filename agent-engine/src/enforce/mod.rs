//! What `repair` and `manage` decide to write.
