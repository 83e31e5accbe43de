//! The injector's own CA, which all replicas share through a Secret.
//!
//! Any replica may replace the CA in the Secret; a conditional update picks one winner. Each
//! replica then takes the same three steps, so that the apiserver always trusts all of them:
//!
//! 1. add the new CA to the webhook's `caBundle`;
//! 2. once the apiservers have had time to notice, serve a certificate from it;
//! 3. once the other replicas have had ample time to do so too, drop the old CA from the bundle.

use std::{collections::BTreeMap, convert::Infallible, time::Duration};

use k8s_openapi::{
    ByteString,
    api::{
        admissionregistration::v1::{MutatingWebhook, MutatingWebhookConfiguration},
        core::v1::Secret,
    },
};
use kube::api::{Api, Patch, PatchParams, PostParams};
use serde_json::json;
use tracing::{info, warn};

use super::certificate::Certificate;
use crate::support::{
    clock::Instant,
    telemetry::{ErrorChain, LogThrottle},
    tls::{self, PemPair},
};

/// The Secret's keys, and the value of the first.
const FORMAT_KEY: &str = "format";
const CERT_KEY: &str = "ca.crt";
const PRIVATE_KEY: &str = "ca.key";
const FORMAT: &str = "1";

const TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Debug, thiserror::Error)]
enum Error {
    #[error("cannot use the {kind} {name:?}; `helm upgrade` restores it and the right to edit it")]
    Api { kind: &'static str, name: String, source: Box<kube::Error> },
    #[error("another replica was quicker")]
    Conflict,
    #[error("the apiserver did not answer within {TIMEOUT:?}")]
    Timeout,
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
    secret: String,
    configuration: String,
    lifetime: Duration,
    /// The newest CA that this replica has found in the bundle, and since when.
    published: Option<(String, Instant)>,
    /// The CA and the names of the certificate that is being served.
    serving: Option<(String, Vec<String>)>,
}

impl Authority {
    pub(super) fn new(
        client: kube::Client,
        secret: String,
        configuration: String,
        lifetime: Duration,
    ) -> Self {
        Self {
            secrets: Api::default_namespaced(client.clone()),
            configurations: Api::all(client),
            secret,
            configuration,
            lifetime,
            published: None,
            serving: None,
        }
    }

    /// Keeps `certificate` valid and trusted. Whatever fails, the last one stays in use.
    pub(super) async fn maintain(mut self, certificate: &Certificate) -> Infallible {
        let throttle = LogThrottle::default();
        loop {
            let step = tokio::time::timeout(TIMEOUT, self.step(certificate)).await;
            match step.unwrap_or(Err(Error::Timeout)) {
                Err(error)
                    if !matches!(error, Error::Conflict) && throttle.count_if_due().is_some() =>
                {
                    warn!(error = ErrorChain(&error).to_string(), "cannot maintain the CA");
                }
                _ => {}
            }
            tokio::time::sleep(self.settle_time()).await;
        }
    }

    /// How long an apiserver may take to notice a new bundle, and how often we look for changes.
    fn settle_time(&self) -> Duration {
        (self.lifetime / 15).min(Duration::from_secs(3))
    }

    /// How long a replica may take to follow the others to a new CA.
    fn overlap(&self) -> Duration {
        (self.lifetime / 3).min(Duration::from_secs(600))
    }

