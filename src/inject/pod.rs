//! Adds sidecars to a pod, and removes them again.
//!
//! Both directions are pure functions on JSON, so that fields unknown to this version survive.
//! [`inject`] always begins by undoing an earlier injection. That makes it repeatable, and lets it
//! pick up whatever a user or another webhook has changed since.

mod annotations;
mod command_line;
mod controller;
mod credentials;
mod error;
mod freeze;
mod json;
mod known_programs;
mod layout;
mod names;
mod outlook;
mod platform;
mod ports;
mod proxy_args;
mod record;
mod request;
mod resources;
mod service_account;
mod settings;
mod sidecar;
#[cfg(test)]
mod tests;
mod warnings;

use std::collections::HashMap;

use serde_json::{Value, json};

pub(crate) use self::{
    annotations::is_writegate_key,
    command_line::switches_election_on,
    error::Error,
    names::{LABEL, STATE_DIR},
    outlook::{Outlook, could_be_controller, outlook},
    proxy_args::is_reserved_flag,
    resources::NamespaceLimits,
    service_account::link as link_service_account,
    settings::{Settings, Stage},
    warnings::{describe, warnings, warnings_for_lease_holder},
};
use self::{
    controller::Controller,
    json::{edit_list, find_mut, has_item, list, name, remove_item},
    record::{ContainerChanges, Record},
    resources::Allowance,
};

/// Gives each controller in a pod, or a pod template, a sidecar if the pod's label asks for that.
pub(crate) fn inject(original: &Value, settings: &Settings, stage: Stage) -> Result<Value, Error> {
    inject_within(original, settings, stage, None)
}

/// Like [`inject`], and fits the sidecars' resources to the namespace's `limits` if they are known.
pub(crate) fn inject_within(
    original: &Value,
    settings: &Settings,
    stage: Stage,
    limits: Option<&NamespaceLimits>,
) -> Result<Value, Error> {
    if !opts_in(original)? {
        return uninject(original);
    }
    json::check_shape(original)?;
    if platform::is_windows(&original["spec"]) {
        return Err(Error::Windows);
    }
    let mut pod = original.clone();
    let earlier = undo(&mut pod)?;
    annotations::quote_scalars(&mut pod);

    // At admission, a container without a token was denied one, and must not get one from us. The
    // exception is one that was injected before: our mount made the apiserver skip it.
    let added_token_before = earlier.as_ref().is_some_and(Record::added_token);
    let may_add_token = stage == Stage::Manifest || added_token_before;

    let is_static = stage == Stage::Manifest && platform::looks_static(&pod);
    let gets_token = may_add_token && !is_static;
    let requests = match request::sidecar_requests(&pod, earlier.as_ref(), gets_token, settings) {
        Err(Error::NoController) if is_static => return Err(Error::StaticPod),
        requests => requests?,
    };
    let all_ports = ports::assign(&pod, &requests)?;
    let allowance = Allowance::new(&pod["spec"], requests.len(), limits, stage);

    let mut record = Record::new();
    for (index, (request, &ports)) in requests.iter().zip(&all_ports).enumerate() {
        let sidecar_name = sidecar::name(index);
        let controller = Controller::inspect(&pod["spec"], &request.container, may_add_token)?;
        let layout = layout::describe(&pod["spec"], controller.container, ports, &all_ports);
        let mut sidecar =
            sidecar::container(&sidecar_name, settings, request, &controller, ports, &layout)?;
        if stage == Stage::Admission {
            match sidecar::find_equivalent(&original["spec"], &sidecar) {
                // Keep the defaults, image mirrors and credentials that others have applied to it.
                Some(existing) => sidecar = existing,
                None => sidecar::keep_dropped_capabilities(&original["spec"], &mut sidecar),
            }
        }
        allowance.apply(&mut sidecar["resources"], request)?;
        let (mut redirected, mut changes) =
            controller.redirect(request, &sidecar_name, ports.proxy);
        if changes.added_token() && is_static {
            return Err(Error::StaticPod);
        }

        let spec = &mut pod["spec"];
        if request.freezes() {
            let error = |problem| Error::Container { name: request.container.clone(), problem };
            changes.freeze = Some(freeze::prepare(&mut redirected).map_err(error)?);
            if let Some(earlier) = freeze::share_processes(spec) {
                record.before_sharing_processes = Some(earlier);
            }
        }
        if let Some(container) = find_mut(spec, "containers", &request.container) {
            *container = redirected;
        }
        if changes.added_token() && !record.added_token() {
            append(spec, "volumes", service_account::volume())?;
        }
        let volume = state_volume(&sidecar_name, &original["spec"], stage);
        add_sidecar(spec, sidecar, volume)?;
        record.add(changes);
    }
    record.write(&mut pod);
    restore_volume_order(&mut pod["spec"], &original["spec"]);
    Ok(pod)
}

