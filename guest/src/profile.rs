//! Preserves a command's variables across the programs that reset them: login shells and sudo.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::Result;

use crate::name_files::replace_file;
use crate::trust;

/// Holds the `PATH` that an image or a request set, which `/etc/profile` overwrites.
pub const SAVED_PATH: &str = "KINDLING_PATH";

/// This script sorts first, so that the image's own scripts can add to what it sets.
const PROFILE: &str = "/etc/profile.d/00-kindling.sh";
const SUDOERS: &str = "/etc/sudoers.d/kindling";

pub fn install() -> Result<()> {
    if Path::new("/etc/profile").exists() {
        let restore_path = format!(
            "if [ -n \"${{{SAVED_PATH}-}}\" ]; then\n    \
                case \"$PATH:\" in \"${SAVED_PATH}\":*) ;; *) PATH=\"${SAVED_PATH}:$PATH\" ;; esac\n\
            fi\n"
        );
        let exports =
            trust::VARIABLES.map(|(name, path)| format!("export {name}=\"${{{name}-{path}}}\"\n"));
        write(PROFILE, &(restore_path + &exports.concat()), 0o644)?;
    }
    // Written even if sudo is missing, since it may be installed later.
    let names = trust::VARIABLES.map(|(name, _)| name).join(" ");
    write(SUDOERS, &format!("Defaults env_keep += \"{names}\"\n"), 0o440)
}

fn write(path: &str, text: &str, mode: u32) -> Result<()> {
    Path::new(path).parent().map_or(Ok(()), fs::create_dir_all)?;
    replace_file(path, &format!("# Kindling writes this file at every boot.\n{text}"))?;
    Ok(fs::set_permissions(path, Permissions::from_mode(mode))?)
}
