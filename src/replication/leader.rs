//! The leader's view of one partition's replicas, for one leader epoch: what is committed, and who
//! should join or leave the in-sync set.

use std::time::Duration;

use super::feed::{Feed, Marks};
use crate::ids::{BrokerId, BrokerRun, LeaderEpoch, Offset, PartitionId};
use crate::metadata::{BrokerIds, PartitionState, Proposal};
use crate::peer::Progress;

/// A controller that can be reached decides a proposal much sooner.
const PROPOSAL_PATIENCE: Duration = Duration::from_millis(500);

/// What a replica knows of its own log. A restart may have cost it its last write, since damage to
/// that looks like a write that never ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Trust {
    /// It lacks nothing that it has acknowledged.
    Whole,
    Restarted,
    Crashed,
}

pub struct Leader {
    pub epoch: LeaderEpoch,
    /// One for each of the other replicas.
    pub feeds: Vec<Feed>,
    /// A follower joins only once it cannot bring back the records below this.
    pub deleted_below: Offset,
    /// The topic allows unclean elections.
    pub allows_loss: bool,
    partition: PartitionId,
    /// Until it is `Whole`, the leader only inquires whether a follower is ahead.
    trust: Trust,
    /// The log's end when the epoch began. No earlier leader has committed anything beyond it.
    epoch_start: Offset,
    /// These four are as the controller has recorded them.
    version: u32,
    in_sync: BrokerIds,
    eligible: BrokerIds,
    min_in_sync: usize,
    /// It may take effect at any time until the recorded version changes, and never after.
    pending: Option<Box<Proposal>>,
    /// For how long a proposal has been pending while a follower held the watermark up.
    stuck: Duration,
}

impl Leader {
    pub fn new(
        partition: PartitionId,
        state: &PartitionState,
        log_end: Offset,
        trust: Trust,
    ) -> Self {
        let mut leader = Self {
            epoch: state.leader_epoch,
            feeds: Vec::new(),
            deleted_below: Offset(0),
            allows_loss: false,
            partition,
            trust,
            epoch_start: log_end,
            version: state.version,
            in_sync: BrokerIds::new(),
            eligible: BrokerIds::new(),
            min_in_sync: 0,
            pending: None,
            stuck: Duration::ZERO,
        };
        leader.update(state);
        leader
    }

    /// Takes a later state of the same epoch.
    pub fn update(&mut self, state: &PartitionState) {
        if state.version != self.version {
            (self.pending, self.stuck) = (None, Duration::ZERO);
        }
        (self.version, self.min_in_sync) = (state.version, state.min_in_sync.into());
        self.in_sync.clone_from(&state.in_sync);
        self.eligible.clone_from(&state.eligible);
        self.feeds.retain(|feed| state.replicas.contains(&feed.follower));
        for &id in &state.replicas {
            if id != state.leader && self.feeds.iter().all(|feed| feed.follower != id) {
                self.feeds.push(Feed::new(id));
            }
        }
    }

    pub fn is_sure(&self) -> bool {
        self.trust == Trust::Whole
    }

    /// Takes stock of an inquiry, and returns whether that has ended it. A follower that is ahead
    /// and has a claim is asked to take over instead.
    pub fn conclude_inquiry(&mut self, max_lag: Duration) -> bool {
        if self.is_sure() || self.pending.is_some() {
            return false;
        }
        let has_claim = |feed: &Feed| {
            self.in_sync.contains(&feed.follower) || self.eligible.contains(&feed.follower)
        };
        let may_lead = |feed: &&Feed| feed.may_join && has_claim(feed);
        let rivals = || self.feeds.iter().filter(may_lead);
        if let Some(feed) = rivals().find(|feed| feed.is_ahead() == Some(true)) {
            self.pending =
                Some(Box::new(Proposal { successor: Some(feed.follower), ..self.draft() }));
            return false;
        }
        // One that is in sync is waited for until it has left the set.
        let is_awaited = |feed: &Feed| match self.in_sync.contains(&feed.follower) {
            true => feed.is_ahead() != Some(false),
            false => may_lead(&feed) && feed.is_ahead().is_none() && feed.lag() <= max_lag,
        };
        // Nothing can be committed without another replica anyway, and that may have the last write.
        // Only one with a claim is sure to have it, so while there is such a one no other will do.
        let needs_a_claim = !self.allows_loss && self.feeds.iter().any(has_claim);
        let is_witness =
            |feed: &Feed| feed.is_ahead().is_some() && (!needs_a_claim || may_lead(&feed));
        let lacks_a_witness =
            self.trust == Trust::Crashed && self.is_frozen() && !self.feeds.iter().any(is_witness);
        if lacks_a_witness || self.feeds.iter().any(is_awaited) {
            return false;
        }
        self.trust = Trust::Whole;
        self.feeds.iter_mut().for_each(Feed::begin_anew);
        true
    }

    /// Asks a follower to take over that needs batches which are damaged here, if it has a claim. It
    /// then holds all that is committed, and would otherwise leave the set for the leader's fault.
    pub fn yield_to(&mut self, feed: usize) {
        let Feed { follower, may_join, .. } = self.feeds[feed];
        let has_claim = self.in_sync.contains(&follower) || self.eligible.contains(&follower);
        if has_claim && may_join && self.pending.is_none() {
            self.pending = Some(Box::new(Proposal { successor: Some(follower), ..self.draft() }));
        }
    }

