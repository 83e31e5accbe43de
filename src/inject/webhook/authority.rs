//! Maintains the injector's own CA: the API calls that carry out what [`secret`] and
//! [`rotation`](super::rotation) decide.
//!
//! All replicas share the CA through a Secret. Any of them may replace it there; the update is
//! conditional on the `resourceVersion`, so only one succeeds.

use std::{
    sync::Arc,
    time::{Duration, SystemTime},
};

use k8s_openapi::{
    ByteString,
    api::{
        admissionregistration::v1::{MutatingWebhook, MutatingWebhookConfiguration},
        core::v1::Secret,
    },
};
use kube::api::{Api, Patch, PatchParams, PostParams};
use serde_json::json;
use tower::buffer::error::{Closed, ServiceError};
use tracing::{info, warn};

use super::{
    certificate::ServedCertificate,
    rotation::Rotation,
    secret::{self, Ca, Decision, FORMAT},
};
use crate::support::{
    clock::Instant,
    telemetry::{ErrorChain, LogThrottle},
    tls::{self, PemPair, Validity},
    url,
};

const RECONCILE_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Debug, thiserror::Error)]
pub(super) enum Error {
    #[error("cannot use the {kind} {name:?}; `helm upgrade` restores it and the right to edit it")]
    Api { kind: &'static str, name: String, source: Box<kube::Error> },
    #[error("the object changed after it was read")]
    Conflict,
    #[error("the apiserver did not answer within {RECONCILE_TIMEOUT:?}")]
    Timeout,
    #[error("the Kubernetes client's task has ended, so the CA can no longer be maintained")]
    ClientStopped,
    #[error(
        "the Secret {0:?} holds data that is not in format {FORMAT}; upgrade the injector, or \
         remove the data to get a new CA"
    )]
    Format(String),
    #[error(transparent)]
    Tls(#[from] tls::Error),
}

pub(super) struct Authority {
    secrets: Api<Secret>,
    configurations: Api<MutatingWebhookConfiguration>,
    secret_name: String,
    configuration_name: String,
    lifetime: Duration,
    rotation: Rotation,
    served: Arc<ServedCertificate>,
}

impl Authority {
    pub(super) fn new(
        client: kube::Client,
        secret_name: String,
        configuration_name: String,
        lifetime: Duration,
        served: Arc<ServedCertificate>,
    ) -> Self {
        Self {
            secrets: Api::default_namespaced(client.clone()),
            configurations: Api::all(client),
            secret_name,
            configuration_name,
            lifetime,
            rotation: Rotation::new(lifetime),
            served,
        }
    }

    /// Keeps the served certificate valid and trusted. After a failure the last certificate stays
    /// in use, and this tries again. It returns only an error that no retry can cure.
    pub(super) async fn maintain(mut self) -> Error {
        let throttle = LogThrottle::default();
        loop {
            let result = tokio::time::timeout(RECONCILE_TIMEOUT, self.reconcile()).await;
            match result.unwrap_or(Err(Error::Timeout)) {
                Ok(()) | Err(Error::Conflict) => {}
                Err(error @ Error::ClientStopped) => return error,
                Err(error) => {
                    if throttle.count_if_due().is_some() {
                        warn!(error = ErrorChain(&error).to_string(), "cannot maintain the CA");
                    }
                }
            }
            tokio::time::sleep(self.rotation.propagation_time()).await;
        }
    }

    async fn reconcile(&mut self) -> Result<(), Error> {
        // Read the configuration before the Secret. If another replica then publishes a newer CA
        // than the one that we read, our patch conflicts, and cannot drop that CA from the bundle.
        let configuration = self.configurations.get(&self.configuration_name).await;
        let configuration = configuration.map_err(|error| self.configuration_error(error))?;
        let ca = self.read_or_replace_ca().await?;
        let ca_cert = &ca.pair.cert;
        let now = Instant::now();
        self.rotation.on_secret_read(ca_cert);

        self.update_bundles(&configuration, ca_cert, now).await?;
        // The patch may have been slow, and the apiservers' time to read it starts only now.
        self.rotation.on_published(ca_cert, Instant::now());

        let webhooks = configuration.webhooks.iter().flatten();
        let names: Vec<String> = webhooks.filter_map(server_name).collect();
        if self.rotation.should_issue(ca_cert, &names, now) {
            let name_refs: Vec<&str> = names.iter().map(String::as_str).collect();
            self.served.set(&ca.pair.issue(&name_refs, Validity::FromNow(ca.time_left))?)?;
            self.rotation.on_served(ca_cert, names);
        }
        Ok(())
    }

