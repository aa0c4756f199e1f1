//! Runs of whole batches in memory, and the slices of them that a reader gets.

use bytes::Bytes;
use smallvec::SmallVec;

use crate::ids::{Offset, Position};
use crate::record::batches;

/// Adjacent batches of one segment: all that the log holds from `start` up to `end`.
#[derive(Clone)]
pub struct Chunk {
    pub start: Offset,
    pub end: Offset,
    pub segment: Offset,
    pub position: Position,
    pub bytes: Bytes,
}

impl Chunk {
    pub fn end_position(&self) -> Position {
        self.position + self.bytes.len()
    }

    /// The batches from the one that holds `from` that lie below `until` and fit into `room`, and
    /// the offset after them. With `at_least_one` the first batch need not fit.
    pub fn slice(
        &self,
        from: Offset,
        until: Offset,
        room: usize,
        at_least_one: bool,
    ) -> (Bytes, Offset) {
        if from == self.start && self.end <= until && self.bytes.len() <= room {
            return (self.bytes.clone(), self.end);
        }
        let (mut skipped, mut taken, mut next) = (0, 0, from);
        for batch in batches(&self.bytes) {
            let header = batch.header();
            let fits = taken + header.size() <= room || (at_least_one && taken == 0);
            if header.next_offset() <= from {
                skipped += header.size();
            } else if fits && header.next_offset() <= until {
                taken += header.size();
                next = header.next_offset();
            } else {
                // A reader whose `until` lies in a gap must get there.
                let next = if header.base_offset() >= until { until } else { next };
                return (self.bytes.slice(skipped..skipped + taken), next);
            }
        }
        (self.bytes.slice(skipped..), self.end)
    }
}

/// Whole batches in log order, in parts that each hold whole batches and share the log's memory.
#[derive(Clone, Debug, Default)]
pub struct Records {
    parts: SmallVec<[Bytes; 1]>,
    bytes: usize,
}

impl Records {
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn parts(&self) -> &[Bytes] {
        &self.parts
    }

    pub(super) fn push(&mut self, part: Bytes) {
        if !part.is_empty() {
            self.bytes += part.len();
            self.parts.push(part);
        }
    }

    /// Keeps the batches that fit into `room`, and with `at_least_one` the first in any case.
    pub fn truncate(&mut self, room: usize, at_least_one: bool) {
        if self.bytes <= room {
            return;
        }
        for part in std::mem::take(self).parts {
            let mut kept = 0;
            for size in batches(&part).map(|batch| batch.header().size()) {
                let before = self.bytes + kept;
                if before + size > room && !(at_least_one && before == 0) {
                    return self.push(part.slice(..kept));
                }
                kept += size;
            }
            self.push(part);
        }
    }
}
