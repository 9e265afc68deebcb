//! Splits a QEMU state file that holds the guest's memory into a memory file and the rest, so that
//! many VMs can map the memory and share it.
//!
//! The state file is QEMU's migration stream. Its first section is the memory: a list of blocks,
//! and then pages. The result is the same stream without the pages of the guest's main block.

use std::fs::{File, Permissions};
use std::io::{self, BufRead, BufReader, BufWriter, Seek, SeekFrom, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use kindling_snapfs::pages::PAGE_BYTES;

use crate::qemu::MEMORY_BLOCK;

/// How the memory's section begins: its name, its instance, and its version.
const SECTION_NAME: &[u8] = b"\x03ram\0\0\0\0\0\0\0\x04";

const SECTION_PART: u8 = 2;
const SECTION_END: u8 = 3;
const COMMAND: u8 = 8;

/// A record begins with a page's offset, whose low bits are these flags.
const ZERO_PAGE: u64 = 0x02;
const BLOCK_LIST: u64 = 0x04;
const PAGE: u64 = 0x08;
const END_OF_PART: u64 = 0x10;
const SAME_BLOCK: u64 = 0x20;

const BUFFER_BYTES: usize = 1 << 20;

/// Writes two new read-only files. This blocks.
pub fn split_qemu_state(whole: &Path, memory_mib: u32, memory: &Path, state: &Path) -> Result<()> {
    let run = || {
        let [memory, state] = [File::create_new(memory)?, File::create_new(state)?];
        let memory_bytes = u64::from(memory_mib) << 20;
        memory.set_len(memory_bytes)?;
        let mut splitter = Splitter {
            whole: BufReader::with_capacity(BUFFER_BYTES, File::open(whole)?),
            memory: BufWriter::with_capacity(BUFFER_BYTES, &memory),
            state: BufWriter::new(&state),
            memory_bytes,
            written_to: 0,
            is_main_block: false,
        };
        splitter.run()?;
        let read_only = |file: &File| file.set_permissions(Permissions::from_mode(0o444));
        anyhow::Ok(read_only(&memory).and(read_only(&state))?)
    };
    run().context("cannot take the memory out of QEMU's state")
}

struct Splitter<R, W> {
    whole: R,
    memory: W,
    state: W,
    memory_bytes: u64,
    written_to: u64,
    is_main_block: bool,
}

impl<R: BufRead, W: Write + Seek> Splitter<R, W> {
    fn run(&mut self) -> Result<()> {
        let mut start = self.whole.fill_buf()?.windows(SECTION_NAME.len());
        let at = start.position(|it| it == SECTION_NAME).context("it has no section of memory")?;
        self.pass(at + SECTION_NAME.len())?;
        self.split_part()?;
        loop {
            match self.pass(1)?[0] {
                kind @ (SECTION_PART | SECTION_END) => {
                    self.pass(4)?;
                    self.split_part()?;
                    if kind == SECTION_END {
                        break;
                    }
                }
                COMMAND => {
                    let head = self.pass(4)?;
                    self.pass(u16::from_be_bytes([head[2], head[3]]).into())?;
                }
                kind => bail!("a section of kind {kind} comes before the memory's end"),
            }
        }
        io::copy(&mut self.whole, &mut self.state)?;
        Ok(self.memory.flush().and(self.state.flush())?)
    }

    /// Handles records up to the end of a part, and that part's footer.
    fn split_part(&mut self) -> Result<()> {
        let mut page = [0; PAGE_BYTES as usize];
        loop {
            let mut head = [0; 8];
            self.whole.read_exact(&mut head)?;
            let flags = u64::from_be_bytes(head) % PAGE_BYTES;
            let offset = u64::from_be_bytes(head) - flags;
            let contents = match flags & !SAME_BLOCK {
                PAGE => &mut page[..],
                ZERO_PAGE => &mut page[..1],
                BLOCK_LIST => {
                    self.state.write_all(&head)?;
                    self.pass_block_list(offset)?;
                    continue;
                }
                END_OF_PART => {
                    self.state.write_all(&head)?;
                    return self.pass(5).map(drop);
                }
                _ => bail!("a record has the flags {flags:#x}"),
            };
            let mut name = Vec::new();
            if flags & SAME_BLOCK == 0 {
                name = self.read_name()?;
                self.is_main_block = name[1..] == *MEMORY_BLOCK.as_bytes();
            }
            self.whole.read_exact(contents)?;
            if !self.is_main_block {
                self.state.write_all(&[&head, &name[..], contents].concat())?;
            } else if flags & PAGE != 0 {
                self.write_page(offset, contents)?;
            }
        }
    }

    /// A paused guest's pages come once each, so a page of zeros can stay a hole.
    fn write_page(&mut self, offset: u64, page: &[u8]) -> Result<()> {
        ensure!(offset < self.memory_bytes, "a page lies outside the guest");
        if offset != self.written_to {
            self.memory.seek(SeekFrom::Start(offset))?;
        }
        self.written_to = offset + PAGE_BYTES;
        Ok(self.memory.write_all(page)?)
    }

    /// Each block has a name, a length and an address. The lengths add up to `total_bytes`.
    fn pass_block_list(&mut self, mut total_bytes: u64) -> Result<()> {
        while total_bytes > 0 {
            let name = self.read_name()?;
            self.state.write_all(&name)?;
            let len = u64::from_be_bytes(self.pass(16)?[..8].try_into()?);
            total_bytes = total_bytes.checked_sub(len).context("its blocks do not add up")?;
        }
        Ok(())
    }

    /// The result begins with the name's length.
    fn read_name(&mut self) -> Result<Vec<u8>> {
        let mut name = vec![0];
        self.whole.read_exact(&mut name)?;
        name.resize(1 + usize::from(name[0]), 0);
        Ok(self.whole.read_exact(&mut name[1..]).map(|()| name)?)
    }

    /// Copies bytes to the new state, and returns them.
    fn pass(&mut self, len: usize) -> Result<Vec<u8>> {
        let mut bytes = vec![0; len];
        self.whole.read_exact(&mut bytes)?;
        Ok(self.state.write_all(&bytes).map(|()| bytes)?)
    }
}

#[cfg(test)]
mod tests {
    use std::io::Cursor;

    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    /// A stream with a main block of two pages, and another block of one.
    fn stream(has_main_pages: bool) -> Vec<u8> {
        let number = |value: u64| value.to_be_bytes().to_vec();
        let end = [number(END_OF_PART), b"\x7e\0\0\0\x02".into()].concat();
        let main = [
            [number(ZERO_PAGE), b"\x03ram\0".into()].concat(),
            [number(4096 | PAGE | SAME_BLOCK), vec![7; 4096]].concat(),
        ];
        let parts = [
            [b"QEVM...", SECTION_NAME, &number((3 * 4096) | BLOCK_LIST)].concat(),
            [b"\x03ram".into(), number(8192), number(0)].concat(),
            [b"\x03rom".into(), number(4096), number(0), end.clone()].concat(),
            b"\x02\0\0\0\x02".into(),
            if has_main_pages { main.concat() } else { Vec::new() },
            [number(PAGE), b"\x03rom".into(), vec![9; 4096], end.clone()].concat(),
            [b"\x08\0\x0b\0\0\x03\0\0\0\x02".into(), end, b"devices".into()].concat(),
        ];
        parts.concat()
    }

    fn split(whole: &[u8]) -> Result<(Vec<u8>, Vec<u8>)> {
        let (memory, state) = (Cursor::new(vec![0; 8192]), Cursor::default());
        let (memory_bytes, written_to, is_main_block) = (8192, 0, false);
        let mut it = Splitter { whole, memory, state, memory_bytes, written_to, is_main_block };
        it.run().map(|()| (it.memory.into_inner(), it.state.into_inner()))
    }

    #[test]
    fn only_the_main_blocks_pages_are_taken_out() {
        let (memory, state) = split(&stream(true)).unwrap();
        assert_eq!((memory, state), ([[0; 4096], [7; 4096]].concat(), stream(false)));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn a_damaged_stream_never_grows_the_memory(at in 0..140usize, byte: u8, cut in 0..9000usize) {
            let mut whole = stream(true);
            whole[at] = byte;
            for whole in [&whole[..], &whole[..cut.min(whole.len())]] {
                prop_assert!(split(whole).ok().is_none_or(|(memory, _)| memory.len() == 8192));
            }
        }
    }
}
