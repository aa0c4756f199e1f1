//! What a leader tells its followers about its log.

use crate::ids::{LeaderEpoch, Offset};

/// What a follower must know of its leader's log.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Outline {
    pub start: Offset,
    pub end: Offset,
    /// Each leader epoch that has batches there, and the offset at which it begins.
    pub epochs: Vec<(LeaderEpoch, Offset)>,
    /// A batch that begins at or below this offset may begin later than the one before it ends.
    pub gaps_below: Offset,
    /// Tombstones below this offset may be gone.
    pub purged_below: Offset,
}

/// The leader's segment that holds an offset.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Origin {
    pub base: Offset,
    pub first_append_ms: i64,
    pub last_append_ms: i64,
}
