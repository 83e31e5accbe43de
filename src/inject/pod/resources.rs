//! Fits the sidecar's requests and limits to the LimitRanges and ResourceQuotas of its namespace.

use serde_json::{Value, json};

use super::{
    annotations::{CPU_LIMIT, CPU_REQUEST, DOMAIN, MEMORY_LIMIT, MEMORY_REQUEST},
    error::Error,
    json::{list, name},
    request::SidecarRequest,
    settings::Stage,
};
use crate::k8s::quantity::Quantity;

/// The objects that constrain a new pod's resources.
#[derive(Debug, Default)]
pub(crate) struct NamespaceLimits {
    pub(crate) limit_ranges: Vec<Value>,
    pub(crate) quotas: Vec<Value>,
}

struct Resource {
    name: &'static str,
    request_annotation: &'static str,
    limit_annotation: &'static str,
    /// The limit where one is demanded and none is configured.
    usual_limit: Quantity,
    /// With less, the sidecar could be too slow to renew, or be killed.
    smallest_limit: Quantity,
    /// The smallest limit of a sidecar that keeps a copy of its binary in memory, for the freezer.
    smallest_limit_with_freezer: Quantity,
    /// A millicore or a byte. A computed amount is a multiple of it.
    step: Quantity,
}

const RESOURCES: [Resource; 2] = [
    Resource {
        name: "cpu",
        request_annotation: CPU_REQUEST,
        limit_annotation: CPU_LIMIT,
        usual_limit: Quantity::millicores(200),
        smallest_limit: Quantity::millicores(50),
        smallest_limit_with_freezer: Quantity::millicores(50),
        step: Quantity::millicores(1),
    },
    Resource {
        name: "memory",
        request_annotation: MEMORY_REQUEST,
        limit_annotation: MEMORY_LIMIT,
        usual_limit: Quantity::mebibytes(256),
        smallest_limit: Quantity::mebibytes(32),
        smallest_limit_with_freezer: Quantity::mebibytes(48),
        step: Quantity(1000),
    },
];

/// What the namespace allows each sidecar of one pod, of each of [`RESOURCES`].
pub(super) struct Allowance([Bounds; 2]);

#[derive(Default)]
struct Bounds {
    min_request: Quantity,
    /// With the object that sets it.
    max_limit: Option<(Quantity, String)>,
    /// The most that the limit may be, as a multiple of the request.
    max_ratio: Option<Quantity>,
    default_limit: Option<Quantity>,
    needs_limit: bool,
    needs_request: bool,
    /// The pod has an amount for all of its containers, which their requests may already add up to.
    is_shared_by_pod: bool,
    /// No container's limit may be above the one for the whole pod.
    shared_limit: Option<Quantity>,
}

impl Allowance {
    /// `spec` has no sidecars yet. `limits` is `None` if they are not known.
    pub(super) fn new(
        spec: &Value,
        sidecars: usize,
        limits: Option<&NamespaceLimits>,
        stage: Stage,
    ) -> Self {
        Self(
            RESOURCES
                .each_ref()
                .map(|resource| Bounds::new(resource, spec, sidecars, limits, stage)),
        )
    }

    /// Sets a sidecar's `resources` to what its annotations say, and fits the rest of them.
    pub(super) fn apply(
        &self,
        resources: &mut Value,
        request: &SidecarRequest,
    ) -> Result<(), Error> {
        for (resource, bounds) in RESOURCES.iter().zip(&self.0) {
            let read = |key: &str| Quantity::from_json(&resources[key][resource.name]);
            let mut configured = [read("requests"), read("limits")];
            if bounds.is_shared_by_pod && configured[0].take().is_some() {
                json_patch::merge(resources, &json!({"requests": {resource.name: null}}));
            }
            let fitted = bounds.fit(resource, configured, request)?;
            for (index, key) in ["requests", "limits"].into_iter().enumerate() {
                if let Some(amount) = fitted[index].filter(|_| fitted[index] != configured[index]) {
                    let change = json!({key: {resource.name: amount.to_string()}});
                    json_patch::merge(resources, &change);
                }
            }
        }
        Ok(())
    }
}

