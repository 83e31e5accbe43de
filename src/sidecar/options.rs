//! The flags of `writegate proxy`.

use std::{net::SocketAddr, path::PathBuf, time::Duration};

use clap::{ArgAction, CommandFactory, FromArgMatches, ValueEnum, builder::BoolishValueParser};

use crate::{
    election::{
        driver::{Candidate, HealthUrl},
        machine::{Recovery, Timings},
    },
    k8s::{duration, feature_gates::FeatureGates, lease::LeaseName},
    proxy::{Policy, Rules},
    support::telemetry::LogOptions,
};

pub(crate) const DEFAULT_ADMIN: &str = "127.0.0.1:16444";

#[derive(Debug, clap::Parser)]
#[command(name = "proxy")]
pub(crate) struct Options {
    /// Campaign for this Lease, on behalf of a program that has no election of its own
    #[arg(long, env = "WRITEGATE_LEASE", value_name = "NS/NAME", help_heading = "Election")]
    lease: Option<LeaseName>,

    /// Run the controller's own election for it; name the Lease that it uses
    #[arg(
        long,
        env = "WRITEGATE_CONTROLLER_LEASE",
        value_name = "NS/NAME",
        help_heading = "Election"
    )]
    controller_lease: Option<LeaseName>,

    /// With --lease: the name to lead under [default: the host name and a random suffix]
    #[arg(long, env = "WRITEGATE_IDENTITY", value_parser = identity, help_heading = "Election")]
    identity: Option<String>,

    /// How long a rival waits for a renewal before it takes the Lease
    #[arg(long, env = "WRITEGATE_LEADER_ELECT_LEASE_DURATION", default_value = "15s")]
    #[arg(value_name = "DURATION", value_parser = duration::parse, help_heading = "Election")]
    leader_elect_lease_duration: Duration,

    /// How long the gate stays open after a successful renewal was sent
    #[arg(long, env = "WRITEGATE_LEADER_ELECT_RENEW_DEADLINE", default_value = "10s")]
    #[arg(value_name = "DURATION", value_parser = duration::parse, help_heading = "Election")]
    leader_elect_renew_deadline: Duration,

    /// The time between two attempts
    #[arg(long, env = "WRITEGATE_LEADER_ELECT_RETRY_PERIOD", default_value = "2s")]
    #[arg(value_name = "DURATION", value_parser = duration::parse, help_heading = "Election")]
    leader_elect_retry_period: Duration,

    /// How long to keep trying after the gate has closed: at least 1s, or `unlimited`
    #[arg(long, env = "WRITEGATE_LEADER_ELECT_RECOVERY_DEADLINE", default_value = "5m")]
    #[arg(value_name = "DURATION", value_parser = recovery, help_heading = "Election")]
    leader_elect_recovery_deadline: Recovery,

    /// With LeaderElectionRecovery=false, the term ends when the gate first closes
    #[arg(long, env = "WRITEGATE_FEATURE_GATES", default_value = "LeaderElectionRecovery=true")]
    #[arg(value_name = "GATES", help_heading = "Election")]
    feature_gates: FeatureGates,

    /// With --lease: what to do when a term ends [default: exit]
    #[arg(long, env = "WRITEGATE_ON_LOSS", value_enum, help_heading = "Election")]
    on_loss: Option<OnLoss>,

    /// With --lease: campaign and lead only while this URL answers 2xx
    #[arg(long, env = "WRITEGATE_APP_HEALTH_URL", value_name = "URL", help_heading = "Election")]
    app_health_url: Option<HealthUrl>,

    /// While recovering, hold writes until the gate reopens instead of rejecting them
    #[arg(long, env = "WRITEGATE_PAUSE_WRITES", help_heading = "Writes")]
    #[arg(action = ArgAction::Set, value_parser = BoolishValueParser::new(), value_name = "BOOL")]
    #[arg(num_args = 0..=1, require_equals = true, default_value = "false", default_missing_value = "true")]
    pause_writes: bool,

    /// How long writes to node status stay rejected after a recovery
    #[arg(long, env = "WRITEGATE_NODE_STATUS_SETTLE", default_value = "20s")]
    #[arg(value_name = "DURATION", value_parser = duration::parse, help_heading = "Writes")]
    node_status_settle: Duration,

    /// Writes that pass a closed gate: `reviews`, `events`, or
    /// verb=V|V,resource=R[/SUB][,group=G][,namespace=NS][,name=N]. Repeat it, or separate with `;`
    #[arg(long, env = "WRITEGATE_ALLOW", value_name = "RULE", help_heading = "Writes")]
    allow: Vec<Rules>,

    /// NOT SAFE: block nothing, and report the --allow rules that the controller would need
    #[arg(long, env = "WRITEGATE_AUDIT", help_heading = "Writes")]
    #[arg(action = ArgAction::Set, value_parser = BoolishValueParser::new(), value_name = "BOOL")]
    #[arg(num_args = 0..=1, require_equals = true, default_value = "false", default_missing_value = "true")]
    pub(crate) audit: bool,

    /// Have the apiserver abandon each write before the Lease can change hands
    #[arg(long, env = "WRITEGATE_CAP_WRITE_TIMEOUT", help_heading = "Writes")]
    #[arg(action = ArgAction::Set, value_parser = BoolishValueParser::new(), value_name = "BOOL")]
    #[arg(num_args = 0..=1, require_equals = true, default_value = "false", default_missing_value = "true")]
    cap_write_timeout: bool,

    #[command(flatten)]
    pub(crate) common: Common,
}

