//! The mutating webhook.
