//! A CA's limits on the alternative names below it. As in Go, they cover DNS names, IP addresses,
//! email addresses and URIs, and no other kind of name.

use std::{mem::discriminant, net::IpAddr};

use http::Uri;
use x509_parser::extensions::{GeneralName, GeneralSubtree, NameConstraints};

/// A name must be outside every excluded subtree, and inside a permitted one if its kind has any.
pub(super) fn allow(constraints: &NameConstraints<'_>, name: &GeneralName<'_>) -> bool {
    let permitted = of_same_kind(&constraints.permitted_subtrees, name);
    let excluded = of_same_kind(&constraints.excluded_subtrees, name);
    // `None` is for a name or a subtree that cannot be read, so it fails both checks.
    let is_permitted =
        permitted.is_empty() || permitted.iter().any(|base| is_within(name, base) == Some(true));
    let is_outside = |base: &&GeneralName<'_>| {
        is_within(name, base) == Some(false) && !wildcard_reaches(name, base)
    };
    is_permitted && excluded.iter().all(is_outside)
}

fn of_same_kind<'a>(
    subtrees: &'a Option<Vec<GeneralSubtree<'a>>>,
    name: &GeneralName<'_>,
) -> Vec<&'a GeneralName<'a>> {
    use GeneralName::{DNSName, IPAddress, RFC822Name, URI};
    let bases = subtrees.iter().flatten().map(|subtree| &subtree.base);
    let known =
        bases.filter(|base| matches!(base, DNSName(_) | IPAddress(_) | RFC822Name(_) | URI(_)));
    known.filter(|base| discriminant(*base) == discriminant(name)).collect()
}

fn is_within(name: &GeneralName<'_>, base: &GeneralName<'_>) -> Option<bool> {
    match (name, base) {
        (GeneralName::DNSName(host), GeneralName::DNSName(domain)) => is_in_domain(host, domain),
        (GeneralName::IPAddress(ip), GeneralName::IPAddress(range)) => is_in_range(ip, range),
        (GeneralName::RFC822Name(address), GeneralName::RFC822Name(base)) => {
            let (user, host) = address.rsplit_once('@')?;
            match base.rsplit_once('@') {
                Some((only, domain)) => Some(user == only && host.eq_ignore_ascii_case(domain)),
                None => is_in_domain(host, base),
            }
        }
        (GeneralName::URI(uri), GeneralName::URI(domain)) => {
            let uri: Uri = uri.parse().ok()?;
            let host = uri.scheme().and(uri.host())?;
            let is_address = host.starts_with('[') || host.parse::<IpAddr>().is_ok();
            if is_address { None } else { is_in_domain(host, domain) }
        }
        _ => None,
    }
}

/// `example.com` covers that name and its subdomains, `.example.com` only the subdomains, and the
/// empty domain everything.
fn is_in_domain(host: &str, domain: &str) -> Option<bool> {
    let is_label = |label: &str| !label.is_empty() && label.bytes().all(|b| b.is_ascii_graphic());
    if !host.split('.').all(is_label) {
        return None;
    }
    let (host, domain) = (host.to_ascii_lowercase(), domain.to_ascii_lowercase());
    Some(host.strip_suffix(&domain).is_some_and(|front| {
        domain.is_empty() || domain.starts_with('.') || front.is_empty() || front.ends_with('.')
    }))
}

/// `range` is an address and then a mask. A range of one IP version covers no address of the other.
fn is_in_range(ip: &[u8], range: &[u8]) -> Option<bool> {
    if !matches!(range.len(), 8 | 32) {
        return None;
    }
    let (network, mask) = range.split_at(range.len() / 2);
    let mut differences = ip.iter().zip(network).zip(mask).map(|((a, b), mask)| (a ^ b) & mask);
    Some(ip.len() == network.len() && differences.all(|difference| difference == 0))
}

/// `*.example.com` is valid for `a.example.com`, so excluding the second excludes the first.
fn wildcard_reaches(name: &GeneralName<'_>, base: &GeneralName<'_>) -> bool {
    let (GeneralName::DNSName(pattern), GeneralName::DNSName(domain)) = (name, base) else {
        return false;
    };
    match (pattern.strip_prefix("*."), domain.split_once('.')) {
        (Some(covered), Some((_label, parent))) => covered.eq_ignore_ascii_case(parent),
        _ => false,
    }
}