impl Bounds {
    fn new(
        resource: &Resource,
        spec: &Value,
        sidecars: usize,
        limits: Option<&NamespaceLimits>,
        stage: Stage,
    ) -> Self {
        let pod_limit = total_limit(spec, resource.name);
        let is_set_for_pod = |key: &str| !spec["resources"][key][resource.name].is_null();
        let is_shared_by_pod = is_set_for_pod("requests") || is_set_for_pod("limits");
        let mut bounds = Self {
            is_shared_by_pod,
            shared_limit: limit_of(spec, resource.name),
            // Without a request, the sidecar would get its limit, or a LimitRange's default, as one.
            needs_request: is_set_for_pod("requests"),
            // A pod that has a limit on every container may be meeting a policy, which we cannot see.
            needs_limit: pod_limit.is_some() && !is_shared_by_pod,
            ..Self::default()
        };
        let containers = || list(spec, "containers").iter();
        let largest = containers().filter_map(|it| limit_of(it, resource.name)).max();
        let like_the_others = largest.map(|limit| limit.min(resource.usual_limit));
        let Some(limits) = limits else {
            // The namespace may have a minimum, which each of these requests meets. At admission, a
            // read that has failed is no reason to request more than usual.
            let smallest = containers().map(|it| request_of(it, resource.name)).min().flatten();
            let smallest = smallest
                .filter(|_| stage == Stage::Manifest && !is_shared_by_pod)
                .unwrap_or_default();
            bounds.min_request = smallest.min(resource.usual_limit);
            bounds.default_limit = like_the_others;
            return bounds;
        };
        // `None` if the pod does not fit even without sidecars. The apiserver then says why.
        let share_of = |room: Quantity| {
            let left = room.0.checked_sub(pod_limit?.0)?;
            let share = left / sidecars.max(1) as u64;
            Some(Quantity(share - share % resource.step.0))
        };

        for range in &limits.limit_ranges {
            let source = format!("the LimitRange {:?}", name(&range["metadata"]));
            for item in list(&range["spec"], "limits") {
                let read = |key: &str| Quantity::from_json(&item[key][resource.name]);
                // A pod meets a ratio if its sidecars do, and its other containers together.
                let ratios = [bounds.max_ratio, read("maxLimitRequestRatio")];
                bounds.max_ratio = ratios.into_iter().flatten().min();
                if item["type"] == "Pod" {
                    bounds.cap_limit(read("max").and_then(share_of), &source);
                } else if item["type"] == "Container" {
                    bounds.cap_limit(read("max"), &source);
                    bounds.min_request = bounds.min_request.max(read("min").unwrap_or_default());
                    bounds.default_limit = bounds.default_limit.or(read("default"));
                }
            }
        }
        for quota in &limits.quotas {
            bounds.add_quota(quota, resource.name, pod_limit.is_some(), share_of);
        }
        bounds.needs_limit |= bounds.max_ratio.is_some() || bounds.default_limit.is_some();
        bounds.default_limit = bounds.default_limit.or(like_the_others);
        bounds
    }

    fn add_quota(
        &mut self,
        quota: &Value,
        resource: &str,
        pod_has_limit: bool,
        share_of: impl Fn(Quantity) -> Option<Quantity>,
    ) {
        let (spec, key) = (&quota["spec"], format!("limits.{resource}"));
        let is_hard = |key: &str| !spec["hard"][key].is_null();
        self.needs_request |= is_hard(resource) || is_hard(&format!("requests.{resource}"));
        let Some(hard) = Quantity::from_json(&spec["hard"][&key]) else { return };
        self.needs_limit |= pod_has_limit;
        // A quota with scopes may not count this pod.
        if list(spec, "scopes").is_empty() && spec["scopeSelector"].is_null() {
            let used = Quantity::from_json(&quota["status"]["used"][&key]).unwrap_or_default();
            let source = format!("the ResourceQuota {:?}", name(&quota["metadata"]));
            self.cap_limit(share_of(Quantity(hard.0.saturating_sub(used.0))), &source);
        }
    }

