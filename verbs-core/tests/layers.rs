//! The modules of `worker/` import only from the layers below their own.

use std::fs;
use std::path::{Path, PathBuf};

/// From the bottom up. A module may use its own layer too.
const LAYERS: [&str; 5] = [
    "event form id limits message op opcode outcome page_list pages queue recv_marker refusal source \
     work_completion",
    "requests",
    "backend",
    "closing completion grh recovery",
    "mod Worker addresses destination handle peer recv ring room send setup wait wait_set waker",
];

fn layer(module: &str) -> Option<usize> {
    LAYERS.iter().position(|layer| layer.split(' ').any(|name| name == module))
}

fn entries(directory: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(directory).into_iter().flatten().map(|entry| entry.unwrap().path())
}

/// The file itself, or all that are under a directory.
fn files(path: &Path) -> Vec<PathBuf> {
    if path.is_file() {
        vec![path.into()]
    } else {
        entries(path).flat_map(|it| files(&it)).collect()
    }
}

/// The modules of `worker/` that the code in `file` reaches by a path that starts with one of `roots`.
fn imports(file: &Path, roots: &[&str]) -> Vec<String> {
    let text = fs::read_to_string(file).unwrap();
    let code: String = text.lines().map(|line| line.split("//").next().unwrap()).collect();
    let paths = roots.iter().flat_map(|root| code.split(root).skip(1));
    let names = paths.flat_map(|path| match path.strip_prefix('{') {
        Some(group) => group.split('}').next().unwrap().split(',').collect(),
        None => vec![path],
    });
    let first_word =
        |name: &str| name.trim().chars().take_while(|&c| c.is_alphabetic() || c == '_').collect();
    names.map(first_word).collect()
}

#[test]
fn no_import_runs_upwards() {
    let mut checked = 0;
    for module in entries(&Path::new(env!("CARGO_MANIFEST_DIR")).join("src/worker")) {
        let name = module.file_stem().unwrap().to_str().unwrap();
        let own = layer(name).unwrap_or_else(|| panic!("{name} is in no layer"));
        for file in files(&module) {
            let folders = file.strip_prefix(&module).unwrap().components().count();
            let parent = "super::"
                .repeat(1 + folders - usize::from(file.ends_with("mod.rs") && folders > 0));
            let mut found = imports(&file, &["crate::worker::", &parent]);
            found.extend(imports(&file, &["crate::"]).into_iter().filter(|name| name == "Worker"));
            for import in found {
                checked += 1;
                assert!(layer(&import) <= Some(own), "{} imports {import}", file.display());
            }
        }
    }
    assert!(checked > 50, "only {checked} imports were found");
}

#[test]
fn only_the_table_and_the_back_ends_allow_unsafe_code() {
    let worker = Path::new(env!("CARGO_MANIFEST_DIR")).join("src/worker");
    let mentions = |file: &Path, text| fs::read_to_string(file).is_ok_and(|all| all.contains(text));
    assert!(mentions(&worker.join("mod.rs"), "#![deny(unsafe_code)]"));
    for file in entries(&worker) {
        let lifted = ["allow(unsafe_code", "expect(unsafe_code"].map(|text| mentions(&file, text));
        assert_eq!(lifted, [false; 2], "{}", file.display());
    }
}