/// The flags that every kind of proxy has.
#[derive(Debug, clap::Args)]
#[command(next_help_heading = "Connections")]
pub(crate) struct Common {
    /// The cluster, and the sidecar's credentials [default: KUBECONFIG, then in-cluster]
    #[arg(long, env = "WRITEGATE_KUBECONFIG", value_name = "FILE")]
    pub(crate) kubeconfig: Option<PathBuf>,

    /// Where to serve the Kubernetes API, with TLS. Loopback only; port 0 picks a free one
    #[arg(long, env = "WRITEGATE_LISTEN", default_value = "127.0.0.1:16443")]
    #[arg(value_name = "IP:PORT", value_parser = loopback)]
    pub(crate) listen: SocketAddr,

    /// Where to serve metrics, probes and status, without TLS
    #[arg(long, env = "WRITEGATE_ADMIN_LISTEN", default_value = DEFAULT_ADMIN)]
    #[arg(value_name = "IP:PORT", value_parser = address)]
    pub(crate) admin_listen: SocketAddr,

    /// Where to keep the client's `kubeconfig` and `ca.crt` [default: under ~/.local/state/writegate]
    #[arg(long, env = "WRITEGATE_STATE_DIR", value_name = "DIR")]
    pub(crate) state_dir: Option<PathBuf>,

    /// Let other users read the generated kubeconfig; for a folder that is private to a pod
    #[arg(long, env = "WRITEGATE_SHARED_STATE")]
    pub(crate) shared_state: bool,

    /// Append these PEM certificates to the generated `ca.crt`
    #[arg(long, env = "WRITEGATE_EXTRA_CA_FILE", value_name = "FILE")]
    pub(crate) extra_ca_file: Option<PathBuf>,

