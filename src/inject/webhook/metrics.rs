//! What the injector counts.

use prometheus::{IntCounter, IntCounterVec, IntGauge, Opts, Registry};

use crate::support::telemetry::{register, register_build_info};

pub(super) struct Metrics {
    pub(super) registry: Registry,
    pub(super) injected: IntCounter,
    pub(super) unchanged: IntCounter,
    pub(super) refused: IntCounter,
    pub(super) certificate_expiry: IntGauge,
}

impl Metrics {
    pub(super) fn new() -> prometheus::Result<Self> {
        let registry = Registry::new();
        register_build_info(&registry)?;
        let pods = Opts::new("writegate_injector_admissions_total", "Pods that were reviewed.");
        let pods = register(&registry, IntCounterVec::new(pods, &["result"]))?;
        let expiry = IntGauge::new(
            "writegate_injector_certificate_expiration_timestamp_seconds",
            "When the served certificate expires. With the injector's own CA, the CA expires then too.",
        );
        Ok(Self {
            injected: pods.with_label_values(&["injected"]),
            unchanged: pods.with_label_values(&["unchanged"]),
            refused: pods.with_label_values(&["refused"]),
            certificate_expiry: register(&registry, expiry)?,
            registry,
        })
    }
}
