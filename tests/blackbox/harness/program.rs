//! Runs the command-line program, and captures its output.

use std::process::{Child, Command};

/// The exit status, stdout and stderr.
pub fn outcome(command: &mut Command) -> (i32, Vec<u8>, String) {
    let output = command.output().unwrap();
    (output.status.code().unwrap(), output.stdout, String::from_utf8(output.stderr).unwrap())
}

#[track_caller]
pub fn printed(command: &mut Command) -> String {
    let (status, stdout, errors) = outcome(command);
    assert_eq!(status, 0, "{}{errors}", String::from_utf8_lossy(&stdout));
    String::from_utf8(stdout).unwrap().trim().to_owned()
}

#[track_caller]
pub fn assert_fails(command: &mut Command, status: i32, words: &str) {
    let (found, _, errors) = outcome(command);
    assert!(found == status && errors.contains(words), "{found}: {errors}");
}

/// A child process that is killed on drop.
pub struct Running(pub Child);

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}
