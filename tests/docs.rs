//! The manual against the code.

use std::{
    collections::BTreeSet,
    fs,
    path::{Path, PathBuf},
    process::Command,
};

fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR"))
}

fn files(folder: &Path) -> Vec<PathBuf> {
    let mut found = Vec::new();
    for entry in fs::read_dir(folder).unwrap() {
        let path = entry.unwrap().path();
        if path.is_dir() {
            found.extend(files(&path));
        } else {
            found.push(path);
        }
    }
    found
}

/// The rows of the first table under a heading, as cells.
fn table(page: &str, heading: &str) -> Vec<Vec<String>> {
    let text = fs::read_to_string(root().join("docs").join(page)).unwrap();
    let (_, section) = text.split_once(&format!("## {heading}\n")).expect(heading);
    let rows = section.lines().skip_while(|line| !line.starts_with('|'));
    let rows = rows.take_while(|line| line.starts_with('|')).skip(2);
    rows.map(|row| row.split('|').skip(1).map(|cell| cell.trim().to_owned()).collect()).collect()
}

/// Every name in backquotes in a table's first column.
fn names(rows: &[Vec<String>]) -> BTreeSet<String> {
    rows.iter().flat_map(|row| row[0].split('`').skip(1).step_by(2)).map(str::to_owned).collect()
}

/// The default in a flag's help entry, unless there is none or it is a description in words.
fn literal_default(entry: &str) -> Option<&str> {
    let (_, rest) = entry.split_once("[default: ")?;
    let (default, _) = rest.split_once(']')?;
    if default.contains(' ') { None } else { Some(default) }
}

#[test]
fn every_flag_is_listed_with_its_default() {
    let writegate = env!("CARGO_BIN_EXE_writegate");
    let with_common =
        |heading| [heading, "Common flags"].map(|h| table("reference.md", h)).concat();
    let with_cluster =
        |heading| [heading, "Cluster flags"].map(|h| table("reference.md", h)).concat();
    for (program, command, rows) in [
        (writegate, Some("proxy"), with_common("`writegate proxy`")),
        (writegate, Some("kubelet-proxy"), with_common("`writegate kubelet-proxy`")),
        (writegate, Some("status"), with_cluster("`writegate status`")),
        (writegate, Some("check"), with_cluster("`writegate check`")),
        (writegate, Some("survey"), with_cluster("`writegate survey`")),
        (writegate, Some("drill"), table("reference.md", "`writegate drill`")),
        (writegate, Some("detector"), table("reference.md", "Flags of the detector")),
        (
            env!("CARGO_BIN_EXE_writegate-node-lifecycle"),
            None,
            table("reference.md", "Flags of the node controller"),
        ),
    ] {
        let mut help = Command::new(program);
        let help = help.args(command).arg("--help").env_clear().env("COLUMNS", "1000").output();
        let help = String::from_utf8(help.unwrap().stdout).unwrap();
        let short_forms = ["  -A, --", "  -n, --", "  -o, --", "  -w, --"];
        let help = short_forms.iter().fold(help, |help, short| help.replace(short, "      --"));
        let mut flags = BTreeSet::new();
        for entry in help.split("\n      --").skip(1) {
            let flag = format!("--{}", entry.split([' ', '[', '\n']).next().unwrap());
            if let Some(default) = literal_default(entry) {
                let row = rows.iter().find(|row| row[0].contains(&format!("`{flag}`")));
                let stated = row.is_some_and(|row| row[1].contains(&format!("`{default}`")));
                assert!(stated, "{command:?} {flag} defaults to {default}");
            }
            flags.insert(flag);
        }
        assert_eq!(flags, names(&rows), "{command:?}");
    }
}

