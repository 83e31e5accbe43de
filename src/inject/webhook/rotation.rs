//! How one replica moves to a new CA, so that the apiserver trusts every replica throughout. No I/O.
//!
//! When a replica finds a new CA in the Secret, it:
//!
//! 1. adds the CA to the webhook's `caBundle`;
//! 2. serves a certificate from it, once the apiservers have had time to read that bundle;
//! 3. drops the old CA from the bundle, once the other replicas have had time to do the same.
//!
//! Here a CA is its certificate, in PEM.

use std::time::Duration;

use crate::support::clock::Instant;

pub(super) struct Rotation {
    ca_lifetime: Duration,
    published: Option<Published>,
    served: Option<Served>,
}

/// The Secret's CA, once this replica knows it to be in the bundle.
struct Published {
    ca: String,
    since: Instant,
}

/// The issuer and the names of the certificate that this replica serves.
struct Served {
    ca: String,
    names: Vec<String>,
}

impl Rotation {
    pub(super) fn new(ca_lifetime: Duration) -> Self {
        Self { ca_lifetime, published: None, served: None }
    }

    /// How long an apiserver may take to start using a new bundle.
    pub(super) fn propagation_time(&self) -> Duration {
        (self.ca_lifetime / 15).min(Duration::from_secs(3))
    }

    /// How long the old CA stays in the bundle beside the new one.
    fn overlap(&self) -> Duration {
        (self.ca_lifetime / 3).min(Duration::from_secs(600))
    }

    /// What a `caBundle` that holds `current` should hold, given that `ca` is in the Secret.
    pub(super) fn wanted_bundle(&self, current: &[u8], ca: &str, now: Instant) -> Vec<u8> {
        let mut bundle = Vec::new();
        if self.published_for(ca, now) < self.overlap() {
            bundle.extend_from_slice(current);
        }
        if let Some(served) = &self.served {
            prepend_if_missing(&mut bundle, &served.ca);
        }
        prepend_if_missing(&mut bundle, ca);
        bundle
    }

    /// Whether to start serving a certificate that `ca` issues for `names`.
    pub(super) fn should_issue(&self, ca: &str, names: &[String], now: Instant) -> bool {
        let is_trusted = self.published_for(ca, now) >= self.propagation_time();
        let is_served =
            self.served.as_ref().is_some_and(|served| served.ca == ca && served.names == names);
        is_trusted && !is_served
    }

    /// Notes that the Secret holds `ca`. If that is a new CA, the three steps start again.
    pub(super) fn on_secret_read(&mut self, ca: &str) {
        if self.published.as_ref().is_some_and(|published| published.ca != ca) {
            self.published = None;
        }
    }

    /// Notes that the Secret's CA, `ca`, is in every bundle.
    pub(super) fn on_published(&mut self, ca: &str, now: Instant) {
        if self.published.is_none() {
            self.published = Some(Published { ca: ca.to_owned(), since: now });
        }
    }

    /// Notes that the webhook now serves a certificate that `ca` issued for `names`.
    pub(super) fn on_served(&mut self, ca: &str, names: Vec<String>) {
        self.served = Some(Served { ca: ca.to_owned(), names });
    }

    /// How long `ca` is known to have been in the bundle.
    fn published_for(&self, ca: &str, now: Instant) -> Duration {
        match &self.published {
            Some(published) if published.ca == ca => now - published.since,
            _ => Duration::ZERO,
        }
    }
}

