//! Adds the sidecar to pods: in a manifest on the command line, or by an admission webhook.

pub(crate) mod manifest;
pub(crate) mod pod;
pub(crate) mod webhook;
