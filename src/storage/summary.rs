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
    /// Each leader epoch that has had batches here, and the offset at which it begins.
    pub epochs: Vec<(LeaderEpoch, Offset)>,
    pub producers: Producers,
    /// Compaction has left no key twice below this offset.
    pub clean_until: Offset,
    /// When the first of the tombstones there may go.
    pub tombstones_due_ms: Option<i64>,
    /// Set once the files were found corrupt: the offset that they must reach to count as whole.
    /// In a cluster it stays until the replica has given up its claim.
    pub damaged_below: Option<Offset>,
    /// The high watermark at the last checkpoint.
    pub watermark: Offset,
    pub holes: Holes,
    /// The log has been cut, and its files may still hold more. None of that counts.
    pub is_cut: bool,
}

/// What compaction has left out of a log, here or on the leader that it was copied from. While a
/// copy is catching up, the offsets lie beyond its end.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Holes {
    /// Records below this offset may be missing, in favour of later ones that are below it too.
    pub gaps_below: Offset,
    /// Tombstones below this offset may be missing. So are all values that those below it delete.
    pub purged_below: Offset,
    /// The leader's next epochs, whose first batches the copy may never see.
    pub coming_epochs: Vec<(LeaderEpoch, Offset)>,
}

/// The offset up to which compaction must have been at work, if `batch` is the next after `end`.
pub fn compacted_until(batch: &BatchHeader, end: Offset) -> Offset {
    if batch.record_count() <= batch.last_offset_delta() {
        batch.next_offset()
    } else if batch.base_offset() > end {
        batch.base_offset()
    } else {
        Offset(0)
    }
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
            watermark: start,
            holes: Holes::default(),
            is_cut: false,
        }
    }

    /// Whether it has the shape that all code relies on, which a right checksum does not show.
    pub fn is_plausible(&self) -> bool {
        let Self { start, end, clean_until, ref holes, ref segments, .. } = *self;
        let epochs = self.epochs.iter().chain(&holes.coming_epochs).map(|epoch| epoch.1);
        let offsets = [start, end, clean_until, holes.gaps_below, holes.purged_below];
        let reach = |active: &Segment| if active.is_empty() { 1 << 30 } else { u32::MAX.into() };
        epochs.chain(offsets).all(Offset::is_plausible)
            && segments.iter().all(Segment::is_plausible)
            && segments.is_sorted_by_key(|segment| segment.base)
            && segments.last().is_some_and(|it| (0..=reach(it)).contains(&(end - it.base)))
    }

    /// Whether a checkpoint may leave the log out.
    pub fn is_blank(&self) -> bool {
        (self.end, self.generation, self.damaged_below) == (Offset(0), 0, None)
            && self.holes == Holes::default()
    }

    pub fn has_batches(&self) -> bool {
        self.segments.iter().any(|segment| !segment.is_empty())
    }

    pub fn last_epoch(&self) -> Option<LeaderEpoch> {
        self.epochs.last().map(|&(epoch, _)| epoch)
    }

    /// The epoch that has last begun at or below `offset`.
    pub fn epoch_at(&self, offset: Offset) -> Option<LeaderEpoch> {
        let begun = self.epochs.partition_point(|&(_, first)| first <= offset);
        Some(self.epochs[begun.checked_sub(1)?].0)
    }

    /// Whether a batch that the log has states its true epoch. Below the start nobody knows.
    pub fn confirms_epoch(&self, batch: &BatchHeader) -> bool {
        let last = batch.last_offset();
        last < self.start || self.epoch_at(last).is_none_or(|it| it == batch.leader_epoch())
    }

    /// Whether `batch` lies beyond the log's end. An empty log may start within its first batch.
    pub fn precedes(&self, batch: &BatchHeader) -> bool {
        let is_empty = self.start == self.end && self.active().is_empty();
        batch.base_offset() >= self.end || (is_empty && batch.next_offset() > self.end)
    }

    /// Whether `batch` can be the next, with no more missing before it than is known.
    pub fn admits(&self, batch: &BatchHeader) -> bool {
        self.precedes(batch) && compacted_until(batch, self.end) <= self.holes.gaps_below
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
        if base > self.end {
            self.holes.gaps_below = self.holes.gaps_below.max(base);
        }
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
        let end = self.end;
        self.active_mut().push_after(end, batch, config.index_interval_bytes, now_ms);
        if self.last_epoch() != Some(batch.leader_epoch()) {
            self.begin_epoch(batch.leader_epoch(), batch.base_offset());
        }
        self.holes.gaps_below = self.holes.gaps_below.max(compacted_until(batch, self.end));
        self.producers.record(batch, now_ms);
        self.end = batch.next_offset();
    }

    /// `base` is that of the epoch's first batch here.
    fn begin_epoch(&mut self, epoch: LeaderEpoch, base: Offset) {
        let holes = &mut self.holes;
        let has_begun =
            |&(coming, first): &(_, _)| first < base || (coming, first) == (epoch, base);
        let begun = holes.coming_epochs.partition_point(|it| it.0 <= epoch && has_begun(it));
        self.epochs.extend(holes.coming_epochs.drain(..begun));
        if self.epochs.last().is_none_or(|it| it.0 != epoch) {
            // Too late a start would let a follower keep batches that diverge.
            self.epochs.push((epoch, base.min(self.end)));
            // The log does not go on as the one that it was being copied from.
            holes.coming_epochs.clear();
            holes.gaps_below = holes.gaps_below.min(base);
            holes.purged_below = holes.purged_below.min(base);
        }
    }

    /// Forgets the epochs and the producers' batches from `end` on.
    pub fn forget_from(&mut self, end: Offset) {
        self.epochs.retain(|&(_, first)| first < end);
        self.producers.forget_from(end);
    }
}
