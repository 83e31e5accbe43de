//! What the injection decides about recovery, and what it tells the sidecar for that.

use serde_json::{Value, json};

use super::{
    super::{json::list, names::GENERATED_KUBECONFIG, service_account, uninject, warnings},
    Settings, Stage, annotated, app, assert_refused, flag, inject, injected, pod, settings,
    sidecar, variable,
};

const OFF: Option<&str> = Some("LeaderElectionRecovery=false");

fn running(image: &str, annotations: Value) -> Value {
    let containers = json!([{"name": "app", "image": image}]);
    pod(json!({"metadata": {"annotations": annotations}, "spec": {"containers": containers}}))
}

fn layout(sidecar: &Value) -> Value {
    serde_json::from_str(variable(sidecar, "WRITEGATE_POD_LAYOUT").unwrap()).unwrap()
}

#[test]
fn what_is_known_of_a_program_decides_its_recovery_unless_an_annotation_does() {
    let harmless = json!({"writegate.io/outside-effects": "none"});
    let detect = json!({"app.writegate.io/outside-effects": "detect"});
    for (image, annotations, gates, effects) in [
        ("unknown", json!({}), None, None),
        ("unknown", harmless.clone(), None, Some("none")),
        ("kube-scheduler", json!({}), None, Some("none")),
        ("kube-scheduler", detect, None, Some("detect")),
        ("cert-manager-controller", json!({}), OFF, None),
        ("cert-manager-controller", harmless, None, Some("none")),
        ("cert-manager-controller", json!({"writegate.io/freeze": "true"}), None, None),
        ("tektoncd/pipeline/cmd/controller", json!({}), OFF, None),
        ("csi-resizer", json!({}), OFF, None),
    ] {
        let pod = injected(&running(image, annotations));
        let flags = ["feature-gates", "outside-effects"].map(|name| flag(sidecar(&pod), name));
        assert_eq!(flags, [gates, effects], "{image}");
    }
    assert_refused(&annotated(json!({"writegate.io/outside-effects": "false"})), "detect or none");
}

#[test]
fn a_program_that_needs_its_restart_gets_a_warning_even_if_it_is_frozen() {
    let pod = injected(&running("csi-resizer", json!({"writegate.io/freeze": "true"})));
    assert!(warnings(&pod).concat().contains("needs its restart after an outage"));
}

#[test]
fn a_harmless_program_is_watched_if_its_flags_could_make_it_act_outside() {
    for (image, arg, effects) in [
        ("kube-controller-manager", "--cloud-provider=external", Some("none")),
        ("kube-controller-manager", "--cloud-provider=", Some("none")),
        ("kube-controller-manager", "--cloud-provider=gce", None),
        ("kube-controller-manager", "exec manager --cloud-provider gce", None),
        ("kube-controller-manager", "exec manager --cloud-provider='external'", Some("none")),
        ("kube-scheduler", "--secure-port=0", Some("none")),
        ("kube-scheduler", "--config=/extenders.yaml", None),
        ("kube-scheduler", "exec scheduler --config /extenders.yaml", None),
    ] {
        let mut pod = running(image, json!({}));
        pod["spec"]["containers"][0]["args"] = json!(["--root-ca-file=/ca", arg]);
        assert_eq!(flag(sidecar(&injected(&pod)), "outside-effects"), effects, "{arg}");
    }
}

#[test]
fn the_warning_for_a_program_that_acts_outside_says_what_its_sidecar_will_do() {
    for (annotations, consequence) in [
        (json!({}), "recovery is off"),
        (json!({"writegate.io/outside-effects": "detect"}), "recovery stays on until"),
        (json!({"writegate.io/outside-effects": "none"}), "beside its successor"),
    ] {
        let pod = injected(&running("cert-manager-controller", annotations));
        assert!(warnings(&pod).concat().contains(consequence), "{consequence}");
    }
}

#[test]
fn the_charts_settings_switch_recovery_off_for_all_but_frozen_controllers() {
    let settings = Settings {
        args: vec!["--feature-gates=LeaderElectionRecovery=false".to_owned()],
        env: vec![json!({"name": "WRITEGATE_FEATURE_GATES", "value": OFF})],
        ..settings()
    };
    for (freeze, expected) in [("false", OFF), ("true", None)] {
        let pod = annotated(json!({"writegate.io/freeze": freeze}));
        let pod = inject(&pod, &settings, Stage::Manifest).unwrap();
        assert_eq!(flag(sidecar(&pod), "feature-gates"), expected);
        assert_eq!(variable(sidecar(&pod), "WRITEGATE_FEATURE_GATES"), expected);
    }
}

