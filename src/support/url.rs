//! The parts of a URL that `http::Uri` does not give in the form that is needed to connect.

use http::Uri;

/// The URL's host, without the brackets of an IPv6 address. It is empty if there is none.
pub(crate) fn host(url: &Uri) -> &str {
    url.host().unwrap_or_default().trim_matches(['[', ']'])
}

/// The URL's port, or the default of its scheme: HTTPS, HTTP or SOCKS.
pub(crate) fn port(url: &Uri) -> u16 {
    url.port_u16().unwrap_or(match url.scheme_str() {
        Some("https") => 443,
        Some("http") => 80,
        _ => 1080,
    })
}
