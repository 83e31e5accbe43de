//! Certificates, including the kinds that rcgen will not make. rcgen encodes the fields, and this
//! module puts in the key and the issuer, and signs.

use rcgen::{
    BasicConstraints, CertificateParams, CustomExtension, DistinguishedName, DnType,
    ExtendedKeyUsagePurpose, IsCa, KeyPair, KeyUsagePurpose,
};
use rustls::pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject};
use time::{Duration, OffsetDateTime};

use crate::keys::{Hash, Key, pem};

// Positions of the fields in the signed part of a version 3 certificate.
const VERSION: usize = 0;
const SERIAL: usize = 1;
const ALGORITHM: usize = 2;
const ISSUER: usize = 3;
const SUBJECT: usize = 5;
const PUBLIC_KEY: usize = 6;
const EXTENSIONS: usize = 7;

#[derive(Clone)]
pub(crate) struct Certificate {
    pub(crate) der: Vec<u8>,
    pub(crate) key: Key,
    subject: Vec<u8>,
}

impl Certificate {
    pub(crate) fn from_lab(pair: &lab::Pem) -> Self {
        let der = CertificateDer::from_pem_slice(pair.cert.as_bytes()).unwrap().to_vec();
        let key = PrivateKeyDer::from_pem_slice(pair.key.as_bytes()).unwrap();
        let subject = signed_fields(&der).remove(SUBJECT);
        Self { der, key: Key::from_pkcs8(key.secret_der()), subject }
    }

    pub(crate) fn pem(&self) -> String {
        pem("CERTIFICATE", &self.der)
    }

    pub(crate) fn key_pem(&self) -> String {
        pem("PRIVATE KEY", &self.key.pkcs8())
    }
}

/// A certificate that is not yet signed.
pub(crate) struct Draft {
    params: CertificateParams,
    key: Key,
    hash: Hash,
    version_1: bool,
    serial: i64,
}

/// A server certificate for 127.0.0.1.
pub(crate) fn server() -> Draft {
    server_for(&["127.0.0.1"])
}

pub(crate) fn server_for(names: &[&str]) -> Draft {
    Draft::new("server", names).usage(ExtendedKeyUsagePurpose::ServerAuth)
}

pub(crate) fn client() -> Draft {
    Draft::new("client", &[]).usage(ExtendedKeyUsagePurpose::ClientAuth)
}

pub(crate) fn ca(name: &str) -> Draft {
    Draft::new(name, &[]).marked_as_ca().key_usage(KeyUsagePurpose::KeyCertSign)
}

impl Draft {
    /// Has no extension apart from its alternative `names`.
    pub(crate) fn new(common_name: &str, names: &[&str]) -> Self {
        let names: Vec<_> = names.iter().map(|&name| name.to_owned()).collect();
        let mut params = CertificateParams::new(names).unwrap();
        params.distinguished_name = DistinguishedName::new();
        params.distinguished_name.push(DnType::CommonName, common_name);
        let serial = fastrand::i64(1..);
        Self { params, key: Key::p256(), hash: Hash::Sha256, version_1: false, serial }
    }

    pub(crate) fn with(mut self, change: impl FnOnce(&mut CertificateParams)) -> Self {
        change(&mut self.params);
        self
    }

    pub(crate) fn key(self, key: Key) -> Self {
        Self { key, ..self }
    }

    /// The hash with which the issuer signs it.
    pub(crate) fn hash(self, hash: Hash) -> Self {
        Self { hash, ..self }
    }

    /// Drops its extensions too.
    pub(crate) fn version_1(self) -> Self {
        Self { version_1: true, ..self }
    }

    pub(crate) fn serial(self, serial: i64) -> Self {
        Self { serial, ..self }
    }

    pub(crate) fn marked_as_ca(self) -> Self {
        self.with(|params| params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained))
    }

    pub(crate) fn path_length(self, limit: u8) -> Self {
        self.with(|params| params.is_ca = IsCa::Ca(BasicConstraints::Constrained(limit)))
    }

    pub(crate) fn usage(self, usage: ExtendedKeyUsagePurpose) -> Self {
        self.with(|params| params.extended_key_usages = vec![usage])
    }

    pub(crate) fn key_usage(self, usage: KeyUsagePurpose) -> Self {
        self.with(|params| params.key_usages = vec![usage])
    }

    pub(crate) fn expired(self) -> Self {
        self.with(|params| params.not_after = OffsetDateTime::now_utc() - Duration::HOUR)
    }

    pub(crate) fn not_yet_valid(self) -> Self {
        self.with(|params| params.not_before = OffsetDateTime::now_utc() + Duration::HOUR)
    }

    pub(crate) fn extension(self, oid: &[u64], value: Vec<u8>) -> Self {
        let extension = CustomExtension::from_oid_content(oid, value);
        self.with(|params| params.custom_extensions.push(extension))
    }

    pub(crate) fn critical_extension(self, oid: &[u64], value: Vec<u8>) -> Self {
        let mut extension = CustomExtension::from_oid_content(oid, value);
        extension.set_criticality(true);
        self.with(|params| params.custom_extensions.push(extension))
    }

    pub(crate) fn self_signed(self) -> Certificate {
        self.sign(None)
    }

    pub(crate) fn signed_by(self, issuer: &Certificate) -> Certificate {
        self.sign(Some(issuer))
    }

    fn sign(self, issuer: Option<&Certificate>) -> Certificate {
        let placeholder = KeyPair::generate_for(&rcgen::PKCS_ED25519).unwrap();
        let template = self.params.self_signed(&placeholder).unwrap();
        let mut fields = signed_fields(template.der());
        let subject = fields[SUBJECT].clone();
        let signer = issuer.map_or(&self.key, |issuer| &issuer.key);
        let algorithm = sequence(&[signer.signature_algorithm(self.hash)]);
        fields[SERIAL] = yasna::construct_der(|der| der.write_i64(self.serial));
        fields[ALGORITHM] = algorithm.clone();
        fields[ISSUER] = issuer.map_or(&subject, |issuer| &issuer.subject).clone();
        fields[PUBLIC_KEY] = self.key.public();
        if self.version_1 {
            fields.truncate(EXTENSIONS);
            fields.remove(VERSION);
        }
        let signed = sequence(&fields);
        let signature = signer.sign(self.hash, &signed);
        let signature =
            yasna::construct_der(|der| der.write_bitvec_bytes(&signature, 8 * signature.len()));
        Certificate { der: sequence(&[signed, algorithm, signature]), key: self.key, subject }
    }
}

fn signed_fields(certificate: &[u8]) -> Vec<Vec<u8>> {
    items(&items(certificate)[0])
}

/// The items of a DER sequence.
pub(crate) fn items(sequence: &[u8]) -> Vec<Vec<u8>> {
    yasna::parse_der(sequence, |der| der.collect_sequence_of(|item| item.read_der())).unwrap()
}

pub(crate) fn sequence(items: &[Vec<u8>]) -> Vec<u8> {
    yasna::construct_der(|der| der.write_sequence(|der| der.next().write_der(&items.concat())))
}
