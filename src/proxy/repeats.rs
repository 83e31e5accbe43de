//! Recognises a client that retries a rejected write by itself.
//!
//! kube-rs and fabric8 retry a 503 for minutes, with or without `Retry-After`. A write that a standby
//! decided on would then land after a failover.

use std::{
    collections::VecDeque,
    hash::{DefaultHasher, Hash, Hasher},
    sync::Mutex,
    time::Duration,
};

use http::Request;

use super::body;
use crate::{
    support::{clock::Instant, sync::lock},
    upstream::Payload,
};

/// The first retry comes after 5 ms in kube-rs, and after 100 ms in fabric8.
const RETRY_WINDOW: Duration = Duration::from_secs(1);
const MAX_REMEMBERED: usize = 1024;

/// The hashes of the latest rejected writes, each with its time.
#[derive(Default)]
pub(super) struct RejectedWrites(Mutex<VecDeque<(u64, Instant)>>);

impl RejectedWrites {
    /// Reads and drops the body of a rejected write. Returns whether the same write has just been
    /// rejected before.
    pub(super) async fn is_repeat(&self, request: &mut Request<Payload>) -> bool {
        let mut hasher = DefaultHasher::new();
        (request.method(), request.uri()).hash(&mut hasher);
        body::discard_with(request.body_mut(), |chunk| hasher.write(chunk)).await;
        let hash = hasher.finish();

        let mut rejected = lock(&self.0);
        rejected.retain(|(_, at)| at.elapsed() < RETRY_WINDOW);
        if let Some(index) = rejected.iter().position(|&(earlier, _)| earlier == hash) {
            rejected.remove(index);
            return true;
        }
        rejected.push_front((hash, Instant::now()));
        rejected.truncate(MAX_REMEMBERED);
        false
    }
}
