//! What a log consists of, as a checkpoint records it.
//!
//! The encoding names no fields. Any change to [`Summary`], or to a type within it, is a new format.

use serde::{Deserialize, Serialize};

use super::config::LogConfig;
use super::producers::Producers;
use super::segment::Segment;
use crate::ids::{LeaderEpoch, Offset, PartitionId};
use crate::record::BatchHeader;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Summary {
    pub id: PartitionId,
    /// Journal entries of another generation belong to a tail that was cut, and never replay.
    pub generation: u32,
    pub start: Offset,
    pub end: Offset,
    /// Never empty. The last one takes appends.
    pub segments: Vec<Segment>,
    /// Each leader epoch that has batches here, and the offset of its first.
    pub epochs: Vec<(LeaderEpoch, Offset)>,
    pub producers: Producers,
    /// Compaction has left no key twice below this offset.
    pub clean_until: Offset,
    /// When the first of the tombstones there may go.
    pub tombstones_due_ms: Option<i64>,
    /// Set once the files were found corrupt: the offset that they must reach to count as whole.
    pub damaged_below: Option<Offset>,
}

impl Summary {
    pub fn new(id: PartitionId, start: Offset) -> Self {
        Self {
            id,
            generation: 0,
            start,
            end: start,
            segments: vec![Segment::new(start)],
            epochs: Vec::new(),
            producers: Producers::default(),
            clean_until: start,
            tombstones_due_ms: None,
            damaged_below: None,
        }
    }

    pub fn active(&self) -> &Segment {
        self.segments.last().expect("a log has a segment")
    }

    pub fn active_mut(&mut self) -> &mut Segment {
        self.segments.last_mut().expect("a log has a segment")
    }

    /// The place in `segments` of the one that would hold `offset`.
    pub fn segment_index(&self, offset: Offset) -> usize {
        self.segments.partition_point(|segment| segment.base <= offset).saturating_sub(1)
    }

    pub fn segment(&self, base: Offset) -> Option<&Segment> {
        Some(&self.segments[self.segment_index(base)]).filter(|segment| segment.base == base)
    }

    pub fn segment_mut(&mut self, base: Offset) -> Option<&mut Segment> {
        let index = self.segment_index(base);
        Some(&mut self.segments[index]).filter(|segment| segment.base == base)
    }

    /// The offset below which the segment at `index` holds the log.
    pub fn segment_end(&self, index: usize) -> Offset {
        self.segments.get(index + 1).map_or(self.end, |next| next.base)
    }

    pub fn roll(&mut self, base: Offset) {
        self.active_mut().index_peak();
        self.segments.push(Segment::new(base));
        self.end = base;
    }

    /// Rolls if that leaves nothing of the active segment, so that it too can be dropped.
    pub fn raise_start(&mut self, start: Offset) {
        self.start = start;
        if start == self.end && !self.active().is_empty() {
            self.roll(start);
        }
        let begun = self.epochs.partition_point(|&(_, first)| first <= start);
        self.epochs.drain(..begun.saturating_sub(1));
    }

    /// Accounts for a stamped batch at the end of the active segment.
    pub fn push(&mut self, batch: &BatchHeader, config: &LogConfig, now_ms: i64) {
        self.active_mut().has_gaps |= batch.base_offset() != self.end;
        self.active_mut().push(batch, config.index_interval_bytes, now_ms);
        if self.epochs.last().is_none_or(|&(epoch, _)| epoch != batch.leader_epoch()) {
            self.epochs.push((batch.leader_epoch(), batch.base_offset()));
        }
        self.producers.record(batch, now_ms);
        self.end = batch.next_offset();
    }
}
