//! Kubernetes Events on pods.
