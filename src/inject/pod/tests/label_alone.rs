//! Pods that have the label and name no Lease.

use serde_json::{Value, json};

use super::{
    super::{json::list, uninject, warnings},
    assert_refused, flag, injected, pod, sidecar, variable,
};

fn labelled(spec: Value) -> Value {
    pod(json!({"metadata": {"annotations": null}, "spec": spec}))
}

fn running(image: &str) -> Value {
    labelled(json!({"containers": [{"name": "app", "image": image}]}))
}

#[track_caller]
fn assert_warns(pod: &Value, text: &str) {
    let warnings = warnings(&injected(pod));
    assert!(warnings.iter().any(|warning| warning.contains(text)), "{text:?} in {warnings:?}");
}

#[test]
fn each_possible_controller_gets_a_sidecar_in_automatic_mode() {
    let original = labelled(json!({"containers": [
        {"name": "linkerd-proxy"},
        {"name": "first"},
        {"name": "auth", "image": "quay.io/brancz/kube-rbac-proxy:v1"},
        {"name": "second"},
    ]}));
    let pod = injected(&original);
    let ports = list(&pod["spec"], "containers").iter();
    let ports: Vec<_> = ports.map(|it| variable(it, "KUBERNETES_SERVICE_PORT")).collect();
    assert_eq!(ports, [None, Some("16443"), None, Some("16445")]);
    for sidecar in list(&pod["spec"], "initContainers") {
        assert_eq!(flag(sidecar, "controller-lease").or(flag(sidecar, "lease")), None);
        assert!(sidecar["startupProbe"].is_null() && sidecar["lifecycle"]["postStart"].is_object());
        assert!(sidecar["livenessProbe"]["exec"].is_object());
    }
    assert_eq!(warnings(&pod), Vec::<String>::new());
    assert_eq!(uninject(&pod).unwrap(), original);
}

#[test]
fn a_named_lease_is_not_for_a_meshs_proxy() {
    let containers = json!([{"name": "istio-proxy"}, {"name": "app"}]);
    let pod = injected(&pod(json!({"spec": {"containers": containers}})));
    assert_eq!(pod["spec"]["containers"][0], containers[0]);
    assert!(flag(sidecar(&pod), "controller-lease").is_some());
}

#[test]
fn a_setting_that_defeats_the_sidecar_is_named() {
    for (command, setting) in [
        (json!(["app", "--target-kubeconfig=/a"]), "--target-kubeconfig"),
        (json!(["app", "--master", "https://a"]), "--master"),
        (json!(["sh", "-c", "exec app --master=https://a"]), "--master"),
        (json!(["kube-scheduler", "--config=/a"]), "--config"),
        (json!(["app", "--leader-elect=false"]), "--leader-elect=false"),
    ] {
        assert_warns(
            &labelled(json!({"containers": [{"name": "app", "command": command}]})),
            setting,
        );
    }
    let env = json!([{"name": "SHOOT_KUBECONFIG", "value": "/a"}]);
    assert_warns(
        &labelled(json!({"containers": [{"name": "app", "env": env}]})),
        "SHOOT_KUBECONFIG",
    );
}

#[test]
fn a_pod_that_could_not_run_is_refused() {
    assert_refused(&labelled(json!({"os": {"name": "windows"}})), "Windows");
    assert_refused(&labelled(json!({"nodeSelector": {"kubernetes.io/os": "windows"}})), "Windows");
    let mut static_pod = labelled(json!({"hostNetwork": true}));
    static_pod["kind"] = "Pod".into();
    assert_refused(&static_pod, "--kubeconfig");
    static_pod["spec"]["serviceAccountName"] = "".into();
    assert_refused(&static_pod, "--kubeconfig");
    static_pod["spec"]["serviceAccountName"] = "default".into();
    injected(&static_pod);
}

#[test]
fn the_sidecar_has_a_seccomp_profile_only_if_its_pod_may_have_one() {
    let profile =
        |spec| sidecar(&injected(&labelled(spec)))["securityContext"]["seccompProfile"].clone();
    assert_eq!(profile(json!({})), Value::Null);
    let default = json!({"type": "RuntimeDefault"});
    assert_eq!(profile(json!({"securityContext": {"seccompProfile": default}})), default);
}

#[test]
fn a_well_known_program_gets_its_safe_settings_and_a_warning() {
    let karpenter = running("public.ecr.aws/karpenter/controller:1");
    let injected_karpenter = injected(&karpenter);
    let its_sidecar = sidecar(&injected_karpenter);
    assert_eq!(flag(its_sidecar, "feature-gates"), Some("LeaderElectionRecovery=false"));
    assert!(flag(its_sidecar, "extra-ca-file").is_some());
    assert_warns(&karpenter, "recovery is off");
    assert_warns(&karpenter, "settings.clusterCABundle");

    let mut accepted = karpenter;
    accepted["metadata"]["annotations"] = json!({"writegate.io/outside-effects": "none"});
    assert_eq!(flag(sidecar(&injected(&accepted)), "feature-gates"), None);
    assert_warns(&accepted, "beside its successor");

    assert_warns(&running("velero/velero:1"), "gains nothing");
    let mut electing = running("argoproj/argocd:1");
    electing["spec"]["containers"][0]["args"] = json!(["--enable-leader-election"]);
    assert_eq!(warnings(&injected(&electing)), [""; 0]);
    assert_refused(&running("ghcr.io/kube-vip/kube-vip:1"), "IP address");
    assert_refused(&labelled(json!({"containers": [{"name": "kube-vip"}]})), "IP address");
}