    async fn read_or_replace_ca(&self) -> Result<Ca, Error> {
        let stored = self.secrets.get(&self.secret_name).await;
        let stored = stored.map_err(|error| self.secret_error(error))?;
        let data = stored.data.clone().unwrap_or_default();
        match secret::decide(&data, self.lifetime, SystemTime::now()) {
            Decision::Use(ca) => Ok(ca),
            Decision::Replace => self.store_new_ca(stored).await,
            Decision::UnknownFormat => Err(Error::Format(self.secret_name.clone())),
        }
    }

    async fn store_new_ca(&self, mut stored: Secret) -> Result<Ca, Error> {
        // Each CA gets a subject of its own: of several with one subject, some verifiers try only
        // the first.
        let subject = format!("writegate injector CA {:08x}", fastrand::u32(..));
        let pair = PemPair::authority(&subject, Validity::FromNow(self.lifetime), None)?;
        stored.data = Some(secret::encode(&pair));
        let result = self.secrets.replace(&self.secret_name, &PostParams::default(), &stored).await;
        result.map_err(|error| self.secret_error(error))?;
        info!(secret = self.secret_name, "made a new CA");
        Ok(Ca { pair, time_left: self.lifetime })
    }

    /// Patches the `caBundle` of each webhook in `configuration` that needs a change.
    async fn update_bundles(
        &self,
        configuration: &MutatingWebhookConfiguration,
        ca_cert: &str,
        now: Instant,
    ) -> Result<(), Error> {
        let mut changes = Vec::new();
        for webhook in configuration.webhooks.iter().flatten() {
            let current = webhook.client_config.ca_bundle.clone().unwrap_or_default();
            let wanted = ByteString(self.rotation.wanted_bundle(&current.0, ca_cert, now));
            if wanted != current {
                changes.push(json!({"name": webhook.name, "clientConfig": {"caBundle": wanted}}));
            }
        }
        if changes.is_empty() {
            return Ok(());
        }
        let patch = Patch::Strategic(json!({
            "metadata": {"resourceVersion": configuration.metadata.resource_version},
            "webhooks": changes,
        }));
        let params = PatchParams::default();
        let result = self.configurations.patch(&self.configuration_name, &params, &patch).await;
        result.map_err(|error| self.configuration_error(error))?;
        info!("updated the webhook's caBundle");
        Ok(())
    }

    fn secret_error(&self, error: kube::Error) -> Error {
        api_error("Secret", &self.secret_name, error)
    }

    fn configuration_error(&self, error: kube::Error) -> Error {
        api_error("MutatingWebhookConfiguration", &self.configuration_name, error)
    }
}

fn api_error(kind: &'static str, name: &str, error: kube::Error) -> Error {
    match error {
        kube::Error::Api(status) if status.code == 409 => Error::Conflict,
        // The client sends every request through a task that it spawned, and never restarts it.
        kube::Error::Service(cause) if cause.is::<Closed>() || cause.is::<ServiceError>() => {
            Error::ClientStopped
        }
        error => Error::Api { kind, name: name.to_owned(), source: Box::new(error) },
    }
}

/// The name that the apiserver expects in the certificate of `webhook`.
fn server_name(webhook: &MutatingWebhook) -> Option<String> {
    if let Some(service) = &webhook.client_config.service {
        return Some(format!("{}.{}.svc", service.name, service.namespace));
    }
    let address = webhook.client_config.url.as_ref()?.parse().ok()?;
    Some(url::host(&address).to_owned())
}

#[cfg(test)]
mod tests {
    use std::{convert::Infallible, future::pending};

    use http::{Request, Response};
    use kube::client::Body;
    use tokio::{runtime::Runtime, time::timeout};

    use super::*;

    #[test]
    fn maintenance_ends_if_the_clients_task_has_ended() {
        let never_answers =
            tower::service_fn(|_: Request<Body>| pending::<Result<Response<Body>, Infallible>>());
        // Dropping the runtime ends the task that the client spawned on it.
        let runtime = Runtime::new().unwrap();
        let client = runtime.block_on(async { kube::Client::new(never_answers, "default") });
        drop(runtime);

        let lifetime = Duration::from_secs(600);
        let expiry = prometheus::IntGauge::new("expiry", "Unused.").unwrap();
        let served = Arc::new(ServedCertificate::new(expiry));
        let authority = Authority::new(client, "a".into(), "b".into(), lifetime, served);
        let maintain = async { timeout(Duration::from_secs(5), authority.maintain()).await };
        let result = Runtime::new().unwrap().block_on(maintain);
        assert!(matches!(result, Ok(Error::ClientStopped)), "{result:?}");
    }
}