fn prepend_if_missing(bundle: &mut Vec<u8>, ca: &str) {
    let ca = ca.as_bytes();
    if !bundle.windows(ca.len()).any(|window| window == ca) {
        *bundle = [ca, bundle].concat();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const OLD: &str = "old CA\n";
    const NEW: &str = "new CA\n";
    const BOTH: &str = "new CA\nold CA\n";

    /// With a lifetime of a year, the propagation time is 3 s and the overlap 600 s.
    fn replica() -> Rotation {
        Rotation::new(Duration::from_hours(8760))
    }

    fn at(seconds: u64) -> Instant {
        Instant::ZERO + Duration::from_secs(seconds)
    }

    fn names() -> Vec<String> {
        vec!["injector.writegate.svc".to_owned()]
    }

    /// A replica that has long been serving a certificate from [`OLD`].
    fn replica_on_old_ca() -> Rotation {
        let mut replica = replica();
        replica.on_published(OLD, at(0));
        replica.on_served(OLD, names());
        replica
    }

    /// A replica that served [`OLD`], and published [`NEW`] at 1000 s.
    fn rotating_replica() -> Rotation {
        let mut replica = replica_on_old_ca();
        replica.on_secret_read(NEW);
        replica.on_published(NEW, at(1000));
        replica
    }

    fn bundle(replica: &Rotation, current: &str, ca: &str, seconds: u64) -> String {
        String::from_utf8(replica.wanted_bundle(current.as_bytes(), ca, at(seconds))).unwrap()
    }

    #[test]
    fn the_first_certificate_waits_until_its_ca_has_been_published_for_a_while() {
        let mut replica = replica();
        assert_eq!(bundle(&replica, "", OLD, 100), OLD);
        assert!(!replica.should_issue(OLD, &names(), at(100)));

        replica.on_published(OLD, at(100));
        replica.on_secret_read(OLD);
        replica.on_published(OLD, at(102));
        assert!(!replica.should_issue(OLD, &names(), at(102)));
        assert!(replica.should_issue(OLD, &names(), at(103)));

        replica.on_served(OLD, names());
        assert!(!replica.should_issue(OLD, &names(), at(104)));
    }

    #[test]
    fn a_new_ca_is_not_served_while_it_cannot_be_published() {
        let mut replica = replica_on_old_ca();
        replica.on_secret_read(NEW);
        assert_eq!(bundle(&replica, OLD, NEW, 5000), BOTH);
        assert!(!replica.should_issue(NEW, &names(), at(5000)));
    }

    #[test]
    fn both_cas_are_published_for_the_whole_overlap() {
        let mut replica = rotating_replica();
        assert!(!replica.should_issue(NEW, &names(), at(1002)));
        assert!(replica.should_issue(NEW, &names(), at(1003)));
        replica.on_served(NEW, names());
        assert_eq!(bundle(&replica, BOTH, NEW, 1599), BOTH);
        assert_eq!(bundle(&replica, BOTH, NEW, 1600), NEW);
    }

    #[test]
    fn the_ca_of_the_served_certificate_is_never_dropped() {
        let replica = rotating_replica();
        assert_eq!(bundle(&replica, BOTH, NEW, 5000), BOTH);
        // Somebody has emptied the bundle.
        assert_eq!(bundle(&replica, "", NEW, 1001), BOTH);
    }

    #[test]
    fn a_replica_that_starts_during_the_overlap_keeps_the_old_ca_for_the_others() {
        let mut replica = replica();
        assert_eq!(bundle(&replica, BOTH, NEW, 5000), BOTH);
        replica.on_published(NEW, at(5000));
        assert_eq!(bundle(&replica, BOTH, NEW, 5599), BOTH);
    }

    #[test]
    fn a_new_name_gets_a_new_certificate() {
        let renamed = ["other.writegate.svc".to_owned()];
        assert!(replica_on_old_ca().should_issue(OLD, &renamed, at(1000)));
    }

    #[test]
    fn even_the_shortest_lifetime_ends_its_overlap_before_the_old_ca_expires() {
        let lifetime = Duration::from_secs(10);
        let replica = Rotation::new(lifetime);
        // A replica takes up to one period to see the new CA, and two more to serve it.
        assert!(3 * replica.propagation_time() < replica.overlap());
        assert!(replica.overlap() < lifetime / 2);
    }
}
