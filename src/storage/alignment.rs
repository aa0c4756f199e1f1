//! Makes a follower's log a prefix of its leader's: decides what of it can stay, and notes which
//! holes the leader's compaction has left in what is to come.

use std::io;
use std::rc::Rc;

use tokio::sync::oneshot;

use super::cut::offline;
use super::log::Log;
use super::outline::Outline;
use super::store::Store;
use super::summary::{Holes, Summary};
use crate::ids::{LeaderEpoch, Offset};
use crate::runtime::Runtime;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Remedy {
    Keep,
    Cut,
    StartOver,
}

impl<R: Runtime> Store<R> {
    /// Whether [`Store::align`] has anything to do.
    pub fn needs_alignment(&self, log: &Log, agreed: Offset, leader: &Outline) -> bool {
        let state = log.state.borrow();
        state.aligning
            || state.summary.remedy(agreed, leader) != Remedy::Keep
            || state.summary.holes_under(leader) != state.summary.holes
    }

    /// Durably makes the log a prefix of the leader's, given that the two agree below `agreed`.
    /// Copies go on from the log's end, which may be anywhere from the leader's start on.
    ///
    /// If there is nothing to do, earlier appends may still be on their way to the disk.
    /// Meanwhile the log takes no appends. The work goes on if the caller gives up on it.
    pub async fn align(
        self: &Rc<Self>,
        log: &Rc<Log>,
        agreed: Offset,
        leader: &Outline,
    ) -> io::Result<()> {
        while log.state.borrow().aligning {
            self.alignment_ended.notified().await;
        }
        if !self.may_reshape(log) {
            return Err(offline(log));
        }
        if !self.needs_alignment(log, agreed, leader) {
            return Ok(());
        }
        // What is to stay may be committed, so it is mended first and not cut.
        let stump = log.origin(agreed).0.base..agreed;
        if log.state.borrow().summary.remedy(agreed, leader) == Remedy::Cut
            && let Some(damaged) = log.damage().into_iter().find(|it| stump.contains(&it.start))
        {
            return Err(log.unreadable(damaged));
        }
        log.state.borrow_mut().aligning = true;
        let (done, outcome) = oneshot::channel();
        let (store, aligned, leader) = (self.clone(), log.clone(), leader.clone());
        self.runtime.spawn(async move {
            let outcome = store.apply_remedy(&aligned, agreed, &leader).await;
            aligned.state.borrow_mut().aligning = false;
            store.alignment_ended.notify_waiters();
            let _ = done.send(outcome);
        });
        outcome.await.unwrap_or_else(|_| Err(offline(log)))
    }

    async fn apply_remedy(
        self: &Rc<Self>,
        log: &Rc<Log>,
        agreed: Offset,
        leader: &Outline,
    ) -> io::Result<()> {
        let remedy = log.state.borrow().summary.remedy(agreed, leader);
        if remedy != Remedy::Keep {
            let stump = self.prepare_cut(log, (remedy == Remedy::Cut).then_some(agreed)).await?;
            let shorten = |summary: &mut Summary| {
                // A batch that holds `agreed` goes whole, so the rest may be too short to stay.
                let stays = stump.is_some_and(|stump| {
                    summary.end_with(stump);
                    summary.end > summary.start
                        && summary.remedy(summary.end, leader) == Remedy::Keep
                });
                if !stays {
                    summary.start_over(agreed.min(summary.end), leader);
                }
                summary.expect_holes(leader);
            };
            return self.cut(log, shorten).await;
        }
        log.state.borrow_mut().summary.expect_holes(leader);
        self.record(log).await
    }
}

impl Summary {
    fn remedy(&self, agreed: Offset, leader: &Outline) -> Remedy {
        let agreed = agreed.min(self.end);
        let can_stay = if self.start == self.end {
            leader.reaches(self.end)
                && (self.epochs.is_empty() || (agreed == self.end && self.began_like(leader)))
        } else {
            let missed_tombstones = leader.purged_below > agreed.max(self.holes.purged_below);
            agreed > self.start
                && agreed >= leader.start
                && !missed_tombstones
                && self.gaps_are_justified(agreed, leader)
        };
        match can_stay {
            false => Remedy::StartOver,
            true if agreed < self.end && self.start < self.end => Remedy::Cut,
            true => Remedy::Keep,
        }
    }

    /// Whether the leader has the records in whose favour earlier ones are missing here. After an
    /// unclean election it may not, and then the earlier ones count again.
    fn gaps_are_justified(&self, agreed: Offset, leader: &Outline) -> bool {
        let Holes { gaps_below, ref coming_epochs, .. } = self.holes;
        let expected =
            || epoch_before(coming_epochs, gaps_below).or(epoch_before(&self.epochs, gaps_below));
        agreed >= gaps_below
            || (agreed == self.end
                && leader.end >= gaps_below
                && epoch_before(&leader.epochs, gaps_below) == expected())
    }

    /// Whether nothing tells the records before the log's start from the leader's.
    fn began_like(&self, leader: &Outline) -> bool {
        let Some(own) = epoch_before(&self.epochs, self.start) else { return true };
        match epoch_before(&leader.epochs, self.start) {
            Some(leaders) => leaders == own,
            None => leader.epochs.first().is_none_or(|&(first, _)| first >= own),
        }
    }

    fn start_over(&mut self, agreed: Offset, leader: &Outline) {
        let start = if leader.reaches(self.start) { self.start } else { leader.start };
        let keeps_its_past = start == self.start && agreed == start && self.began_like(leader);
        let mut old = std::mem::replace(self, Self::new(self.id, start));
        if keeps_its_past {
            old.forget_from(start);
            (self.epochs, self.producers) = (old.epochs, old.producers);
        } else if start > Offset(0) {
            self.producers.excuse_below(leader.producers_below);
        }
    }

    fn expect_holes(&mut self, leader: &Outline) {
        self.holes = self.holes_under(leader);
        if self.holes.gaps_below > self.end {
            self.producers.excuse_below(leader.producers_below);
        }
    }

    /// The holes of this log once it has copied the leader's, of which it is a prefix.
    fn holes_under(&self, leader: &Outline) -> Holes {
        let (own, end) = (&self.holes, self.end);
        let mut gaps_below =
            if self.start == end { own.gaps_below.min(end) } else { own.gaps_below };
        if leader.gaps_below > end {
            gaps_below = gaps_below.max(leader.gaps_below);
        }
        // This leader may still have values that an earlier one had removed, so its word counts.
        let purged_below =
            if leader.purged_below > end { leader.purged_below } else { own.purged_below.min(end) };
        let is_coming = |&(epoch, first): &(LeaderEpoch, Offset)| {
            let is_hidden = first < end || (end < gaps_below && first <= gaps_below);
            is_hidden && self.epochs.last().is_none_or(|last| last.0 < epoch && last.1 <= first)
        };
        let coming_epochs = leader.epochs.iter().copied().filter(is_coming).collect();
        Holes { gaps_below, purged_below, coming_epochs }
    }
}

impl Outline {
    fn reaches(&self, offset: Offset) -> bool {
        (self.start..=self.end).contains(&offset)
    }
}

/// The epoch of the record before `offset`.
fn epoch_before(epochs: &[(LeaderEpoch, Offset)], offset: Offset) -> Option<LeaderEpoch> {
    let begun = epochs.partition_point(|&(_, first)| first < offset);
    Some(epochs[begun.checked_sub(1)?].0)
}
