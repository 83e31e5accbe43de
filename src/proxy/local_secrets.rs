//! `state.json`: the local CA and the local token, by which the proxy and its client know each
//! other. A running client relies on both, so they survive a restart of the proxy.

use std::{
    net::{Ipv6Addr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use base64::prelude::*;
use rcgen::{CidrSubnet, GeneralSubtree, NameConstraints};
use ring::rand::{SecureRandom, SystemRandom};
use rustls::{ServerConfig, sign::SingleCertAndKey};
use serde::{Deserialize, Serialize};

use crate::{
    BoxError,
    support::tls::{self, PemPair},
};

pub(super) const FILE: &str = "state.json";
/// Clients read the CA only once, so it must outlast any of them.
const LIFETIME: Duration = Duration::from_secs(20 * 365 * 24 * 3600);

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct LocalSecrets {
    pub(super) ca_cert: String,
    ca_key: String,
    pub(super) token: String,
}

impl LocalSecrets {
    pub(super) fn generate() -> Result<Self, BoxError> {
        let loopback_only = NameConstraints {
            permitted_subtrees: vec![
                GeneralSubtree::DnsName("localhost".to_owned()),
                GeneralSubtree::IpAddress(CidrSubnet::from_v4_prefix([127, 0, 0, 0], 8)),
                GeneralSubtree::IpAddress(CidrSubnet::from_v6_prefix(
                    Ipv6Addr::LOCALHOST.octets(),
                    128,
                )),
            ],
            excluded_subtrees: Vec::new(),
        };
        let ca = PemPair::authority("writegate local CA", LIFETIME, Some(loopback_only))?;
        let mut random = [0; 32];
        SystemRandom::new().fill(&mut random).map_err(|_| "the system has no randomness")?;
        let token = format!("writegate-{}", BASE64_URL_SAFE_NO_PAD.encode(random));
        Ok(Self { ca_cert: ca.cert, ca_key: ca.key, token })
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
        let leaf = ca.issue(&names, LIFETIME)?.certified_key()?;
        Ok(tls::server_config(Arc::new(SingleCertAndKey::from(leaf)))?)
    }
}
