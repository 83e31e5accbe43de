//! Which proxy is used, if any, and what it is asked.
//!
//! No case leaves this machine. Go does not count 0.0.0.0 as loopback, yet a direct connection to
//! it reaches the mock. A direct connection to a name with `{api}` fails before any DNS query.

use std::sync::LazyLock;

use lab::until;

use crate::{
    case::{
        Case, Lab,
        Outcome::{self, Accepted, Proxied, Refused},
        check,
    },
    pki::{Certificate, ca, server, server_for},
    servers::{Identity, ProxyKind},
};

const NAME: &str = "{api}.corp.test:{port}";
const ADDRESS: &str = "0.0.0.0:{port}";
/// The client went round the proxy, and so had to resolve the name.
const LOOKED_UP: Outcome = Refused { kubectl: "no such host", sidecar: "lookup" };

static ROOT: LazyLock<Certificate> = LazyLock::new(|| ca("root").self_signed());

fn to(authority: &str, name: &str, expected: Outcome) -> Case {
    static LEAF: LazyLock<Certificate> =
        LazyLock::new(|| server_for(&["kubernetes", "127.0.0.1"]).signed_by(&ROOT));
    Case::new(name, expected, &[&LEAF])
        .trusting(&ROOT)
        .cluster("server", format!("https://{authority}"))
        .cluster("tls-server-name", "kubernetes")
}

fn excepting(no_proxy: &str, authority: &str, expected: Outcome) -> Case {
    let name = format!("{authority} with NO_PROXY={no_proxy}");
    to(authority, &name, expected).env("HTTPS_PROXY", "http://{proxy}").env("NO_PROXY", no_proxy)
}

#[tokio::test]
async fn no_proxy_is_read_as_go_reads_it() {
    let mut cases = Vec::new();
    for entry in [
        "*",
        "other.test, *",
        "{api}.corp.test",
        "{api}.corp.test:{port}",
        "corp.test",
        ".corp.test",
        "*.corp.test",
        "*.corp.test:{port}",
        ",other.test , CORP.Test ,",
    ] {
        cases.push(excepting(entry, NAME, LOOKED_UP));
    }
    for entry in [
        "",
        "orp.test",
        "*corp.test",
        "corp.test:1",
        "corp.test.",
        ".{api}.corp.test",
        "*.{api}.corp.test",
        "other.test corp.test",
        "https://corp.test",
        "0.0.0.0/0",
    ] {
        cases.push(excepting(entry, NAME, Proxied(NAME)));
    }
    for entry in ["*", "0.0.0.0", "0.0.0.0:{port}", "0.1.2.3/8", "00.0.0.0/8", "::ffff:0.0.0.0"] {
        cases.push(excepting(entry, ADDRESS, Accepted));
    }
    for entry in ["", "0.0.0.0:1", "10.0.0.0/8", ".0", "0.0.0.*", "::/0"] {
        cases.push(excepting(entry, ADDRESS, Proxied(ADDRESS)));
    }
    cases.extend([
        excepting("corp.test:443", "{api}.corp.test", LOOKED_UP),
        excepting("corp.test:80", "{api}.corp.test", Proxied("{api}.corp.test:443")),
        excepting("corp.test", "{api}.CORP.test:{port}", LOOKED_UP),
        excepting("", "127.0.0.1:{port}", Accepted),
        excepting("", "[::ffff:127.0.0.1]:{port}", Accepted),
        excepting("[::ffff:0:0]:{port}", ADDRESS, Accepted),
        excepting("fd00::/8,[::]:1,[::]", "[::]:{port}", Proxied("[::]:{port}")),
    ]);
    check(cases).await;
}

#[tokio::test]
async fn the_same_variable_wins() {
    let case = |name, expected| to(ADDRESS, name, expected);
    let proxied = Proxied(ADDRESS);
    check([
        case("lower case", proxied).env("https_proxy", "http://{proxy}"),
        case("upper case first", proxied)
            .env("HTTPS_PROXY", "http://{proxy}")
            .env("https_proxy", "http://lower:case@{proxy}"),
        case("empty upper case", proxied).env("HTTPS_PROXY", "").env("https_proxy", "{proxy}"),
        case("HTTP_PROXY", Accepted).env("HTTP_PROXY", "http://{proxy}"),
        case("ALL_PROXY", Accepted).env("ALL_PROXY", "http://{proxy}"),
        case("under CGI", proxied).env("HTTPS_PROXY", "{proxy}").env("REQUEST_METHOD", "GET"),
        excepting("other.test", ADDRESS, proxied).env("no_proxy", "*"),
        excepting("", ADDRESS, Accepted).env("no_proxy", "*"),
        case("proxy-url before the environment", proxied)
            .cluster("proxy-url", "http://{proxy}")
            .env("HTTPS_PROXY", "http://from:environment@{proxy}")
            .env("NO_PROXY", "*"),
        to("127.0.0.1:{port}", "proxy-url to loopback", Proxied("127.0.0.1:{port}"))
            .cluster("proxy-url", "http://{proxy}"),
    ])
    .await;
}

