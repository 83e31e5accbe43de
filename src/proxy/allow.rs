//! `--allow`: the writes that pass a closed gate.

use std::{collections::BTreeMap, str::FromStr};

use crate::k8s::request::{RequestInfo, Target};

const VERBS: [&str; 5] = ["create", "update", "patch", "delete", "deletecollection"];
const KEYS: [&str; 5] = ["verb", "group", "resource", "namespace", "name"];
const SYNTAX: &str = "write `reviews`, `events`, or a rule such as \
                      verb=update|patch,group=apps,resource=deployments/status,namespace=a,name=b";

const REVIEWS: &str = "verb=create,group=authentication.k8s.io,resource=tokenreviews|selfsubjectreviews;\
    verb=create,group=authorization.k8s.io,resource=subjectaccessreviews|localsubjectaccessreviews|\
    selfsubjectaccessreviews|selfsubjectrulesreviews";
const EVENTS: &str = "verb=create|update|patch,resource=events;\
    verb=create|update|patch,group=events.k8s.io,resource=events";

/// Rules and presets, separated by `;`.
#[derive(Clone, Debug, Default)]
pub(crate) struct Rules(Vec<Rule>);

#[derive(Clone, Debug)]
struct Rule {
    verbs: AnyOf,
    groups: AnyOf,
    resources: AnyOf,
    namespaces: AnyOf,
    names: AnyOf,
}

/// Values of which one must match; `*` matches any.
#[derive(Clone, Debug)]
struct AnyOf(Vec<String>);

impl Rules {
    /// Token and access reviews, which change nothing.
    pub(crate) fn reviews() -> Result<Self, String> {
        REVIEWS.parse()
    }

    pub(crate) fn permit(&self, info: &RequestInfo<'_>) -> bool {
        let Some(target) = info.target else { return false };
        !info.verb.is_empty() && self.0.iter().any(|rule| rule.matches(info.verb, target))
    }

    /// The rule that would permit this write, for any object of its resource in its namespace.
    pub(crate) fn suggest(info: &RequestInfo<'_>) -> Option<String> {
        let target = info.target?;
        let resource = match target.subresource {
            "" => target.resource.to_owned(),
            subresource => format!("{}/{subresource}", target.resource),
        };
        let values = [info.verb, target.group, &resource, target.namespace];
        // A path may contain a rule's own punctuation, which would widen the suggested rule.
        if values.iter().any(|value| value.contains([',', ';', '|', '*', '='])) {
            return None;
        }
        let pairs = KEYS.iter().zip(values).filter(|(_, value)| !value.is_empty());
        let fields: Vec<_> = pairs.map(|(key, value)| format!("{key}={value}")).collect();
        let rule = fields.join(",");
        let parsed: Self = rule.parse().ok()?;
        parsed.permit(info).then_some(rule)
    }
}

impl FromIterator<Self> for Rules {
    fn from_iter<I: IntoIterator<Item = Self>>(lists: I) -> Self {
        Self(lists.into_iter().flat_map(|list| list.0).collect())
    }
}

impl FromStr for Rules {
    type Err = String;

    fn from_str(list: &str) -> Result<Self, String> {
        let parse = |entry: &str| match entry {
            "reviews" => Self::reviews(),
            "events" => EVENTS.parse(),
            rule => Rule::parse(rule).map(|rule| Self(vec![rule])),
        };
        list.split(';').map(str::trim).filter(|entry| !entry.is_empty()).map(parse).collect()
    }
}

impl Rule {
    fn matches(&self, verb: &str, target: Target<'_>) -> bool {
        // As in RBAC, a rule for a resource does not include its subresources.
        let names_resource = |value: &String| {
            let (resource, subresource) = value.split_once('/').unwrap_or((value, ""));
            (resource == "*" || resource == target.resource) && subresource == target.subresource
        };
        self.verbs.has(verb)
            && self.groups.has(target.group)
            && self.resources.0.iter().any(names_resource)
            && self.namespaces.has(target.namespace)
            && self.names.has(target.name)
    }

    fn parse(text: &str) -> Result<Self, String> {
        let mut fields = BTreeMap::new();
        for field in text.split(',').map(str::trim) {
            let Some((key, values)) = field.split_once('=').filter(|(key, _)| KEYS.contains(key))
            else {
                return Err(format!("{field:?} is not part of a rule; {SYNTAX}"));
            };
            if fields.insert(key, AnyOf::parse(key, values)?).is_some() {
                return Err(format!("{key} is given twice; separate its values with '|'"));
            }
        }
        let mut take = |key, default: Option<&str>| {
            let default = default.map(|value| AnyOf(vec![value.to_owned()]));
            fields.remove(key).or(default).ok_or_else(|| format!("the rule has no {key}; {SYNTAX}"))
        };
        let rule = Self {
            verbs: take("verb", None)?,
            groups: take("group", Some(""))?,
            resources: take("resource", None)?,
            namespaces: take("namespace", Some("*"))?,
            names: take("name", Some("*"))?,
        };
        let creates = rule.verbs.0.iter().any(|verb| verb == "create")
            && rule.resources.0.iter().any(|resource| !resource.contains('/'));
        if creates && !rule.names.has("") {
            return Err("a create has no name in its path; give it a rule without one".to_owned());
        }
        Ok(rule)
    }
}

