//! `--allow`: the writes that pass a closed gate.

use std::{collections::BTreeMap, str::FromStr};

use crate::k8s::request::RequestInfo;

const VERBS: [&str; 6] = ["create", "update", "patch", "delete", "deletecollection", "*"];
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
    verbs: Choice,
    groups: Choice,
    resources: Choice,
    namespaces: Choice,
    names: Choice,
}

/// Values of which one must match; `*` matches any.
#[derive(Clone, Debug)]
struct Choice(Vec<String>);

impl Rules {
    pub(crate) fn permit(&self, info: &RequestInfo<'_>) -> bool {
        let Some(target) = info.target.filter(|_| !info.verb.is_empty()) else { return false };
        self.0.iter().any(|rule| {
            // As in RBAC, a rule for a resource does not reach its subresources.
            let names_resource = |value: &String| {
                let (resource, subresource) = value.split_once('/').unwrap_or((value, ""));
                (resource == "*" || resource == target.resource)
                    && subresource == target.subresource
            };
            rule.verbs.has(info.verb)
                && rule.groups.has(target.group)
                && rule.resources.0.iter().any(names_resource)
                && rule.namespaces.has(target.namespace)
                && rule.names.has(target.name)
        })
    }

    /// The rule that would let this write, and its like in the same namespace, through.
    pub(crate) fn suggest(info: &RequestInfo<'_>) -> Option<String> {
        let target = info.target?;
        let slash = if target.subresource.is_empty() { "" } else { "/" };
        let resource = format!("{}{slash}{}", target.resource, target.subresource);
        let values = [info.verb, target.group, &resource, target.namespace];
        let pairs = KEYS.iter().zip(values).filter(|(_, value)| !value.is_empty());
        let rule = pairs.map(|(key, value)| format!("{key}={value}")).collect::<Vec<_>>().join(",");
        // A path can hold anything, and must not smuggle a wider rule in.
        let plain = values.iter().all(|value| !value.contains([',', ';', '|', '*', '=']));
        (plain && rule.parse::<Self>().is_ok_and(|parsed| parsed.permit(info))).then_some(rule)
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
            "reviews" => REVIEWS.parse(),
            "events" => EVENTS.parse(),
            rule => Rule::parse(rule).map(|rule| Self(vec![rule])),
        };
        list.split(';').map(str::trim).filter(|entry| !entry.is_empty()).map(parse).collect()
    }
}

impl Rule {
    fn parse(text: &str) -> Result<Self, String> {
        let mut fields = BTreeMap::new();
        for field in text.split(',').map(str::trim) {
            let Some((key, values)) = field.split_once('=').filter(|(key, _)| KEYS.contains(key))
            else {
                return Err(format!("{field:?} is not part of a rule; {SYNTAX}"));
            };
            if fields.insert(key, Choice::parse(key, values)?).is_some() {
                return Err(format!("{key} is given twice; separate its values with '|'"));
            }
        }
        let mut take = |key, default: Option<&str>| {
            let default = default.map(|value| Choice(vec![value.to_owned()]));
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

impl Choice {
    fn parse(key: &str, values: &str) -> Result<Self, String> {
        let is_word = |word: &str| {
            let allowed = |byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-' | b'.');
            !word.is_empty() && word.bytes().all(allowed)
        };
        let check = |value: &str| {
            let (valid, wanted) = match (key, value.split_once('/')) {
                ("verb", _) => {
                    (VERBS.contains(&value), "create, update, patch, delete or deletecollection")
                }
                ("resource", Some((resource, subresource))) => (
                    (resource == "*" || is_word(resource)) && is_word(subresource),
                    "one like pods/status",
                ),
                ("name", _) => {
                    let odd = |c: char| c.is_whitespace() || "/*=".contains(c);
                    (value == "*" || !(value.is_empty() || value.contains(odd)), "a whole name")
                }
                _ => {
                    let core_group = key == "group" && value.is_empty();
                    (
                        value == "*" || core_group || is_word(value),
                        "its lower-case name, as in RBAC",
                    )
                }
            };
            let problem = || format!("{value:?} is not a {key} that can be allowed; use {wanted}");
            valid.then(|| value.to_owned()).ok_or_else(problem)
        };
        values.split('|').map(str::trim).map(check).collect::<Result<_, _>>().map(Self)
    }

    fn has(&self, value: &str) -> bool {
        self.0.iter().any(|choice| choice == "*" || choice == value)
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
