//! What the node controller, the detector and `kubelet-proxy` share.

pub(crate) mod admin;
pub(crate) mod client;
pub(crate) mod objects;
pub(crate) mod probe;
pub(crate) mod watch;
