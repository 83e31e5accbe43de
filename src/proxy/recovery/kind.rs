//! Sorts requests by what it would mean to delay or to refuse them.

use http::{HeaderMap, header::USER_AGENT};

use crate::k8s::request::{Class, RequestInfo};

/// kube-controller-manager evicts for taints with a client of this name, which ends its user agent.
/// The node lifecycle controller shares that client, but neither gets, patches nor deletes a pod.
const TAINT_CONTROLLER_CLIENTS: [&[u8]; 2] = [b"/node-controller", b":node-controller"];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::proxy) enum Kind {
    /// It may be part of an election, which has deadlines of its own.
    Lease,
    /// A watch, or the list that an informer makes to replace one.
    Informer,
    /// A write that only reports.
    Event,
    /// A write to a `status` subresource, which is where controllers record failures.
    Status,
    /// Any other update or patch.
    Update,
    /// A delete or an eviction.
    Delete,
    /// A binding, or the creation of a Job.
    Start,
    /// A step of an eviction for a taint: the get of the pod, the patch that adds its
    /// `DisruptionTarget` condition, or its delete.
    TaintEviction,
    Other,
}

impl Kind {
    pub(in crate::proxy) fn of(info: &RequestInfo<'_>, headers: &HeaderMap) -> Self {
        let Some(target) = info.target else { return Self::Other };
        let is_write = info.class == Class::Write;
        let is_one_pod = (target.group, target.resource) == ("", "pods") && !target.name.is_empty();
        match (info.verb, target.group, target.resource, target.subresource) {
            _ if info.class == Class::Watch => Self::Informer,
            ("" | "patch" | "delete", ..) if is_one_pod && is_taint_controller(headers) => {
                Self::TaintEviction
            }
            ("delete" | "deletecollection", ..) | ("create", "", "pods", "eviction") => {
                Self::Delete
            }
            _ if info.lease().is_some() && (is_write || !target.name.is_empty()) => Self::Lease,
            ("create", "", "pods", "binding")
            | ("create", "", "bindings", "")
            | ("create", "batch", "jobs", "") => Self::Start,
            (_, "" | "events.k8s.io", "events", _) if is_write => Self::Event,
            (.., "status") if is_write => Self::Status,
            ("update" | "patch", ..) => Self::Update,
            _ => Self::Other,
        }
    }

    pub(in crate::proxy) fn is_irreversible(self) -> bool {
        matches!(self, Self::Delete | Self::Start | Self::TaintEviction)
    }
}

fn is_taint_controller(headers: &HeaderMap) -> bool {
    let agent = headers.get(USER_AGENT).map_or(&[][..], |agent| agent.as_bytes());
    TAINT_CONTROLLER_CLIENTS.iter().any(|client| agent.ends_with(client))
}

#[cfg(test)]
mod tests {
    use super::{Kind::*, *};

    fn kind(request: &str, agent: &str) -> Kind {
        let (method, uri) = request.split_once(' ').unwrap();
        let request = http::Request::builder().method(method).uri(uri).header(USER_AGENT, agent);
        let (head, ()) = request.body(()).unwrap().into_parts();
        Kind::of(&RequestInfo::new(&head, head.uri.path()), &head.headers)
    }

    #[test]
    fn a_request_is_sorted_by_its_verb_and_resource() {
        for (request, expected) in [
            ("DELETE /apis/apps/v1/namespaces/a/deployments/b", Delete),
            ("DELETE /apis/coordination.k8s.io/v1/namespaces/a/leases", Delete),
            ("POST /api/v1/namespaces/a/pods/b/eviction", Delete),
            ("POST /api/v1/namespaces/a/pods/b/binding", Start),
            ("POST /api/v1/namespaces/a/bindings", Start),
            ("POST /apis/batch/v1/namespaces/a/jobs", Start),
            ("PATCH /apis/batch/v1/namespaces/a/jobs/b", Update),
            ("PUT /apis/batch/v1/namespaces/a/jobs/b/status", Status),
            ("GET /apis/batch/v1/namespaces/a/jobs/b/status", Other),
            ("POST /apis/events.k8s.io/v1/namespaces/a/events", Event),
            ("POST /apis/example.com/v1/namespaces/a/events", Other),
            ("GET /apis/coordination.k8s.io/v1/namespaces/a/leases/b", Lease),
            ("POST /apis/coordination.k8s.io/v1/namespaces/a/leases", Lease),
            ("GET /apis/coordination.k8s.io/v1/namespaces/a/leases", Other),
            ("GET /apis/coordination.k8s.io/v1/leases?watch=true", Informer),
            ("GET /version", Other),
        ] {
            assert_eq!(kind(request, "operator"), expected, "{request}");
        }
    }

    #[test]
    fn only_the_taint_controllers_calls_on_one_pod_are_an_eviction_for_a_taint() {
        let pod = "/api/v1/namespaces/a/pods/b";
        for client in ["node-controller", "system:serviceaccount:kube-system:node-controller"] {
            let agent =
                format!("kube-controller-manager/v1.34.3 (linux/amd64) kubernetes/0/{client}");
            for request in ["GET {}", "PATCH {}/status", "DELETE {}"] {
                assert_eq!(kind(&request.replace("{}", pod), &agent), TaintEviction, "{request}");
            }
            assert_eq!(kind(&format!("PUT {pod}/status"), &agent), Status);
            assert_eq!(kind("GET /api/v1/nodes/b", &agent), Other);
        }
        assert_eq!(kind(&format!("DELETE {pod}"), "manager/cloud-node-controller"), Delete);
    }
}
