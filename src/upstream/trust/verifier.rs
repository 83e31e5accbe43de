//! Decides whether to trust the apiserver's certificate, as Go's `crypto/x509` would.
//!
//! webpki finds the chain, and checks its signatures and name constraints. It looks at little more
//! of a root than its name and key, so every chain must also pass the checks in [`super::rules`].

use std::{cell::Cell, sync::Arc};

use rustls::{
    CertificateError, OtherError,
    client::danger::{ServerCertVerified, ServerCertVerifier},
    pki_types::{CertificateDer, ServerName, SignatureVerificationAlgorithm, UnixTime},
};
use webpki::{EndEntityCert, ExtendedKeyUsageValidator, KeyPurposeIdIter, VerifiedPath};
use x509_parser::certificate::X509Certificate;

use super::rules::{self, Refusal};
use crate::support::tls::{self, x509};

#[derive(Debug)]
pub(super) struct Verifier {
    /// The kubeconfig's CA bundle, or else the system's.
    trusted: Vec<CertificateDer<'static>>,
    algorithms: &'static [&'static dyn SignatureVerificationAlgorithm],
}

impl Verifier {
    /// Skips the certificates that cannot be parsed, and returns `None` if that leaves none.
    pub(super) fn new(mut trusted: Vec<CertificateDer<'static>>) -> Option<Self> {
        trusted.retain(|der| x509::parse(der).is_ok());
        if trusted.is_empty() {
            return None;
        }
        Some(Self { trusted, algorithms: tls::provider().signature_verification_algorithms.all })
    }

    fn verify(
        &self,
        leaf_der: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        now: UnixTime,
    ) -> Result<(), Refusal> {
        let leaf = x509::parse(leaf_der)?;
        for der in intermediates {
            x509::parse(der)?;
        }
        rules::check_name(&leaf, name)?;

        // A certificate that is itself in the bundle needs no issuer.
        if self.trusted.contains(leaf_der) {
            return rules::check_chain(&[leaf], now);
        }
        // Any one root is enough. Failing that, report a root that did issue the chain.
        let mut refusal =
            if leaf.is_ca() { Refusal::MarkedAsCa } else { Refusal::UnknownAuthority };
        for root in &self.trusted {
            let outcome = if leaf.is_ca() {
                verify_ca_as_leaf(&leaf, root, now)
            } else {
                self.verify_chain_to(root, leaf_der, intermediates, now)
            };
            match outcome {
                Ok(()) => return Ok(()),
                Err(Refusal::UnknownAuthority) => {}
                Err(specific) => refusal = specific,
            }
        }
        Err(refusal)
    }

    fn verify_chain_to(
        &self,
        root: &CertificateDer<'_>,
        leaf: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        now: UnixTime,
    ) -> Result<(), Refusal> {
        let anchors = [webpki::anchor_from_trusted_cert(root)?];
        // webpki's callback can return only webpki's errors, so ours is kept aside.
        let broken_rule = Cell::new(None);
        let check_rules = |path: &VerifiedPath<'_>| {
            check_path(path, root, now).map_err(|refusal| {
                broken_rule.set(Some(refusal));
                webpki::Error::UnknownIssuer
            })
        };
        let leaf = EndEntityCert::try_from(leaf)?;
        let no_revocation_lists = None;
        let outcome = leaf.verify_for_usage(
            self.algorithms,
            &anchors,
            intermediates,
            now,
            UsageCheckedByRules,
            no_revocation_lists,
            Some(&check_rules),
        );
        match outcome {
            Ok(_path) => Ok(()),
            Err(error) => Err(broken_rule.take().unwrap_or_else(|| error.into())),
        }
    }
}

fn check_path(
    path: &VerifiedPath<'_>,
    root: &CertificateDer<'_>,
    now: UnixTime,
) -> Result<(), Refusal> {
    let mut ders = vec![path.end_entity().der()];
    ders.extend(path.intermediate_certificates().map(|certificate| certificate.der()));
    ders.push(root.clone());
    let chain = ders.iter().map(|der| x509::parse(der)).collect::<Result<Vec<_>, _>>()?;
    rules::check_chain(&chain, now)
}

/// Go accepts a server certificate with `CA:TRUE`, which `openssl req -x509` sets by default, and
/// webpki finds no chain for one. This accepts it where there is no chain to search for and no name
/// constraint to apply: when an unconstrained root signed it directly.
fn verify_ca_as_leaf(
    leaf: &X509Certificate<'_>,
    root: &CertificateDer<'_>,
    now: UnixTime,
) -> Result<(), Refusal> {
    let root = x509::parse(root)?;
    if leaf.issuer().as_raw() != root.subject().as_raw() || !x509::is_signed_by(leaf, &root) {
        return Err(Refusal::UnknownAuthority);
    }
    if !matches!(root.name_constraints(), Ok(None)) {
        return Err(Refusal::MarkedAsCa);
    }
    rules::check_chain(&[leaf.clone(), root], now)
}

/// Turns off webpki's check of extended key usages, which skips the root and does not know
/// `anyExtendedKeyUsage`. [`rules::check_chain`] makes that check instead.
struct UsageCheckedByRules;

impl ExtendedKeyUsageValidator for UsageCheckedByRules {
    fn validate(&self, _: KeyPurposeIdIter<'_, '_>) -> Result<(), webpki::Error> {
        Ok(())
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
