//! How the injector's CA is stored in its Secret, and when it is due to be replaced. No I/O.

use std::{
    collections::BTreeMap,
    time::{Duration, SystemTime},
};

use k8s_openapi::ByteString;

use crate::support::tls::PemPair;

const FORMAT_KEY: &str = "format";
const CERT_KEY: &str = "ca.crt";
const PRIVATE_KEY: &str = "ca.key";
/// The only value under [`FORMAT_KEY`] that this version reads or overwrites.
pub(super) const FORMAT: &str = "1";

/// A Secret's `data`.
pub(super) type Data = BTreeMap<String, ByteString>;

/// A CA that is valid now.
pub(super) struct Ca {
    pub(super) pair: PemPair,
    pub(super) time_left: Duration,
}

/// What to do about the Secret.
pub(super) enum Decision {
    Use(Ca),
    /// The Secret has no CA, or one that is damaged, invalid, or halfway through its lifetime.
    Replace,
    /// A newer injector may have written the data, so it must not be overwritten.
    UnknownFormat,
}

pub(super) fn decide(data: &Data, lifetime: Duration, now: SystemTime) -> Decision {
    if data.is_empty() {
        return Decision::Replace;
    }
    if text(data, FORMAT_KEY) != Some(FORMAT) {
        return Decision::UnknownFormat;
    }
    match valid_ca(data, now) {
        Some(ca) if ca.time_left > lifetime / 2 => Decision::Use(ca),
        _ => Decision::Replace,
    }
}

pub(super) fn encode(ca: &PemPair) -> Data {
    let entry = |key: &str, value: &str| (key.to_owned(), ByteString(value.into()));
    Data::from([entry(FORMAT_KEY, FORMAT), entry(CERT_KEY, &ca.cert), entry(PRIVATE_KEY, &ca.key)])
}

/// Returns `None` unless `data` holds a CA certificate that is valid at `now`, and its key.
fn valid_ca(data: &Data, now: SystemTime) -> Option<Ca> {
    let cert = text(data, CERT_KEY)?.to_owned();
    let key = text(data, PRIVATE_KEY)?.to_owned();
    let pair = PemPair { cert, key };

    let certified_key = pair.certified_key().ok()?;
    let der = certified_key.end_entity_cert().ok()?;
    let (_, certificate) = x509_parser::parse_x509_certificate(der).ok()?;
    let not_before = SystemTime::from(certificate.validity().not_before.to_datetime());
    let not_after = SystemTime::from(certificate.validity().not_after.to_datetime());
    if !certificate.is_ca() || now < not_before {
        return None;
    }
    let time_left = not_after.duration_since(now).ok()?;
    Some(Ca { pair, time_left })
}

fn text<'a>(data: &'a Data, key: &str) -> Option<&'a str> {
    str::from_utf8(&data.get(key)?.0).ok()
}

#[cfg(test)]
mod tests {
    use k8s_openapi::api::core::v1::Secret;

    use super::*;
    use crate::support::tls::Validity;

    /// A Secret exactly as writegate 0.1.0 wrote it, with `--ca-lifetime=10m`. Its key was made for
    /// this test, and its certificate has expired.
    const FORMAT_1: &str = include_str!("testdata/secret-format-1.json");
    const LIFETIME: Duration = Duration::from_secs(600);

    fn stored() -> Data {
        serde_json::from_str::<Secret>(FORMAT_1).unwrap().data.unwrap()
    }

    /// When the CA in [`FORMAT_1`] was made.
    fn issued() -> SystemTime {
        SystemTime::UNIX_EPOCH + Duration::from_secs(1_798_219_314)
    }

    fn is_replaced(data: &Data, now: SystemTime) -> bool {
        matches!(decide(data, LIFETIME, now), Decision::Replace)
    }

    #[test]
    fn a_format_1_secret_is_read_whole_and_written_the_same() {
        let Decision::Use(ca) = decide(&stored(), LIFETIME, issued()) else { panic!("not used") };
        assert_eq!(ca.time_left, LIFETIME);
        assert_eq!(encode(&ca.pair), stored());
        let leaf =
            ca.pair.issue(&["injector.writegate.svc"], Validity::FromNow(ca.time_left)).unwrap();
        leaf.certified_key().unwrap();
    }

    #[test]
    fn an_empty_secret_gets_a_ca_that_is_then_used() {
        assert!(is_replaced(&Data::new(), issued()));
        let pair = PemPair::authority("new", Validity::FromNow(LIFETIME), None).unwrap();
        let decision = decide(&encode(&pair), LIFETIME, SystemTime::now());
        assert!(matches!(decision, Decision::Use(ca) if ca.pair == pair));
    }

    #[test]
    fn a_ca_is_replaced_halfway_through_its_lifetime() {
        let halfway = issued() + LIFETIME / 2;
        assert!(!is_replaced(&stored(), halfway - Duration::from_secs(1)));
        assert!(is_replaced(&stored(), halfway));
    }

    #[test]
    fn a_ca_is_replaced_if_it_has_expired_or_is_not_valid_yet() {
        assert!(is_replaced(&stored(), issued() + LIFETIME));
        assert!(is_replaced(&stored(), issued() + 100 * LIFETIME));
        // Certificates are backdated by a day, for clocks that are behind.
        assert!(!is_replaced(&stored(), issued() - Duration::from_hours(23)));
        assert!(is_replaced(&stored(), issued() - Duration::from_hours(25)));
    }

    #[test]
    fn a_damaged_ca_is_replaced() {
        let other = PemPair::authority("other", Validity::FromNow(LIFETIME), None).unwrap();
        for (key, value) in [
            (CERT_KEY, &stored()[CERT_KEY].0[..100]),
            (CERT_KEY, b"\xff"),
            (PRIVATE_KEY, b""),
            (PRIVATE_KEY, other.key.as_bytes()),
        ] {
            let mut data = stored();
            data.insert(key.to_owned(), ByteString(value.to_vec()));
            assert!(is_replaced(&data, issued()), "{key} is {value:?}");
            data.remove(key);
            assert!(is_replaced(&data, issued()), "{key} is missing");
        }
        let leaf = other.issue(&["not-a-ca"], Validity::FromNow(LIFETIME)).unwrap();
        assert!(is_replaced(&encode(&leaf), SystemTime::now()));
    }

    #[test]
    fn data_in_another_format_is_never_replaced() {
        let mut newer = stored();
        newer.insert(FORMAT_KEY.to_owned(), ByteString(b"2".to_vec()));
        let mut unmarked = stored();
        unmarked.remove(FORMAT_KEY);
        for data in [newer, unmarked] {
            for now in [issued(), issued() + 100 * LIFETIME] {
                assert!(matches!(decide(&data, LIFETIME, now), Decision::UnknownFormat));
            }
        }
    }
}