/// Returns the pod as it was before [`inject`], keeping the changes that others have made since.
pub(crate) fn uninject(original: &Value) -> Result<Value, Error> {
    let mut pod = original.clone();
    undo(&mut pod)?;
    Ok(pod)
}

/// Whether the pod has the label, with any value, or has been injected before.
pub(crate) fn is_labelled_or_injected(pod: &Value) -> bool {
    pod["metadata"]["labels"].get(LABEL).is_some() || Record::is_on(pod)
}

/// Whether the pod is to have sidecars.
fn opts_in(pod: &Value) -> Result<bool, Error> {
    let Some(label) = pod["metadata"]["labels"].get(LABEL) else {
        // Users remove the label from an injected pod so that it can start while the webhook is down.
        return Ok(Record::is_on(pod));
    };
    match json::scalar_text(label).as_deref() {
        Some("true") => Ok(true),
        Some("false") => Ok(false),
        _ => Err(Error::Label(label.clone())),
    }
}

/// The volume for a sidecar's state. At admission, one from an earlier injection is kept with the
/// changes that others have made to it.
fn state_volume(sidecar: &str, original: &Value, stage: Stage) -> Value {
    let mut volumes = list(original, "volumes").iter();
    match volumes.find(|volume| name(volume) == sidecar && volume["emptyDir"].is_object()) {
        Some(existing) if stage == Stage::Admission => existing.clone(),
        // Policies demand a size. This one is far more than the files and the freezer's binary take.
        _ => json!({"name": sidecar, "emptyDir": {"medium": "Memory", "sizeLimit": "256Mi"}}),
    }
}

/// Adds a sidecar, and the volume of the same name that holds its state.
fn add_sidecar(spec: &mut Value, sidecar: Value, volume: Value) -> Result<(), Error> {
    let name = name(&sidecar);
    if has_item(spec, "containers", name) {
        return Err(Error::NameTaken(name.to_owned()));
    }
    append(spec, "volumes", volume)?;
    // The sidecar goes last, since the other init containers talk to the apiserver directly.
    append(spec, "initContainers", sidecar)
}

/// Appends `item` to the list under `key`, unless its name is taken there.
fn append(spec: &mut Value, key: &str, item: Value) -> Result<(), Error> {
    if has_item(spec, key, name(&item)) {
        return Err(Error::NameTaken(name(&item).to_owned()));
    }
    edit_list(spec, key, |items| items.push(item));
    Ok(())
}

/// Sorts the volumes as they were in `original`, with new ones last. Otherwise a second injection
/// would move our volumes behind those that another webhook has added since the first.
fn restore_volume_order(spec: &mut Value, original: &Value) {
    let original_names = list(original, "volumes").iter().map(name);
    let positions: HashMap<&str, usize> = original_names.zip(0..).collect();
    edit_list(spec, "volumes", |volumes| {
        volumes.sort_by_key(|volume| positions.get(name(volume)).copied().unwrap_or(usize::MAX));
    });
}

/// Reverses the injection that the pod has on record, if any, and returns that record.
fn undo(pod: &mut Value) -> Result<Option<Record>, Error> {
    let Some(record) = Record::take(pod)? else { return Ok(None) };
    json::check_shape(pod)?;
    let spec = &mut pod["spec"];
    for changes in &record.containers {
        remove_item(spec, "initContainers", &changes.sidecar);
        remove_item(spec, "volumes", &changes.sidecar);
        edit_list(spec, "containers", |containers| {
            if let Some(index) = find_redirected(containers, changes) {
                if let Some(changes) = &changes.freeze {
                    freeze::restore(&mut containers[index], changes);
                }
                controller::restore(&mut containers[index], changes);
            }
        });
    }
    if let Some(earlier) = &record.before_sharing_processes {
        freeze::unshare_processes(spec, earlier);
    }
    if record.added_token() {
        remove_item(spec, "volumes", service_account::VOLUME);
    }
    Ok(Some(record))
}

/// Finds the container that `changes` were made to. It mounts the sidecar's volume, but others may
/// too, so its recorded name decides. If it has been renamed, the first with the mount is taken.
fn find_redirected(containers: &[Value], changes: &ContainerChanges) -> Option<usize> {
    let has_mount = |container: &Value| has_item(container, "volumeMounts", &changes.sidecar);
    let has_name = |container: &Value| name(container) == changes.container;
    let by_name = containers.iter().position(|found| has_mount(found) && has_name(found));
    by_name.or_else(|| containers.iter().position(has_mount))
}