#[tokio::test]
async fn the_proxy_is_asked_the_same() {
    let variable = |url: &str, expected| to(NAME, url, expected).env("HTTPS_PROXY", url);
    let field = |url: &str, expected| to(NAME, url, expected).cluster("proxy-url", url);
    let with_login = Proxied("a@b:c:/d@{api}.corp.test:{port}");
    let socks = |case: Case| case.proxy(ProxyKind::Socks);
    let https = |name: &str, expected, leaf: Certificate| {
        to(ADDRESS, name, expected)
            .cluster("proxy-url", "https://{proxy}")
            .proxy(ProxyKind::Https(Identity::new(&[&leaf])))
    };
    let bad_scheme = Refused { kubectl: "proxy-url", sidecar: "proxy-url" };
    let wrong_name = Refused { kubectl: "x509", sidecar: "not valid for name" };
    let untrusted = Refused { kubectl: "unknown authority", sidecar: "no trusted CA" };
    check([
        variable("{proxy}", Proxied(NAME)),
        variable("HTTP://{proxy}/", Proxied(NAME)),
        variable("user:secret@{proxy}", Proxied("user:secret@{api}.corp.test:{port}")),
        variable("http://user@{proxy}", Proxied("user:@{api}.corp.test:{port}")),
        variable("http://a@b:c:%2Fd@{proxy}", with_login),
        field("http://a%40b:c%3A%2Fd@{proxy}", with_login),
        socks(variable("socks5h://{proxy}", Proxied(NAME))),
        socks(field("socks5://{proxy}", Proxied(NAME))),
        socks(field("socks5://a%40b:c%3A%2Fd@{proxy}", with_login)),
        socks(to("[::]:{port}", "IPv6 over SOCKS", Proxied("[::]:{port}")))
            .cluster("proxy-url", "socks5://{proxy}"),
        field("ftp://{proxy}", bad_scheme),
        field("{proxy}", bad_scheme).but_the_sidecar(Proxied(NAME)),
        to(ADDRESS, "an unreadable HTTPS_PROXY", Accepted).env("HTTPS_PROXY", "http://%zz"),
        https("HTTPS", Proxied(ADDRESS), server_for(&["kubernetes"]).signed_by(&ROOT)),
        https(
            "HTTPS, without tls-server-name",
            Proxied("127.0.0.1:{port}"),
            server().signed_by(&ROOT),
        )
        .cluster("server", "https://127.0.0.1:{port}")
        .cluster("tls-server-name", ""),
        https("HTTPS, not for tls-server-name", wrong_name, server().signed_by(&ROOT)),
        https("HTTPS, untrusted", untrusted, server_for(&["kubernetes"]).self_signed()),
    ])
    .await;
}

/// The node lifecycle controller and the webhook reach the cluster with kube-rs's client.
#[tokio::test]
async fn the_node_lifecycle_controller_chooses_the_same_proxy() {
    for (no_proxy, uses_the_proxy) in [("other.test,", true), ("0.0.0.0:{port},", false)] {
        let case = excepting(no_proxy, ADDRESS, Accepted);
        let lab = Lab::start(&case).await;
        let command = lab.command(
            env!("CARGO_BIN_EXE_writegate-node-lifecycle"),
            &["--no-gate", "--admin-listen=127.0.0.1:0"],
        );
        let controller = lab.sandbox.spawn("node-lifecycle", command);
        until("the controller reaches the server", async || {
            assert!(controller.is_running(), "{}", controller.log());
            lab.mock.as_ref().unwrap().take_request().is_some()
        })
        .await;
        assert_eq!(lab.proxy.take_request().is_some(), uses_the_proxy, "NO_PROXY={no_proxy}");
    }
}
