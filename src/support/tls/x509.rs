//! Reads certificates and checks signatures made with their keys. Unlike rustls, and like Go, it
//! can read a version 1 certificate.

use rustls::{
    CertificateError, DigitallySignedStruct, Error, PeerMisbehaved, SignatureScheme,
    client::danger::HandshakeSignatureValid, crypto::verify_tls13_signature_with_raw_key,
    pki_types::SubjectPublicKeyInfoDer,
};
use webpki::RawPublicKeyEntity;
use x509_parser::{
    asn1_rs::{Any, FromDer, Oid},
    certificate::X509Certificate,
    extensions::{GeneralName, ParsedExtension, X509Extension},
    oid_registry::{
        OID_X509_EXT_INHIBIT_ANY_POLICY, OID_X509_EXT_NAME_CONSTRAINTS,
        OID_X509_EXT_POLICY_CONSTRAINTS, OID_X509_EXT_POLICY_MAPPINGS,
        OID_X509_EXT_SUBJECT_ALT_NAME,
    },
    x509::X509Version,
};

use super::algorithms::{ALGORITHMS, Algorithm};

/// Parses a certificate. It refuses the malformations that x509-parser allows and Go does not.
pub(crate) fn parse(der: &[u8]) -> Result<X509Certificate<'_>, CertificateError> {
    let Ok(([], certificate)) = X509Certificate::from_der(der) else {
        return Err(CertificateError::BadEncoding);
    };
    let serial_is_negative = certificate.raw_serial().first().is_some_and(|&byte| byte >= 0x80);
    let algorithms_differ = certificate.signature_algorithm != certificate.signature;
    let repeats_an_extension = certificate.extensions_map().is_err();
    let extensions = certificate.extensions();
    let predates_extensions = certificate.version() != X509Version::V3 && !extensions.is_empty();
    if serial_is_negative
        || algorithms_differ
        || repeats_an_extension
        || predates_extensions
        || extensions.iter().any(is_malformed)
    {
        return Err(CertificateError::BadEncoding);
    }
    Ok(certificate)
}

fn is_malformed(extension: &X509Extension<'_>) -> bool {
    // A limit that cannot be read must not be taken for no limit.
    const LIMITS: [Oid<'_>; 5] = [
        OID_X509_EXT_SUBJECT_ALT_NAME,
        OID_X509_EXT_NAME_CONSTRAINTS,
        OID_X509_EXT_POLICY_CONSTRAINTS,
        OID_X509_EXT_POLICY_MAPPINGS,
        OID_X509_EXT_INHIBIT_ANY_POLICY,
    ];
    if extension.parsed_extension().error().is_some() {
        return LIMITS.contains(&extension.oid);
    }
    let ParsedExtension::SubjectAlternativeName(names) = extension.parsed_extension() else {
        return false;
    };
    names.general_names.iter().any(|name| match name {
        GeneralName::DNSName(text) | GeneralName::RFC822Name(text) | GeneralName::URI(text) => {
            !text.is_ascii()
        }
        GeneralName::IPAddress(octets) => !matches!(octets.len(), 4 | 16),
        GeneralName::Invalid(..) => true,
        _ => false,
    })
}

/// Whether `issuer`'s key made the signature on `certificate`. Nothing else is checked.
pub(crate) fn is_signed_by(
    certificate: &X509Certificate<'_>,
    issuer: &X509Certificate<'_>,
) -> bool {
    let algorithms = signature_algorithms(certificate);
    let signed = certificate.tbs_certificate.as_ref();
    signature_is_valid(issuer, algorithms, signed, &certificate.signature_value.data)
}

pub(crate) fn has_supported_signature(certificate: &X509Certificate<'_>) -> bool {
    signature_algorithms(certificate).next().is_some()
}

/// The algorithms that may have made the certificate's signature, one for each kind of key.
fn signature_algorithms(certificate: &X509Certificate<'_>) -> impl Iterator<Item = Algorithm> {
    let declared = signature_algorithm_der(certificate);
    let algorithms = ALGORITHMS.all.iter().copied();
    algorithms.filter(move |each| Some(each.signature_alg_id().as_ref()) == declared)
}

/// The contents of the certificate's second field, which x509-parser gives only in parsed form.
fn signature_algorithm_der<'a>(certificate: &X509Certificate<'a>) -> Option<&'a [u8]> {
    let (_, fields) = Any::from_der(certificate.as_raw()).ok()?;
    let (rest, _signed_part) = Any::from_der(fields.data).ok()?;
    let (_, algorithm) = Any::from_der(rest).ok()?;
    Some(algorithm.data)
}

fn signature_is_valid(
    signer: &X509Certificate<'_>,
    mut algorithms: impl Iterator<Item = Algorithm>,
    message: &[u8],
    signature: &[u8],
) -> bool {
    let key = SubjectPublicKeyInfoDer::from(signer.public_key().raw);
    let Ok(key) = RawPublicKeyEntity::try_from(&key) else { return false };
    algorithms.any(|algorithm| key.verify_signature(algorithm, message, signature).is_ok())
}

pub(crate) fn handshake_schemes() -> Vec<SignatureScheme> {
    ALGORITHMS.supported_schemes()
}

/// Checks that a TLS 1.2 peer has the private key of the certificate that it presented.
pub(crate) fn verify_tls12_handshake(
    message: &[u8],
    certificate: &[u8],
    signed: &DigitallySignedStruct,
) -> Result<HandshakeSignatureValid, Error> {
    let offered = ALGORITHMS.mapping.iter().find(|(scheme, _)| *scheme == signed.scheme);
    let (_, algorithms) =
        offered.ok_or(PeerMisbehaved::SignedHandshakeWithUnadvertisedSigScheme)?;
    let signer = parse(certificate)?;
    if !signature_is_valid(&signer, algorithms.iter().copied(), message, signed.signature()) {
        return Err(CertificateError::BadSignature.into());
    }
    Ok(HandshakeSignatureValid::assertion())
}

/// Checks that a TLS 1.3 peer has the private key of the certificate that it presented.
pub(crate) fn verify_tls13_handshake(
    message: &[u8],
    certificate: &[u8],
    signed: &DigitallySignedStruct,
) -> Result<HandshakeSignatureValid, Error> {
    let signer = parse(certificate)?;
    let key = SubjectPublicKeyInfoDer::from(signer.public_key().raw);
    verify_tls13_signature_with_raw_key(message, &key, signed, &ALGORITHMS)
}

/// Implements the methods that rustls's `ServerCertVerifier` and `ClientCertVerifier` have in
/// common.
macro_rules! handshake_signature_methods {
    () => {
        fn verify_tls12_signature(
            &self,
            message: &[u8],
            certificate: &rustls::pki_types::CertificateDer<'_>,
            signed: &rustls::DigitallySignedStruct,
        ) -> Result<rustls::client::danger::HandshakeSignatureValid, rustls::Error> {
            $crate::support::tls::x509::verify_tls12_handshake(message, certificate, signed)
        }

        fn verify_tls13_signature(
            &self,
            message: &[u8],
            certificate: &rustls::pki_types::CertificateDer<'_>,
            signed: &rustls::DigitallySignedStruct,
        ) -> Result<rustls::client::danger::HandshakeSignatureValid, rustls::Error> {
            $crate::support::tls::x509::verify_tls13_handshake(message, certificate, signed)
        }

        fn supported_verify_schemes(&self) -> Vec<rustls::SignatureScheme> {
            $crate::support::tls::x509::handshake_schemes()
        }
    };
}
pub(crate) use handshake_signature_methods;
