//! `writegate injector`.

use std::{net::SocketAddr, path::PathBuf, time::Duration};

use super::{inject::SidecarOptions, log::LogOptions};
use crate::{
    BoxError,
    inject::webhook::{CertificateSource, Config, Webhook},
    k8s::duration,
};

#[derive(Debug, clap::Args)]
#[command(group = clap::ArgGroup::new("certificate").required(true))]
pub(super) struct Options {
    /// Where to serve /inject, /readyz and /metrics over TLS [default: port 8443 of every address]
    #[arg(long, value_name = "ADDRESS")]
    listen: Option<SocketAddr>,

    /// Serve tls.crt and tls.key from this folder, rereading them when they change
    #[arg(long, value_name = "DIR", group = "certificate")]
    tls_dir: Option<PathBuf>,

    /// Keep a CA in this Secret, which must exist in the injector's own namespace
    #[arg(long, value_name = "NAME", group = "certificate", requires = "webhook_configuration")]
    ca_secret: Option<String>,

    /// Publish that CA in this MutatingWebhookConfiguration, and serve the names that it calls
    #[arg(long, value_name = "NAME", requires = "ca_secret")]
    webhook_configuration: Option<String>,

    /// How long that CA is valid; it is replaced halfway through
    #[arg(long, value_name = "DURATION", default_value = "8760h", value_parser = parse_lifetime)]
    ca_lifetime: Duration,

    #[command(flatten)]
    sidecar: SidecarOptions,

    #[command(flatten)]
    log: LogOptions,
}

fn parse_lifetime(text: &str) -> Result<Duration, String> {
    let lifetime = duration::parse(text)?;
    if lifetime < Duration::from_secs(10) {
        return Err("it must be 10s or more".to_owned());
    }
    Ok(lifetime)
}

pub(super) async fn run(options: Options) -> Result<(), BoxError> {
    options.log.init();
    let certificate = match (options.tls_dir, options.ca_secret, options.webhook_configuration) {
        (Some(folder), _, _) => CertificateSource::Folder(folder),
        (None, Some(secret), Some(webhook_configuration)) => CertificateSource::OwnCa {
            secret,
            webhook_configuration,
            lifetime: options.ca_lifetime,
        },
        _ => return Err("pass --tls-dir or --ca-secret".into()),
    };
    let settings = options.sidecar.into_settings();
    let webhook = Webhook::bind(Config { listen: options.listen, certificate, settings })?;
    webhook.serve().await
}
