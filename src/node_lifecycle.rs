//! The companion node-lifecycle controller.
