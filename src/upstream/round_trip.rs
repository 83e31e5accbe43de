//! An estimate of the time that a round trip to the apiserver takes.

use std::{collections::VecDeque, sync::Mutex, time::Duration};

use crate::support::sync::lock;

const SAMPLES: usize = 16;

/// The shortest of the last few handshakes and Lease requests. The kernel's estimate would not do,
/// because it ends at the first load balancer or proxy.
#[derive(Default)]
pub(crate) struct RoundTrip(Mutex<VecDeque<Duration>>);

impl RoundTrip {
    pub(crate) fn add_sample(&self, sample: Duration) {
        let mut samples = lock(&self.0);
        samples.push_front(sample);
        samples.truncate(SAMPLES);
    }

    /// Zero until there is a sample.
    pub(crate) fn estimate(&self) -> Duration {
        lock(&self.0).iter().copied().min().unwrap_or_default()
    }
}
