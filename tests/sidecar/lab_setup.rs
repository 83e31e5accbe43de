//! The `lab` crate itself: it installs what it needs, and leaves nothing behind.

use std::{
    fs,
    io::{BufRead, BufReader},
    path::Path,
    process::{Command, Stdio},
};

use lab::{
    Sandbox,
    binaries::{Release, from_release, sha256},
    mock::{self, Mock},
    until,
};

#[tokio::test(flavor = "multi_thread")]
async fn releases_are_downloaded_checked_and_cached() {
    let sandbox = Sandbox::new();
    let root = sandbox.path("mirror");
    let mirror = Mock::serve(None, move |request| {
        let file = fs::read(root.join(&request.uri().path()[1..]));
        std::future::ready(match file {
            Ok(bytes) => mock::reply(200, bytes),
            Err(_) => mock::reply(404, ""),
        })
    })
    .await;
    let url = format!("http://{}", mirror.address);
    let install = |name| from_release(Some(&url), &sandbox.path("cache"), name);

    for name in ["kube-apiserver", "etcd", "helm"] {
        let Release { file, sums, member } = Release::of(name);
        let mut bytes = format!("#!/bin/sh\necho {name}\n").into_bytes();
        let mut listed = String::new();
        if let Some(member) = member {
            sandbox.write(&member, bytes);
            bytes = sandbox.command("tar").args(["-czf", "-", &member]).output().unwrap().stdout;
            listed =
                format!("  {}\n{}  another.zip\n", file.rsplit('/').next().unwrap(), sha256(b""));
        }
        sandbox.write(format!("mirror/{sums}"), sha256(&bytes) + &listed);

        sandbox.write(format!("mirror/{file}"), [&bytes[..], b"tampered"].concat());
        assert!(install(name).unwrap_err().to_string().contains("checksum"));
        let served = sandbox.write(format!("mirror/{file}"), bytes);
        let program = install(name).unwrap();
        assert_eq!(
            sandbox.command(&program).output().unwrap().stdout,
            format!("{name}\n").as_bytes()
        );
        fs::remove_file(served).unwrap();
        assert_eq!(install(name).unwrap(), program);
    }
    assert!(install("kubectl").is_err());
}

#[tokio::test]
async fn a_killed_test_leaves_no_process_and_no_file() {
    const CHILD: &str = "LAB_PLAY_THE_KILLED_TEST";
    if std::env::var_os(CHILD).is_some() {
        let sandbox = Sandbox::new();
        let mut command = sandbox.command("sleep");
        command.arg("600");
        let process = sandbox.spawn("sleep", command);
        eprintln!("{} {}", process.pid(), sandbox.path("").display());
        process.exited().await;
        unreachable!("the parent kills this process");
    }
    let mut child = Command::new(std::env::current_exe().unwrap())
        .args(["--exact", "lab_setup::a_killed_test_leaves_no_process_and_no_file", "--nocapture"])
        .env(CHILD, "1")
        .stdout(Stdio::null())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    let line = BufReader::new(child.stderr.take().unwrap()).lines().next().unwrap().unwrap();
    let (pid, folder) = line.split_once(' ').unwrap();
    // A dead process stays in /proc until it is reaped, but its command line is empty.
    let is_running = || fs::read(format!("/proc/{pid}/cmdline")).is_ok_and(|line| !line.is_empty());
    until("it runs", async || is_running() && Path::new(folder).exists()).await;
    child.kill().unwrap();
    child.wait().unwrap();
    until("all is gone", async || !is_running() && !Path::new(folder).exists()).await;
}
