//! Notices a connection that keeps to one shard, where it would save two hops a request.

use std::cell::Cell;

use crate::ids::ShardId;

const FIRST_STREAK: u32 = 4;

pub struct Affinity {
    target: Cell<Option<ShardId>>,
    streak: Cell<u32>,
    /// Grows with each move, so that a client that changes partitions soon stays where it is.
    streak_to_move: Cell<u32>,
}

impl Default for Affinity {
    fn default() -> Self {
        Self {
            target: Cell::new(None),
            streak: Cell::new(0),
            streak_to_move: Cell::new(FIRST_STREAK),
        }
    }
}

impl Affinity {
    /// Records the shard that had all of a request's partitions, if one did.
    pub fn note(&self, only_shard: Option<ShardId>) {
        let same = self.target.replace(only_shard) == only_shard;
        self.streak.set(if same { self.streak.get().saturating_add(1) } else { 1 });
    }

    /// Where the connection should move from `here`, if anywhere. The move is taken as made.
    pub fn take_move(&self, here: ShardId) -> Option<ShardId> {
        let due = self.streak.get() >= self.streak_to_move.get();
        let target = self.target.get().filter(|&target| due && target != here)?;
        self.streak_to_move.update(|streak| streak.saturating_mul(4));
        Some(target)
    }
}
