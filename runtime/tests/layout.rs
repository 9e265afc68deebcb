//! In no crate do two sibling modules import each other, directly or through others.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

type Imports = BTreeMap<String, BTreeSet<String>>;

const ROOTS: [&str; 3] = ["lib", "main", "mod"];

fn entries(directory: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    let all = fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().path());
    all.filter(|it| !it.ends_with("tests"))
}

/// The text of a file, or of all in a directory, without unit tests and comments.
fn code(path: &Path) -> String {
    if path.is_dir() {
        return entries(path).map(|it| code(&it)).collect();
    }
    let text = fs::read_to_string(path).unwrap();
    let lines = text.lines().take_while(|line| *line != "mod tests {");
    lines.filter(|line| !line.trim_start().starts_with("//")).collect()
}

fn words(text: &str) -> impl Iterator<Item = &str> {
    text.split(|c: char| !c.is_alphanumeric() && c != '_').filter(|word| !word.is_empty())
}

/// The first name of each path that follows `prefix`.
fn names_after<'a>(code: &'a str, prefix: &'a str) -> impl Iterator<Item = &'a str> {
    code.split(prefix)
        .skip(1)
        .flat_map(|rest| match rest.strip_prefix('{') {
            Some(list) => list.split(';').next().unwrap().split(',').collect(),
            None => vec![rest],
        })
        .filter_map(|path| words(path).next())
}

/// For each module in a directory, the siblings that it imports, also through their parent.
fn imports(directory: &Path) -> Imports {
    let is_crate = directory.ends_with("src");
    let named = |it: PathBuf| (it.file_stem().unwrap().to_str().unwrap().to_owned(), it);
    let (roots, modules): (BTreeMap<_, _>, _) =
        entries(directory).map(named).partition(|(name, _)| ROOTS.contains(&&**name));
    let root: String = roots.values().map(|path| code(path)).collect();
    let mut homes = BTreeMap::new();
    for import in root.split("use ").skip(1).map(|rest| rest.split(';').next().unwrap()) {
        let mut path = words(import).skip_while(|word| ["crate", "self"].contains(word));
        if let Some(home) = path.next().filter(|home| modules.contains_key(*home)) {
            homes.extend(path.map(|name| (name, home)));
        }
    }
    homes.extend(modules.keys().map(|name| (&**name, &**name)));
    let used = |path: &Path| {
        // In a nested directory, `super` is that directory and not this one.
        let code = if is_crate || path.is_file() { code(path) } else { String::new() };
        let names = names_after(&code, if is_crate { "crate::" } else { "super::" });
        names.filter_map(|name| Some(homes.get(name)?.to_string())).collect()
    };
    modules.iter().map(|(name, path)| (name.clone(), used(path))).collect()
}

/// Returns how many imports it has checked.
fn check(directory: &Path) -> usize {
    let mut left = imports(directory);
    let count: usize = left.values().map(BTreeSet::len).sum();
    let is_leaf = |left: &Imports, name: &String| {
        left[name].iter().all(|used| used == name || !left.contains_key(used))
    };
    while let Some(leaf) = left.keys().find(|name| is_leaf(&left, name)).cloned() {
        left.remove(&leaf);
    }
    assert!(left.is_empty(), "there is a cycle in {}: {left:?}", directory.display());
    count + entries(directory).filter(|it| it.is_dir()).map(|it| check(&it)).sum::<usize>()
}

#[test]
fn modules_have_no_cycles() {
    let crates = entries(&Path::new(env!("CARGO_MANIFEST_DIR")).join(".."));
    let checked: usize =
        crates.map(|it| it.join("src")).filter(|it| it.is_dir()).map(|it| check(&it)).sum();
    assert!(checked > 500, "only {checked} imports were found");
}
