//! Reads the summaries in a checkpoint of format 1, which only single nodes wrote.

use serde::Deserialize;

use super::index::Index;
use super::producers::{KnownProducers, Producers};
use super::segment::{SavedIndex, Segment};
use super::summary::{Holes, Summary};
use crate::ids::{LeaderEpoch, Offset, PartitionId};

#[derive(Deserialize)]
struct OldSummary {
    id: PartitionId,
    generation: u32,
    start: Offset,
    end: Offset,
    segments: Vec<Segment>,
    epochs: Vec<(LeaderEpoch, Offset)>,
    producers: KnownProducers,
    clean_until: Offset,
    tombstones_due_ms: Option<i64>,
    damaged_below: Option<Offset>,
}

/// The first summary in `bytes`, and what follows it.
pub fn take_summary(bytes: &[u8]) -> Option<(Summary, &[u8])> {
    let (mut old, rest): (OldSummary, _) = postcard::take_from_bytes(bytes).ok()?;
    let rewritten = old.segments.iter().rposition(|segment| segment.has_gaps);
    let rewritten_until =
        rewritten.map(|last| old.segments.get(last + 1).map_or(old.end, |next| next.base));
    let holes = rewritten_until.map_or_else(Holes::default, |until| Holes {
        gaps_below: until.max(old.clean_until),
        purged_below: old.clean_until,
        coming_epochs: Vec::new(),
    });
    // Those indexes lack the entries that vouch for the batches after a gap.
    for segment in old.segments.iter_mut().filter(|segment| segment.has_gaps) {
        (segment.saved, segment.recent) = (SavedIndex::LOST, Index::new(segment.base));
    }
    let summary = Summary {
        id: old.id,
        generation: old.generation,
        start: old.start,
        end: old.end,
        segments: old.segments,
        epochs: old.epochs,
        producers: Producers::with_unknown_past(old.producers),
        clean_until: old.clean_until,
        tombstones_due_ms: old.tombstones_due_ms,
        damaged_below: old.damaged_below,
        // All that recovery finds is committed. Its checkpoint lowers this to the log's end.
        watermark: Offset(i64::MAX),
        holes,
        is_cut: false,
    };
    Some((summary, rest))
}
