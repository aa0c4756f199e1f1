//! One read from a segment file: which bytes to ask for, and which of them to believe.
//!
//! No checksum covers a batch's base offset or its epoch. The offset must follow from the batch
//! before it, unless the index names it, and the epoch from the log's history.

use std::ops::Range;

use super::log::LogState;
use super::segment::Lookup;
use super::summary::Summary;
use crate::ids::{Offset, Position};
use crate::record::Batch;

pub struct Window {
    pub segment: Offset,
    pub start: Position,
    pub end: Position,
    pub segment_end: Offset,
    /// Whether it reaches the end of its segment.
    pub is_last: bool,
    /// From this offset on, a read begins at a later entry of the index.
    pub interval_end: Offset,
    /// Where the batches before the window end, unless the first one is in `indexed`.
    follows: Offset,
    /// The last offset and the position of each batch that need not follow the one before it.
    indexed: Vec<(Offset, Position)>,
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
        let (start, follows, first) = match (place, lookup.floor(offset)) {
            (Some((base, start)), _) if base == segment.base => (start, offset, None),
            (_, floor) => (floor.map_or(Position(0), |it| it.1), segment.base, floor),
        };
        let end =
            lookup.read_end(start, offset, bytes).min(log.written_size(segment.base, segment.size));
        let segment_end = log.summary.segment_end(log.summary.segment_index(segment.base));
        Self {
            segment: segment.base,
            start,
            end,
            segment_end,
            is_last: end == segment.size,
            interval_end: lookup.ceiling(offset).map_or(segment_end, |(last, _)| last + 1),
            follows,
            indexed: match segment.has_gaps {
                true => lookup.entries_within(start..end).collect(),
                false => Vec::from_iter(first),
            },
        }
    }

    /// Where in `bytes` the intact batches from the one that holds `offset` lie, and the offset
    /// after them.
    pub fn intact_batches(
        &self,
        bytes: &[u8],
        offset: Offset,
        log: &Summary,
    ) -> (Range<usize>, Offset) {
        let (mut intact, mut next) = (0..0, self.follows);
        let mut indexed = self.indexed.iter().peekable();
        let mut skipped = None;
        while let Ok(batch) = Batch::parse(&bytes[intact.end..]) {
            let header = batch.header();
            let is_in_place = match indexed.next_if(|(_, at)| *at == self.start + intact.end) {
                Some(&(last, _)) => header.last_offset() == last,
                None => header.base_offset() == next && header.next_offset() <= self.segment_end,
            };
            let wanted = header.next_offset() > offset;
            let is_sound = || log.confirms_epoch(header) && batch.verify_checksum().is_ok();
            if !is_in_place || (wanted && !is_sound()) {
                break;
            }
            intact.end += header.size();
            next = header.next_offset();
            if !wanted {
                (intact.start, skipped) = (intact.end, Some(batch));
            }
        }
        // Where `offset` seems to lie in a gap, a damaged header may have disowned it.
        if let Some(skipped) = skipped
            && Batch::parse(&bytes[intact.clone()])
                .ok()
                .is_none_or(|it| it.header().base_offset() > offset)
            && skipped.verify_checksum().is_err()
        {
            let position = intact.start - skipped.header().size();
            return (position..position, offset);
        }
        (intact, next)
    }
}
