//! The batches of one log that are not yet in its segment files.

use std::collections::VecDeque;

use bytes::{Bytes, BytesMut};

use super::chunk::Chunk;
use crate::ids::{LeaderEpoch, Offset, Position};
use crate::record;

/// Smaller batches are copied together into chunks of up to this size. A larger one is a chunk.
const CHUNK_BYTES: usize = 32 << 10;

#[derive(Default)]
pub struct Tail {
    sealed: VecDeque<Chunk>,
    /// Follows the sealed chunks, and can still grow.
    open: BytesMut,
    /// Describes `open` while that is not empty.
    open_place: Place,
    bytes: usize,
}

/// Where a batch goes in its log.
#[derive(Clone, Copy, Default)]
pub struct Place {
    pub start: Offset,
    pub end: Offset,
    pub segment: Offset,
    pub position: Position,
}

impl Place {
    fn holding(self, bytes: BytesMut) -> Chunk {
        let Self { start, end, segment, position } = self;
        Chunk { start, end, segment, position, bytes: bytes.freeze() }
    }
}

impl Tail {
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Adds a batch, and stamps it with its offset and epoch.
    pub fn push(&mut self, batch: Bytes, place: Place, epoch: LeaderEpoch) {
        let size = batch.len();
        if size >= CHUNK_BYTES {
            self.seal();
            // Copies only if something else shares the batch's allocation.
            let mut own = BytesMut::from(batch);
            record::stamp(&mut own, place.start, epoch);
            self.sealed.push_back(place.holding(own));
        } else {
            if self.open.capacity() - self.open.len() < size {
                self.seal();
                // Doubling keeps the slack of a quiet partition in proportion to its data.
                self.open = BytesMut::with_capacity(self.bytes.clamp(size, CHUNK_BYTES));
            } else if self.open_place.segment != place.segment {
                self.seal();
            }
            let at = self.open.len();
            if at == 0 {
                self.open_place = place;
            }
            self.open_place.end = place.end;
            self.open.extend_from_slice(&batch);
            record::stamp(&mut self.open[at..], place.start, epoch);
        }
        self.bytes += size;
    }

    /// Whether the tail reaches back to `offset`.
    pub fn holds(&self, offset: Offset) -> bool {
        let start = self.sealed.front().map_or(self.open_place.start, |chunk| chunk.start);
        self.bytes > 0 && start <= offset
    }

    /// The chunk that holds `offset`, which must be below the log's end.
    pub fn chunk_at(&mut self, offset: Offset) -> Option<&Chunk> {
        if offset >= self.open_place.start {
            self.seal();
        }
        let index = self.sealed.partition_point(|chunk| chunk.end <= offset);
        self.sealed.get(index).filter(|chunk| chunk.start <= offset)
    }

    /// Passes the last `bytes` bytes to `sink`, in order.
    pub fn copy_last(&self, bytes: usize, mut sink: impl FnMut(&[u8])) {
        let (mut first, mut covered) = (self.sealed.len(), self.open.len());
        while covered < bytes {
            first -= 1;
            covered += self.sealed[first].bytes.len();
        }
        let mut surplus = covered - bytes;
        for part in self.sealed.range(first..).map(|chunk| &chunk.bytes[..]).chain([&*self.open]) {
            sink(&part[std::mem::take(&mut surplus)..]);
        }
    }

    /// The first chunks, as far as they belong to `segment` and until they reach `enough_bytes`.
    pub fn front(&mut self, segment: Offset, enough_bytes: usize) -> impl Iterator<Item = &Chunk> {
        self.seal();
        let mut bytes = 0;
        self.sealed.iter().take_while(move |chunk| {
            let wanted = chunk.segment == segment && bytes < enough_bytes;
            bytes += chunk.bytes.len();
            wanted
        })
    }

    /// Takes the first chunk if it lies below `end`. An emptied tail holds no memory.
    pub fn pop_below(&mut self, end: Offset) -> Option<Chunk> {
        let chunk = self.sealed.pop_front_if(|chunk| chunk.end <= end)?;
        self.bytes -= chunk.bytes.len();
        if self.bytes == 0 {
            *self = Self::default();
        }
        Some(chunk)
    }

    fn seal(&mut self) {
        if !self.open.is_empty() {
            self.sealed.push_back(self.open_place.holding(self.open.split()));
        }
    }
}