#[test]
fn a_wrong_quantity_is_named() {
    for (key, value) in [("writegate.io/cpu-limit", "much"), ("writegate.io/memory-request", "-1")]
    {
        let mut pod = labelled(json!({}));
        pod["metadata"]["annotations"] = json!({key: value});
        assert_refused(&pod, key);
    }
}

#[test]
fn a_pod_wide_port_is_where_the_sidecars_ports_begin() {
    let mut pod = labelled(json!({"containers": [{"name": "a"}, {"name": "b"}]}));
    pod["metadata"]["annotations"] = json!({"writegate.io/port": "17000"});
    assert_eq!(flag(sidecar(&injected(&pod)), "listen"), Some("127.0.0.1:17002"));
}

#[test]
fn a_helper_in_a_static_pod_gets_no_sidecar() {
    let mut pod = super::with_container(json!({"args": ["--kubeconfig=/etc/k8s/conf"]}));
    pod["kind"] = "Pod".into();
    pod["metadata"]["annotations"] = json!({});
    pod["spec"]["hostNetwork"] = true.into();
    pod["spec"]["containers"].as_array_mut().unwrap().push(json!({"name": "log-shipper"}));
    assert_eq!(list(&injected(&pod)["spec"], "initContainers").len(), 1);
}

#[test]
fn a_mesh_that_joins_later_leaves_the_sidecars_image_alone() {
    let mut pod = injected(&labelled(json!({})));
    pod["spec"]["initContainers"][0]["image"] = "mirror.example.com/wg:1".into();
    pod["spec"]["containers"].as_array_mut().unwrap().push(json!({"name": "istio-proxy"}));
    let pod = super::inject(&pod, &super::settings(), super::Stage::Admission).unwrap();
    assert_eq!(sidecar(&pod)["image"], "mirror.example.com/wg:1");
    assert!(sidecar(&pod)["livenessProbe"]["exec"].is_object());
}

#[test]
fn with_the_namespace_unknown_the_sidecars_limits_are_no_larger_than_the_controllers() {
    let resources = json!({"limits": {"cpu": "100m", "memory": "1Gi"}});
    let pod = injected(&labelled(json!({"containers": [{"name": "a", "resources": resources}]})));
    assert_eq!(sidecar(&pod)["resources"]["limits"], json!({"cpu": "100m", "memory": "256Mi"}));
}

#[test]
fn a_small_controllers_sidecar_gets_room_for_the_freezers_copy_of_the_binary() {
    let resources = json!({"limits": {"memory": "20Mi"}});
    for (freeze, limit) in [("false", "32Mi"), ("true", "48Mi")] {
        let mut pod = labelled(json!({"containers": [{"name": "a", "resources": resources}]}));
        pod["metadata"]["annotations"] = json!({"writegate.io/freeze": freeze});
        assert_eq!(sidecar(&injected(&pod))["resources"]["limits"]["memory"], limit);
    }
}

#[test]
fn with_the_namespace_unknown_the_sidecar_requests_as_much_as_the_smallest_container() {
    let container =
        |name, cpu| json!({"name": name, "resources": {"requests": {"cpu": cpu, "memory": "2Gi"}}});
    let pod =
        injected(&labelled(json!({"containers": [container("a", "1"), container("b", "50m")]})));
    assert_eq!(sidecar(&pod)["resources"], json!({"requests": {"cpu": "50m", "memory": "256Mi"}}));
}

/// Vault's injector gives its agent the first mount that has "serviceaccount" in its path.
#[test]
fn reinvocation_keeps_vaults_agent_and_a_changed_volume_as_they_are() {
    let add_agent = |mut pod: Value| {
        let mut mounts = list(&pod["spec"]["containers"][0], "volumeMounts").iter();
        let token = mounts.find(|mount| mount["mountPath"].to_string().contains("serviceaccount"));
        let agent = json!({"name": "vault-agent", "volumeMounts": [token]});
        pod["spec"]["containers"].as_array_mut().unwrap().push(agent);
        pod
    };
    let admit =
        |pod: &Value| super::inject(pod, &super::settings(), super::Stage::Admission).unwrap();
    let mount = json!({"name": "token", "mountPath": super::service_account::PATH});
    let original = labelled(json!({"containers": [{"name": "app", "volumeMounts": [mount]}]}));
    let vault_first = admit(&add_agent(original.clone()));
    assert_eq!(list(&vault_first["spec"], "initContainers").len(), 1);

    for ours_first in [admit(&original), injected(&labelled(json!({})))] {
        let mut pod = add_agent(ours_first);
        let volume = pod["spec"]["volumes"].as_array_mut().unwrap().last_mut().unwrap();
        volume["emptyDir"]["sizeLimit"] = "100Mi".into();
        assert_eq!(admit(&pod), pod);
    }
}
