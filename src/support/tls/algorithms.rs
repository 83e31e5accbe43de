//! ring's signature algorithms and private keys, extended to those that Go has.

use std::sync::{Arc, LazyLock};

use rustls::{
    Error, SignatureScheme,
    crypto::{KeyProvider, WebPkiSupportedAlgorithms},
    pki_types::{PrivateKeyDer, SignatureVerificationAlgorithm},
    sign::SigningKey,
};

use super::{
    ecdsa::{self, P521_SHA256, P521_SHA384, WITH_SHA512},
    ring_provider, rsa,
};

pub(super) type Algorithm = &'static dyn SignatureVerificationAlgorithm;

/// Built once, because rustls wants static slices.
pub(super) static ALGORITHMS: LazyLock<WebPkiSupportedAlgorithms> = LazyLock::new(|| {
    let ring = ring_provider().signature_verification_algorithms;
    let extend = |algorithms: &[Algorithm]| -> Vec<Algorithm> {
        algorithms.iter().copied().map(rsa::with_small_keys).collect()
    };
    let all = [&extend(ring.all)[..], &WITH_SHA512, &[P521_SHA256, P521_SHA384]].concat();
    let mut mapping = Vec::new();
    for &(scheme, algorithms) in ring.mapping {
        let mut algorithms = extend(algorithms);
        match scheme {
            SignatureScheme::ECDSA_NISTP256_SHA256 => algorithms.push(P521_SHA256),
            SignatureScheme::ECDSA_NISTP384_SHA384 => algorithms.push(P521_SHA384),
            _ => {}
        }
        mapping.push((scheme, &*algorithms.leak()));
    }
    mapping.push((SignatureScheme::ECDSA_NISTP521_SHA512, &WITH_SHA512));
    WebPkiSupportedAlgorithms { all: all.leak(), mapping: mapping.leak() }
});

#[derive(Debug)]
pub(super) struct Keys;

impl KeyProvider for Keys {
    fn load_private_key(&self, key: PrivateKeyDer<'static>) -> Result<Arc<dyn SigningKey>, Error> {
        let der = key.secret_der();
        let by_ring = ring_provider().key_provider.load_private_key(key.clone_key());
        by_ring
            .or_else(|refusal| ecdsa::load_key(der).or_else(|| rsa::load_key(der)).ok_or(refusal))
    }
}
