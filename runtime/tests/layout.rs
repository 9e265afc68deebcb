//! No two modules of the runtime, of its lifecycle, or of the builder import each other, directly or
//! through others.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

/// The text of a file, or of all in a directory, without unit tests and comments.
fn code(path: &Path) -> String {
    if path.is_dir() {
        let inside = fs::read_dir(path).unwrap().map(|entry| entry.unwrap().path());
        return inside.filter(|it| !it.ends_with("tests")).map(|it| code(&it)).collect();
    }
    let text = fs::read_to_string(path).unwrap();
    let lines = text.lines().take_while(|line| *line != "mod tests {");
    lines.filter(|line| !line.trim_start().starts_with("//")).collect::<Vec<_>>().join("\n")
}

/// For each module in a directory, the names that follow `prefix` in its code.
fn imports(directory: &str, prefix: &str) -> BTreeMap<String, BTreeSet<String>> {
    let mut all = BTreeMap::new();
    for entry in fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join(directory)).unwrap() {
        let path = entry.unwrap().path();
        let name = path.file_stem().unwrap().to_str().unwrap().to_owned();
        if ["lib", "mod", "tests"].contains(&&*name) {
            continue;
        }
        let code = code(&path);
        let first_word =
            |rest: &str| rest.chars().take_while(|c| c.is_alphanumeric() || *c == '_').collect();
        let used: BTreeSet<String> = code.split(prefix).skip(1).map(first_word).collect();
        all.insert(name, used);
    }
    all
}

#[test]
fn modules_have_no_cycles() {
    for (directory, prefix) in
        [("src", "crate::"), ("src/lifecycle", "super::"), ("../builder/src", "crate::")]
    {
        let mut left = imports(directory, prefix);
        assert!(left.len() > 10, "{directory} has moved");
        if prefix == "crate::" {
            // An import through the crate's root would hide which module it is from.
            let hidden = left.values().flatten().find(|used| !left.contains_key(*used));
            assert_eq!(hidden, None, "in {directory}");
        }
        let is_leaf = |left: &BTreeMap<String, BTreeSet<String>>, name: &String| {
            left[name].iter().all(|used| used == name || !left.contains_key(used))
        };
        while let Some(leaf) = left.keys().find(|name| is_leaf(&left, name)).cloned() {
            left.remove(&leaf);
        }
        assert!(left.is_empty(), "there is a cycle among these in {directory}: {:?}", left.keys());
    }
}
