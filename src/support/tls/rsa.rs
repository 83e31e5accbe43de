//! The RSA keys that Go takes and ring does not. ring verifies with 2048 bits or more, and signs with
//! 2048 to 4096. With this module both work from 1024 to 8192 bits.

use std::sync::Arc;

use rsa::{
    PrivateKey, PublicKey,
    pkcs1::{DecodeRsaPrivateKey, DecodeRsaPublicKey},
    pkcs8::{DecodePrivateKey, EncodePublicKey},
    sha2::{Sha256, Sha384, Sha512},
    traits::PublicKeyParts,
};
use rustls::{
    Error, SignatureAlgorithm,
    SignatureScheme::{self, *},
    pki_types::{
        AlgorithmIdentifier, InvalidSignature, SignatureVerificationAlgorithm,
        SubjectPublicKeyInfoDer, alg_id,
    },
    sign::{Signer, SigningKey},
};

use super::algorithms::Algorithm;

const RINGS_MINIMUM_BITS: u32 = 2048;

/// In order of preference. A key of 1024 bits is too small for PSS with SHA-512.
const SCHEMES: [(SignatureScheme, AlgorithmIdentifier); 6] = [
    (RSA_PSS_SHA256, alg_id::RSA_PSS_SHA256),
    (RSA_PSS_SHA384, alg_id::RSA_PSS_SHA384),
    (RSA_PSS_SHA512, alg_id::RSA_PSS_SHA512),
    (RSA_PKCS1_SHA256, alg_id::RSA_PKCS1_SHA256),
    (RSA_PKCS1_SHA384, alg_id::RSA_PKCS1_SHA384),
    (RSA_PKCS1_SHA512, alg_id::RSA_PKCS1_SHA512),
];

/// One of ring's algorithms, which takes small keys too if it is RSA.
pub(super) fn with_small_keys(ring: Algorithm) -> Algorithm {
    match SCHEMES.iter().find(|(_, id)| *id == ring.signature_alg_id()) {
        Some(&(scheme, _)) => Box::leak(Box::new(AnySize { ring, scheme })),
        None => ring,
    }
}

/// Loads a key in PKCS#1 or PKCS#8.
pub(super) fn load_key(der: &[u8]) -> Option<Arc<dyn SigningKey>> {
    let key = PrivateKey::from_pkcs1_der(der).or_else(|_| PrivateKey::from_pkcs8_der(der)).ok()?;
    Some(Arc::new(Key(Arc::new(key))))
}

#[derive(Debug)]
struct AnySize {
    ring: Algorithm,
    scheme: SignatureScheme,
}

impl SignatureVerificationAlgorithm for AnySize {
    fn verify_signature(
        &self,
        public_key: &[u8],
        message: &[u8],
        signature: &[u8],
    ) -> Result<(), InvalidSignature> {
        if self.ring.verify_signature(public_key, message, signature).is_ok() {
            return Ok(());
        }
        let key = PublicKey::from_pkcs1_der(public_key).map_err(|_| InvalidSignature)?;
        let outcome = match self.scheme {
            _ if key.n().bit_width() >= RINGS_MINIMUM_BITS => return Err(InvalidSignature),
            RSA_PSS_SHA256 => key.pss_verify::<Sha256>(message, signature),
            RSA_PSS_SHA384 => key.pss_verify::<Sha384>(message, signature),
            RSA_PSS_SHA512 => key.pss_verify::<Sha512>(message, signature),
            RSA_PKCS1_SHA256 => key.pkcs1v15_verify::<Sha256>(message, signature),
            RSA_PKCS1_SHA384 => key.pkcs1v15_verify::<Sha384>(message, signature),
            RSA_PKCS1_SHA512 => key.pkcs1v15_verify::<Sha512>(message, signature),
            _ => return Err(InvalidSignature),
        };
        outcome.map_err(|_| InvalidSignature)
    }

    fn public_key_alg_id(&self) -> AlgorithmIdentifier {
        self.ring.public_key_alg_id()
    }

    fn signature_alg_id(&self) -> AlgorithmIdentifier {
        self.ring.signature_alg_id()
    }
}

#[derive(Debug)]
struct Key(Arc<PrivateKey>);

#[derive(Debug)]
struct KeyWithScheme(Arc<PrivateKey>, SignatureScheme);

impl SigningKey for Key {
    fn choose_scheme(&self, offered: &[SignatureScheme]) -> Option<Box<dyn Signer>> {
        let &(scheme, _) = SCHEMES.iter().find(|(scheme, _)| offered.contains(scheme))?;
        Some(Box::new(KeyWithScheme(self.0.clone(), scheme)))
    }

    fn public_key(&self) -> Option<SubjectPublicKeyInfoDer<'_>> {
        Some(self.0.to_public_key().to_public_key_der().ok()?.into_vec().into())
    }

    fn algorithm(&self) -> SignatureAlgorithm {
        SignatureAlgorithm::RSA
    }
}

impl Signer for KeyWithScheme {
    fn sign(&self, message: &[u8]) -> Result<Vec<u8>, Error> {
        let Self(key, scheme) = self;
        let signature = match scheme {
            RSA_PSS_SHA256 => key.pss_sign::<Sha256>(message),
            RSA_PSS_SHA384 => key.pss_sign::<Sha384>(message),
            RSA_PSS_SHA512 => key.pss_sign::<Sha512>(message),
            RSA_PKCS1_SHA256 => key.pkcs1v15_sign::<Sha256>(message),
            RSA_PKCS1_SHA384 => key.pkcs1v15_sign::<Sha384>(message),
            RSA_PKCS1_SHA512 => key.pkcs1v15_sign::<Sha512>(message),
            _ => return Err(Error::General(format!("{scheme:?} is not for RSA"))),
        };
        signature.map_err(|error| Error::General(error.to_string()))
    }

    fn scheme(&self) -> SignatureScheme {
        self.1
    }
}
