//! Adds the sidecar to a pod, and takes it out again.
