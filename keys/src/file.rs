//! A key file: one line, with a prefix that names the algorithm, and 32 bytes in hexadecimal.

use std::path::Path;

use anyhow::{Context, Result};
use kindling_snapfs::write_private;

use crate::random_hex;

pub fn create_if_missing(path: &Path, prefix: &str) -> Result<()> {
    if !path.try_exists()? {
        write_private(path, &format!("{prefix}{}\n", random_hex::<32>()))?;
    }
    Ok(())
}

pub fn read(path: &Path, prefix: &str) -> Result<[u8; 32]> {
    let text = std::fs::read_to_string(path)?;
    let digits = text.trim_start_matches('\u{feff}').trim().strip_prefix(prefix);
    let digits = digits.context("it is not a key, or needs a newer kindling")?;
    hex::FromHex::from_hex(digits).ok().context("the key is damaged")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_is_created_once_and_survives_an_editor() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("key");
        create_if_missing(&path, "v1:").unwrap();
        let (key, text) = (read(&path, "v1:").unwrap(), std::fs::read_to_string(&path).unwrap());
        std::fs::write(&path, format!("\u{feff}{}\r\n\r\n", text.trim())).unwrap();
        create_if_missing(&path, "v1:").unwrap();
        assert_eq!(read(&path, "v1:").unwrap(), key);
        assert!(read(&path, "v2:").is_err());
    }
}
