//! What templates are made from: registries, image archives, Dockerfiles and their contexts.
//!
//! This crate only reads them. Unpacking layers and running steps happen in a guest. Every call may
//! block.

#![forbid(unsafe_code)]

mod blob;
mod context;
pub mod dockerfile;
pub mod ignore;
mod manifest;
mod reference;
mod registry;
mod saved;

pub use blob::{Blob, Digest, Hashing, decompress};
pub use context::{Context, Selection};
pub use manifest::{BuildSettings, Defaults, Image, ImageConfig, Layer};
pub use reference::Reference;
pub use registry::{AddressFilter, Mirror, PullOptions, Registry};
pub use saved::read_image_archive;

/// Reads text as editors save it: with or without a BOM, in UTF-8 or UTF-16.
pub fn text_of(bytes: &[u8]) -> anyhow::Result<String> {
    let wide = |rest: &[u8], unit: fn([u8; 2]) -> u16| {
        let units: Vec<_> = rest.as_chunks().0.iter().copied().map(unit).collect();
        String::from_utf16(&units).ok()
    };
    let text = match bytes {
        [0xff, 0xfe, rest @ ..] => wide(rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => wide(rest, u16::from_be_bytes),
        _ => str::from_utf8(bytes).ok().map(|text| text.trim_start_matches('\u{feff}').into()),
    };
    let text = text.filter(|text| !text.contains('\0'));
    text.ok_or_else(|| anyhow::anyhow!("it is not text in UTF-8; save it as UTF-8"))
}

/// Splits text into lines that end in LF, CRLF or CR.
fn lines_of(text: &str) -> Vec<String> {
    let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n");
    text.split(['\n', '\r']).map(Into::into).collect()
}

#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(1);
    proptest::test_runner::Config { rng_seed, failure_persistence: None, ..Default::default() }
}