#[test]
fn each_sidecar_is_told_of_the_pods_network_proxies_and_shared_volumes() {
    let mounting = |name, volumes: &[&str]| {
        let mounts =
            volumes.iter().map(|name| json!({"name": name, "mountPath": format!("/{name}")}));
        json!({"name": name, "volumeMounts": mounts.collect::<Vec<_>>()})
    };
    let mut pod = injected(&pod(json!({
        "metadata": {"annotations": null},
        "spec": {
            "containers": [
                mounting("a", &["tmp", "settings"]), mounting("b", &["socket", "settings"]),
                mounting("c", &["node"]), mounting("livenessprobe", &["socket"]),
            ],
            "volumes": [
                {"name": "tmp", "emptyDir": {}}, {"name": "socket", "emptyDir": {}},
                {"name": "settings", "configMap": {}}, {"name": "node", "hostPath": {}},
            ],
        },
    })));
    let layouts: Vec<_> = list(&pod["spec"], "initContainers").iter().map(layout).collect();
    assert_eq!(
        layouts.iter().map(|it| &it["sharesVolume"]).collect::<Vec<_>>(),
        [false, true, true, true]
    );
    assert_eq!(layouts[1]["otherSidecarPorts"], json!([16443, 16444, 16447, 16448, 16449, 16450]));
    assert_eq!([&layouts[0]["hasOwnNetwork"], &layouts[0]["hasMesh"]], [true, false]);

    pod["spec"]["containers"].as_array_mut().unwrap().push(json!({"name": "istio-proxy"}));
    let pod = inject(&pod, &settings(), Stage::Admission).unwrap();
    assert_eq!(layout(sidecar(&pod))["hasMesh"], true);
    assert!(sidecar(&pod)["readinessProbe"]["exec"].is_object());

    let on_host = injected(&super::pod(json!({"spec": {"hostNetwork": true}})));
    assert_eq!(layout(sidecar(&on_host))["hasOwnNetwork"], false);
}

#[test]
fn a_container_can_opt_out() {
    let with = |metadata: Value| {
        let containers = json!([{"name": "driver"}, {"name": "attacher"}]);
        pod(json!({"metadata": metadata, "spec": {"containers": containers}}))
    };
    for lease in [json!(null), json!("lock")] {
        let annotations =
            json!({"driver.writegate.io/inject": false, "writegate.io/controller-lease": lease});
        let pod = injected(&with(json!({"annotations": annotations})));
        assert_eq!(*app(&pod), json!({"name": "driver"}));
        assert_eq!(list(&pod["spec"], "initContainers").len(), 1);
    }
    let out = "driver.writegate.io/inject";
    for (metadata, reason) in [
        (json!({"annotations": {out: "no"}}), r#"write "true" or "false""#),
        (json!({"labels": {out: "false"}}), "move it to the annotations"),
        (json!({"annotations": {out: "false", "writegate.io/container": "driver"}}), "contradicts"),
        (
            json!({"annotations": {
                out: "false", "attacher.writegate.io/inject": "false", "writegate.io/controller-lease": null,
            }}),
            "leaves no container",
        ),
    ] {
        assert_refused(&with(metadata), reason);
    }
}

#[test]
fn a_program_that_copies_its_api_address_keeps_it_and_gets_a_kubeconfig() {
    let by_annotation = running("unknown", json!({"writegate.io/keep-api-address": "true"}));
    for original in [running("quay.io/tigera/operator:v1", json!({})), by_annotation] {
        let pod = injected(&original);
        assert_eq!(
            app(&pod)["env"],
            json!([{"name": "KUBECONFIG", "value": GENERATED_KUBECONFIG}])
        );
        let mut mounts = list(app(&pod), "volumeMounts").iter();
        assert!(mounts.all(|mount| mount["mountPath"] != service_account::PATH));
        assert_eq!(injected(&pod), pod);
        assert_eq!(uninject(&pod).unwrap(), original);
    }
}
