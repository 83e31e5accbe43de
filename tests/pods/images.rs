//! The images that the tests run, as archives for containerd.

use std::{env, fs, os::unix::fs::symlink, path::PathBuf, process::Command};

use lab::{Sandbox, binaries};
use serde_json::{Value, json};

pub(crate) const SOURCE: &str = env!("CARGO_MANIFEST_DIR");
pub(crate) const WRITEGATE: &str = "localhost/writegate:0.2.0";

/// The product's image, from the product's command. `IMAGE_PROFILE=release` tests what is shipped.
pub(crate) fn writegate(sandbox: &Sandbox) -> PathBuf {
    let archive = sandbox.path("writegate.tar");
    let profile = env::var("IMAGE_PROFILE").unwrap_or_else(|_| "dev".to_owned());
    let mut build = Command::new(format!("{SOURCE}/build-image.sh"));
    build.args(["--tag", WRITEGATE, "--profile", &profile, "--output"]).arg(&archive);
    run_cargo(&mut build);
    archive
}

/// Runs a command that calls Cargo, without the package variables that Cargo set for this test.
/// Build scripts track those, and would otherwise rerun both here and in the next `cargo test`.
pub(crate) fn run_cargo(command: &mut Command) {
    let describes_package =
        |name: &str| name.starts_with("CARGO_PKG_") || name.starts_with("CARGO_MANIFEST_");
    for (name, _) in env::vars_os() {
        if name.to_str().is_some_and(describes_package) {
            command.env_remove(name);
        }
    }
    binaries::run(command).unwrap();
}

/// An image of busybox and some statically linked `programs`, all in /bin. It sleeps by default.
pub(crate) fn toolbox(sandbox: &Sandbox, name: &str, programs: &[PathBuf]) -> PathBuf {
    toolbox_with(sandbox, name, programs, &json!({"Cmd": ["sleep", "7200"]}))
}

/// The same with other `settings`, such as a `User` and an `Entrypoint`.
pub(crate) fn toolbox_with(
    sandbox: &Sandbox,
    name: &str,
    programs: &[PathBuf],
    settings: &Value,
) -> PathBuf {
    let mut settings = settings.clone();
    settings["Env"] = json!(["PATH=/bin"]);
    let folder = sandbox.path(lab::unique("image"));
    let bin = folder.join("root/bin");
    fs::create_dir_all(&bin).unwrap();
    let busybox = binaries::on_path("busybox").expect("install busybox-static");
    for program in programs.iter().chain([&busybox]) {
        fs::copy(program, bin.join(program.file_name().unwrap())).unwrap();
    }
    for applet in ["cat", "echo", "env", "httpd", "nc", "sh", "sleep", "wget"] {
        symlink("busybox", bin.join(applet)).unwrap();
    }
    // A Go program that is position-independent needs the loader, though no library.
    for loader in ["lib64/ld-linux-x86-64.so.2", "lib/ld-linux-aarch64.so.1"] {
        if let Ok(bytes) = fs::read(format!("/{loader}")) {
            sandbox.write(folder.join("root").join(loader), bytes);
        }
    }

    let tar = |args: &[&str]| {
        binaries::run(Command::new("tar").current_dir(&folder).arg("-cf").args(args)).unwrap();
    };
    tar(&["layer.tar", "--mode=a+rx", "-C", "root", "."]);
    let digest = binaries::sha256(&fs::read(folder.join("layer.tar")).unwrap());
    let config = json!({
        "os": "linux",
        "architecture": env::consts::ARCH.replace("x86_64", "amd64").replace("aarch64", "arm64"),
        "config": settings,
        "rootfs": {"type": "layers", "diff_ids": [format!("sha256:{digest}")]},
    });
    let manifest = json!([{"Config": "config.json", "RepoTags": [name], "Layers": ["layer.tar"]}]);
    fs::write(folder.join("config.json"), config.to_string()).unwrap();
    fs::write(folder.join("manifest.json"), manifest.to_string()).unwrap();
    tar(&["image.tar", "manifest.json", "config.json", "layer.tar"]);
    folder.join("image.tar")
}
