//! One read from a segment file: which bytes to ask for, and which of them to believe.

use std::ops::Range;

use super::log::LogState;
use super::segment::Lookup;
use crate::ids::{Offset, Position};
use crate::record::{Batch, BatchHeader};

#[derive(Clone, Copy)]
pub struct Window {
    pub segment: Offset,
    pub start: Position,
    pub end: Position,
    pub segment_end: Offset,
    /// Whether it reaches the end of its segment.
    pub is_last: bool,
    has_gaps: bool,
    first_batch: Anchor,
}

/// What is known of a batch from elsewhere.
#[derive(Clone, Copy)]
enum Anchor {
    Follows(Offset),
    EndsAt(Offset),
    /// It is the first of a segment with gaps, whose base may lie within it.
    EndsAfter(Offset),
}

impl Window {
    /// About `bytes` from the batch that holds `offset`. `place` is the segment and position at which
    /// the batches before `offset` end, if that is known.
    pub fn plan(
        log: &LogState,
        lookup: &Lookup<'_>,
        offset: Offset,
        place: Option<(Offset, Position)>,
        bytes: usize,
    ) -> Self {
        let segment = lookup.segment;
        let (start, first_batch) = match (place, lookup.floor(offset)) {
            (Some((base, start)), _) if base == segment.base => (start, Anchor::Follows(offset)),
            (_, Some((last, start))) => (start, Anchor::EndsAt(last)),
            _ if segment.has_gaps => (Position(0), Anchor::EndsAfter(segment.base)),
            _ => (Position(0), Anchor::Follows(segment.base)),
        };
        let end =
            lookup.read_end(start, offset, bytes).min(log.written_size(segment.base, segment.size));
        Self {
            segment: segment.base,
            start,
            end,
            segment_end: log.summary.segment_end(log.summary.segment_index(segment.base)),
            is_last: end == segment.size,
            has_gaps: segment.has_gaps,
            first_batch,
        }
    }

    /// Where in `bytes` the intact batches from the one that holds `offset` lie, and the offset
    /// after them.
    pub fn intact_batches(&self, bytes: &[u8], offset: Offset) -> (Range<usize>, Offset) {
        let (mut intact, mut anchor, mut next) = (0..0, self.first_batch, self.segment);
        while let Ok(batch) = Batch::parse(&bytes[intact.end..]) {
            let header = batch.header();
            let wanted = header.next_offset() > offset;
            if !self.is_in_place(header, anchor) || (wanted && batch.verify_checksum().is_err()) {
                break;
            }
            intact.end += header.size();
            next = header.next_offset();
            anchor = Anchor::Follows(next);
            if !wanted {
                intact.start = intact.end;
            }
        }
        (intact, next)
    }

    /// No checksum covers a batch's base offset.
    fn is_in_place(&self, batch: &BatchHeader, anchor: Anchor) -> bool {
        batch.next_offset() <= self.segment_end
            && match anchor {
                Anchor::EndsAt(last) => batch.last_offset() == last,
                Anchor::EndsAfter(base) => batch.next_offset() > base,
                Anchor::Follows(end) if self.has_gaps => batch.base_offset() >= end,
                Anchor::Follows(end) => batch.base_offset() == end,
            }
    }
}
