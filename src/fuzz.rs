//! What must hold for any input. The targets in `fuzz/` call these, and a test runs their seeds.

use http::{Request, request::Parts};
use serde_json::{Value, json};

use crate::{
    inject::{
        manifest,
        manifest::workload::Editor,
        pod,
        pod::{Settings, Stage},
    },
    k8s::{
        protobuf,
        request::{Class, RequestInfo, decode_path},
    },
    proxy::Rules,
};

/// A request line such as `GET /api/v1/pods`, with ` upgrade` after it if it asks for one.
fn head(line: &str) -> Option<Parts> {
    let mut words = line.split_whitespace();
    let mut request = Request::builder().method(words.next()?).uri(words.next()?);
    if words.next().is_some() {
        request = request.header("upgrade", "websocket");
    }
    Some(request.body(()).ok()?.into_parts().0)
}

/// Nothing passes as a read that a server which tidies paths up would take for a session.
pub fn classifier(input: &[u8]) {
    let Some(head) = head(&String::from_utf8_lossy(input)) else { return };
    let path = decode_path(&head.uri);
    if RequestInfo::new(&head, &path).class == Class::Write {
        return;
    }
    assert!(head.method.is_safe());
    let mut tidy = Vec::new();
    for segment in path.split('/') {
        match segment {
            "" | "." => {}
            ".." => drop(tidy.pop()),
            _ => tidy.push(segment),
        }
    }
    if let ["api", _, "namespaces", _, "pods", _, subresource, ..] = tidy[..] {
        assert!(!["exec", "attach", "portforward"].contains(&subresource));
    }
}

/// Whatever decodes can be answered in JSON, and reads back the same.
pub fn lease(input: &[u8]) {
    let Ok(lease) = protobuf::decode_lease(input) else { return };
    let json = serde_json::to_value(&lease).expect("it cannot be shown");
    let holder = lease.spec.and_then(|spec| spec.holder_identity);
    assert_eq!(json["spec"]["holderIdentity"].as_str(), holder.as_deref());
}

/// A line of rules and a request line. A rule permits only what it names, and so does a suggestion.
pub fn allow(input: &[u8]) {
    let input = String::from_utf8_lossy(input);
    let (text, line) = input.split_once('\n').unwrap_or((&input, ""));
    let (rules, Some(head)) = (text.parse::<Rules>(), head(line)) else { return };
    let path = decode_path(&head.uri);
    let info = RequestInfo::new(&head, &path);
    if rules.is_ok_and(|rules| rules.permit(&info)) {
        let resource = info.target.expect("a path in doubt is permitted").resource;
        assert!(text.contains(resource) || text.contains('*') || text.contains("reviews"));
    }
    assert!(Rules::suggest(&info).is_none_or(|rule| !rule.contains(['*', '|', ';'])));
}

/// What injection puts out can be read again, gates every labelled pod, and is a fixed point.
pub fn injection(input: &[u8]) {
    let settings = Settings {
        image: "i:1".to_owned(),
        image_pull_policy: "IfNotPresent".to_owned(),
        resources: json!({"requests": {"cpu": "10m", "memory": "16Mi"}}),
        check_proxy_args: crate::sidecar::check_args,
    };
    let gate = |pod: &Value| {
        let gated = pod::inject(pod, &settings, Stage::Manifest)?;
        if gated["metadata"]["labels"]["writegate.io/inject"] == "true" {
            let sidecar = gated["spec"]["initContainers"].as_array().and_then(|list| list.last());
            assert!(sidecar.is_some_and(|sidecar| sidecar["args"][0] == "proxy"));
        }
        Ok(gated)
    };
    let mut editor = Editor::new(gate);
    let Ok(once) = manifest::edit(input, |object| editor.edit(object)) else { return };
    let twice = manifest::edit(once.as_bytes(), |object| editor.edit(object));
    assert_eq!(twice.expect("it is refused the second time"), once);
}

#[test]
fn every_seed_passes() {
    type Target = fn(&[u8]);
    let targets: [(_, Target); _] =
        [("classifier", classifier), ("lease", lease), ("allow", allow), ("injection", injection)];
    for (name, target) in targets {
        let folder = format!("{}/fuzz/seeds/{name}", env!("CARGO_MANIFEST_DIR"));
        for seed in std::fs::read_dir(folder).unwrap() {
            target(&std::fs::read(seed.unwrap().path()).unwrap());
        }
    }
}
