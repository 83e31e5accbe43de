//! Puts a pod's controllers behind sidecars, and takes them out again.
//!
//! Both directions are pure functions on JSON, so that fields which we have never heard of
//! survive. [`inject`] always begins by undoing an earlier injection. That makes it repeatable,
//! and lets it pick up whatever a user or another webhook has changed since.

mod annotations;
mod command_line;
mod controller;
mod error;
mod json;
mod names;
mod ports;
mod record;
mod service_account;
mod settings;
mod sidecar;
#[cfg(test)]
mod tests;

use serde_json::{Value, json};

use self::{
    annotations::SidecarRequest,
    controller::Controller,
    json::{edit_list, find_mut, list, name},
    record::Record,
};
pub(crate) use self::{
    annotations::is_writegate_key,
    error::Error,
    names::LABEL,
    service_account::link as link_service_account,
    settings::{Settings, Stage},
};

/// Gates a pod, or a pod template, if its label asks for that.
pub(crate) fn inject(original: &Value, settings: &Settings, stage: Stage) -> Result<Value, Error> {
    if !opts_in(original)? {
        return uninject(original);
    }
    json::check_shape(original)?;
    if original["spec"]["os"]["name"] == "windows" {
        return Err(Error::Windows);
    }
    let mut pod = original.clone();
    let earlier = undo(&mut pod)?;
    annotations::quote_scalars(&mut pod);
    let requests =
        annotations::sidecar_requests(&pod, earlier.as_ref(), settings.check_proxy_args)?;
    let ports = ports::assign(&pod, &requests)?;

    // The apiserver mounts no token into a container that we have injected before.
    let may_add_token = stage == Stage::Manifest || earlier.is_some_and(|r| r.added_token());
    let mut record = Record::new();
    for (index, (request, ports)) in requests.iter().zip(ports).enumerate() {
        let name = sidecar::name(index);
        let controller = Controller::inspect(&pod["spec"], request, may_add_token)?;
        let mut sidecar = sidecar::container(&name, settings, request, &controller, ports)?;
        if stage == Stage::Admission {
            sidecar::keep_outside_changes(&mut sidecar, list(&original["spec"], "initContainers"));
        }
        let (container, changes) = controller.redirect(&name, ports.proxy);
        if changes.added_token() && !record.added_token() {
            add(&mut pod, "volumes", service_account::volume())?;
        }
        add_sidecar(&mut pod, request, container, sidecar)?;
        record.containers.push(changes);
    }
    record.write(&mut pod);
    keep_volume_order(&mut pod, original);
    Ok(pod)
}

/// The pod as it was before [`inject`], but with any later changes of others.
pub(crate) fn uninject(original: &Value) -> Result<Value, Error> {
    let mut pod = original.clone();
    undo(&mut pod)?;
    Ok(pod)
}

/// Whether the pod has been injected before.
pub(crate) fn is_injected(pod: &Value) -> bool {
    Record::is_on(pod)
}

/// An injected pod may drop its label, so as not to depend on the webhook.
fn opts_in(pod: &Value) -> Result<bool, Error> {
    let Some(value) = pod["metadata"]["labels"].get(LABEL) else { return Ok(Record::is_on(pod)) };
    json::scalar(value).and_then(|text| text.parse().ok()).ok_or(Error::Label(value.clone()))
}

fn add_sidecar(
    pod: &mut Value,
    request: &SidecarRequest,
    container: Value,
    sidecar: Value,
) -> Result<(), Error> {
    if let Some(slot) = find_mut(&mut pod["spec"], "containers", &request.container) {
        *slot = container;
    }
    if list(&pod["spec"], "containers").iter().any(|other| name(other) == name(&sidecar)) {
        return Err(Error::NameTaken(name(&sidecar).to_owned()));
    }
    add(pod, "volumes", json!({"name": name(&sidecar), "emptyDir": {"medium": "Memory"}}))?;
    // Last of the init containers: those before it keep the apiserver's real address.
    add(pod, "initContainers", sidecar)
}

fn add(pod: &mut Value, key: &str, item: Value) -> Result<(), Error> {
    if list(&pod["spec"], key).iter().any(|other| name(other) == name(&item)) {
        return Err(Error::NameTaken(name(&item).to_owned()));
    }
    edit_list(&mut pod["spec"], key, |items| items.push(item));
    Ok(())
}

/// Volumes that others have added after ours stay there.
fn keep_volume_order(pod: &mut Value, original: &Value) {
    let before = list(&original["spec"], "volumes").iter().map(name);
    let places: std::collections::HashMap<_, _> = before.zip(0..).collect();
    edit_list(&mut pod["spec"], "volumes", |volumes| {
        volumes.sort_by_key(|volume| places.get(name(volume)).copied().unwrap_or(usize::MAX));
    });
}

/// Reverses the injection that the pod has on record, if any, and returns that record.
fn undo(pod: &mut Value) -> Result<Option<Record>, Error> {
    let Some(record) = Record::take(pod)? else { return Ok(None) };
    json::check_shape(pod)?;
    let spec = &mut pod["spec"];
    for changes in &record.containers {
        for key in ["initContainers", "volumes"] {
            edit_list(spec, key, |items| items.retain(|item| name(item) != changes.sidecar));
        }
        // The container may have been renamed, and its neighbours may share its mount.
        let has_mount = |container: &&mut Value| {
            list(container, "volumeMounts").iter().any(|mount| name(mount) == changes.sidecar)
        };
        edit_list(spec, "containers", |containers| {
            let candidates = containers.iter_mut().filter(has_mount);
            if let Some(container) = candidates.min_by_key(|found| name(found) != changes.container)
            {
                controller::restore(container, changes);
            }
        });
    }
    if record.added_token() {
        edit_list(spec, "volumes", |items| items.retain(|v| name(v) != service_account::VOLUME));
    }
    Ok(Some(record))
}