    fn cap_limit(&mut self, max: Option<Quantity>, source: &str) {
        let Some(max) = max else { return };
        self.needs_limit = true;
        if self.max_limit.as_ref().is_none_or(|(lowest, _)| max < *lowest) {
            self.max_limit = Some((max, source.to_owned()));
        }
    }

    /// Returns the request and the limit. A value from an annotation is never changed.
    fn fit(
        &self,
        resource: &Resource,
        [configured_request, configured_limit]: [Option<Quantity>; 2],
        sidecar: &SidecarRequest,
    ) -> Result<[Option<Quantity>; 2], Error> {
        let annotated_request = sidecar.resources.get(resource.request_annotation).copied();
        let annotated_limit = sidecar.resources.get(resource.limit_annotation).copied();
        let least = annotated_request.unwrap_or_default().max(self.min_request);
        let smallest_limit = if sidecar.freezes() {
            resource.smallest_limit_with_freezer
        } else {
            resource.smallest_limit
        };

        // Under a ratio, a large default limit would force a large request.
        let default_limit = self.default_limit.filter(|_| self.max_ratio.is_none());
        let added_limit = default_limit.unwrap_or(resource.usual_limit).max(smallest_limit);
        let demanded_limit = self.needs_limit.then_some(added_limit);
        let wanted_request = annotated_request.or(configured_request).unwrap_or_default();
        let mut limit =
            configured_limit.or(demanded_limit).map(|l| l.max(least).max(wanted_request));
        if let Some((max, source)) = &self.max_limit {
            let smallest =
                configured_limit.map_or(smallest_limit, |limit| limit.min(smallest_limit));
            let needed = annotated_limit.unwrap_or(smallest).max(least);
            if *max < needed {
                let problem = format!(
                    "gets a sidecar that needs a {} limit of {needed}, but {source} leaves it \
                     {max}; raise that, or change {DOMAIN}/{}",
                    resource.name, resource.limit_annotation,
                );
                return Err(Error::Container { name: sidecar.container.clone(), problem });
            }
            limit = limit.map(|limit| limit.min(*max));
        }
        let limit = limit.map(|limit| limit.min(self.shared_limit.unwrap_or(limit)));
        let limit = annotated_limit.or(limit);

        let mut request = wanted_request.max(self.min_request);
        if let (Some(limit), Some(ratio)) = (limit, self.max_ratio) {
            let thousandths = limit.0.saturating_mul(1000).div_ceil(ratio.0.max(1));
            let steps = thousandths.div_ceil(resource.step.0);
            request = request.max(Quantity(steps.saturating_mul(resource.step.0)));
        }
        let request = limit.map_or(request, |limit| request.min(limit));
        let has_request = configured_request.is_some() || self.needs_request || request.0 > 0;
        Ok([annotated_request.or(has_request.then_some(request)), limit])
    }
}

fn limit_of(container: &Value, resource: &str) -> Option<Quantity> {
    Quantity::from_json(&container["resources"]["limits"][resource])
}

/// A container with only a limit gets that as its request.
fn request_of(container: &Value, resource: &str) -> Option<Quantity> {
    let request = Quantity::from_json(&container["resources"]["requests"][resource]);
    request.or_else(|| limit_of(container, resource))
}

/// The sum of the limits of the containers that run side by side, if every container has one.
fn total_limit(spec: &Value, resource: &str) -> Option<Quantity> {
    let limit = |container| limit_of(container, resource);
    let mut total = 0u64;
    for container in list(spec, "containers") {
        total = total.saturating_add(limit(container)?.0);
    }
    for container in list(spec, "initContainers") {
        let limit = limit(container)?;
        if container["restartPolicy"] == "Always" {
            total = total.saturating_add(limit.0);
        }
    }
    Some(Quantity(total))
}
