//! A change of a file's mode, written as `chmod` takes it: `755`, `+x` or `u=rwX,go=rX`.

use std::str::FromStr;

use anyhow::{Context, Error, Result, ensure};

const ALL_BITS: u32 = 0o7777;
const OPERATORS: [char; 3] = ['+', '-', '='];
const MAX_LEN: usize = 256;

#[derive(Clone, Debug)]
pub enum ModeChange {
    Octal(u32),
    Symbolic(Vec<Operation>),
}

#[derive(Clone, Debug)]
pub struct Operation {
    /// The mode bits of the classes (user, group, others) that the operation applies to.
    classes: u32,
    operator: char,
    permissions: String,
}

impl FromStr for ModeChange {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        ensure!(text.len() <= MAX_LEN, "the mode is over {MAX_LEN} bytes");
        let parsed = match text.starts_with(|c: char| c.is_ascii_digit()) {
            true => u32::from_str_radix(text, 8).ok().filter(|it| *it <= ALL_BITS).map(Self::Octal),
            false => {
                let clauses: Option<Vec<_>> = text.split(',').map(parse_clause).collect();
                clauses.map(|clauses| Self::Symbolic(clauses.concat()))
            }
        };
        parsed.with_context(|| format!("{text:?} is not a mode, such as 755, +x or u=rwX,go=rX"))
    }
}

fn parse_clause(text: &str) -> Option<Vec<Operation>> {
    let (letters, rest) = text.split_at(text.find(OPERATORS)?);
    let class = |letter| match letter {
        'u' => Some(0o4700),
        'g' => Some(0o2070),
        'o' => Some(0o1007),
        'a' => Some(ALL_BITS),
        _ => None,
    };
    let none = if letters.is_empty() { ALL_BITS } else { 0 };
    let classes = letters.chars().try_fold(none, |bits, letter| Some(bits | class(letter)?))?;
    let operators = rest.chars().filter(|c| OPERATORS.contains(c));
    let operation = |(operator, permissions): (char, &str)| {
        let is_valid = permissions.chars().all(|c| "rwxXstugo".contains(c));
        is_valid.then(|| Operation { classes, operator, permissions: permissions.into() })
    };
    operators.zip(rest.split(OPERATORS).skip(1)).map(operation).collect()
}

impl ModeChange {
    /// No umask applies, as in Docker.
    pub fn apply(&self, mode: u32, is_folder: bool) -> u32 {
        let operations = match self {
            Self::Octal(mode) => return *mode,
            Self::Symbolic(operations) => operations,
        };
        operations.iter().fold(mode & ALL_BITS, |mode, operation| {
            let bits_of = |letter| match letter {
                'r' => 0o444,
                'w' => 0o222,
                'x' => 0o111,
                'X' if is_folder || mode & 0o111 != 0 => 0o111,
                's' => 0o6000,
                't' => 0o1000,
                'u' => (mode >> 6 & 7) * 0o111,
                'g' => (mode >> 3 & 7) * 0o111,
                'o' => (mode & 7) * 0o111,
                _ => 0,
            };
            let bits = operation.permissions.chars().fold(0, |bits, letter| bits | bits_of(letter));
            match (operation.operator, bits & operation.classes) {
                ('+', bits) => mode | bits,
                ('-', bits) => mode & !bits,
                (_, bits) => mode & !operation.classes | bits,
            }
        })
    }
}

#[cfg(test)]
mod tests {
    use std::fs::{self, Permissions};
    use std::os::unix::fs::PermissionsExt;
    use std::process::Command;

    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn what_is_no_mode_is_refused() {
        for text in ["", "8", "17777", "u", "u+z", "x+r", "+x,", "rwx"] {
            assert!(text.parse::<ModeChange>().is_err(), "{text:?}");
        }
        assert_eq!("go=rX".parse::<ModeChange>().unwrap().apply(0o600, true), 0o655);
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(1), cases: 100, failure_persistence: None, ..Default::default()
        })]

        #[test]
        fn a_mode_changes_as_chmod_changes_it(
            text in "[ugoa]{0,2}([-+=]([rwxXst]{0,3}|[ugo])){1,2}(,[ugoa][-+=][rwxX]{1,2})?",
            mode in 0..=ALL_BITS,
        ) {
            let file = tempfile::NamedTempFile::new().unwrap();
            fs::set_permissions(&file, Permissions::from_mode(mode)).unwrap();
            let mut chmod = Command::new("sh");
            chmod.args(["-c", r#"umask 0 && chmod -- "$0" "$1""#, &text]).arg(file.path());
            prop_assert!(chmod.status().unwrap().success());
            let expected = fs::metadata(&file).unwrap().permissions().mode() & ALL_BITS;
            prop_assert_eq!(text.parse::<ModeChange>().unwrap().apply(mode, false), expected);
        }
    }
}
