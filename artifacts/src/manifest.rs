//! An artifact's manifest: where each byte of each of its files is.
//!
//! Stored, it is [`MAGIC`], a byte for the format, a byte that says whether the artifact is sealed,
//! and the rest in postcard. It is not encrypted, so garbage can be collected without any key.

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::{Component, Path};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use crate::chunk::{Chunk, Digest, MAX_CHUNK_BYTES};

const MAGIC: &[u8] = b"kindling";
const FORMAT: u8 = 1;
pub const MAX_MANIFEST_BYTES: u64 = 256 << 20;

/// Enough to tell whether an artifact is sealed.
pub const HEADER_BYTES: usize = MAGIC.len() + 2;

#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Manifest {
    /// Whether all of its chunks are sealed, but for those of shared templates.
    pub is_sealed: bool,
    /// The id of the template that its files derive from.
    pub template: Option<String>,
    pub(crate) chunks: Vec<Chunk>,
    /// By relative path.
    pub(crate) files: BTreeMap<String, FileMap>,
}

#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct FileMap {
    pub len: u64,
    pub mode: u32,
    /// In order, and disjoint. All other bytes are zeros.
    pub extents: Vec<Extent>,
}

/// `len` bytes of a file from `offset` on, which are at `at` in the chunk with that index.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Extent {
    pub offset: u64,
    pub len: u32,
    pub chunk: u32,
    pub at: u32,
}

impl Extent {
    pub fn range(&self) -> Range<u64> {
        self.offset..self.offset + u64::from(self.len)
    }

    /// `range` must lie within the extent.
    pub fn part(&self, range: Range<u64>) -> Self {
        let (at, len) =
            (self.at + (range.start - self.offset) as u32, (range.end - range.start) as u32);
        Self { offset: range.start, len, chunk: self.chunk, at }
    }

    /// Two extents of one chunk hold the same bytes where they overlap, if this is the same.
    pub fn shift(&self) -> u64 {
        self.offset.wrapping_sub(self.at.into())
    }
}

impl Manifest {
    pub fn has_file(&self, name: &str) -> bool {
        self.files.contains_key(name)
    }

    /// Moves a file into a manifest of its own.
    pub fn split_off(&mut self, name: &str) -> Self {
        let (files, chunks) =
            (self.files.remove_entry(name).into_iter().collect(), self.chunks.clone());
        Self { files, chunks, is_sealed: self.is_sealed, template: None }
    }

    pub(crate) fn encode(&self) -> Vec<u8> {
        postcard::to_extend(self, [MAGIC, &[FORMAT]].concat()).expect("it is plain data")
    }

    pub(crate) fn is_sealed_by_header(header: &[u8; HEADER_BYTES]) -> bool {
        header[HEADER_BYTES - 1] == 1
    }

    pub(crate) fn decode(bytes: &[u8]) -> Result<Self> {
        let (format, body) =
            bytes.strip_prefix(MAGIC).and_then(<[u8]>::split_first).context("it is no manifest")?;
        ensure!(*format == FORMAT, "it has format {format}, and needs a newer kindling");
        let manifest: Self = postcard::from_bytes(body).context("it is damaged")?;
        let is_whole = manifest.chunks.iter().all(|it| it.len as usize <= MAX_CHUNK_BYTES)
            && manifest.files.iter().all(|(name, file)| is_inside(name) && manifest.fits(file));
        ensure!(is_whole, "it is damaged");
        Ok(manifest)
    }

    fn fits(&self, file: &FileMap) -> bool {
        let mut end = 0;
        file.extents.iter().all(|it| {
            let chunk_len = self.chunks.get(it.chunk as usize).map(|chunk| chunk.len);
            let is_in_chunk =
                it.at.checked_add(it.len).zip(chunk_len).is_some_and(|(end, len)| end <= len);
            let follows =
                std::mem::replace(&mut end, it.offset.saturating_add(it.len.into())) <= it.offset;
            is_in_chunk && follows && end <= file.len && end < u64::MAX
        })
    }
}

/// Takes `NAME.DIGEST`, as which a manifest is stored.
pub fn split_name(manifest: &str) -> Result<(&str, Digest)> {
    let parts = manifest.rsplit_once('.').map(|(name, _)| name).zip(Digest::in_name(manifest));
    parts.with_context(|| format!("{manifest:?} names no manifest"))
}

fn is_inside(name: &str) -> bool {
    !name.is_empty() && Path::new(name).components().all(|it| matches!(it, Component::Normal(_)))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::Digest;
    use crate::chunk::Kind;

    /// Stored manifests have exactly this form.
    fn first() -> Vec<u8> {
        let chunks = [&b"\x01"[..], &[7; 32], b"\x09\x02"].concat();
        [
            &b"kindling\x01\x01\x01\x01t"[..],
            &chunks,
            b"\x01\x04disk\x14\x80\x03\x01\x0a\x05\x00\x04",
        ]
        .concat()
    }

    #[test]
    fn the_first_format_opens_and_a_later_one_is_refused() {
        let extents = vec![Extent { offset: 10, len: 5, chunk: 0, at: 4 }];
        let expected = Manifest {
            is_sealed: true,
            template: Some("t".into()),
            chunks: vec![Chunk { id: Digest([7; 32]), len: 9, kind: Kind::Sealed }],
            files: [("disk".into(), FileMap { len: 20, mode: 0o600, extents })].into(),
        };
        assert_eq!((expected.encode(), Manifest::decode(&first()).unwrap()), (first(), expected));
        assert!(Manifest::is_sealed_by_header(first().first_chunk().unwrap()));
        assert!(Manifest::decode(b"kindling\x02").unwrap_err().to_string().contains("newer"));
    }

    #[test]
    fn no_file_can_leave_its_directory() {
        assert!(["", "..", "/etc/x", "a/../../b"].iter().all(|name| !is_inside(name)));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn a_changed_byte_never_gives_an_extent_outside_its_chunk(at in 0..first().len(), byte: u8) {
            let mut bytes = first();
            bytes[at] = byte;
            if let Ok(it) = Manifest::decode(&bytes) {
                for extent in it.files.values().flat_map(|file| &file.extents) {
                    prop_assert!(extent.at + extent.len <= it.chunks[extent.chunk as usize].len);
                }
            }
        }
    }
}
