//! Certificate policies, by section 6.1 of RFC 5280. A client of the apiserver asks for no particular
//! policy, so they matter only if a CA requires that some policy holds along the whole chain.

use x509_parser::{
    asn1_rs::{Oid, oid},
    certificate::X509Certificate,
    extensions::{ParsedExtension, PolicyMapping},
};

const ANY_POLICY: Oid<'static> = oid!(2.5.29.32.0);

/// What one certificate says about policies.
#[derive(Default)]
struct Statements<'a> {
    policies: Vec<Oid<'a>>,
    mappings: &'a [PolicyMapping<'a>],
    limits: Limits,
}

/// For how many more certificates each freedom lasts. `None` is for all.
#[derive(Clone, Copy, Default)]
struct Limits {
    policy_is_optional: Option<u32>,
    mapping_is_allowed: Option<u32>,
    any_policy_counts: Option<u32>,
}

/// `issued` runs from the server's certificate to the last one below the root.
pub(super) fn hold_along(issued: &[&X509Certificate<'_>]) -> bool {
    let Some((leaf, issuers)) = issued.split_first() else { return true };
    let mut limits = Limits::default();
    // The policies that have held so far, by the names under which the next certificate may list them.
    let mut expected = vec![ANY_POLICY];
    for issuer in issuers.iter().rev() {
        let statements = Statements::of(issuer);
        let is_self_issued = issuer.subject().as_raw() == issuer.issuer().as_raw();
        let any_policy_counts = is_self_issued || limits.any_policy_counts != Some(0);
        let held = statements.continuing(&expected, any_policy_counts);
        let Some(mapped) = statements.map(held, limits.mapping_is_allowed != Some(0)) else {
            return false;
        };
        expected = mapped;
        limits = limits.after(u32::from(!is_self_issued), statements.limits);
    }
    let statements = Statements::of(leaf);
    let held = statements.continuing(&expected, limits.any_policy_counts != Some(0));
    let is_policy_required = limits.after(1, statements.limits).policy_is_optional == Some(0);
    !held.is_empty() || !is_policy_required
}

impl<'a> Statements<'a> {
    fn of(certificate: &'a X509Certificate<'_>) -> Self {
        let mut statements = Self::default();
        for extension in certificate.extensions() {
            match extension.parsed_extension() {
                ParsedExtension::CertificatePolicies(list) => {
                    statements.policies = list.iter().map(|each| each.policy_id.clone()).collect();
                }
                ParsedExtension::PolicyMappings(list) => statements.mappings = &list.mappings,
                ParsedExtension::PolicyConstraints(constraints) => {
                    statements.limits.policy_is_optional = constraints.require_explicit_policy;
                    statements.limits.mapping_is_allowed = constraints.inhibit_policy_mapping;
                }
                ParsedExtension::InhibitAnyPolicy(inhibit) => {
                    statements.limits.any_policy_counts = Some(inhibit.skip_certs);
                }
                _ => {}
            }
        }
        statements
    }

    /// The policies that hold for this certificate too.
    fn continuing(&self, expected: &[Oid<'a>], any_policy_counts: bool) -> Vec<Oid<'a>> {
        let is_expected = |policy| expected.contains(policy) || expected.contains(&ANY_POLICY);
        let named = self.policies.iter().filter(|&policy| *policy != ANY_POLICY);
        let mut held: Vec<_> = named.filter(|&policy| is_expected(policy)).cloned().collect();
        if any_policy_counts && self.policies.contains(&ANY_POLICY) {
            held.extend_from_slice(expected);
        }
        held
    }

    /// Renames the policies for the next certificate. Returns `None` for a mapping to or from
    /// `anyPolicy`, which is forbidden.
    fn map(&self, mut held: Vec<Oid<'a>>, is_mapping_allowed: bool) -> Option<Vec<Oid<'a>>> {
        let mut renamed = Vec::new();
        for PolicyMapping { issuer_domain_policy: from, subject_domain_policy: to } in self.mappings
        {
            if [from, to].contains(&&ANY_POLICY) {
                return None;
            }
            if is_mapping_allowed && (held.contains(from) || held.contains(&ANY_POLICY)) {
                renamed.push(to.clone());
            }
        }
        held.retain(|policy| self.mappings.iter().all(|each| each.issuer_domain_policy != *policy));
        held.extend(renamed);
        Some(held)
    }
}

impl Limits {
    /// The limits below a certificate that uses up `used` of each, and states `stated`.
    fn after(self, used: u32, stated: Self) -> Self {
        let lower = |left: Option<u32>, stated: Option<u32>| {
            left.map(|left| left.saturating_sub(used)).into_iter().chain(stated).min()
        };
        Self {
            policy_is_optional: lower(self.policy_is_optional, stated.policy_is_optional),
            mapping_is_allowed: lower(self.mapping_is_allowed, stated.mapping_is_allowed),
            any_policy_counts: lower(self.any_policy_counts, stated.any_policy_counts),
        }
    }
}