    /// While too few are in sync the watermark stands still, so those that left still hold all
    /// that is committed.
    pub fn is_frozen(&self) -> bool {
        self.in_sync.len() < self.min_in_sync
    }

    /// Whether it reaches neither a follower nor a controller that would let it go on without.
    /// It has then most likely been replaced, and clients had better ask again who leads.
    pub fn is_stranded(&self) -> bool {
        self.stuck >= PROPOSAL_PATIENCE
    }

    /// How far the watermark may rise, given what the leader itself has flushed.
    pub fn committed(&self, flushed: Offset) -> Option<Offset> {
        let least =
            self.members().try_fold(flushed, |least, feed| Some(least.min(feed.flushed()?)));
        least.filter(|_| self.is_sure() && !self.is_frozen())
    }

    /// Until then, an earlier leader may have shown clients a higher watermark.
    pub fn knows_the_end(&self, watermark: Offset) -> bool {
        watermark >= self.epoch_start
    }

    /// While the watermark is frozen, a replica outside the set may yet lead.
    pub fn has_deleted_below(&self, offset: Offset) -> bool {
        !self.is_frozen() && self.members().all(|feed| feed.deleted_below() >= Some(offset))
    }

    /// Whether the watermark waits for this follower.
    pub fn waits_for(&self, follower: BrokerId) -> bool {
        let mut joiners = self.pending.iter().flat_map(|proposal| &proposal.join);
        self.in_sync.contains(&follower) || joiners.any(|run| run.id == follower)
    }

    pub fn proposal(&self) -> Option<&Proposal> {
        self.pending.as_deref()
    }

    /// `is_full` says, here and below, that the leader's own disk takes no client's records.
    pub fn on_progress(
        &mut self,
        feed: usize,
        progress: &Progress,
        watermark: Offset,
        is_full: bool,
    ) {
        if progress.epoch == self.epoch {
            self.feeds[feed].on_progress(progress);
            self.propose(watermark, Vec::new(), is_full);
        }
    }

    /// Returns whether further ticks are needed, even if nothing else happens.
    pub fn tick(
        &mut self,
        elapsed: Duration,
        max_lag: Duration,
        marks: Marks,
        log_end: Offset,
        is_full: bool,
    ) -> bool {
        let (mut laggards, mut is_busy) = (Vec::new(), false);
        for feed in &mut self.feeds {
            let is_in_sync = self.in_sync.contains(&feed.follower);
            // Outside the set, a full broker is not given the lead back.
            let lacks_room = feed.has_declined() || (feed.is_full && !is_full);
            if (feed.tick(elapsed, log_end) > max_lag || lacks_room) && is_in_sync {
                laggards.push(feed.follower);
            }
            is_busy |= (is_in_sync || feed.is_connected()) && !feed.come_to_rest(marks, log_end);
        }
        let is_stuck = self.pending.is_some() && !laggards.is_empty();
        self.stuck = if is_stuck { self.stuck + elapsed } else { Duration::ZERO };
        if is_full {
            self.seek_relief(log_end);
        }
        self.propose(marks.watermark, laggards, is_full);
        is_busy
            || self.pending.is_some()
            || (!self.is_sure() && self.feeds.iter().any(|it| it.may_join))
    }

    /// Has a full leader hand over to a follower in sync that has room, and all of the log.
    fn seek_relief(&mut self, log_end: Offset) {
        if !self.is_sure() || self.pending.is_some() {
            return;
        }
        let is_able =
            |feed: &&Feed| feed.may_join && !feed.is_full && feed.flushed() >= Some(log_end);
        let successor = self.members().find(is_able).map(|feed| feed.follower);
        if successor.is_some() {
            self.pending = Some(Box::new(Proposal { successor, ..self.draft() }));
        }
    }

    fn propose(&mut self, watermark: Offset, leave: Vec<BrokerId>, is_full: bool) {
        if self.pending.is_some() {
            return;
        }
        // An earlier leader may have committed all that lies before the epoch's start.
        let threshold = watermark.max(self.epoch_start);
        let outside = self.feeds.iter_mut().filter(|feed| !self.in_sync.contains(&feed.follower));
        let outside = outside.filter(|feed| !feed.is_full || is_full);
        let outside = outside.filter(|feed| feed.deleted_below() >= Some(self.deleted_below));
        let join: Vec<BrokerRun> = outside.filter_map(|feed| feed.joins_at(threshold)).collect();
        if !join.is_empty() || !leave.is_empty() {
            self.pending = Some(Box::new(Proposal { join, leave, ..self.draft() }));
        }
    }

    fn draft(&self) -> Proposal {
        let (partition, version) = (self.partition, self.version);
        Proposal { partition, version, join: Vec::new(), leave: Vec::new(), successor: None }
    }

    fn members(&self) -> impl Iterator<Item = &Feed> {
        self.feeds.iter().filter(|feed| self.waits_for(feed.follower))
    }
}
