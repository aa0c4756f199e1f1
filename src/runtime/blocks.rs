//! Memory that direct I/O can use.

use std::mem::MaybeUninit;
use std::ops::{Deref, DerefMut};

use bytes::{BufMut, BytesMut};

/// Direct writes begin and end on multiples of this, which suits every common device.
pub const BLOCK_BYTES: usize = 4096;

/// Bytes that begin on a block's boundary in memory.
pub struct Blocks(BytesMut);

impl Blocks {
    /// Has room for `bytes` and their padding, and never grows.
    pub fn with_room(bytes: usize) -> Self {
        let mut memory = BytesMut::with_capacity(bytes.next_multiple_of(BLOCK_BYTES) + BLOCK_BYTES);
        Self(memory.split_off(memory.as_ptr().align_offset(BLOCK_BYTES)))
    }

    pub fn zeros(bytes: usize) -> Self {
        let mut blocks = Self::with_room(bytes);
        blocks.0.put_bytes(0, bytes);
        blocks
    }

    pub fn put(&mut self, bytes: &[u8]) {
        assert!(bytes.len() <= self.room().len(), "growing would lose the alignment");
        self.0.extend_from_slice(bytes);
    }

    /// Fills the last block with zeros.
    pub fn pad(&mut self) {
        self.0.resize(self.len().next_multiple_of(BLOCK_BYTES), 0);
    }

    pub(super) fn room(&mut self) -> &mut [MaybeUninit<u8>] {
        self.0.spare_capacity_mut()
    }

    pub(super) fn into_inner(self) -> BytesMut {
        self.0
    }
}

impl Deref for Blocks {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.0
    }
}

impl DerefMut for Blocks {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn padded_blocks_are_aligned_at_both_ends() {
        for bytes in [1, 4095, 4096, 4097, 1 << 20] {
            let mut blocks = Blocks::with_room(bytes);
            blocks.put(&vec![7; bytes]);
            blocks.pad();
            assert_eq!(blocks.as_ptr().addr() % BLOCK_BYTES, 0);
            assert_eq!(blocks.len(), bytes.next_multiple_of(BLOCK_BYTES));
            assert!(blocks[bytes..].iter().all(|&byte| byte == 0));
        }
    }
}
