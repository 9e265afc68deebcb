//! Subcommands, flags and the flags' values, from the program's help.

use super::Surface;
use crate::harness::Daemon;
use crate::harness::program::printed;

pub fn read(daemon: &Daemon) -> Surface {
    let mut lines = Surface::new();
    add_command(daemon, &[], &mut lines);
    lines
}

fn add_command(daemon: &Daemon, words: &[&str], lines: &mut Surface) {
    let name = [&["cli"], words].concat().join(" ");
    let help = printed(daemon.kindling(words).arg("-h"));
    let (mut heading, mut flag) = ("", "");
    for line in help.lines() {
        let (indent, entry) = (line.len() - line.trim_start().len(), line.trim_start());
        if indent == 0 {
            (heading, flag) = (line, "");
        } else if heading == "Commands:" && indent == 2 {
            let subcommand = entry.split(' ').next().unwrap();
            if subcommand != "help" {
                lines.insert(format!("{name} {subcommand}"));
                add_command(daemon, &[words, &[subcommand]].concat(), lines);
            }
        } else if indent <= 6 && entry.starts_with('-') {
            for spelling in entry.split(' ').take_while(|word| word.starts_with('-')) {
                flag = spelling.trim_end_matches([',', '.']).split('[').next().unwrap();
                lines.insert(format!("{name} {flag}"));
            }
        }
        if let Some((_, rest)) = line.split_once("[possible values: ") {
            let values = rest.split(']').next().unwrap().split(", ");
            lines.extend(values.map(|value| format!("{name} {flag} = {value}")));
        }
        if let Some((_, rest)) = line.split_once("[env: ") {
            lines.insert(format!("cli variable {}", rest.split(['=', ']']).next().unwrap()));
        }
    }
}
