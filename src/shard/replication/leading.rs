//! A partition while this broker leads it: moves its watermark, and queues it for its followers.

use std::rc::Rc;
use std::time::Duration;

use kafka_protocol::ResponseError::{
    NotEnoughReplicasAfterAppend, NotLeaderOrFollower, RequestTimedOut,
};

use super::Role;
use super::agenda::{TICK, Tick};
use super::downlink::Downlink;
use crate::ids::{LeaderEpoch, Offset};
use crate::metadata::{ClusterImage, PartitionState, Proposal, Standing, Topic};
use crate::peer::Progress;
use crate::replication::{Feed, Leader, Marks, Trust};
use crate::runtime::Runtime;
use crate::shard::Shard;
use crate::shard::partition::Partition;
use crate::storage::Room;

pub struct Leading<R: Runtime> {
    leader: Leader,
    /// One for each follower whose broker is live.
    outlets: Vec<Outlet<R>>,
}

struct Outlet<R: Runtime> {
    /// The follower's place in the leader's feeds.
    feed: usize,
    link: Rc<Downlink<R>>,
    is_queued: bool,
}

impl<R: Runtime> Leading<R> {
    pub fn new(leader: Leader) -> Self {
        Self { leader, outlets: Vec::new() }
    }

    fn outlet(&mut self, link: &Downlink<R>) -> Option<&mut Outlet<R>> {
        self.outlets.iter_mut().find(|outlet| std::ptr::eq(&*outlet.link, link))
    }
}

impl<R: Runtime> Shard<R> {
    /// Has a partition's leader, if it is here, take in a state of its epoch and the live brokers.
    pub(super) fn update_leader(
        self: &Rc<Self>,
        partition: &Partition<R>,
        topic: &Topic,
        state: &PartitionState,
        image: &ClusterImage,
    ) {
        partition.leading(|Leading { leader, outlets, .. }| {
            leader.update(state);
            leader.allows_loss = topic.config.unclean_election;
            let mut earlier = std::mem::take(outlets);
            for (index, feed) in leader.feeds.iter_mut().enumerate() {
                let broker = image.broker(feed.follower).filter(|it| it.standing != Standing::Gone);
                feed.may_join = broker.is_some_and(|broker| broker.standing == Standing::Live)
                    && !state.offline.contains(&feed.follower);
                let Some(link) = broker.map(|broker| self.downlink(broker, state.slot)) else {
                    feed.connect(None);
                    continue;
                };
                let kept = earlier.extract_if(.., |it| Rc::ptr_eq(&it.link, &link)).next();
                if kept.is_none() {
                    feed.connect(link.connected_run());
                }
                outlets.push(Outlet {
                    feed: index,
                    link,
                    is_queued: kept.is_some_and(|it| it.is_queued),
                });
            }
        });
        partition.advance_as_leader();
        partition.feed_followers();
        if partition.is_frozen() {
            partition.give_up_on_commits(Tick::NEVER, NotEnoughReplicasAfterAppend);
        }
    }

    /// Lets a restarted leader begin, if it has heard enough from its followers.
    pub(super) fn conclude_inquiry(self: &Rc<Self>, partition: &Rc<Partition<R>>) {
        let max_lag = self.config.cluster.as_ref().map_or(Duration::ZERO, |it| it.replica_max_lag);
        if partition.leading(|leading| leading.leader.conclude_inquiry(max_lag)) != Some(true) {
            return;
        }
        partition.replica.trust.set(Trust::Whole);
        partition.advance_as_leader();
        partition.feed_followers();
        if partition.is_internal.get() {
            self.follow_leadership(partition);
        }
    }
}

impl<R: Runtime> Partition<R> {
    /// The epoch in which it serves clients, if it does.
    pub fn leads_in(&self) -> Option<LeaderEpoch> {
        self.leading(|Leading { leader, .. }| leader.is_sure().then_some(leader.epoch))?
    }

    /// Whether too few replicas are in sync for anything to be committed.
    pub fn is_frozen(&self) -> bool {
        self.leading(|leading| leading.leader.is_frozen()) == Some(true)
    }

    pub fn is_stranded(&self) -> bool {
        self.leading(|leading| leading.leader.is_stranded()) == Some(true)
    }

    /// Whether the watermark is as high as any that a client may have seen.
    pub fn knows_the_end(&self) -> bool {
        self.leading(|leading| leading.leader.knows_the_end(self.high_watermark())) == Some(true)
    }

    /// Whether a reader at `offset` gets a true answer. A stranded leader's successor may have more.
    pub fn can_answer_at(&self, offset: Offset) -> bool {
        self.knows_the_end() && (offset < self.high_watermark() || !self.is_stranded())
    }

