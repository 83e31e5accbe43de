//! The TLS settings for connections to the apiserver.

use std::sync::Arc;

use rustls::{
    ClientConfig, ConfigBuilder, InconsistentKeys, RootCertStore,
    client::WantsClientCert,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    sign::{CertifiedKey, SingleCertAndKey},
};

use super::{Error, Identity};
use crate::support::tls;

/// What the kubeconfig says about TLS. The CA, the client certificate and its key are PEM.
#[derive(PartialEq)]
pub(super) struct TlsInputs {
    pub(super) insecure: bool,
    pub(super) ca: Option<Vec<u8>>,
    pub(super) cert: Option<Vec<u8>>,
    pub(super) key: Option<Vec<u8>>,
}

pub(super) struct Tls {
    pub(super) inputs: TlsInputs,
    /// Presents the sidecar's client certificate, if it has one.
    sidecar: ClientConfig,
    /// Presents no client certificate. It must not share a session cache with `sidecar`, or it
    /// could resume a session that the sidecar's certificate authenticated.
    caller: ClientConfig,
}

impl Tls {
    pub(super) fn new(inputs: TlsInputs) -> Result<Self, Error> {
        let roots = if inputs.insecure { None } else { Some(roots(inputs.ca.as_deref())?) };
        let builder = builder(roots).map_err(|error| Error::invalid("cluster CA", error))?;
        let sidecar = match (&inputs.cert, &inputs.key) {
            (None, None) => builder.clone().with_no_client_auth(),
            (Some(cert), Some(key)) => {
                let resolver = SingleCertAndKey::from(client_certificate(cert, key)?);
                builder.clone().with_client_cert_resolver(Arc::new(resolver))
            }
            _ => return Err(Error::invalid("client certificate", "it or its key is missing")),
        };
        Ok(Self { inputs, sidecar, caller: builder.with_no_client_auth() })
    }

    /// Whether `certificate` is the client certificate that the sidecar presents.
    pub(super) fn presents(&self, certificate: &CertificateDer<'_>) -> bool {
        let Some(pem) = &self.inputs.cert else { return false };
        CertificateDer::from_pem_slice(pem).is_ok_and(|own| own == *certificate)
    }

    pub(super) fn config(&self, identity: Identity, protocols: &[&[u8]]) -> ClientConfig {
        let mut config = match identity {
            Identity::Sidecar => self.sidecar.clone(),
            Identity::Caller => self.caller.clone(),
        };
        config.alpn_protocols = protocols.iter().map(|protocol| protocol.to_vec()).collect();
        config
    }
}

/// Settings that accept any server, as the kubelet's probes do.
pub(crate) fn insecure_client() -> Result<ClientConfig, rustls::Error> {
    Ok(builder(None)?.with_no_client_auth())
}

fn builder(
    roots: Option<RootCertStore>,
) -> Result<ConfigBuilder<ClientConfig, WantsClientCert>, rustls::Error> {
    let builder = ClientConfig::builder_with_provider(tls::provider())
        .with_safe_default_protocol_versions()?;
    Ok(match roots {
        Some(roots) => builder.with_root_certificates(roots),
        None => builder.dangerous().with_custom_certificate_verifier(tls::AnyCertificate::new()),
    })
}

fn roots(ca: Option<&[u8]>) -> Result<RootCertStore, Error> {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(match ca {
        Some(pem) => certificates("cluster CA", pem)?,
        None => rustls_native_certs::load_native_certs().certs,
    });
    if roots.is_empty() {
        return Err(Error::invalid("cluster CA", "there is no valid certificate to trust"));
    }
    Ok(roots)
}

/// Parses a PEM bundle. The parser's errors are dropped, because they may quote a private key.
fn certificates(what: &'static str, pem: &[u8]) -> Result<Vec<CertificateDer<'static>>, Error> {
    match CertificateDer::pem_slice_iter(pem).collect::<Result<Vec<_>, _>>() {
        Ok(certificates) if !certificates.is_empty() => Ok(certificates),
        _ => Err(Error::invalid(what, "it is not a PEM certificate")),
    }
}

fn client_certificate(cert: &[u8], key: &[u8]) -> Result<CertifiedKey, Error> {
    let key = PrivateKeyDer::from_pem_slice(key)
        .map_err(|_| Error::invalid("client key", "it is not a PEM private key"))?;
    let key = (tls::provider().key_provider.load_private_key(key))
        .map_err(|_| Error::invalid("client key", "it must be RSA, P-256, P-384 or Ed25519"))?;
    let pair = CertifiedKey::new(certificates("client certificate", cert)?, key);
    // Other errors only mean that rustls cannot parse a certificate that Go takes, such as a v1.
    match pair.keys_match() {
        Err(rustls::Error::InconsistentKeys(InconsistentKeys::KeyMismatch)) => {
            Err(Error::invalid("client key", "it does not belong to the client certificate"))
        }
        _ => Ok(pair),
    }
}
