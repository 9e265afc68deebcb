//! A bound on the memory and the work that planning one Dockerfile may take.
//!
//! Variables let a short file expand to a huge one, and each step has a copy of the environment.

use std::cell::Cell;

use anyhow::{Context, Result};

/// The size limit for an expanded word. Without one, each line could double a variable's size.
pub const MAX_WORD_BYTES: usize = 128 * 1024;

/// Counted in bytes copied or in pattern-matching steps. It amounts to under a second's work.
const TOTAL: usize = 1 << 26;

pub struct Budget(Cell<usize>);

impl Default for Budget {
    fn default() -> Self {
        Self(TOTAL.into())
    }
}

impl Budget {
    /// Once this has failed, it fails for any cost but 0.
    pub fn spend(&self, cost: usize) -> Result<()> {
        let left = self.0.get().checked_sub(cost);
        self.0.set(left.unwrap_or(0));
        left.map(drop).context("its variables, patterns and steps are too many or too long")
    }

    /// Charges for compiling a file name pattern, which is done to validate it.
    pub fn spend_on_pattern(&self, pattern: &str) -> Result<()> {
        self.spend(4096 + 256 * pattern.len())
    }
}
