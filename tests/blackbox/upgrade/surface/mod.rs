//! All that a program offers by name, one thing on a line. It is found by asking the program, so
//! the same code reads a released one and today's.

mod command_line;
mod e2b;
mod metrics;
mod openapi;
mod settings;

use std::collections::BTreeSet;

use crate::harness::Daemon;

pub type Surface = BTreeSet<String>;

pub async fn read(daemon: &Daemon) -> Surface {
    let parts = [
        openapi::read(daemon).await,
        e2b::read(daemon).await,
        metrics::read(daemon).await,
        command_line::read(daemon),
        settings::read(daemon),
    ];
    assert!(parts.iter().all(|part| part.len() > 20), "a part was not understood: {parts:#?}");
    parts.into_iter().flatten().collect()
}

#[track_caller]
pub fn assert_kept(old: &Surface, new: &Surface) {
    let gone: Vec<_> = old.difference(new).collect();
    assert!(gone.is_empty(), "these were released, and have gone: {gone:#?}");
}
