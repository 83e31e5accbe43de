//! Whether a service account may run an election, by its rights in the cluster and by those that a
//! manifest is about to give it.

use k8s_openapi::api::authorization::v1::{
    ResourceAttributes, SelfSubjectAccessReview, SelfSubjectAccessReviewSpec, SubjectAccessReview,
    SubjectAccessReviewSpec,
};
use kube::{Api, api::PostParams};
use serde_json::Value;

use crate::{fleet::Cluster, k8s::lease::LeaseName};

const GROUP: &str = "coordination.k8s.io";

#[derive(Clone, Copy)]
pub(super) struct ServiceAccount<'a> {
    pub(super) namespace: &'a str,
    pub(super) name: &'a str,
}

/// Those of get, create and update that `account` will lack. Patch serves as well as update.
pub(super) async fn missing_verbs(
    cluster: &Cluster,
    account: ServiceAccount<'_>,
    lease: &LeaseName,
    manifest: &[Value],
) -> Result<Vec<&'static str>, kube::Error> {
    let new_rules = rules_from_manifest(cluster, account, &lease.namespace, manifest).await?;
    let may = async |verb: &str| {
        // A create has no name in its path, so a rule that lists names never allows it.
        let name = (verb != "create").then_some(lease.name.as_str());
        let attributes = ResourceAttributes {
            group: Some(GROUP.to_owned()),
            resource: Some("leases".to_owned()),
            namespace: Some(lease.namespace.clone()),
            name: name.map(str::to_owned),
            verb: Some(verb.to_owned()),
            ..ResourceAttributes::default()
        };
        let is_in_manifest = new_rules.iter().any(|rule| allows(rule, verb, name));
        Ok::<_, kube::Error>(is_in_manifest || may_account(cluster, account, attributes).await?)
    };
    let verbs = [
        ("get", may("get").await?),
        ("create", may("create").await?),
        ("update", may("update").await? || may("patch").await?),
    ];
    Ok(verbs.into_iter().filter(|(_, is_allowed)| !is_allowed).map(|(verb, _)| verb).collect())
}

pub(super) async fn may_i(
    cluster: &Cluster,
    attributes: ResourceAttributes,
) -> Result<bool, kube::Error> {
    let spec =
        SelfSubjectAccessReviewSpec { resource_attributes: Some(attributes), ..Default::default() };
    let review = SelfSubjectAccessReview { spec, ..Default::default() };
    let review = Api::all(cluster.client.clone()).create(&PostParams::default(), &review).await?;
    Ok(review.status.is_some_and(|status| status.allowed))
}

async fn may_account(
    cluster: &Cluster,
    ServiceAccount { namespace, name }: ServiceAccount<'_>,
    attributes: ResourceAttributes,
) -> Result<bool, kube::Error> {
    let groups = [
        "system:authenticated",
        "system:serviceaccounts",
        &format!("system:serviceaccounts:{namespace}"),
    ];
    let spec = SubjectAccessReviewSpec {
        user: Some(format!("system:serviceaccount:{namespace}:{name}")),
        groups: Some(groups.map(str::to_owned).into()),
        resource_attributes: Some(attributes),
        ..Default::default()
    };
    let review = SubjectAccessReview { spec, ..Default::default() };
    let review = Api::all(cluster.client.clone()).create(&PostParams::default(), &review).await?;
    Ok(review.status.is_some_and(|status| status.allowed))
}

/// The rules that the manifest's bindings give `account` in `namespace`. An object that names no
/// namespace is taken to be in the account's.
async fn rules_from_manifest(
    cluster: &Cluster,
    account: ServiceAccount<'_>,
    namespace: &str,
    manifest: &[Value],
) -> Result<Vec<Value>, kube::Error> {
    let is_in = |owner: &Value, wanted: &str| {
        owner["namespace"].as_str().unwrap_or(account.namespace) == wanted
    };
    let applies = |object: &Value, cluster_kind: &str, namespaced_kind: &str| {
        object["kind"] == cluster_kind
            || (object["kind"] == namespaced_kind && is_in(&object["metadata"], namespace))
    };
    let is_account = |subject: &Value| {
        subject["kind"] == "ServiceAccount"
            && subject["name"] == account.name
            && is_in(subject, account.namespace)
    };
    let mut rules = Vec::new();
    for binding in manifest.iter().filter(|it| applies(it, "ClusterRoleBinding", "RoleBinding")) {
        if !items(&binding["subjects"]).iter().any(is_account) {
            continue;
        }
        let reference = &binding["roleRef"];
        let is_role = |object: &&Value| {
            applies(object, "ClusterRole", "Role")
                && object["kind"] == reference["kind"]
                && object["metadata"]["name"] == reference["name"]
        };
        let role = match manifest.iter().find(is_role) {
            Some(role) => role.clone(),
            None => existing_role(cluster, reference, namespace).await?,
        };
        rules.extend_from_slice(items(&role["rules"]));
    }
    Ok(rules)
}

/// Null if there is none.
async fn existing_role(
    cluster: &Cluster,
    reference: &Value,
    namespace: &str,
) -> Result<Value, kube::Error> {
    use k8s_openapi::api::rbac::v1::{ClusterRole, Role};
    let (client, name) = (cluster.client.clone(), reference["name"].as_str().unwrap_or_default());
    Ok(if reference["kind"] == "Role" {
        serde_json::json!(Api::<Role>::namespaced(client, namespace).get_opt(name).await?)
    } else {
        serde_json::json!(Api::<ClusterRole>::all(client).get_opt(name).await?)
    })
}

fn allows(rule: &Value, verb: &str, name: Option<&str>) -> bool {
    let covers =
        |key, wanted: &str| items(&rule[key]).iter().any(|item| item == wanted || item == "*");
    let names = items(&rule["resourceNames"]);
    let covers_name = names.is_empty() || names.iter().any(|listed| listed.as_str() == name);
    covers("apiGroups", GROUP)
        && covers("resources", "leases")
        && covers("verbs", verb)
        && covers_name
}

fn items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}
