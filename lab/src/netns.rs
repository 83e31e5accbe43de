//! A network namespace in which a test may drop packets. Needs root.

use std::process::Command;

use super::binaries;

/// Runs the calling test again in a network namespace of its own, and says whether this is that run.
pub fn in_namespace(test: &str) -> bool {
    const INSIDE: &str = "LAB_NETWORK_NAMESPACE_OF";
    let ours = std::fs::read_link("/proc/self/ns/net").unwrap();
    if std::env::var_os(INSIDE).is_some_and(|outer| outer != ours) {
        binaries::run(Command::new("ip").args(["link", "set", "lo", "up"])).unwrap();
        return true;
    }
    // There is no network in there to install anything from.
    for name in ["etcd", "kube-apiserver"] {
        binaries::find(name);
    }
    let mut again = Command::new("unshare");
    again.arg("--net").arg(std::env::current_exe().unwrap()).env(INSIDE, ours);
    let output = again.args(["--exact", test, "--ignored"]).output().unwrap();
    let said = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert!(output.status.success() && said.contains("1 passed"), "{said}");
    false
}

/// Only for use after [`in_namespace`] has said yes.
pub fn nft(script: &str) {
    binaries::run(Command::new("nft").arg(script)).unwrap();
}