impl AnyOf {
    fn parse(key: &str, values: &str) -> Result<Self, String> {
        let mut parsed = Vec::new();
        for value in values.split('|').map(str::trim) {
            if let Err(wanted) = check_value(key, value) {
                return Err(format!("{value:?} is not a {key} that can be allowed; use {wanted}"));
            }
            parsed.push(value.to_owned());
        }
        Ok(Self(parsed))
    }

    fn has(&self, value: &str) -> bool {
        self.0.iter().any(|allowed| allowed == "*" || allowed == value)
    }
}

/// The error describes the values that `key` takes.
fn check_value(key: &str, value: &str) -> Result<(), &'static str> {
    let is_word = |word: &str| {
        let allowed = |byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-' | b'.');
        !word.is_empty() && word.bytes().all(allowed)
    };
    let is_name = |name: &str| {
        !name.is_empty() && !name.contains(|c: char| c.is_whitespace() || "/*=".contains(c))
    };
    match (key, value.split_once('/')) {
        _ if value == "*" => Ok(()),
        ("verb", _) if VERBS.contains(&value) => Ok(()),
        ("verb", _) => Err("create, update, patch, delete or deletecollection"),
        ("resource", Some((resource, subresource))) => {
            let valid = (resource == "*" || is_word(resource)) && is_word(subresource);
            if valid { Ok(()) } else { Err("one like pods/status") }
        }
        ("name", _) if is_name(value) => Ok(()),
        ("name", _) => Err("a whole name"),
        // The core group's name is empty.
        ("group", _) if value.is_empty() => Ok(()),
        _ if is_word(value) => Ok(()),
        _ => Err("its lower-case name, as in RBAC"),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn with_info<T>(request: &str, use_it: impl FnOnce(&RequestInfo<'_>) -> T) -> T {
        let (method, path) = request.split_once(' ').unwrap();
        let head = http::Request::builder().method(method).body(()).unwrap().into_parts().0;
        use_it(&RequestInfo::new(&head, path))
    }

    fn permits(rules: &str, request: &str) -> bool {
        with_info(request, |info| rules.parse::<Rules>().unwrap().permit(info))
    }

    #[test]
    fn every_field_narrows_a_rule() {
        let rule = "verb=update|patch,group=apps,resource=deployments,namespace=a,name=b";
        assert!(permits(rule, "PUT /apis/apps/v1/namespaces/a/deployments/b"));
        for request in [
            "DELETE /apis/apps/v1/namespaces/a/deployments/b",
            "PUT /apis/other/v1/namespaces/a/deployments/b",
            "PUT /apis/apps/v1/namespaces/a/daemonsets/b",
            "PUT /apis/apps/v1/namespaces/x/deployments/b",
            "PUT /apis/apps/v1/namespaces/a/deployments/x",
            "PUT /apis/apps/v1/namespaces/a/deployments/b/scale",
            "PUT /apis/apps/v1/namespaces/a/deployments/b/../../secrets/x",
        ] {
            assert!(!permits(rule, request), "{request}");
        }
        assert!(!permits("verb=*,resource=*", "GET /api/v1/namespaces/a/pods/p/exec"));
        assert!(!permits("verb=delete,resource=pods", "DELETE /api/v1/namespaces/a/pods"));
        assert!(!permits("verb=*,resource=pods", "PURGE /api/v1/namespaces/a/pods"));
    }

    #[test]
    fn presets_cover_their_kinds_only() {
        assert!(permits("reviews", "POST /apis/authentication.k8s.io/v1/tokenreviews"));
        assert!(permits("reviews", "POST /apis/authorization.k8s.io/v1/selfsubjectrulesreviews"));
        assert!(permits("reviews; events", "PATCH /apis/events.k8s.io/v1/namespaces/a/events/e"));
        assert!(!permits("reviews", "POST /api/v1/namespaces/a/events"));
        assert!(!permits("reviews;events", "POST /api/v1/namespaces/a/serviceaccounts/s/token"));
        assert!(!permits("events", "DELETE /api/v1/namespaces/a/events/e"));
    }

    #[test]
    fn malformed_rules_are_refused() {
        for rule in [
            "review",
            "resource=pods",
            "verb=create",
            "verb=get,resource=pods",
            "verb=create,resource=Pods",
            "verb=create,resource=pods,nmespace=a",
            "verb=create,resource=pods,namespace=",
            "verb=create,verb=update,resource=pods",
            "verb=create,resource=secrets,name=a",
            "verb=update,resource=secrets,name=a*",
        ] {
            assert!(rule.parse::<Rules>().is_err(), "{rule}");
        }
    }

    proptest! {
        #[test]
        fn a_suggested_rule_reaches_no_other_resource(
            method in "POST|PUT|PATCH|DELETE",
            namespace in "[ab*|;,=]{1,3}",
            resource in "[ab*|;,=]{1,3}(/[ab]){0,2}",
        ) {
            let request = format!("{method} /api/v1/namespaces/{namespace}/{resource}");
            match with_info(&request, Rules::suggest) {
                Some(rule) => {
                    prop_assert!(permits(&rule, &request));
                    for other in [format!("z/{resource}"), format!("{namespace}/z")] {
                        let other = format!("{method} /api/v1/namespaces/{other}");
                        prop_assert!(!permits(&rule, &other));
                    }
                }
                None => prop_assert!(request.contains(['*', '|', ';', ',', '='])),
            }
        }

        #[test]
        fn any_text_parses_or_is_refused_with_a_reason(text in "(verb|name|resource|[=,;|/*]|.){0,12}") {
            prop_assert!(text.parse::<Rules>().err().is_none_or(|reason| !reason.is_empty()));
        }
    }
}
