//! Keeps the imports between the modules of `src/` pointing one way, as `docs/architecture.md` describes them.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use regex::Regex;

/// Each module, with the modules that it may import directly. It may also import whatever those may.
const LAYERS: [(&str, &[&str]); 20] = [
    ("error", &[]),
    ("problem", &[]),
    ("value", &["error"]),
    ("event", &["value"]),
    ("runtime", &["value", "problem"]),
    ("rules", &["event", "runtime"]),
    ("config", &["rules"]),
    ("model", &["config"]),
    ("db", &["model"]),
    ("store", &["db"]),
    ("source", &["store"]),
    ("sink", &["config"]),
    ("delivery", &["source", "sink"]),
    ("api", &["store"]),
    ("undo", &["api"]),
    ("admin", &["delivery", "undo"]),
    ("documents", &["sink", "source", "undo"]),
    ("deployment", &["admin", "documents"]),
    ("server", &["deployment"]),
    ("cli", &["server"]),
];

fn allowed(module: &str) -> BTreeSet<&'static str> {
    let (own, direct) =
        LAYERS.iter().find(|(name, _)| *name == module).unwrap_or_else(|| panic!("{module} has no layer"));
    direct.iter().flat_map(|lower| allowed(lower)).chain([*own]).collect()
}

fn rust_files(path: PathBuf) -> Vec<PathBuf> {
    if path.is_dir() {
        fs::read_dir(path).unwrap().flat_map(|entry| rust_files(entry.unwrap().path())).collect()
    } else {
        Vec::from_iter(path.extension().is_some_and(|it| it == "rs").then_some(path))
    }
}

#[test]
fn modules_import_only_from_lower_layers() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let path_pattern = Regex::new(r"\b(crate::|(?:super::)+)(\w+|\{[^;]*\})").unwrap();
    let first_segment = Regex::new(r"(?:^\{?|,)\s*(\w+)").unwrap();
    let mut violations = Vec::new();
    for file in rust_files(root.clone()) {
        let name = file.strip_prefix(&root).unwrap().with_extension("");
        let parts = Vec::from_iter(name.iter().map(|part| part.to_str().unwrap()).filter(|part| *part != "mod"));
        if matches!(parts[0], "lib" | "main") {
            continue;
        }
        let allowed = allowed(parts[0]);
        let text = fs::read_to_string(&file).unwrap();
        // Inside a test module, `super` is the file itself.
        let tests_start = text.find("mod tests {").unwrap_or(text.len());
        for path in path_pattern.captures_iter(&text) {
            let depth = parts.len() + usize::from(path.get(0).unwrap().start() > tests_start);
            let reaches_root = &path[1] == "crate::" || path[1].matches("super").count() >= depth;
            if reaches_root && first_segment.captures_iter(&path[2]).any(|module| !allowed.contains(&module[1])) {
                violations.push(format!("{} imports {}", name.display(), &path[0]));
            }
        }
    }
    assert_eq!(violations, Vec::<String>::new());
}
