//! A state folder as text: its databases as SQL, its key files, and its manifests.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use rusqlite::Connection;
use serde_json::Value;

use crate::harness::program::printed;

const DATABASES: [&str; 4] = ["audit", "journal", "secrets", "tenants"];
const KEY_FILES: [&str; 3] = ["api-key", "preview.key", "secrets.key"];
const TEMPLATE: &str = "store/templates/app@acme";
const SNAPSHOTS: &str = "store/snapshots";
const MANIFEST: &str = "manifest.json";

/// No daemon may be running on `state`.
pub fn save(state: &Path, fixtures: &Path) {
    for name in DATABASES {
        let database = Connection::open(state.join(format!("{name}.db"))).unwrap();
        fs::write(fixtures.join(format!("{name}.sql")), dump(&database)).unwrap();
    }
    for name in KEY_FILES {
        fs::write(fixtures.join(name), fs::read(state.join(name)).unwrap()).unwrap();
    }
    copy_manifests(state, fixtures, TEMPLATE);
    copy_manifests(state, fixtures, SNAPSHOTS);
}

/// The template gets the disk of `base`. A snapshot gets an empty disk, and no memory.
pub fn restore(fixtures: &Path, state: &Path) {
    for name in DATABASES {
        let sql = fs::read_to_string(fixtures.join(format!("{name}.sql"))).unwrap();
        Connection::open(state.join(format!("{name}.db"))).unwrap().execute_batch(&sql).unwrap();
    }
    for name in KEY_FILES {
        fs::copy(fixtures.join(name), state.join(name)).unwrap();
        fs::set_permissions(state.join(name), Permissions::from_mode(0o600)).unwrap();
    }
    let root = folders(&state.join("store/templates/base")).pop().unwrap().join("root.ext4");
    for version in copy_manifests(fixtures, state, TEMPLATE) {
        printed(Command::new("cp").arg("--reflink=auto").args([&root, &version]));
    }
    for snapshot in copy_manifests(fixtures, state, SNAPSHOTS) {
        let bytes = read_json(&snapshot.join(MANIFEST))["disk"]["bytes"].as_u64().unwrap();
        File::create(snapshot.join("disk.ext4")).unwrap().set_len(bytes).unwrap();
    }
}

pub fn read_json(path: &Path) -> Value {
    serde_json::from_slice(&fs::read(path).unwrap()).unwrap()
}

pub fn write_json(path: &Path, value: &Value) {
    fs::write(path, format!("{value:#}\n")).unwrap();
}

pub fn folders(parent: &Path) -> Vec<PathBuf> {
    let paths = fs::read_dir(parent).unwrap().map(|entry| entry.unwrap().path());
    paths.filter(|path| path.is_dir()).collect()
}

/// Copies the manifest of each folder in `parent`, and returns the new folders.
fn copy_manifests(from: &Path, to: &Path, parent: &str) -> Vec<PathBuf> {
    let copy = |folder: PathBuf| {
        let new = to.join(folder.strip_prefix(from).unwrap());
        fs::create_dir_all(&new).unwrap();
        fs::write(new.join(MANIFEST), fs::read(folder.join(MANIFEST)).unwrap()).unwrap();
        new
    };
    folders(&from.join(parent)).into_iter().map(copy).collect()
}

fn dump(database: &Connection) -> String {
    let strings = |query: &str| -> Vec<String> {
        let mut statement = database.prepare(query).unwrap();
        statement.query_map([], |row| row.get(0)).unwrap().map(Result::unwrap).collect()
    };
    let own = "FROM sqlite_schema WHERE name NOT LIKE 'sqlite_%'";
    let mut statements =
        strings("SELECT 'PRAGMA user_version = ' || user_version FROM pragma_user_version");
    statements.extend(strings(&format!("SELECT sql {own}")));
    for table in strings(&format!("SELECT name {own} AND type = 'table'")) {
        let columns = strings(&format!("SELECT name FROM pragma_table_info('{table}')"));
        let quoted: Vec<_> = columns.iter().map(|name| format!("quote(\"{name}\")")).collect();
        let rows = strings(&format!("SELECT {} FROM {table}", quoted.join(" || ', ' || ")));
        statements.extend(rows.iter().map(|row| format!("INSERT INTO {table} VALUES ({row})")));
    }
    statements.join(";\n") + ";\n"
}
