//! The flags that a sidecar gets from its pod's annotations, from what is known of its program, and
//! from the chart, in that order of precedence.

use serde_json::Value;

use super::{
    annotations::{ARGS, Annotation, DOMAIN, FREEZE, OUTSIDE_EFFECTS},
    error::Error,
    json::name,
    known_programs,
    request::LeaseFlag,
    settings::Settings,
};

pub(super) const FREEZE_FLAG: &str = "--freeze";
pub(super) const RECOVERY_OFF: &str = "--feature-gates=LeaderElectionRecovery=false";
pub(super) const NO_OUTSIDE_EFFECTS: &str = "--outside-effects=none";
const FEATURE_GATES_FLAG: &str = "--feature-gates";
const OUTSIDE_EFFECTS_FLAG: &str = "--outside-effects";

/// Flags that the injection sets, or that would be wrong with one value for all replicas.
const RESERVED_FLAGS: [&str; 9] = [
    "--admin-listen",
    "--controller-lease",
    "--extra-ca-file",
    "--identity",
    "--kubeconfig",
    "--lease",
    "--listen",
    "--shared-state",
    "--state-dir",
];

/// The flags that follow the Lease's. `annotation` finds one that applies to `container` by its name.
pub(super) fn build<'a>(
    container: &Value,
    lease: Option<&LeaseFlag>,
    annotation: impl Fn(&'static str) -> Option<&'a Annotation>,
    settings: &Settings,
) -> Result<Vec<String>, Error> {
    let check = |args: &[String]| {
        // The pod's namespace may not be known yet, and any will do for the check.
        let lease = lease.map(|lease| lease.argument("default"));
        (settings.check_proxy_args)(&[lease.as_slice(), args].concat())
    };
    // The flags are checked after each annotation, so that an error names the one that caused it.
    let mut args = Vec::new();
    let mut add = |more: Vec<String>, source: &Annotation| {
        args.extend(more);
        check(&args).map_err(|reason| source.error(format!("is not valid: {reason}")))
    };
    if let Some(lease) = lease {
        add(Vec::new(), &lease.annotation)?;
    }
    if let Some(own_args) = annotation(ARGS) {
        add(split_args(own_args)?, own_args)?;
    }
    if let Some(freeze) = annotation(FREEZE)
        && freeze.boolean()?.value
    {
        add(vec![FREEZE_FLAG.to_owned()], freeze)?;
    }
    if let Some(effects) = annotation(OUTSIDE_EFFECTS) {
        if !["detect", "none"].contains(&effects.value.as_str()) {
            return Err(effects.error(format!("is {:?}; write detect or none", effects.value)));
        }
        add(vec![format!("{OUTSIDE_EFFECTS_FLAG}={}", effects.value)], effects)?;
    }
    args.extend(default_arg(container, lease, &args).map(str::to_owned));

    let common_args = common_args(settings, lease.is_some(), &args);
    if !common_args.is_empty() {
        args.extend(common_args);
        check(&args).map_err(|reason| Error::Container {
            name: name(container).to_owned(),
            problem: format!("cannot have the chart's sidecar.args: {reason}"),
        })?;
    }
    Ok(args)
}

/// Whether `arg` is a flag that only the injection may set.
pub(crate) fn is_reserved_flag(arg: &str) -> bool {
    RESERVED_FLAGS.contains(&flag_name(arg)) || flag_name(arg) == FREEZE_FLAG
}

/// The flags for all sidecars, without those that this one has already or has no use for.
fn common_args(settings: &Settings, names_lease: bool, own_args: &[String]) -> Vec<String> {
    let applies = |arg: &&String| match flag_name(arg) {
        "--allow" => true,
        "--ignore-lease" => !names_lease,
        // With recovery off, a frozen controller would be killed as soon as it was stopped.
        FEATURE_GATES_FLAG if has_flag(own_args, FREEZE_FLAG) => false,
        flag => !has_flag(own_args, flag),
    };
    settings.args.iter().filter(applies).cloned().collect()
}

/// The argument that a sidecar gets unless its `args` decide the same thing.
fn default_arg(
    container: &Value,
    lease: Option<&LeaseFlag>,
    args: &[String],
) -> Option<&'static str> {
    // By default a sidecar with --lease exits when it loses the Lease. In a pod that would restart
    // only the sidecar, and interrupt the program's reads for nothing.
    if lease.is_some_and(LeaseFlag::is_sidecars_own) {
        return (!has_flag(args, "--on-loss")).then_some("--on-loss=standby");
    }
    let decisions = [FEATURE_GATES_FLAG, FREEZE_FLAG, OUTSIDE_EFFECTS_FLAG];
    if decisions.iter().any(|flag| has_flag(args, flag)) {
        return None;
    }
    let program = known_programs::find(container)?;
    if program.acts_on.is_some() || program.never_exits || program.needs_restart.is_some() {
        return Some(RECOVERY_OFF);
    }
    program.is_harmless_in(container).then_some(NO_OUTSIDE_EFFECTS)
}

/// Splits the `args` annotation at white space, and refuses reserved flags.
fn split_args(annotation: &Annotation) -> Result<Vec<String>, Error> {
    let mut args = Vec::new();
    for arg in annotation.value.split_whitespace() {
        let flag = flag_name(arg);
        if flag == FREEZE_FLAG {
            return Err(annotation.error(format!("may not set {flag}; use {DOMAIN}/{FREEZE}")));
        }
        if RESERVED_FLAGS.contains(&flag) {
            let problem = format!("may not set {flag} on an injected sidecar; remove it");
            return Err(annotation.error(problem));
        }
        args.push(arg.to_owned());
    }
    Ok(args)
}

fn has_flag(args: &[String], flag: &str) -> bool {
    args.iter().any(|arg| flag_name(arg) == flag)
}

fn flag_name(arg: &str) -> &str {
    arg.split('=').next().unwrap_or(arg)
}