    async fn step(&mut self, certificate: &Certificate) -> Result<(), Error> {
        let failed = api_error("MutatingWebhookConfiguration", self.configuration.clone());
        // Read before the Secret: a CA that is added after this read makes our patch conflict,
        // so we never drop one that is newer than the one that we know.
        let configuration = self.configurations.get(&self.configuration).await.map_err(&failed)?;
        let webhooks = configuration.webhooks.unwrap_or_default();
        let (ca, left) = self.current_ca().await?;

        self.published.take_if(|(published, _)| *published != ca.cert);
        let age = self.published.as_ref().map_or(Duration::ZERO, |(_, since)| since.elapsed());
        let changes: Vec<_> = (webhooks.iter())
            .filter_map(|webhook| {
                let old = webhook.client_config.ca_bundle.clone().unwrap_or_default();
                let new = self.bundle(&String::from_utf8_lossy(&old.0), &ca, age);
                let new = ByteString(new.into_bytes());
                (new != old)
                    .then(|| json!({"name": webhook.name, "clientConfig": {"caBundle": new}}))
            })
            .collect();
        if !changes.is_empty() {
            let version = configuration.metadata.resource_version;
            let patch = json!({"metadata": {"resourceVersion": version}, "webhooks": changes});
            let (params, patch) = (PatchParams::default(), Patch::Strategic(patch));
            self.configurations
                .patch(&self.configuration, &params, &patch)
                .await
                .map_err(failed)?;
            info!("updated the webhook's caBundle");
        }
        self.published.get_or_insert_with(|| (ca.cert.clone(), Instant::now()));

        let wanted = (ca.cert.clone(), webhooks.iter().filter_map(host).collect::<Vec<_>>());
        if age >= self.settle_time() && self.serving.as_ref() != Some(&wanted) {
            let names: Vec<_> = wanted.1.iter().map(String::as_str).collect();
            certificate.set(&ca.issue(&names, left)?)?;
            self.serving = Some(wanted);
        }
        Ok(())
    }

    /// What a bundle should hold when `ca` has been published for `age`.
    fn bundle(&self, old: &str, ca: &PemPair, age: Duration) -> String {
        let mut bundle = if age < self.overlap() { old.to_owned() } else { String::new() };
        for needed in self.serving.iter().map(|(serving, _)| serving).chain([&ca.cert]) {
            if !bundle.contains(needed) {
                bundle.insert_str(0, needed);
            }
        }
        bundle
    }

    /// The Secret's CA and the time that it has left, after replacing it if that is due.
    async fn current_ca(&self) -> Result<(PemPair, Duration), Error> {
        let failed = api_error("Secret", self.secret.clone());
        let mut secret = self.secrets.get(&self.secret).await.map_err(&failed)?;
        let data = secret.data.take().unwrap_or_default();
        let text = |key| data.get(key).map(|bytes| String::from_utf8_lossy(&bytes.0).into_owned());
        if !data.is_empty() && text(FORMAT_KEY).as_deref() != Some(FORMAT) {
            return Err(Error::Format(self.secret.clone()));
        }
        if let Some((cert, key)) = text(CERT_KEY).zip(text(PRIVATE_KEY))
            && let ca = (PemPair { cert, key })
            && let Some(left) = time_left(&ca).filter(|&left| left > self.lifetime / 2)
        {
            return Ok((ca, left));
        }

        // Its own name for each CA: some verifiers try only the first with a matching subject.
        let name = format!("writegate injector CA {:08x}", fastrand::u32(..));
        let ca = PemPair::authority(&name, self.lifetime, None)?;
        let entries = [(FORMAT_KEY, FORMAT), (CERT_KEY, &ca.cert), (PRIVATE_KEY, &ca.key)];
        let entries = entries.map(|(key, value)| (key.to_owned(), ByteString(value.into())));
        secret.data = Some(BTreeMap::from(entries));
        self.secrets
            .replace(&self.secret, &PostParams::default(), &secret)
            .await
            .map_err(failed)?;
        info!(secret = self.secret, "made a new CA");
        Ok((ca, self.lifetime))
    }
}

fn api_error(kind: &'static str, name: String) -> impl Fn(kube::Error) -> Error {
    move |error| match error {
        kube::Error::Api(status) if status.code == 409 => Error::Conflict,
        error => Error::Api { kind, name: name.clone(), source: Box::new(error) },
    }
}

/// `None` if the CA is damaged or not valid now.
fn time_left(ca: &PemPair) -> Option<Duration> {
    let key = ca.certified_key().ok()?;
    let (_, cert) = x509_parser::parse_x509_certificate(key.end_entity_cert().ok()?).ok()?;
    cert.validity().time_to_expiration().filter(|_| cert.is_ca())?.try_into().ok()
}

/// The name that the apiserver expects in the certificate.
fn host(webhook: &MutatingWebhook) -> Option<String> {
    if let Some(service) = &webhook.client_config.service {
        return Some(format!("{}.{}.svc", service.name, service.namespace));
    }
    let url: http::Uri = webhook.client_config.url.as_ref()?.parse().ok()?;
    Some(url.host()?.trim_matches(['[', ']']).to_owned())
}
