//! Stored bytes: a part of a file, its digest, and its compression.

use std::fmt;
use std::fs::File;
use std::io::{self, BufReader, Read, Write};
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use anyhow::{Error, Result, bail, ensure};
use serde::{Deserialize, Serialize};
use sha2::{Digest as _, Sha256};

/// The limit on a manifest or a config.
pub const MAX_JSON_BYTES: usize = 4 << 20;

const BUFFER_BYTES: usize = 128 * 1024;

/// The memory limit for xz, equal to zstd's default window limit.
const MAX_WINDOW_KIB: u32 = 128 * 1024;

/// A byte range of a file. Each clone has its own read position.
#[derive(Clone)]
pub struct Blob {
    file: Arc<File>,
    offset: u64,
    pub len: u64,
}

impl Blob {
    pub fn new(file: File) -> io::Result<Self> {
        Ok(Self { len: file.metadata()?.len(), file: file.into(), offset: 0 })
    }

    pub(crate) fn part(&self, offset: u64, len: u64) -> Result<Self> {
        ensure!(offset.saturating_add(len) <= self.len, "the archive is cut short");
        Ok(Self { file: self.file.clone(), offset: self.offset + offset, len })
    }

    pub fn buffered(&self) -> impl Read + use<> {
        BufReader::with_capacity(BUFFER_BYTES, self.clone())
    }

    pub fn digest(&self) -> io::Result<Digest> {
        let mut hashing = Hashing::new(io::sink());
        io::copy(&mut self.buffered(), &mut hashing).map(|_| hashing.finish())
    }

    pub fn is_compressed(&self) -> bool {
        compression(self).is_some()
    }

    /// Reads the whole blob into memory. For a manifest or another small file.
    pub(crate) fn bytes(&self) -> Result<Vec<u8>> {
        ensure!(self.len <= MAX_JSON_BYTES as u64, "it is over 4 MiB");
        let mut bytes = Vec::new();
        Ok(self.clone().read_to_end(&mut bytes).map(|_| bytes)?)
    }
}

impl Read for Blob {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let room = self.len.min(buffer.len() as u64) as usize;
        let len = self.file.read_at(&mut buffer[..room], self.offset)?;
        (self.offset, self.len) = (self.offset + len as u64, self.len - len as u64);
        Ok(len)
    }
}

enum Compression {
    Gzip,
    Zstd,
    Xz,
    Bzip2,
}

/// Detects the compression from the first bytes, since media types are often wrong.
fn compression(blob: &Blob) -> Option<Compression> {
    let mut start = [0; 6];
    blob.clone().read_exact(&mut start).ok()?;
    match start {
        [0x1f, 0x8b, ..] => Some(Compression::Gzip),
        [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => {
            Some(Compression::Zstd)
        }
        [0xfd, b'7', b'z', b'X', b'Z', 0] => Some(Compression::Xz),
        [b'B', b'Z', b'h', b'1'..=b'9', 0x31, 0x41] => Some(Compression::Bzip2),
        _ => None,
    }
}

/// Writes the blob out, decompressed if it is compressed.
pub fn decompress(blob: &Blob, out: &mut dyn Write) -> Result<()> {
    let (mut reader, mut buffer) = (reader(blob)?, vec![0; BUFFER_BYTES]);
    loop {
        match reader.read(&mut buffer) {
            Ok(0) => return Ok(()),
            Ok(len) => out.write_all(&buffer[..len])?,
            Err(error) => bail!("its compressed data is damaged: {error}"),
        }
    }
}

pub(crate) fn reader(blob: &Blob) -> io::Result<Box<dyn Read>> {
    let raw = blob.buffered();
    Ok(match compression(blob) {
        Some(Compression::Gzip) => Box::new(flate2::read::MultiGzDecoder::new(raw)),
        Some(Compression::Zstd) => Box::new(zstd::Decoder::new(raw)?),
        Some(Compression::Xz) => {
            Box::new(lzma_rust2::XzReader::new_mem_limit(raw, true, MAX_WINDOW_KIB))
        }
        Some(Compression::Bzip2) => Box::new(bzip2::read::MultiBzDecoder::new(raw)),
        None => Box::new(raw),
    })
}

/// A SHA-256, in hex.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct Digest(String);

impl Digest {
    pub fn of(bytes: impl AsRef<[u8]>) -> Self {
        Self(hex::encode(Sha256::digest(bytes)))
    }

    pub fn hex(&self) -> &str {
        &self.0
    }

    pub fn check(&self, found: &Self) -> Result<()> {
        ensure!(self == found, "its digest is wrong: it should be {self}, and is {found}");
        Ok(())
    }
}

impl TryFrom<String> for Digest {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        let is_hex = |hex: &str| hex.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'));
        match text.strip_prefix("sha256:") {
            Some(hex) if hex.len() == 64 && is_hex(hex) => Ok(Self(hex.into())),
            _ => bail!("{text:?} is not \"sha256:\" and 64 hex digits"),
        }
    }
}

impl fmt::Display for Digest {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "sha256:{}", self.0)
    }
}

/// A writer that forwards bytes and computes their digest.
pub struct Hashing<W>(W, Sha256);

impl<W> Hashing<W> {
    pub fn new(out: W) -> Self {
        Self(out, Sha256::new())
    }

    pub fn finish(self) -> Digest {
        Digest(hex::encode(self.1.finalize()))
    }
}

impl<W: Write> Write for Hashing<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.write(bytes).inspect(|len| self.1.update(&bytes[..*len]))
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}
