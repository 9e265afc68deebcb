//! The files of the state directory that a backup holds besides artifacts.

use std::path::PathBuf;

use kindling_snapfs::StateDir;

/// In the order in which they are copied: each refers only to what a later one has.
pub fn databases(state: &StateDir) -> [PathBuf; 6] {
    [
        state.journal(),
        state.volumes(),
        state.secrets(),
        state.customer_keys(),
        state.tenants(),
        state.metering(),
    ]
}

pub fn key_files(state: &StateDir) -> [PathBuf; 4] {
    [state.secrets_key(), state.preview_key(), state.api_key(), state.authority()]
}

/// A file's name in the backup.
pub fn name_of(path: &std::path::Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().into()
}
