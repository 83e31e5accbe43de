//! The certificate that the webhook serves, which can change while it runs.

use std::{
    convert::Infallible,
    fs,
    path::Path,
    sync::{Arc, Mutex},
    time::Duration,
};

use rustls::{
    server::{ClientHello, ResolvesServerCert},
    sign::CertifiedKey,
};
use tracing::{info, warn};

use crate::{
    BoxError,
    support::{
        sync::lock,
        telemetry::LogThrottle,
        tls::{self, PemPair},
    },
};

/// Until the first one is set every handshake fails, and with it the pod's readiness probe.
#[derive(Debug, Default)]
pub(super) struct Certificate(Mutex<Option<Arc<CertifiedKey>>>);

impl Certificate {
    pub(super) fn set(&self, pair: &PemPair) -> Result<(), tls::Error> {
        *lock(&self.0) = Some(Arc::new(pair.certified_key()?));
        info!("serving a new certificate");
        Ok(())
    }

    /// Serves the files in `folder`. Fails only if they are not usable at the start.
    pub(super) async fn follow(&self, folder: &Path) -> Result<Infallible, BoxError> {
        let mut current = None;
        let mut load = || -> Result<(), BoxError> {
            let read = |name| fs::read_to_string(folder.join(name));
            let pair = PemPair { cert: read("tls.crt")?, key: read("tls.key")? };
            if current.as_ref() != Some(&pair) {
                self.set(&pair)?;
                current = Some(pair);
            }
            Ok(())
        };
        load().map_err(|error| {
            format!("cannot use tls.crt and tls.key in {folder:?}: {error}; check --tls-dir")
        })?;
        let throttle = LogThrottle::default();
        loop {
            tokio::time::sleep(Duration::from_secs(1)).await;
            if let Err(error) = load()
                && throttle.count_if_due().is_some()
            {
                warn!(?folder, error, "cannot use the new certificate; keeping the old one");
            }
        }
    }
}

impl ResolvesServerCert for Certificate {
    fn resolve(&self, _: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        lock(&self.0).clone()
    }
}
