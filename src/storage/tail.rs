//! The batches of one log that are not yet in its segment files.

use std::collections::VecDeque;
use std::ops::Range;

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

/// Where batches go in their log. A gap before them counts as theirs.
#[derive(Clone, Copy, Default)]
pub struct Place {
    pub start: Offset,
    pub end: Offset,
    pub segment: Offset,
    pub position: Position,
}

impl Place {
    fn holding(self, bytes: Bytes) -> Chunk {
        let Self { start, end, segment, position } = self;
        Chunk { start, end, segment, position, bytes }
    }
}

impl Tail {
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Adds a batch, and stamps it with its offset and epoch. A large one is taken, and a small one
    /// copied: letting go of it at once would wait for that copy to reach memory.
    pub fn push(&mut self, batch: &mut Bytes, place: Place, epoch: LeaderEpoch) {
        if batch.len() >= CHUNK_BYTES {
            // Copies only if something else shares the batch's allocation.
            let mut own = BytesMut::from(std::mem::take(batch));
            record::stamp(&mut own, place.start, epoch);
            self.push_stamped(own.freeze(), place);
        } else {
            record::stamp(self.pack(batch, place), place.start, epoch);
        }
    }

    /// Adds adjacent batches of one segment as they are.
    pub fn push_stamped(&mut self, batches: Bytes, place: Place) {
        if batches.len() >= CHUNK_BYTES {
            self.seal();
            self.bytes += batches.len();
            self.sealed.push_back(place.holding(batches));
        } else {
            self.pack(&batches, place);
        }
    }

    /// Returns the copy that it has made in the open chunk.
    fn pack(&mut self, batches: &[u8], place: Place) -> &mut [u8] {
        let size = batches.len();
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
        self.open.extend_from_slice(batches);
        self.bytes += size;
        &mut self.open[at..]
    }

    /// Whether the tail reaches back to `offset`.
    pub fn holds(&self, offset: Offset) -> bool {
        self.first().is_some_and(|(_, first)| first.start <= offset)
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

    /// The first chunks, as far as they belong to `segment`, lie below `end`, and until they reach
    /// `enough_bytes`.
    pub fn front(
        &mut self,
        segment: Offset,
        end: Offset,
        enough_bytes: usize,
    ) -> impl Iterator<Item = &Chunk> {
        if self.open_place.end <= end {
            self.seal();
        }
        let mut bytes = 0;
        self.sealed.iter().take_while(move |chunk| {
            let wanted = chunk.segment == segment && chunk.end <= end && bytes < enough_bytes;
            bytes += chunk.bytes.len();
            wanted
        })
    }

    /// The segment and offsets of the first chunk.
    pub fn first(&self) -> Option<(Offset, Range<Offset>)> {
        let Place { segment, start, end, .. } = self.open_place;
        let sealed = self.sealed.front().map(|chunk| (chunk.segment, chunk.start..chunk.end));
        (self.bytes > 0).then(|| sealed.unwrap_or((segment, start..end)))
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

    /// Has the next batch begin a chunk.
    pub fn seal(&mut self) {
        if !self.open.is_empty() {
            self.sealed.push_back(self.open_place.holding(self.open.split().freeze()));
        }
    }
}