#[test]
fn every_metric_is_listed() {
    let is_metric = |text: &&str| {
        ["writegate_", "leader_election_", "node_collector_"].iter().any(|p| text.starts_with(p))
            && text.bytes().all(|byte| byte == b'_' || byte.is_ascii_lowercase())
    };
    let source: String =
        files(&root().join("src")).iter().map(|f| fs::read_to_string(f).unwrap()).collect();
    let in_code: BTreeSet<_> = source.split('"').filter(is_metric).map(str::to_owned).collect();
    let headings = ["Metrics", "Metrics of the node controller", "Metrics of the detector"];
    let listed = headings.map(|heading| table("reference.md", heading)).concat();
    assert_eq!(in_code, names(&listed));
}

/// The injection answers an unknown annotation with the list of those that it knows.
#[test]
fn every_annotation_is_listed() {
    let pod = serde_json::json!({
        "apiVersion": "v1", "kind": "Pod", "spec": {"containers": [{"name": "c"}]},
        "metadata": {"labels": {"writegate.io/inject": "true"}, "annotations": {"writegate.io/x": ""}},
    });
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, pod.to_string()).unwrap();
    let mut inject = Command::new(env!("CARGO_BIN_EXE_writegate"));
    let stderr = inject.args(["inject", "--image=i"]).arg(file.path()).output().unwrap().stderr;
    let stderr = String::from_utf8(stderr).unwrap();
    let (_, known) = stderr.split_once("writegate.io/ are ").expect(&stderr);
    let known: BTreeSet<_> = known.trim().split(", ").map(str::to_owned).collect();
    assert_eq!(known, names(&table("injection.md", "Annotations")));
}

#[test]
fn every_link_leads_somewhere() {
    let pages = files(&root().join("docs")).into_iter().chain([root().join("README.md")]);
    for page in pages.filter(|page| page.extension().is_some_and(|kind| kind == "md")) {
        let text = fs::read_to_string(&page).unwrap();
        let links = text.split("](").skip(1).map(|rest| rest.split(')').next().unwrap());
        for link in links.filter(|link| !link.contains("://")) {
            let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() { page.clone() } else { page.with_file_name(file) };
            assert!(target.exists(), "{page:?} links to {link}");
            let has_anchor = || {
                let text = fs::read_to_string(&target).unwrap().to_lowercase();
                let mut headings = text.lines().filter_map(|line| line.split_once("# "));
                headings.any(|(_, title)| {
                    title.replace(['`', '\'', ',', '?'], "").replace(' ', "-") == anchor
                })
            };
            assert!(anchor.is_empty() || has_anchor(), "{page:?} links to {link}");
        }
    }
}

#[test]
fn the_table_of_certified_controllers_has_the_results() {
    const HEADER: &str = "| Controller | Version | Annotation | Partition | Apiserver restart | Slow etcd \
        | Takeover | Rollout | Cold start |\n|---|---|---|---|---|---|---|---|---|\n";
    let results = fs::read(root().join("tests/pods/certification/results.json")).unwrap();
    let results: serde_json::Map<_, _> = serde_json::from_slice(&results).unwrap();
    let mut table = HEADER.to_owned();
    for (name, result) in &results {
        let annotation = result["annotation"].as_object().unwrap().keys().next();
        let annotation = annotation.map_or("", |key| key.rsplit('/').next().unwrap());
        table += &format!("| {name} | {} | {annotation} |", result["version"].as_str().unwrap());
        for fault in result["faults"].as_object().unwrap().values() {
            let [stock, ours] = [0, 1].map(|side| fault["seconds"][side].as_f64().unwrap());
            table += &format!(" {} |", (stock - ours).round() as i64);
        }
        table += "\n";
    }

    let path = root().join("docs/controllers.md");
    let page = fs::read_to_string(&path).unwrap();
    let (before, rest) = page.split_at(page.find(HEADER).unwrap());
    let (written, after) = rest.split_at(rest.find("\n\n").unwrap() + 1);
    if std::env::var_os("UPDATE_DOCS").is_some() {
        return fs::write(path, format!("{before}{table}{after}")).unwrap();
    }
    assert_eq!(written, table, "run: UPDATE_DOCS=1 cargo test --test docs");
}
