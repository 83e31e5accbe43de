//! What holds for every pod and every manifest.

use std::collections::HashSet;

use proptest::{collection::vec, option, prelude::*, sample::select};

use super::*;
use crate::inject::manifest;

/// Any JSON, with strings that YAML is apt to mistake for something else.
fn any_json() -> impl Strategy<Value = Value> {
    let ambiguous =
        ["", "on", "No", "~", "0644", "1e3", "1:20", "a: b", "# c", "---", "x\n---\n", " \n", "<<"];
    let text = prop_oneof![select(ambiguous.to_vec()).prop_map(String::from), "(?s).{0,8}"].boxed();
    let leaf = prop_oneof![
        Just(Value::Null),
        any::<bool>().prop_map(Value::from),
        any::<i64>().prop_map(Value::from),
        text.clone().prop_map(Value::from),
    ];
    leaf.prop_recursive(3, 12, 3, move |inner| {
        prop_oneof![
            vec(inner.clone(), 0..3).prop_map(Value::from),
            vec((text.clone(), inner), 0..3).prop_map(Value::from_iter),
        ]
    })
}

prop_compose! {
    /// A container that can be injected, with a field that this version does not know.
    fn any_container()(
        env in vec(select(vec![
            ("KUBERNETES_SERVICE_HOST", "127.0.0.1"), ("KUBERNETES_SERVICE_HOST", "$(OTHER)"),
            ("KUBERNETES_SERVICE_PORT", "16443"), ("KUBERNETES_SERVICE_PORT", "443"),
            ("KUBECONFIG", "/etc/k8s/a"), ("KUBECONFIG", ""), ("OTHER", "x"),
        ]), 1..5),
        args in vec(select(vec![
            vec!["--v=2"], vec!["--kubeconfig=/etc/k8s/b"], vec!["-kubeconfig", "/etc/k8s/c"],
        ]), 0..3),
        port in 16440..16452,
        token in option::of(select(vec![service_account::PATH, "/run/secrets/kubernetes.io/serviceaccount/"])),
        unknown in any_json(),
    ) -> Value {
        let env: Vec<_> = env.iter().map(|(name, value)| json!({"name": name, "value": value})).collect();
        let mounts = token.into_iter().chain(["/etc/k8s"]);
        let mounts: Vec<_> = mounts.map(|path| json!({"name": "v", "mountPath": path})).collect();
        json!({
            "env": env, "args": args.concat(), "ports": [{"containerPort": port}],
            "volumeMounts": mounts, "unknown": unknown,
        })
    }
}

prop_compose! {
    /// A pod in which at least the first container asks for a sidecar.
    fn any_pod()(
        containers in vec((any_container(), any::<bool>()), 1..4),
        host_network in any::<bool>(),
        unknown in any_json(),
    ) -> Value {
        let mut pod = annotated(json!({"writegate.io/controller-lease": null}));
        let mut named = Vec::new();
        for (index, (mut container, has_lease)) in containers.into_iter().enumerate() {
            container["name"] = format!("c{index}").into();
            named.push(container);
            if has_lease || index == 0 {
                pod["metadata"]["annotations"][format!("c{index}.writegate.io/lease")] = "lock".into();
            }
        }
        pod["spec"] = json!({"containers": named, "hostNetwork": host_network, "unknown": unknown});
        pod
    }
}

/// The JSON pointer of every value in `value`.
fn pointers(value: &Value, path: String) -> Vec<String> {
    let mut found = Vec::new();
    match value {
        Value::Array(items) => {
            for (index, item) in items.iter().enumerate() {
                found.extend(pointers(item, format!("{path}/{index}")));
            }
        }
        Value::Object(fields) => {
            for (key, field) in fields {
                let escaped = key.replace('~', "~0").replace('/', "~1");
                found.extend(pointers(field, format!("{path}/{escaped}")));
            }
        }
        _ => {}
    }
    found.push(path);
    found
}

fn port_of(address: &str) -> &str {
    address.split_once(':').unwrap().1
}

