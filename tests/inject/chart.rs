//! What the chart renders.

use std::{fs, process::Command};

use lab::{Cluster, Sandbox, binaries};
use serde_json::{Value, json};

use crate::{objects, succeeded};

const CHART: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/charts/writegate");
pub(crate) const MONITORING: &str =
    "monitoring.podMonitor=true,monitoring.alerts=true,monitoring.dashboard=true";

fn template(sandbox: &Sandbox, name: &str, values: &[&str]) -> Command {
    let mut helm = sandbox.command(binaries::find("helm"));
    helm.args(["template", name, CHART, "--namespace", name, "--set=image.repository=writegate"]);
    helm.args(values.iter().map(|value| format!("--set={value}")));
    helm
}

/// Renders the chart, with `name` as the name of both the release and its namespace.
pub(crate) fn render(name: &str, values: &[&str]) -> Vec<Value> {
    objects(&succeeded(&mut template(&Sandbox::new(), name, values)))
}

pub(crate) fn only_of_kind<'a>(objects: &'a [Value], kind: &str) -> &'a Value {
    let found: Vec<_> = objects.iter().filter(|object| object["kind"] == kind).collect();
    assert_eq!(found.len(), 1, "{kind}");
    found[0]
}

fn right_to_list_limits() -> Value {
    json!({"apiGroups": [""], "resources": ["limitranges", "resourcequotas"], "verbs": ["list"]})
}

#[test]
fn two_renders_are_identical_and_hold_no_key() {
    let objects = render("gate", &[MONITORING]);
    assert_eq!(objects, render("gate", &[MONITORING]));
    assert!(only_of_kind(&objects, "Secret")["data"].is_null());
    let webhook = &only_of_kind(&objects, "MutatingWebhookConfiguration")["webhooks"][0];
    assert!(webhook["clientConfig"]["caBundle"].is_null());
    assert!(webhook["namespaceSelector"].is_null(), "kube-system must not be left out");
    assert_eq!(only_of_kind(&objects, "Deployment")["spec"]["replicas"], 2);
    assert_eq!(only_of_kind(&objects, "PodDisruptionBudget")["spec"]["maxUnavailable"], 1);
    for kind in ["Role", "ClusterRole"] {
        let rules = only_of_kind(&objects, kind)["rules"].as_array().unwrap();
        for rule in rules.iter().filter(|&rule| *rule != right_to_list_limits()) {
            assert_eq!(rule["resourceNames"], json!(["gate-writegate-injector"]));
        }
    }
}

#[test]
fn the_webhook_opts_out_of_the_admissions_enforcer_of_aks() {
    let objects = render("gate", &[]);
    let metadata = &only_of_kind(&objects, "MutatingWebhookConfiguration")["metadata"];
    assert_eq!(metadata["annotations"]["admissions.enforcer/disabled"], "true");
}

#[tokio::test]
async fn the_usual_platform_settings_reach_objects_that_the_apiserver_accepts() {
    let cluster = Cluster::shared().await;
    let namespace = cluster.namespace().await;
    let values = [
        "podLabels.team=a,podLabels.app\\.kubernetes\\.io/name=other,podAnnotations.note=a: $(B)",
        "podSecurityContext.runAsUser=1000,securityContext.readOnlyRootFilesystem=false",
        "topologySpreadConstraints[0].maxSkew=2,topologySpreadConstraints[0].topologyKey=zone",
        "topologySpreadConstraints[0].whenUnsatisfiable=DoNotSchedule",
    ];
    let for_component = |name| {
        values.iter().flat_map(|line| line.split(',')).map(move |value| format!("{name}.{value}"))
    };
    let mut values: Vec<_> =
        for_component("injector").chain(for_component("nodeLifecycle")).collect();
    values.extend([
        "nodeLifecycle.enabled=true,injector.hostNetwork=true,injector.port=9443".to_owned(),
        "injector.failurePolicy=Ignore,injector.timeoutSeconds=4,injector.networkPolicy.enabled=true".to_owned(),
        "injector.namespaceSelector.matchLabels.gated=all".to_owned(),
        "sidecar.args={--pause-writes},sidecar.env[0].name=A,sidecar.env[0].value=$(B)".to_owned(),
    ]);
    let objects = render(&namespace, &values.iter().map(String::as_str).collect::<Vec<_>>());
    let list = json!({"apiVersion": "v1", "kind": "List", "items": objects});
    let file = cluster.sandbox.write(lab::unique("chart"), list.to_string());
    let admin = cluster.kubeconfig(&cluster.admin(), cluster.address());
    succeeded(
        cluster.program("kubectl", &admin).args(["create", "--dry-run=server", "-f"]).arg(file),
    );

    let deployments: Vec<_> = objects.iter().filter(|it| it["kind"] == "Deployment").collect();
    assert_eq!(deployments.len(), 2);
    for deployment in &deployments {
        let Value::Object(template) = &deployment["spec"]["template"] else { panic!() };
        let (metadata, spec) = (&template["metadata"], &template["spec"]);
        assert_eq!(metadata["labels"]["team"], "a");
        assert_eq!(metadata["labels"]["app.kubernetes.io/name"], "writegate");
        assert_eq!(metadata["annotations"]["note"], "a: $(B)");
        assert_eq!(spec["securityContext"]["runAsUser"], 1000);
        assert_eq!(spec["securityContext"]["runAsNonRoot"], true);
        assert_eq!(spec["containers"][0]["securityContext"]["readOnlyRootFilesystem"], false);
        let spread = &spec["topologySpreadConstraints"][0];
        assert_eq!(
            (&spread["maxSkew"], &spread["labelSelector"]),
            (&json!(2), &deployment["spec"]["selector"])
        );
    }
    let injector = &deployments[0]["spec"]["template"]["spec"];
    assert_eq!(injector["hostNetwork"], true);
    let args = injector["containers"][0]["args"].as_array().unwrap();
    for arg in [
        "--listen=[::]:9443",
        "--sidecar-arg=--pause-writes",
        r#"--sidecar-env={"name":"A","value":"$$(B)"}"#,
    ] {
        assert!(args.contains(&json!(arg)), "{arg} is not among {args:?}");
    }
    let webhook = &only_of_kind(&objects, "MutatingWebhookConfiguration")["webhooks"][0];
    assert_eq!(
        (&webhook["failurePolicy"], &webhook["timeoutSeconds"]),
        (&json!("Ignore"), &json!(4))
    );
    assert_eq!(webhook["namespaceSelector"]["matchLabels"]["gated"], "all");
    assert_eq!(
        only_of_kind(&objects, "NetworkPolicy")["spec"]["ingress"][0]["ports"][0]["port"],
        9443
    );
}