    /// Asks the followers to delete the records below `offset` durably, and says if they have.
    pub fn delete_on_followers(&self, offset: Offset) -> Option<bool> {
        self.leading(|Leading { leader, .. }| {
            leader.deleted_below = leader.deleted_below.max(offset)
        });
        self.queue_feeds(Feed::has_step);
        self.leading(|leading| leading.leader.has_deleted_below(offset))
    }

    pub(in crate::shard) fn feed_followers(&self) {
        self.queue_feeds(|feed, _, log_end| feed.is_urgent(log_end));
    }

    pub(super) fn advance_as_leader(&self) {
        let Some((committed, has_followers)) = self.leading(|Leading { leader, .. }| {
            (leader.committed(self.log.flushed_offset()), !leader.feeds.is_empty())
        }) else {
            return;
        };
        if let Some(watermark) = committed.filter(|&it| it > self.high_watermark()) {
            self.raise_watermark(watermark);
            // A sole replica finds its watermark again by itself.
            if has_followers {
                self.store.watermark_moved();
            }
        }
        if has_followers {
            self.replica.put_on_agenda();
        }
    }

    pub(super) fn on_progress(&self, link: &Downlink<R>, progress: &Progress) {
        self.leading(|leading| {
            let feed = leading.outlet(link)?.feed;
            leading.leader.on_progress(feed, progress, self.high_watermark(), self.is_full());
            Some(())
        });
        self.advance_as_leader();
        self.feed_followers();
    }

    /// Runs `act` on the feed that goes by `link`, if there is one.
    pub(super) fn with_feed<T>(
        &self,
        link: &Downlink<R>,
        act: impl FnOnce(&mut Feed, LeaderEpoch, Marks) -> T,
    ) -> Option<T> {
        self.leading(|leading| {
            let (marks, feed) = (self.marks(leading), leading.outlet(link)?.feed);
            let epoch = leading.leader.epoch;
            Some(act(&mut leading.leader.feeds[feed], epoch, marks))
        })?
    }

    /// The follower at the end of `link` needs batches that are damaged here.
    pub(super) fn yield_to(&self, link: &Downlink<R>) {
        self.leading(|leading| {
            let feed = leading.outlet(link)?.feed;
            leading.leader.yield_to(feed);
            Some(())
        });
        self.replica.put_on_agenda();
    }

    pub fn has_followers(&self) -> bool {
        self.leading(|leading| !leading.leader.feeds.is_empty()) == Some(true)
    }

    pub(super) fn leave_queue(&self, link: &Downlink<R>) {
        self.leading(|leading| leading.outlet(link).map(|outlet| outlet.is_queued = false));
    }

    /// Returns whether further ticks are needed.
    pub(super) fn tick(&self, now: Tick, max_lag: Duration) -> bool {
        let is_busy = self.leading(|leading| {
            let marks = self.marks(leading);
            leading.leader.tick(TICK, max_lag, marks, self.log.end_offset(), self.is_full())
        });
        self.queue_feeds(Feed::has_step);
        match self.is_stranded() {
            true => {
                self.give_up_on_commits(Tick::NEVER, NotLeaderOrFollower);
                self.ring(0);
            }
            false => self.give_up_on_commits(now, RequestTimedOut),
        }
        is_busy == Some(true)
    }

    pub(super) fn proposal(&self) -> Option<Proposal> {
        self.leading(|leading| leading.leader.proposal().cloned())?
    }

    fn queue_feeds(&self, is_due: impl Fn(&Feed, Marks, Offset) -> bool) {
        self.leading(|leading| {
            if leading.leader.feeds.is_empty() {
                return;
            }
            let (marks, log_end) = (self.marks(leading), self.log.end_offset());
            for Outlet { feed, link, is_queued } in &mut leading.outlets {
                let feed = &leading.leader.feeds[*feed];
                if !*is_queued && is_due(feed, marks, log_end) {
                    *is_queued = true;
                    link.queue(self.replica.partition(), leading.leader.waits_for(feed.follower));
                }
            }
            self.replica.put_on_agenda();
        });
    }

    fn is_full(&self) -> bool {
        self.room() < Room::ForAll
    }

    fn marks(&self, leading: &Leading<R>) -> Marks {
        let (watermark, log_start) = (self.high_watermark(), self.log.start_offset());
        Marks {
            watermark,
            log_start,
            deleted_below: leading.leader.deleted_below,
            purged_below: self.log.purged_below(),
        }
    }

    fn leading<T>(&self, act: impl FnOnce(&mut Leading<R>) -> T) -> Option<T> {
        match &mut *self.replica.role.borrow_mut() {
            Role::Leading(leading) => Some(act(leading)),
            _ => None,
        }
    }
}
