//! Chooses the proxy through which to reach an apiserver, as client-go does.

use std::{env, net::IpAddr};

use http::Uri;
use ipnet::IpNet;
use percent_encoding::percent_decode_str;
use secrecy::{ExposeSecret, SecretString};
use tracing::warn;

use super::Error;
use crate::support::url;

#[derive(Debug)]
pub(crate) struct Proxy {
    /// The scheme, host and port.
    pub(crate) url: Uri,
    /// `USER[:PASSWORD]`, still percent-encoded.
    userinfo: Option<SecretString>,
}

pub(crate) struct Login {
    pub(crate) user: Vec<u8>,
    pub(crate) password: Vec<u8>,
}

impl Proxy {
    /// The cluster's `proxy-url` if it has one. Otherwise `HTTPS_PROXY`, unless `server` is on
    /// loopback or in `NO_PROXY`.
    pub(crate) fn for_server(server: &Uri, proxy_url: Option<&str>) -> Result<Option<Self>, Error> {
        if let Some(url) = proxy_url.filter(|url| !url.is_empty()) {
            return Self::parse(url).map(Some).ok_or(Error::Proxy("the kubeconfig's proxy-url"));
        }
        let Some(url) = variable(["HTTPS_PROXY", "https_proxy"]) else { return Ok(None) };
        if is_exempt(server, &variable(["NO_PROXY", "no_proxy"]).unwrap_or_default()) {
            return Ok(None);
        }
        let proxy = Self::parse(&url);
        if proxy.is_none() {
            // Go ignores such a value too, so the controller may have run with it for years.
            warn!("ignoring HTTPS_PROXY, which is not an http, https or socks5 URL");
        }
        Ok(proxy)
    }

    fn parse(text: &str) -> Option<Self> {
        let (scheme, rest) = text.split_once("://").unwrap_or(("http", text));
        let scheme = scheme.to_ascii_lowercase();
        if !matches!(&*scheme, "http" | "https" | "socks5" | "socks5h") {
            return None;
        }
        let authority = rest.split(['/', '?', '#']).next()?;
        let (userinfo, address) = match authority.rsplit_once('@') {
            Some((userinfo, address)) => (Some(userinfo.into()), address),
            None => (None, authority),
        };
        let url: Uri = format!("{scheme}://{address}").parse().ok()?;
        let has_bad_port = url.port().is_none() && url.host() != Some(address);
        if has_bad_port || url.host() == Some("") {
            return None;
        }
        Some(Self { url, userinfo })
    }

    pub(crate) fn login(&self) -> Option<Login> {
        let userinfo = self.userinfo.as_ref()?.expose_secret();
        let (user, password) = userinfo.split_once(':').unwrap_or((userinfo, ""));
        let decode = |text| percent_decode_str(text).collect();
        Some(Login { user: decode(user), password: decode(password) })
    }

    /// The URL with its user and password, as kube-rs wants it.
    pub(super) fn url_with_login(&self) -> Option<Uri> {
        let Some(userinfo) = &self.userinfo else { return Some(self.url.clone()) };
        let (scheme, address) = (self.url.scheme()?, self.url.authority()?);
        format!("{scheme}://{}@{address}", userinfo.expose_secret()).parse().ok()
    }
}

/// The first of these environment variables that is set and not empty.
fn variable(names: [&str; 2]) -> Option<String> {
    names.into_iter().filter_map(|name| env::var(name).ok()).find(|value| !value.is_empty())
}

/// Whether `server` is reached directly although the environment names a proxy.
fn is_exempt(server: &Uri, no_proxy: &str) -> bool {
    let host = url::host(server);
    if host == "localhost" || ip_address(host).is_some_and(|ip| ip.is_loopback()) {
        return true;
    }
    let host = host.to_ascii_lowercase();
    let port = server.port_u16().unwrap_or(443).to_string();
    no_proxy.to_ascii_lowercase().split(',').any(|entry| entry_matches(entry.trim(), &host, &port))
}

/// Whether one entry of `NO_PROXY` covers `host` and `port`. Names are never resolved.
fn entry_matches(entry: &str, host: &str, port: &str) -> bool {
    if entry == "*" {
        return true;
    }
    let ip = ip_address(host);
    if let Some(network) = network(entry) {
        return ip.is_some_and(|ip| network.contains(&ip));
    }
    let (pattern, only_port) = split_port(entry);
    if pattern.is_empty() || (!only_port.is_empty() && only_port != port) {
        return false;
    }
    if ip.is_some() {
        return ip == ip_address(pattern);
    }
    // `.example.com` and `*.example.com` cover subdomains. `example.com` also covers itself.
    match pattern.strip_prefix("*.").or(pattern.strip_prefix('.')) {
        Some(domain) => is_subdomain(host, domain),
        None => host == pattern || is_subdomain(host, pattern),
    }
}

/// Parses a CIDR range. client-go allows leading zeros in an IPv4 one, as in `010.096.0.0/12`.
fn network(entry: &str) -> Option<IpNet> {
    let (address, prefix_length) = entry.split_once('/')?;
    let octets: Result<Vec<u8>, _> = address.split('.').map(str::parse).collect();
    let address = match octets.as_deref() {
        Ok(&[a, b, c, d]) => IpAddr::from([a, b, c, d]),
        _ => address.parse().ok()?,
    };
    IpNet::new(address, prefix_length.parse().ok()?).ok()
}

fn is_subdomain(host: &str, domain: &str) -> bool {
    host.strip_suffix(domain).is_some_and(|rest| rest.ends_with('.'))
}

/// Splits `HOST:PORT` or `[IPV6]:PORT`. Anything else is all host, with an empty port.
fn split_port(entry: &str) -> (&str, &str) {
    if let Some(bracketed) = entry.strip_prefix('[') {
        return bracketed.split_once("]:").unwrap_or((entry, ""));
    }
    match entry.split_once(':') {
        Some((host, port)) if !port.contains(':') => (host, port),
        _ => (entry, ""),
    }
}

/// As in Go, an IPv4 address equals its IPv4-mapped IPv6 form.
fn ip_address(text: &str) -> Option<IpAddr> {
    text.parse().ok().map(|ip: IpAddr| ip.to_canonical())
}
