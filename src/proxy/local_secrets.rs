//! `state.json`: the local CA and the local token, by which the proxy and its client know each
//! other. A running client relies on both, so they survive a restart of the proxy.

use std::{
    net::{Ipv6Addr, SocketAddr},
    sync::Arc,
};

use base64::prelude::*;
use rcgen::{CidrSubnet, GeneralSubtree, KeyPair, NameConstraints};
use ring::rand::{SecureRandom, SystemRandom};
use rustls::{
    ServerConfig,
    pki_types::{CertificateDer, pem::PemObject},
    sign::SingleCertAndKey,
};
use serde::{Deserialize, Serialize};

use crate::{
    BoxError,
    support::tls::{self, PemPair, Validity, x509},
};

pub(super) const FILE: &str = "state.json";

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct LocalSecrets {
    pub(super) ca_cert: String,
    ca_key: String,
    pub(super) token: String,
}

impl LocalSecrets {
    pub(super) fn generate() -> Result<Self, BoxError> {
        let ca = local_ca(&KeyPair::generate()?)?;
        let mut random = [0; 32];
        SystemRandom::new().fill(&mut random).map_err(|_| "the system has no randomness")?;
        let token = format!("writegate-{}", BASE64_URL_SAFE_NO_PAD.encode(random));
        Ok(Self { ca_cert: ca.cert, ca_key: ca.key, token })
    }

    /// Version 0.1.0 dated the CA by the clock, which may have been wrong. Such a CA is signed
    /// again with the same key. An error means that the stored secrets are damaged.
    pub(super) fn renew_ca_if_not_valid_now(&mut self) -> Result<(), BoxError> {
        let der = CertificateDer::from_pem_slice(self.ca_cert.as_bytes())?;
        if !x509::parse(&der).map_err(rustls::Error::from)?.validity().is_valid() {
            self.ca_cert = local_ca(&KeyPair::from_pem(&self.ca_key)?)?.cert;
        }
        Ok(())
    }

    /// Issues a certificate for `listen`. An error means that the stored secrets are damaged.
    pub(super) fn server_config(&self, listen: SocketAddr) -> Result<ServerConfig, BoxError> {
        let ca = PemPair { cert: self.ca_cert.clone(), key: self.ca_key.clone() };
        ca.certified_key()?;
        if self.token.len() < 32 {
            return Err("the token is too short".into());
        }
        let ip = listen.ip().to_string();
        let mut names = vec!["localhost", "127.0.0.1", "::1"];
        if !names.contains(&ip.as_str()) {
            names.push(&ip);
        }
        let leaf = ca.issue(&names, Validity::Always)?.certified_key()?;
        Ok(tls::server_config(Arc::new(SingleCertAndKey::from(leaf)))?)
    }
}

/// Clients read the CA only once, and the node's clock may be set afterwards, so it is always valid.
fn local_ca(key: &KeyPair) -> Result<PemPair, tls::Error> {
    let ipv6_loopback = CidrSubnet::from_v6_prefix(Ipv6Addr::LOCALHOST.octets(), 128);
    let loopback_only = NameConstraints {
        permitted_subtrees: vec![
            GeneralSubtree::DnsName("localhost".to_owned()),
            GeneralSubtree::IpAddress(CidrSubnet::from_v4_prefix([127, 0, 0, 0], 8)),
            GeneralSubtree::IpAddress(ipv6_loopback),
        ],
        excluded_subtrees: Vec::new(),
    };
    PemPair::authority_with_key(key, "writegate local CA", Validity::Always, Some(loopback_only))
}

#[cfg(test)]
mod tests {
    use rcgen::{BasicConstraints, CertificateParams, IsCa, date_time_ymd};

    use super::*;

    fn validity_in_years(secrets: &LocalSecrets) -> [i32; 2] {
        let der = CertificateDer::from_pem_slice(secrets.ca_cert.as_bytes()).unwrap();
        let validity = x509::parse(&der).unwrap().validity().clone();
        [validity.not_before, validity.not_after].map(|time| time.to_datetime().year())
    }

    #[test]
    fn no_wrong_clock_leaves_a_ca_that_is_not_valid() {
        let mut secrets = LocalSecrets::generate().unwrap();
        assert_eq!(validity_in_years(&secrets), [1970, 9999]);
        let first = secrets.ca_cert.clone();
        secrets.renew_ca_if_not_valid_now().unwrap();
        assert_eq!(secrets.ca_cert, first);

        let key = KeyPair::from_pem(&secrets.ca_key).unwrap();
        for year in [1980, 2200] {
            let mut misdated = CertificateParams::default();
            misdated.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
            misdated.not_before = date_time_ymd(year, 1, 1);
            misdated.not_after = date_time_ymd(year + 20, 1, 1);
            secrets.ca_cert = misdated.self_signed(&key).unwrap().pem();
            secrets.renew_ca_if_not_valid_now().unwrap();
            assert_eq!(validity_in_years(&secrets), [1970, 9999]);
            secrets.server_config("127.0.0.1:1".parse().unwrap()).unwrap();
        }
    }
}
