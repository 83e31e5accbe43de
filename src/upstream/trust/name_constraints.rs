//! A CA's limits on the alternative names below it. As in Go, they cover DNS names, IP addresses,
//! email addresses and URIs, and no other kind of name.

use std::{mem::discriminant, net::IpAddr};

use http::Uri;
use x509_parser::{
    asn1_rs::{Any, FromDer},
    extensions::{GeneralName, GeneralSubtree, NameConstraints},
};

/// Whether `constraints` has every subtree of the extension `der`, and each of them is valid.
/// x509-parser silently drops a subtree that it cannot read, and all that follow it.
pub(super) fn are_well_formed(constraints: &NameConstraints<'_>, der: &[u8]) -> bool {
    let lists = [&constraints.permitted_subtrees, &constraints.excluded_subtrees];
    let subtrees = || lists.into_iter().flatten().flatten();
    let count = subtrees().count();
    count > 0
        && count_subtrees(der) == Some(count)
        && subtrees().all(|subtree| is_valid_base(&subtree.base))
}

/// The extension is one sequence of lists of subtrees.
fn count_subtrees(der: &[u8]) -> Option<usize> {
    let [sequence] = contents_of_each(der)?[..] else { return None };
    let lists = contents_of_each(sequence)?.into_iter();
    lists.map(|list| Some(contents_of_each(list)?.len())).sum()
}

fn contents_of_each(mut der: &[u8]) -> Option<Vec<&[u8]>> {
    let mut contents = Vec::new();
    while !der.is_empty() {
        let (rest, value) = Any::from_der(der).ok()?;
        contents.push(value.data);
        der = rest;
    }
    Some(contents)
}

fn is_valid_base(base: &GeneralName<'_>) -> bool {
    let is_domain = |text: &str| text.is_empty() || is_host(text.strip_prefix('.').unwrap_or(text));
    match base {
        GeneralName::DNSName(domain) => is_domain(domain),
        GeneralName::URI(domain) => is_domain(domain) && domain.parse::<IpAddr>().is_err(),
        GeneralName::RFC822Name(base) => {
            is_mailbox(base) || (!base.contains('@') && is_domain(base))
        }
        GeneralName::IPAddress(range) if matches!(range.len(), 8 | 32) => {
            let mask = &range[range.len() / 2..];
            let bits = mask.iter().flat_map(|byte| (0..8).rev().map(move |bit| byte >> bit & 1));
            // All of a mask's ones come before its zeros.
            bits.is_sorted_by(|earlier, later| earlier >= later)
        }
        GeneralName::IPAddress(_) | GeneralName::Invalid(..) => false,
        _ => true,
    }
}

/// Below a CA with any constraint, Go refuses a name that it could not compare with one.
fn is_comparable(name: &GeneralName<'_>) -> bool {
    match name {
        GeneralName::DNSName(host) => is_host(host),
        GeneralName::RFC822Name(address) => is_mailbox(address),
        GeneralName::URI(uri) => uri_host(uri).is_some(),
        _ => true,
    }
}

fn is_host(text: &str) -> bool {
    text.split('.').all(|label| !label.is_empty() && label.bytes().all(|b| b.is_ascii_graphic()))
}

fn is_mailbox(text: &str) -> bool {
    text.split_once('@').is_some_and(|(user, host)| is_host(user) && is_host(host))
}

/// `None` unless the URI has a host that is a name.
fn uri_host(uri: &str) -> Option<String> {
    let uri: Uri = uri.parse().ok()?;
    let host = uri.scheme().and(uri.host())?;
    let is_address = host.starts_with('[') || host.parse::<IpAddr>().is_ok();
    (is_host(host) && !is_address).then(|| host.to_owned())
}

/// A name must be outside every excluded subtree, and inside a permitted one if its kind has any.
pub(super) fn allow(constraints: &NameConstraints<'_>, name: &GeneralName<'_>) -> bool {
    let permitted = of_same_kind(&constraints.permitted_subtrees, name);
    let excluded = of_same_kind(&constraints.excluded_subtrees, name);
    let is_permitted = permitted.is_empty() || permitted.iter().any(|base| is_within(name, base));
    let is_excluded =
        excluded.iter().any(|base| is_within(name, base) || wildcard_reaches(name, base));
    is_comparable(name) && is_permitted && !is_excluded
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

fn is_within(name: &GeneralName<'_>, base: &GeneralName<'_>) -> bool {
    match (name, base) {
        (GeneralName::DNSName(host), GeneralName::DNSName(domain)) => is_in_domain(host, domain),
        (GeneralName::IPAddress(ip), GeneralName::IPAddress(range)) => is_in_range(ip, range),
        (GeneralName::RFC822Name(address), GeneralName::RFC822Name(base)) => {
            let (user, host) = address.split_once('@').unwrap_or_default();
            match base.split_once('@') {
                Some((only_user, domain)) => user == only_user && host.eq_ignore_ascii_case(domain),
                None => is_in_domain(host, base),
            }
        }
        (GeneralName::URI(uri), GeneralName::URI(domain)) => {
            uri_host(uri).is_some_and(|host| is_in_domain(&host, domain))
        }
        _ => false,
    }
}

/// `example.com` covers that name and its subdomains, `.example.com` only the subdomains, and the
/// empty domain everything.
fn is_in_domain(host: &str, domain: &str) -> bool {
    let (host, domain) = (host.to_ascii_lowercase(), domain.to_ascii_lowercase());
    host.strip_suffix(&domain).is_some_and(|front| {
        domain.is_empty() || domain.starts_with('.') || front.is_empty() || front.ends_with('.')
    })
}

/// `range` is an address and then a mask. A range of one IP version covers no address of the other.
fn is_in_range(ip: &[u8], range: &[u8]) -> bool {
    let (network, mask) = range.split_at(range.len() / 2);
    let mut differences = ip.iter().zip(network).zip(mask).map(|((a, b), mask)| (a ^ b) & mask);
    ip.len() == network.len() && differences.all(|difference| difference == 0)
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