proptest! {
    #[test]
    fn repeating_changes_nothing_and_undoing_loses_nothing(pod in any_pod()) {
        let once = injected(&pod);
        for stage in [Stage::Manifest, Stage::Admission] {
            prop_assert_eq!(&inject(&once, &settings(), stage).unwrap(), &once);
        }
        prop_assert_eq!(uninject(&once).unwrap(), pod);
    }

    #[test]
    fn each_controller_reaches_only_its_own_sidecar(pod in any_pod()) {
        let lease_annotations = pod["metadata"]["annotations"].as_object().unwrap();
        let after = injected(&pod);
        let containers = list(&after["spec"], "containers");
        let controllers = containers.iter().filter(|container| {
            lease_annotations.contains_key(&format!("{}.writegate.io/lease", name(container)))
        });
        let sidecars = list(&after["spec"], "initContainers");
        prop_assert_eq!(sidecars.len(), lease_annotations.len());

        let mut ports: HashSet<_> = containers.iter().map(|c| c["ports"][0]["containerPort"].to_string()).collect();
        for (container, sidecar) in controllers.zip(sidecars) {
            let port = port_of(flag(sidecar, "listen").unwrap());
            let admin_port = port_of(variable(sidecar, "WRITEGATE_ADMIN_LISTEN").unwrap());
            prop_assert!(ports.insert(port.into()), "the proxy's port is taken");
            prop_assert!(ports.insert(admin_port.into()), "the admin port is taken");
            prop_assert_eq!(variable(container, "KUBERNETES_SERVICE_HOST"), Some("127.0.0.1"));
            prop_assert_eq!(variable(container, "KUBERNETES_SERVICE_PORT"), Some(port));
            prop_assert_ne!(variable(sidecar, "KUBERNETES_SERVICE_PORT"), Some(port));
            prop_assert!(!variable(container, "KUBECONFIG").unwrap_or_default().starts_with("/etc/k8s"));
            prop_assert!(!container["args"].to_string().contains("/etc/k8s"));
        }
    }

    #[test]
    fn a_damaged_pod_is_refused_or_injected(
        pod in any_pod(),
        injected_before in any::<bool>(),
        place in any::<prop::sample::Index>(),
        damage in any_json(),
    ) {
        let mut pod = if injected_before { injected(&pod) } else { pod };
        let pointer = place.get(&pointers(&pod, String::new())).clone();
        *pod.pointer_mut(&pointer).unwrap() = damage;
        // Either result will do, as long as there is no panic.
        let _ = uninject(&pod);
        if let Ok(after) = inject(&pod, &settings(), Stage::Admission)
            && after["metadata"]["labels"]["writegate.io/inject"] == "true"
        {
            prop_assert_eq!(&sidecar(&after)["args"][0], "proxy");
        }
    }

    #[test]
    fn a_manifest_means_the_same_after_it_is_rewritten(field in any_json(), crlf in any::<bool>()) {
        let original = if crlf { "a: 1\r\n" } else { "a: 1\n" };
        let rewritten = manifest::edit(original.as_bytes(), |object| {
            if object.is_object() {
                object["field"] = field.clone();
            }
            Ok::<_, ()>(())
        });
        let mut objects = Vec::new();
        let collect = |object: &mut Value| {
            if object.is_object() {
                objects.push(object.clone());
            }
            Ok::<_, ()>(())
        };
        manifest::edit(rewritten.unwrap().as_bytes(), collect).unwrap();
        prop_assert_eq!(objects, [json!({"a": 1, "field": field})]);
    }

    #[test]
    fn text_without_a_pod_is_refused_or_left_alone(
        text in "(---|\\.\\.\\.|\r\n|\n|\n  |- |a: |kind: Pod|&a |\\*a|[\\[\\]{}#|>\"'é%]){0,24}",
    ) {
        let mut editor = TemplateEditor::new(|pod: &Value| inject(pod, &settings(), Stage::Manifest));
        if let Ok(output) = manifest::edit(text.as_bytes(), |object| editor.edit(object)) {
            prop_assert_eq!(output, text);
        }
    }
}
