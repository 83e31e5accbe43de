//! The ECDSA that Go has and ring lacks: the P-521 curve, SHA-512 with the smaller curves, and
//! private keys that do not carry their public key.

use std::sync::Arc;

use p521::{
    ecdsa::signature::{Signer as _, hazmat::PrehashVerifier},
    pkcs8::EncodePrivateKey,
};
use ring::digest::{self, SHA256, SHA384, SHA512};
use rustls::{
    Error, SignatureAlgorithm, SignatureScheme,
    pki_types::{
        AlgorithmIdentifier, InvalidSignature, PrivatePkcs8KeyDer, SignatureVerificationAlgorithm,
        SubjectPublicKeyInfoDer, alg_id,
    },
    sign::{Signer, SigningKey, public_key_to_spki},
};

use super::algorithms::Algorithm;

pub(super) static P521_SHA256: Algorithm = &Ecdsa(Curve::P521, Hash::Sha256);
pub(super) static P521_SHA384: Algorithm = &Ecdsa(Curve::P521, Hash::Sha384);
/// TLS 1.3 uses only the first. In TLS 1.2 a signature scheme names a hash but no curve.
pub(super) static WITH_SHA512: [Algorithm; 3] = [
    &Ecdsa(Curve::P521, Hash::Sha512),
    &Ecdsa(Curve::P384, Hash::Sha512),
    &Ecdsa(Curve::P256, Hash::Sha512),
];

#[derive(Debug)]
enum Curve {
    P256,
    P384,
    P521,
}

#[derive(Debug)]
enum Hash {
    Sha256,
    Sha384,
    Sha512,
}

#[derive(Debug)]
struct Ecdsa(Curve, Hash);

impl SignatureVerificationAlgorithm for Ecdsa {
    fn verify_signature(
        &self,
        public_key: &[u8],
        message: &[u8],
        signature: &[u8],
    ) -> Result<(), InvalidSignature> {
        let Self(curve, hash) = self;
        let digest = match hash {
            Hash::Sha256 => digest::digest(&SHA256, message),
            Hash::Sha384 => digest::digest(&SHA384, message),
            Hash::Sha512 => digest::digest(&SHA512, message),
        };
        // Go does not read compressed points.
        const UNCOMPRESSED_POINT: u8 = 4;
        if public_key.first() != Some(&UNCOMPRESSED_POINT) {
            return Err(InvalidSignature);
        }
        macro_rules! verify_on {
            ($curve:ident) => {
                $curve::ecdsa::VerifyingKey::from_sec1_bytes(public_key).and_then(|key| {
                    let signature = $curve::ecdsa::Signature::from_der(signature)?;
                    key.verify_prehash(digest.as_ref(), &signature)
                })
            };
        }
        let outcome = match curve {
            Curve::P256 => verify_on!(p256),
            Curve::P384 => verify_on!(p384),
            Curve::P521 => verify_on!(p521),
        };
        outcome.map_err(|_| InvalidSignature)
    }

    fn public_key_alg_id(&self) -> AlgorithmIdentifier {
        match self.0 {
            Curve::P256 => alg_id::ECDSA_P256,
            Curve::P384 => alg_id::ECDSA_P384,
            Curve::P521 => alg_id::ECDSA_P521,
        }
    }

    fn signature_alg_id(&self) -> AlgorithmIdentifier {
        match self.1 {
            Hash::Sha256 => alg_id::ECDSA_SHA256,
            Hash::Sha384 => alg_id::ECDSA_SHA384,
            Hash::Sha512 => alg_id::ECDSA_SHA512,
        }
    }
}

/// Loads a key that ring has refused.
pub(super) fn load_key(der: &[u8]) -> Option<Arc<dyn SigningKey>> {
    // ring needs the public key beside the private one, and Java leaves it out. Encoding the key
    // again adds it.
    let complete = if let Ok(key) = p256::SecretKey::from_der(der) {
        key.to_pkcs8_der().ok()?
    } else if let Ok(key) = p384::SecretKey::from_der(der) {
        key.to_pkcs8_der().ok()?
    } else {
        return Some(Arc::new(P521Key(p521::SecretKey::from_der(der).ok()?.into())));
    };
    let complete = PrivatePkcs8KeyDer::from(complete.as_bytes().to_vec());
    super::ring_provider().key_provider.load_private_key(complete.into()).ok()
}

#[derive(Clone, Debug)]
struct P521Key(p521::ecdsa::SigningKey);

impl SigningKey for P521Key {
    fn choose_scheme(&self, offered: &[SignatureScheme]) -> Option<Box<dyn Signer>> {
        if offered.contains(&self.scheme()) { Some(Box::new(self.clone())) } else { None }
    }

    fn public_key(&self) -> Option<SubjectPublicKeyInfoDer<'_>> {
        let uncompressed = self.0.verifying_key().to_sec1_point(false);
        Some(public_key_to_spki(&alg_id::ECDSA_P521, uncompressed))
    }

    fn algorithm(&self) -> SignatureAlgorithm {
        SignatureAlgorithm::ECDSA
    }
}

impl Signer for P521Key {
    fn sign(&self, message: &[u8]) -> Result<Vec<u8>, Error> {
        let signature: p521::ecdsa::DerSignature =
            self.0.try_sign(message).map_err(|error| Error::General(error.to_string()))?;
        Ok(signature.as_bytes().to_vec())
    }

    fn scheme(&self) -> SignatureScheme {
        SignatureScheme::ECDSA_NISTP521_SHA512
    }
}
