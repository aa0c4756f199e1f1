//! A follower's side of one round, and how it finds where its log departs from the leader's.

use crate::ids::Offset;
use crate::peer::{Copied, Lead, Progress, Stance};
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

/// Whether `own` may hold committed records that `leader` lacks.
pub fn is_ahead(own: &Outline, leader: &Outline) -> bool {
    let tip = |log: &Outline| (log.epochs.last().map(|&(epoch, _)| epoch), log.end);
    // An emptied log has no epochs, and begins where others' records had been committed.
    if own.epochs.is_empty() || leader.epochs.is_empty() {
        own.end > leader.end
    } else {
        tip(own) > tip(leader)
    }
}

pub struct Follower {
    /// What the leader was last told.
    told: Progress,
    has_answered: bool,
    has_news_of_room: bool,
    /// The leader's end when the round began.
    whole_at: Offset,
    /// Where the next copy begins. It is past the log's end if compaction left nothing between.
    next: Offset,
    /// The leader's, which may be beyond what is flushed here.
    watermark: Offset,
    deleting_below: Offset,
    deleted_below: Offset,
}

impl Follower {
    /// `log_end` is that of a log that is aligned with the leader's.
    pub fn new(lead: &Lead, log_end: Offset) -> Self {
        Self {
            told: Self::answer(lead, Stance::InStep),
            whole_at: lead.outline.end,
            has_answered: false,
            has_news_of_room: false,
            next: log_end,
            watermark: Offset(0),
            deleting_below: Offset(0),
            deleted_below: Offset(0),
        }
    }

    /// An answer that names no offsets.
    pub fn answer(lead: &Lead, stance: Stance) -> Progress {
        let (&Lead { partition, epoch, round, .. }, none) = (lead, Offset(0));
        Progress {
            partition,
            epoch,
            round,
            stance,
            is_full: false,
            flushed: none,
            deleted_below: none,
        }
    }

    /// Turns a round down for lack of space.
    pub fn decline(lead: &Lead) -> Progress {
        Progress { is_full: true, ..Self::answer(lead, Stance::Lost) }
    }

    pub fn farewell(self) -> Progress {
        Progress { stance: Stance::Lost, ..self.told }
    }

    /// The leader hears of a change with the next news.
    pub fn set_full(&mut self, is_full: bool) {
        self.has_news_of_room |= std::mem::replace(&mut self.told.is_full, is_full) != is_full;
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

    /// Whether it has flushed all that was committed before this round. The rest it has
    /// acknowledged in this run, or it is not in sync.
    pub fn is_whole(&self) -> bool {
        self.has_answered && self.told.flushed >= self.whole_at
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
        let is_due = std::mem::take(&mut self.has_news_of_room) || is_first;
        (is_due || now != (self.told.flushed, self.told.deleted_below)).then(|| {
            (self.told.flushed, self.told.deleted_below) = now;
            self.told
        })
    }
}
