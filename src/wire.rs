//! What Kubernetes clients and the apiserver say to each other.

pub(crate) mod lease;
pub(crate) mod protobuf;
pub(crate) mod request;
pub(crate) mod status;
