//! Kubernetes' formats and conventions.

pub(crate) mod duration;
pub(crate) mod feature_gates;
pub(crate) mod flags;
pub(crate) mod kubeconfig;
pub(crate) mod lease;
pub(crate) mod media_type;
pub(crate) mod protobuf;
pub(crate) mod quantity;
pub(crate) mod request;
pub(crate) mod status;
pub(crate) mod watch;
