//! Settings and their values, which the program lists when its configuration has a wrong one.

use std::fs;

use super::Surface;
use crate::harness::Daemon;
use crate::harness::program::outcome;

pub fn read(daemon: &Daemon) -> Surface {
    let mut lines = Surface::new();
    add_setting(daemon, &[], &mut lines);
    lines
}

fn add_setting(daemon: &Daemon, path: &[&str], lines: &mut Surface) {
    let file = tempfile::NamedTempFile::new().unwrap();
    // No table has this key, and no map takes this value.
    fs::write(&file, format!("{} = [[]]", [path, &["wrong"]].concat().join("."))).unwrap();
    let (_, output, errors) = outcome(daemon.kindling(&["doctor", "--config"]).arg(file.path()));
    let message = String::from_utf8(output).unwrap() + &errors;
    assert!(message.contains("cannot use the configuration"), "{path:?}: {message}");
    let names_after = |words: &str| {
        let rest = message.split_once(words).and_then(|(_, rest)| rest.lines().next());
        rest.unwrap_or_default().split('`').skip(1).step_by(2)
    };
    for value in names_after("unknown variant `wrong`") {
        lines.insert(format!("setting {} = {value}", path.join(".")));
    }
    for field in names_after("unknown field `wrong`") {
        let path = [path, &[field]].concat();
        lines.insert(format!("setting {}", path.join(".")));
        add_setting(daemon, &path, lines);
    }
}
