//! One file's bytes: those that a process sees, and those that a power cut is sure to leave.

use std::ops::Range;

use super::World;

const SECTOR_BYTES: usize = 512;

#[derive(Default)]
pub struct Contents {
    visible: Sparse,
    durable: Sparse,
    unflushed_writes: Vec<Range<usize>>,
    /// The sizes that the file has had since the durable one. They reach the disk in this order.
    unflushed_sizes: Vec<usize>,
}

impl Contents {
    pub fn size(&self) -> usize {
        self.visible.size
    }

    pub fn read(&self, range: Range<usize>) -> Vec<u8> {
        self.visible.read(range)
    }

    pub fn resize(&mut self, size: usize) {
        if size != self.size() {
            self.visible.resize(size);
            self.unflushed_sizes.push(size);
        }
    }

    pub fn write(&mut self, position: usize, bytes: &[u8]) {
        let end = position + bytes.len();
        self.resize(self.size().max(end));
        self.visible.write(position, bytes);
        self.unflushed_writes.push(position..end);
    }

    /// Flushes one write, and the size only if reading it back depends on that.
    pub fn flush_range(&mut self, range: Range<usize>) {
        if self.unflushed_sizes.iter().chain([&self.durable.size]).any(|&size| size < range.end) {
            self.land_sizes(self.unflushed_sizes.len());
        }
        self.unflushed_writes.retain(|write| *write != range);
        self.land(range);
    }

    pub fn flush(&mut self) {
        self.land_sizes(self.unflushed_sizes.len());
        std::mem::take(&mut self.unflushed_writes).into_iter().for_each(|write| self.land(write));
    }

    /// What a process sees now, all of it flushed.
    pub fn copy(&self) -> Self {
        Self { visible: self.visible.clone(), durable: self.visible.clone(), ..Self::default() }
    }

    /// Flushes nothing. Where the byte is yet to be flushed, the old one is damaged as well.
    pub fn flip(&mut self, position: usize, bits: u8) {
        for view in [&mut self.visible, &mut self.durable] {
            view.bytes.get_mut(position).into_iter().for_each(|byte| *byte ^= bits);
        }
    }

    pub fn cut_power(&mut self, world: &World) {
        if self.unflushed_writes.is_empty() && self.unflushed_sizes.is_empty() {
            return;
        }
        self.land_sizes(world.between(0..=self.unflushed_sizes.len()));
        for write in std::mem::take(&mut self.unflushed_writes) {
            let landing_percent = world.pick(&[0, 50, 90, 99, 100]);
            for sector in write.start / SECTOR_BYTES..write.end.div_ceil(SECTOR_BYTES) {
                if world.between(1..=100) <= landing_percent {
                    self.land(sector * SECTOR_BYTES..(sector + 1) * SECTOR_BYTES);
                }
            }
        }
        self.unflushed_sizes.clear();
        self.visible = self.durable.clone();
    }

    fn land_sizes(&mut self, count: usize) {
        self.unflushed_sizes.drain(..count).for_each(|size| self.durable.resize(size));
    }

    fn land(&mut self, range: Range<usize>) {
        let bytes = self.visible.read(range.start..range.end.min(self.durable.size));
        self.durable.write(range.start, &bytes);
    }
}

/// Bytes, and then zeros that take no memory.
#[derive(Clone, Default)]
struct Sparse {
    bytes: Vec<u8>,
    size: usize,
}

impl Sparse {
    fn read(&self, range: Range<usize>) -> Vec<u8> {
        let mut read = vec![0; range.end.min(self.size).saturating_sub(range.start)];
        let stored = self.bytes.get(range.start..).unwrap_or_default();
        let count = stored.len().min(read.len());
        read[..count].copy_from_slice(&stored[..count]);
        read
    }

    fn write(&mut self, position: usize, bytes: &[u8]) {
        let is_blank = |part: &[u8]| *part == [0; SECTOR_BYTES][..part.len()];
        let adds_zeros = position >= self.bytes.len() && bytes.chunks(SECTOR_BYTES).all(is_blank);
        if !adds_zeros {
            self.bytes.extend_from_slice(&vec![0; position.saturating_sub(self.bytes.len())]);
            let (over, beyond) = bytes.split_at(bytes.len().min(self.bytes.len() - position));
            self.bytes[position..][..over.len()].copy_from_slice(over);
            self.bytes.extend_from_slice(beyond);
        }
    }

    fn resize(&mut self, size: usize) {
        self.bytes.truncate(size);
        self.size = size;
    }
}
