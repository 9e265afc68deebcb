//! The patterns of `${NAME#pattern}`, `${NAME%pattern}` and `${NAME/pattern/new}`, in which `*`
//! stands for any text and `?` for one character.

use anyhow::{Result, ensure};
use regex_lite::Regex;

use super::budget::MAX_WORD_BYTES;

/// Removes the shortest or the longest match at the value's start or end.
pub fn trim(value: &str, pattern: &str, at_end: bool, is_longest: bool) -> Result<String> {
    let regex = match (at_end, is_longest) {
        (false, false) => format!("^{}(.*)$", translate(pattern, ".*?")),
        (false, true) => format!("^{}(.*)$", translate(pattern, ".*")),
        (true, false) => format!("^(.*){}$", translate(pattern, ".*")),
        (true, true) => format!("^(.*?){}$", translate(pattern, ".*")),
    };
    let kept = compile(&regex)?.captures(value).and_then(|groups| groups.get(1));
    Ok(kept.map_or(value, |kept| kept.as_str()).into())
}

/// Replaces the first match, or all of them.
pub fn replace(value: &str, pattern: &str, new: &str, is_for_all: bool) -> Result<String> {
    let (regex, mut result, mut done) = (compile(&translate(pattern, ".*"))?, String::new(), 0);
    for found in regex.find_iter(value).take(if is_for_all { usize::MAX } else { 1 }) {
        result.extend([&value[done..found.start()], new]);
        done = found.end();
        ensure!(result.len() < MAX_WORD_BYTES, "a value is over {MAX_WORD_BYTES} bytes");
    }
    Ok(result + &value[done..])
}

fn translate(pattern: &str, star: &str) -> String {
    let (mut chars, mut regex) = (pattern.chars(), String::new());
    while let Some(c) = chars.next() {
        match c {
            '*' => regex += star,
            '?' => regex += ".",
            '\\' => regex += &regex_lite::escape(&chars.next().unwrap_or(c).to_string()),
            _ => regex += &regex_lite::escape(&c.to_string()),
        }
    }
    regex
}

fn compile(regex: &str) -> Result<Regex> {
    Ok(Regex::new(&format!("(?s){regex}"))?)
}
