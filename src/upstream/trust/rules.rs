//! What Go requires of a server's certificate chain, apart from its signatures.

use std::{fmt, net::IpAddr};

use rustls::{
    CertificateError,
    pki_types::{ServerName, UnixTime},
};
use x509_parser::{
    certificate::X509Certificate,
    error::X509Error,
    extensions::{GeneralName, ParsedExtension, X509Extension},
    oid_registry::OID_X509_EXT_NAME_CONSTRAINTS,
    x509::X509Version,
};

use super::{name_constraints, policies};

/// Why a server's certificate is not trusted.
#[derive(thiserror::Error)]
pub(super) enum Refusal {
    #[error("no trusted CA signed it; check the kubeconfig's certificate-authority")]
    UnknownAuthority,
    #[error("the certificate of {subject} {fault}")]
    Certificate { subject: String, fault: Fault },
    #[error("its CAs require a certificate policy that not all of the chain lists")]
    Policy,
    #[error("it is signed with an algorithm that is not supported, such as SHA-1")]
    UnsupportedSignature,
    #[error("{0}")]
    Rustls(CertificateError),
}

#[derive(Debug, thiserror::Error)]
pub(super) enum Fault {
    #[error("has expired")]
    Expired,
    #[error("is not valid yet")]
    NotValidYet,
    #[error("has an unhandled critical extension")]
    CriticalExtension,
    #[error("has an extended key usage that excludes servers")]
    NotForServers,
    #[error("may not sign certificates")]
    NotAnIssuer,
    #[error("has a path length that allows fewer intermediate CAs")]
    PathTooLong,
    #[error("has name constraints that do not allow {0}")]
    NameNotAllowed(String),
    #[error("appears twice in the chain")]
    Repeated,
    #[error("has a malformed extension")]
    Malformed(#[from] X509Error),
}

/// rustls shows a verifier's own error through `Debug`.
impl fmt::Debug for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl From<CertificateError> for Refusal {
    fn from(error: CertificateError) -> Self {
        Self::Rustls(error)
    }
}

/// Checks that a subject alternative name of `leaf` covers `name`. The common name never counts.
pub(super) fn check_name(leaf: &X509Certificate<'_>, name: &ServerName<'_>) -> Result<(), Refusal> {
    let mut presented = Vec::new();
    for alternative in alternative_names(leaf) {
        let (text, covers) = match *alternative {
            GeneralName::DNSName(pattern) => (pattern.to_owned(), covers_host(pattern, name)),
            GeneralName::IPAddress(octets) => {
                let Some(ip) = ip_address(octets) else { continue };
                (ip.to_string(), covers_ip(ip, name))
            }
            _ => continue,
        };
        if covers {
            return Ok(());
        }
        presented.push(text);
    }
    Err(CertificateError::NotValidForNameContext { expected: name.to_owned(), presented }.into())
}

fn alternative_names<'a>(certificate: &'a X509Certificate<'a>) -> &'a [GeneralName<'a>] {
    match certificate.subject_alternative_name() {
        Ok(Some(extension)) => &extension.value.general_names,
        _ => &[],
    }
}

fn ip_address(octets: &[u8]) -> Option<IpAddr> {
    match <[u8; 4]>::try_from(octets) {
        Ok(v4) => Some(v4.into()),
        Err(_) => <[u8; 16]>::try_from(octets).ok().map(IpAddr::from),
    }
}

fn covers_ip(ip: IpAddr, name: &ServerName<'_>) -> bool {
    let ServerName::IpAddress(wanted) = *name else { return false };
    let wanted = IpAddr::from(wanted);
    ip == wanted || ip == wanted.to_canonical()
}

/// A wildcard stands for exactly one label, the first.
fn covers_host(pattern: &str, name: &ServerName<'_>) -> bool {
    let ServerName::DnsName(host) = name else { return false };
    let host = host.as_ref();
    let undotted = host.strip_suffix('.').unwrap_or(host);
    match (pattern.strip_prefix("*."), undotted.split_once('.')) {
        (Some(domain), Some((_label, parent))) => domain.eq_ignore_ascii_case(parent),
        _ => pattern.eq_ignore_ascii_case(host) || pattern.eq_ignore_ascii_case(undotted),
    }
}

/// Checks a chain that runs from the server's certificate to a trusted one, which may be the same.
pub(super) fn check_chain(chain: &[&X509Certificate<'_>], now: UnixTime) -> Result<(), Refusal> {
    for (position, certificate) in chain.iter().enumerate() {
        let below = &chain[..position];
        let is_trusted = position == chain.len() - 1;
        let outcome = check_certificate(certificate, below, is_trusted, now);
        outcome.map_err(|fault| Refusal::Certificate {
            subject: certificate.subject().to_string(),
            fault,
        })?;
    }
    match chain.split_last() {
        Some((_trusted, issued)) if policies::hold_along(issued) => Ok(()),
        _ => Err(Refusal::Policy),
    }
}

/// `below` is the part of the chain that `certificate` vouches for. It is empty for the server's.
fn check_certificate(
    certificate: &X509Certificate<'_>,
    below: &[&X509Certificate<'_>],
    is_trusted: bool,
    now: UnixTime,
) -> Result<(), Fault> {
    let now = i64::try_from(now.as_secs()).unwrap_or(i64::MAX);
    if now < certificate.validity().not_before.timestamp() {
        return Err(Fault::NotValidYet);
    }
    if now > certificate.validity().not_after.timestamp() {
        return Err(Fault::Expired);
    }
    if certificate.extensions().iter().any(|each| each.critical && !is_understood(each)) {
        return Err(Fault::CriticalExtension);
    }
    if let Some(usage) = certificate.extended_key_usage()?
        && !(usage.value.server_auth || usage.value.any)
    {
        return Err(Fault::NotForServers);
    }
    match below {
        [] => Ok(()),
        [_leaf, intermediates @ ..] => {
            if below.iter().any(|other| is_same_entity(certificate, other)) {
                return Err(Fault::Repeated);
            }
            check_issuer(certificate, intermediates.len(), is_trusted)?;
            check_name_constraints(certificate, below)
        }
    }
}

fn check_issuer(
    issuer: &X509Certificate<'_>,
    intermediates_below: usize,
    is_trusted: bool,
) -> Result<(), Fault> {
    let constraints = issuer.basic_constraints()?.map(|extension| extension.value);
    let is_ca = match constraints {
        Some(constraints) => constraints.ca,
        // A root from before version 3 has no way to say that it is a CA.
        None => is_trusted && issuer.version() != X509Version::V3,
    };
    let usage = issuer.key_usage()?.map(|extension| extension.value);
    let may_sign = usage.is_none_or(|usage| usage.flags == 0 || usage.key_cert_sign());
    if !is_ca || !may_sign {
        return Err(Fault::NotAnIssuer);
    }
    let limit = constraints.and_then(|constraints| constraints.path_len_constraint);
    if limit.is_some_and(|limit| intermediates_below > limit as usize) {
        return Err(Fault::PathTooLong);
    }
    Ok(())
}

fn check_name_constraints(
    issuer: &X509Certificate<'_>,
    below: &[&X509Certificate<'_>],
) -> Result<(), Fault> {
    let Some(constraints) = issuer.name_constraints()? else { return Ok(()) };
    let der = issuer.get_extension_unique(&OID_X509_EXT_NAME_CONSTRAINTS)?.map(|found| found.value);
    if !name_constraints::are_well_formed(constraints.value, der.unwrap_or_default()) {
        return Err(X509Error::InvalidExtensions.into());
    }
    let mut names = below.iter().flat_map(|certificate| alternative_names(certificate));
    match names.find(|name| !name_constraints::allow(constraints.value, name)) {
        Some(name) => Err(Fault::NameNotAllowed(name.to_string())),
        None => Ok(()),
    }
}

/// Go treats two certificates as one if only their issuers, dates or usages differ.
pub(super) fn is_same_entity(a: &X509Certificate<'_>, b: &X509Certificate<'_>) -> bool {
    a.subject().as_raw() == b.subject().as_raw()
        && a.public_key().raw == b.public_key().raw
        && alternative_names(a) == alternative_names(b)
}

/// Whether Go allows `extension` to be marked critical.
fn is_understood(extension: &X509Extension<'_>) -> bool {
    use GeneralName::{DNSName, IPAddress, RFC822Name, URI};
    let is_known = |name: &_| matches!(name, DNSName(_) | IPAddress(_) | RFC822Name(_) | URI(_));
    match extension.parsed_extension() {
        ParsedExtension::SubjectAlternativeName(names) => names.general_names.iter().any(is_known),
        ParsedExtension::NameConstraints(constraints) => {
            let permitted = constraints.permitted_subtrees.iter().flatten();
            let excluded = constraints.excluded_subtrees.iter().flatten();
            permitted.chain(excluded).all(|subtree| is_known(&subtree.base))
        }
        ParsedExtension::BasicConstraints(_)
        | ParsedExtension::KeyUsage(_)
        | ParsedExtension::ExtendedKeyUsage(_)
        | ParsedExtension::CRLDistributionPoints(_)
        | ParsedExtension::CertificatePolicies(_)
        | ParsedExtension::PolicyConstraints(_)
        | ParsedExtension::PolicyMappings(_)
        | ParsedExtension::InhibitAnyPolicy(_) => true,
        _ => false,
    }
}
