//! Tells from a cgroup's path whose it is.