#[test]
fn the_charts_own_pods_meet_a_policy_for_limits_and_sizes() {
    let values =
        ["nodeLifecycle.enabled=true,detector.enabled=true,sidecar.resources.limits.cpu=2"];
    let objects = render("gate", &values);
    let deployments: Vec<_> = objects.iter().filter(|it| it["kind"] == "Deployment").collect();
    assert_eq!(deployments.len(), 3);
    for deployment in deployments {
        let list =
            |key| deployment["spec"]["template"]["spec"][key].as_array().into_iter().flatten();
        for (key, cpu) in [("containers", json!("1")), ("initContainers", json!(2))] {
            for container in list(key) {
                assert_eq!(
                    container["resources"]["limits"],
                    json!({"cpu": cpu, "memory": "512Mi"})
                );
            }
        }
        for folder in list("volumes").filter_map(|volume| volume.get("emptyDir")) {
            assert!(folder["sizeLimit"].is_string());
        }
    }
}

#[test]
fn a_wrong_value_is_named() {
    for (value, name) in [
        ("image.repository=", "image.repository"),
        ("injector.replicas=3", "replicas"),
        ("injector.caLifetime=1y", "caLifetime"),
        ("sidecar.resources.limit.cpu=1", "limit"),
        ("flowSchema.serviceAccounts={operator}", "serviceAccounts"),
    ] {
        let output = template(&Sandbox::new(), "gate", &[value]).output().unwrap();
        let message = String::from_utf8_lossy(&output.stderr);
        assert!(!output.status.success() && message.contains(name), "{value}: {message}");
    }
}

#[test]
fn with_cert_manager_the_injector_may_write_nothing_and_the_names_line_up() {
    let objects = render("gate", &["injector.certManager=true"]);
    assert!(!objects.iter().any(|object| object["kind"] == "Role"));
    assert_eq!(only_of_kind(&objects, "ClusterRole")["rules"], json!([right_to_list_limits()]));
    let configuration = only_of_kind(&objects, "MutatingWebhookConfiguration");
    let source = &configuration["metadata"]["annotations"]["cert-manager.io/inject-ca-from"];
    let is_source = |object: &&Value| {
        let name = object["metadata"]["name"].as_str().unwrap();
        object["kind"] == "Certificate" && *source == format!("gate/{name}")
    };
    let certificate = &objects.iter().find(is_source).unwrap()["spec"];
    let service = only_of_kind(&objects, "Service")["metadata"]["name"].as_str().unwrap();
    assert_eq!(certificate["dnsNames"], json!([format!("{service}.gate.svc")]));
    let volume = &only_of_kind(&objects, "Deployment")["spec"]["template"]["spec"]["volumes"][0];
    assert_eq!(volume["secret"]["secretName"], certificate["secretName"]);
}