    #[command(flatten)]
    pub(crate) log: LogOptions,
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
enum OnLoss {
    /// Exit with a failure
    Exit,
    /// Campaign for a new term
    Standby,
}

pub(crate) enum Mode {
    Lease(LeaseName),
    ControllerLease(LeaseName),
}

impl Mode {
    pub(crate) fn lease(&self) -> &LeaseName {
        let (Self::Lease(lease) | Self::ControllerLease(lease)) = self;
        lease
    }
}

/// Checks the arguments that would follow `writegate proxy`, apart from this process's
/// environment and without any I/O.
pub(crate) fn check_args(args: &[String]) -> Result<(), String> {
    let command = Options::command().no_binary_name(true).mut_args(|arg| arg.env(None));
    let options = (command.try_get_matches_from(args))
        .and_then(|matches| Options::from_arg_matches(&matches))
        .map_err(|error| {
            let text = error.to_string();
            text.lines().next().unwrap_or_default().trim_start_matches("error: ").to_owned()
        })?;
    options.check().map(drop)
}

impl Options {
    /// Checks the flags against each other.
    pub(crate) fn check(&self) -> Result<(Mode, Timings), String> {
        let mode = match (self.lease.clone(), self.controller_lease.clone()) {
            (Some(lease), None) => Mode::Lease(lease),
            (None, Some(lease)) => Mode::ControllerLease(lease),
            _ => {
                return Err("pass exactly one of --controller-lease NS/NAME, if the controller \
                            has its own election, and --lease NS/NAME, if it has none"
                    .to_owned());
            }
        };
        let lease_only = [
            ("--identity", self.identity.is_some()),
            ("--on-loss", self.on_loss.is_some()),
            ("--app-health-url", self.app_health_url.is_some()),
        ];
        if let Mode::ControllerLease(_) = mode
            && let Some((flag, _)) = lease_only.iter().find(|(_, given)| *given)
        {
            return Err(format!(
                "{flag} only goes with --lease; with --controller-lease the controller decides \
                 that, so remove it"
            ));
        }
        self.common.check()?;
        let recovers = self.feature_gates.leader_election_recovery;
        let timings = Timings::new(
            self.leader_elect_lease_duration,
            self.leader_elect_renew_deadline,
            self.leader_elect_retry_period,
            if recovers { self.leader_elect_recovery_deadline } else { Recovery::Off },
        );
        Ok((mode, timings.map_err(|error| error.to_string())?))
    }

    /// The candidate for `--lease`.
    pub(crate) fn candidate(&self, host_name: &str) -> Candidate {
        let generated = || format!("{host_name}_{:016x}", fastrand::u64(..));
        Candidate::Sidecar {
            identity: self.identity.clone().unwrap_or_else(generated),
            health: self.app_health_url.clone(),
            exit_on_loss: self.on_loss != Some(OnLoss::Standby),
        }
    }

    pub(crate) fn policy(&self, lease: LeaseName, timings: Timings) -> Policy {
        Policy {
            lease,
            allow: self.allow.iter().cloned().collect(),
            audit: self.audit,
            pause: self.pause_writes,
            node_status_settle: self.node_status_settle,
            cap_timeout: self.cap_write_timeout,
            retransmit_limit: timings.retransmit_limit(),
        }
    }
}

impl Common {
    pub(crate) fn check(&self) -> Result<(), String> {
        if self.listen.port() != 0 && self.listen == self.admin_listen {
            return Err("--listen and --admin-listen are the same; change one's port".to_owned());
        }
        Ok(())
    }
}

fn address(text: &str) -> Result<SocketAddr, &'static str> {
    let text = text.strip_prefix("localhost:").map_or(text.into(), |p| format!("127.0.0.1:{p}"));
    text.parse().map_err(|_| "write an IP address and a port, such as 127.0.0.1:16443")
}

fn loopback(text: &str) -> Result<SocketAddr, &'static str> {
    Some(address(text)?)
        .filter(|address| address.ip().is_loopback())
        .ok_or("the proxy holds credentials, so it serves loopback only; use 127.0.0.1 or [::1]")
}

fn identity(text: &str) -> Result<String, &'static str> {
    match text.trim() {
        "" => Err("an empty holder means a free Lease; give a name that no other replica has"),
        _ => Ok(text.to_owned()),
    }
}

fn recovery(text: &str) -> Result<Recovery, String> {
    if text == "unlimited" {
        return Ok(Recovery::Unlimited);
    }
    match duration::parse(text) {
        Ok(limit) if limit >= Duration::from_secs(1) => Ok(Recovery::Within(limit)),
        _ => Err("write a duration of at least 1s, such as 5m, or `unlimited`".to_owned()),
    }
}
