//! Decides whether to trust the apiserver's certificate, as Go's `crypto/x509` would.
//!
//! This searches for a chain of signatures that ends at a trusted certificate and passes the checks
//! in [`super::rules`]. webpki's search cannot be used: it finds no chain for a server certificate
//! with `CA:TRUE`, which `openssl req -x509` sets by default, and refuses others that Go accepts.

use std::sync::Arc;

use rustls::{
    CertificateError, OtherError,
    client::danger::{ServerCertVerified, ServerCertVerifier},
    pki_types::{CertificateDer, ServerName, UnixTime},
};
use x509_parser::certificate::X509Certificate;

use super::rules::{self, Refusal};
use crate::support::tls::x509;

/// Go's limit on the work that one server's certificates can cause.
const MAX_SIGNATURE_CHECKS: usize = 100;

#[derive(Debug)]
pub(super) struct Verifier {
    /// The kubeconfig's CA bundle, or else the system's.
    trusted: Vec<CertificateDer<'static>>,
}

struct ChainSearch<'a> {
    roots: &'a [X509Certificate<'a>],
    intermediates: &'a [X509Certificate<'a>],
    now: UnixTime,
    signature_checks: usize,
    /// Why the last chain that was tried is not valid.
    refusal: Refusal,
}

impl Verifier {
    /// Skips the certificates that cannot be parsed, and returns `None` if that leaves none.
    pub(super) fn new(mut trusted: Vec<CertificateDer<'static>>) -> Option<Self> {
        trusted.retain(|der| x509::parse(der).is_ok());
        (!trusted.is_empty()).then_some(Self { trusted })
    }

    fn verify(
        &self,
        leaf_der: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        now: UnixTime,
    ) -> Result<(), Refusal> {
        let leaf = x509::parse(leaf_der)?;
        let intermediates = parse_all(intermediates)?;
        rules::check_name(&leaf, name)?;

        // A certificate that is itself in the bundle needs no issuer.
        if self.trusted.contains(leaf_der) {
            return rules::check_chain(&[&leaf], now);
        }
        let mut search = ChainSearch {
            roots: &parse_all(&self.trusted)?,
            intermediates: &intermediates,
            now,
            signature_checks: 0,
            refusal: Refusal::UnknownAuthority,
        };
        if search.completes(&[&leaf]) { Ok(()) } else { Err(search.refusal) }
    }
}

fn parse_all<'a>(ders: &'a [CertificateDer<'_>]) -> Result<Vec<X509Certificate<'a>>, Refusal> {
    Ok(ders.iter().map(|der| x509::parse(der)).collect::<Result<_, _>>()?)
}

impl<'a> ChainSearch<'a> {
    /// Whether `chain`, which begins with the server's certificate, can be extended to a valid one.
    fn completes(&mut self, chain: &[&'a X509Certificate<'a>]) -> bool {
        let Some(last) = chain.last() else { return false };
        for root in self.roots {
            if self.has_issued(root, last) {
                match rules::check_chain(&[chain, &[root]].concat(), self.now) {
                    Ok(()) => return true,
                    Err(refusal) => self.refusal = refusal,
                }
            }
        }
        self.intermediates.iter().any(|intermediate| {
            !chain.iter().any(|other| rules::is_same_entity(intermediate, other))
                && self.has_issued(intermediate, last)
                && self.completes(&[chain, &[intermediate]].concat())
        })
    }

    fn has_issued(&mut self, issuer: &X509Certificate<'_>, issued: &X509Certificate<'_>) -> bool {
        if issuer.subject().as_raw() != issued.issuer().as_raw() {
            return false;
        }
        self.signature_checks += 1;
        if self.signature_checks > MAX_SIGNATURE_CHECKS {
            return false;
        }
        if !x509::has_supported_signature(issued) {
            self.refusal = Refusal::UnsupportedSignature;
            return false;
        }
        x509::is_signed_by(issued, issuer)
    }
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        leaf: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        _ocsp_response: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        match self.verify(leaf, intermediates, name, now) {
            Ok(()) => Ok(ServerCertVerified::assertion()),
            Err(Refusal::Rustls(error)) => Err(error.into()),
            Err(refusal) => Err(CertificateError::Other(OtherError(Arc::new(refusal))).into()),
        }
    }

    x509::handshake_signature_methods!();
}