#[tokio::test]
async fn the_flow_schema_gives_lease_requests_their_own_priority() {
    let cluster = Cluster::shared().await;
    let api = cluster.api();
    let namespace = cluster.namespace().await;
    let value = format!("flowSchema.serviceAccounts={{{namespace}/*}}");
    let objects = render(&namespace, &[&value, "injector.enabled=false"]);
    let [schema] = objects.as_slice() else { panic!("{objects:?}") };
    let created = api.post("/apis/flowcontrol.apiserver.k8s.io/v1/flowschemas", schema).await.ok();

    let user = cluster.service_account(&namespace, "operator").await;
    let operator = api.with_token(user.auth["token"].as_str());
    let matches = async |path: &str| {
        let reply = operator.get(path).await;
        reply.header("x-kubernetes-pf-flowschema-uid") == created["metadata"]["uid"].as_str()
    };
    let lease = "/apis/coordination.k8s.io/v1/namespaces/default/leases/a";
    lab::until("the schema matches", async || matches(lease).await).await;
    assert!(!matches("/api/v1/namespaces/default/pods/a").await);
}

#[tokio::test]
async fn the_node_controller_and_the_detector_get_the_priority_levels_of_the_stock_controller() {
    const FLOW_CONTROL: &str = "/apis/flowcontrol.apiserver.k8s.io/v1";
    let cluster = Cluster::shared().await;
    let api = cluster.api();
    let namespace = cluster.namespace().await;
    let values = [
        "nodeLifecycle.enabled=true",
        "nodeLifecycle.livenessSource=external",
        "detector.enabled=true",
        "injector.enabled=false",
    ];
    let objects = render(&namespace, &values);
    for schema in objects.iter().filter(|object| object["kind"] == "FlowSchema") {
        api.post(&format!("{FLOW_CONTROL}/flowschemas"), schema).await.ok();
    }
    let level = async |user: &lab::User, path: &str| {
        let reply = api.with_token(user.auth["token"].as_str()).get(path).await;
        reply.header("x-kubernetes-pf-prioritylevel-uid").unwrap().to_owned()
    };
    let lease = |namespace| format!("/apis/coordination.k8s.io/v1/namespaces/{namespace}/leases/a");
    let stock = cluster.service_account("kube-system", &namespace).await;
    let stock_levels =
        [level(&stock, &lease("kube-system")).await, level(&stock, "/api/v1/nodes/a").await];
    assert_ne!(stock_levels[0], stock_levels[1]);

    let accounts = objects.iter().filter(|object| object["kind"] == "ServiceAccount");
    let names: Vec<_> =
        accounts.map(|account| account["metadata"]["name"].as_str().unwrap()).collect();
    assert_eq!(names.len(), 2);
    for name in names {
        let ours = cluster.service_account(&namespace, name).await;
        lab::until("the levels are the same", async || {
            let levels =
                [level(&ours, &lease(&namespace)).await, level(&ours, "/api/v1/nodes/a").await];
            levels == stock_levels
        })
        .await;
    }
}

#[tokio::test]
#[ignore = "needs kustomize"]
async fn applying_the_kustomized_chart_again_changes_nothing_that_the_injector_wrote() {
    let release = crate::webhook::Release::install(1, &[]).await;
    let (cluster, name) = (release.cluster, &release.namespace);
    let chart = json!({
        "name": "writegate", "releaseName": name, "namespace": name,
        "valuesInline": {"image": {"repository": "writegate"}},
    });
    let folder = cluster.sandbox.path(lab::unique("kustomization"));
    let kustomization = json!({"helmCharts": [chart]}).to_string();
    cluster.sandbox.write(folder.join("kustomization.yaml"), kustomization);
    fs::create_dir(folder.join("charts")).unwrap();
    succeeded(Command::new("cp").args(["-r", CHART]).arg(folder.join("charts")));
    let mut kustomize =
        cluster.sandbox.command(binaries::on_path("kustomize").expect("install kustomize"));
    kustomize.args(["build", "--enable-helm", "--helm-command"]).arg(binaries::find("helm"));
    let mut built = objects(&succeeded(kustomize.arg(&folder)));
    let mut rendered = render(name, &[]);
    for objects in [&mut built, &mut rendered] {
        objects.sort_by_key(|object| object["kind"].to_string());
    }
    assert_eq!(built, rendered);

    // The webhooks are those of the running injector, without the bundle that it has published.
    let mut webhooks = cluster.api().get(&release.configuration).await.ok()["webhooks"].take();
    for webhook in webhooks.as_array_mut().unwrap() {
        webhook["clientConfig"].as_object_mut().unwrap().remove("caBundle").unwrap();
    }
    *built.iter_mut().find_map(|object| object.get_mut("webhooks")).unwrap() = webhooks;
    let list = json!({"apiVersion": "v1", "kind": "List", "items": built});
    let file = cluster.sandbox.write(lab::unique("chart"), list.to_string());
    let admin = cluster.kubeconfig(&cluster.admin(), cluster.address());
    let written = (release.ca().await, release.bundle().await);
    release.replicas[0].1.kill();
    for flags in [&[][..], &["--server-side", "--force-conflicts"]] {
        succeeded(cluster.program("kubectl", &admin).arg("apply").args(flags).arg("-f").arg(&file));
        assert_eq!((release.ca().await, release.bundle().await), written);
        succeeded(cluster.program("kubectl", &admin).arg("diff").args(flags).arg("-f").arg(&file));
    }
}
