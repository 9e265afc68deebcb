//! The pages that a guest has given back through its balloon. From then on they read as zeros, and
//! not as the snapshot has them.

use std::ops::Range;

use super::PAGE_BYTES;

/// One bit for each page of the memory file, up to the last that was removed.
#[derive(Default)]
pub struct Removed(Vec<u64>);

impl Removed {
    pub fn add(&mut self, range: Range<u64>) {
        let pages = range.start / PAGE_BYTES..range.end.div_ceil(PAGE_BYTES);
        self.0.resize(self.0.len().max(pages.end.div_ceil(64) as usize), 0);
        pages.for_each(|page| self.0[page as usize / 64] |= 1 << (page % 64));
    }

    pub fn has(&self, offset: u64) -> bool {
        let page = offset / PAGE_BYTES;
        self.0.get(page as usize / 64).is_some_and(|word| word >> (page % 64) & 1 == 1)
    }

    /// The largest part of `block` around the page at `offset` that is either all removed, or not
    /// removed at all.
    pub fn uniform_part(&self, block: Range<u64>, offset: u64) -> Range<u64> {
        let (mut part, is_removed) = (offset..offset + PAGE_BYTES, self.has(offset));
        while part.start > block.start && self.has(part.start - PAGE_BYTES) == is_removed {
            part.start -= PAGE_BYTES;
        }
        while part.end < block.end && self.has(part.end) == is_removed {
            part.end += PAGE_BYTES;
        }
        part
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_block_is_cut_where_removed_pages_begin_and_end() {
        let (mut removed, pages) =
            (Removed::default(), |from: u64, to: u64| from * 4096..to * 4096);
        removed.add(pages(62, 66));
        let parts = [60, 63, 70].map(|page| removed.uniform_part(pages(56, 72), page * 4096));
        assert_eq!(parts, [pages(56, 62), pages(62, 66), pages(66, 72)]);
        assert_eq!([61, 62, 65, 66].map(|it| removed.has(it * 4096)), [false, true, true, false]);
    }
}
