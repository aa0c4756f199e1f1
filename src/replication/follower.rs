//! A follower's side of one round, and how it finds where its log departs from the leader's.

use crate::ids::{LeaderEpoch, Offset, PartitionId};
use crate::peer::{Copied, Progress};
use crate::storage::Outline;

/// The offset below which two logs hold the same. Each epoch had one leader, so logs that both
/// have an epoch agree up to where the first of them leaves it.
pub fn agreement(own: &Outline, leader: &Outline) -> Offset {
    let end_of = |log: &Outline, index: usize| log.epochs.get(index + 1).map_or(log.end, |it| it.1);
    let shared = own.epochs.iter().enumerate().rev().find_map(|(ours, (epoch, _))| {
        let theirs = leader.epochs.binary_search_by_key(epoch, |it| it.0).ok()?;
        Some(end_of(own, ours).min(end_of(leader, theirs)))
    });
    shared.unwrap_or(own.start).min(own.end)
}

pub struct Follower {
    /// What the leader was last told.
    told: Progress,
    has_answered: bool,
    /// Where the next copy begins. It is past the log's end if compaction left nothing between.
    next: Offset,
    /// The leader's, which may be beyond what is flushed here.
    watermark: Offset,
    deleting_below: Offset,
    deleted_below: Offset,
}

impl Follower {
    /// `log_end` is that of a log that is aligned with the leader's.
    pub fn new(partition: PartitionId, epoch: LeaderEpoch, round: u32, log_end: Offset) -> Self {
        Self {
            told: Progress { in_step: true, ..Self::refusal(partition, epoch, round) },
            has_answered: false,
            next: log_end,
            watermark: Offset(0),
            deleting_below: Offset(0),
            deleted_below: Offset(0),
        }
    }

    /// Tells the leader to begin another round.
    pub fn refusal(partition: PartitionId, epoch: LeaderEpoch, round: u32) -> Progress {
        let (flushed, deleted_below) = (Offset(0), Offset(0));
        Progress { partition, epoch, round, in_step: false, flushed, deleted_below }
    }

    pub fn farewell(self) -> Progress {
        Progress { in_step: false, ..self.told }
    }

    pub fn is_in_round_of(&self, copy: &Copied) -> bool {
        (copy.epoch, copy.round) == (self.told.epoch, self.told.round)
    }

    /// Accounts for a copy of this round, unless it is not the one that must come next.
    pub fn accept(&mut self, copy: &Copied) -> bool {
        let follows = copy.from == self.next;
        if follows {
            (self.next, self.watermark) = (copy.until, copy.watermark);
        }
        follows
    }

    pub fn committed(&self, flushed: Offset) -> Offset {
        self.watermark.min(flushed)
    }

    /// Whether a deletion of the records below `offset` is yet to be begun.
    pub fn begin_deletion(&mut self, offset: Offset) -> bool {
        let is_new = offset > self.deleting_below;
        self.deleting_below = self.deleting_below.max(offset);
        is_new
    }

    pub fn on_deleted(&mut self, offset: Offset) {
        self.deleted_below = self.deleted_below.max(offset);
    }

    /// What the leader has not heard yet. The first answer says where copies are to begin, so it
    /// waits until the whole log is flushed.
    pub fn news(&mut self, flushed: Offset, log_end: Offset) -> Option<Progress> {
        let flushed = match flushed == log_end {
            true => self.next,
            false if self.has_answered => flushed.max(self.told.flushed),
            false => return None,
        };
        let is_first = !std::mem::replace(&mut self.has_answered, true);
        let now = (flushed, self.deleted_below);
        (is_first || now != (self.told.flushed, self.told.deleted_below)).then(|| {
            (self.told.flushed, self.told.deleted_below) = now;
            self.told
        })
    }
}
