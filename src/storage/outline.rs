//! What a leader tells its followers about its log.

use super::log::Log;
use super::segment::Segment;
use crate::ids::{LeaderEpoch, Offset, ProducerId};

/// What a follower must know of its leader's log.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Outline {
    pub start: Offset,
    pub end: Offset,
    /// Each leader epoch that has batches there, and the offset at which it begins.
    pub epochs: Vec<(LeaderEpoch, Offset)>,
    /// Compaction may have removed records and whole batches below this offset.
    pub gaps_below: Offset,
    /// Tombstones below this offset may be gone.
    pub purged_below: Offset,
    /// No producer from this id on has written there. A copy that misses batches may miss any other.
    pub producers_below: ProducerId,
}

/// The leader's segment that holds an offset.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Origin {
    pub base: Offset,
    pub first_append_ms: i64,
    pub last_append_ms: i64,
}

impl Log {
    pub fn outline(&self) -> Outline {
        let summary = &self.state.borrow().summary;
        Outline {
            start: summary.start,
            end: summary.end,
            epochs: summary.epochs.clone(),
            gaps_below: summary.holes.gaps_below.min(summary.end),
            purged_below: self.purged_below(),
            producers_below: summary.producers.seen_below(),
        }
    }

    /// As in the outline. A follower that has yet to be sent what is below it needs a new outline
    /// whenever it rises.
    pub fn purged_below(&self) -> Offset {
        let summary = &self.state.borrow().summary;
        summary.holes.purged_below.min(summary.end)
    }

    /// The segment that holds `offset`, and where it ends now.
    pub fn origin(&self, offset: Offset) -> (Origin, Offset) {
        let summary = &self.state.borrow().summary;
        let index = summary.segment_index(offset);
        let Segment { base, first_append_ms, last_append_ms, .. } = summary.segments[index];
        (Origin { base, first_append_ms, last_append_ms }, summary.segment_end(index))
    }
}
