//! The user's own terminal.

use std::io::{stdin, stdout};

use kindling_client::model::TerminalSize;
use rustix::termios::{OptionalActions, Termios, tcgetattr, tcgetwinsize, tcsetattr};

pub fn size() -> Option<TerminalSize> {
    let size = tcgetwinsize(stdout()).or_else(|_| tcgetwinsize(stdin())).ok()?;
    Some(TerminalSize { cols: size.ws_col, rows: size.ws_row })
        .filter(|it| it.cols > 0 && it.rows > 0)
}

/// Keeps the terminal in raw mode until dropped, so every key is passed on, including Ctrl-C.
pub struct Raw(Termios);

impl Raw {
    /// Returns `None` if standard input is not a terminal.
    pub fn begin() -> Option<Self> {
        let before = tcgetattr(stdin()).ok()?;
        let mut raw = before.clone();
        raw.make_raw();
        tcsetattr(stdin(), OptionalActions::Now, &raw).ok().map(|()| Self(before))
    }
}

impl Drop for Raw {
    fn drop(&mut self) {
        let _ = tcsetattr(stdin(), OptionalActions::Drain, &self.0);
    }
}
