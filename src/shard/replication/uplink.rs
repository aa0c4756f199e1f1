//! The connection on which a shard's followers are fed by one shard of their leader's broker.

use std::cell::{Cell, RefCell};
use std::convert::Infallible;
use std::rc::Rc;

use futures_lite::FutureExt;

use super::Role;
use crate::ids::{BrokerId, Offset};
use crate::peer::{Channel, Copied, Lead, Message, PeerError, Progress, Stance};
use crate::replication::{Follower, Trust, agreement, is_ahead};
use crate::runtime::{Runtime, Signal};
use crate::shard::Shard;
use crate::shard::partition::Partition;
use crate::storage::{CopyError, Room};

pub struct Uplink {
    leader: BrokerId,
    is_open: Cell<bool>,
    /// One flush ends for many partitions, and they all report in one frame.
    reports: RefCell<Vec<Progress>>,
    wake: Signal,
}

impl Uplink {
    pub fn report(&self, progress: Progress) {
        if self.is_open.get() {
            self.reports.borrow_mut().push(progress);
            self.wake.raise();
        }
    }

    async fn send<R: Runtime>(&self, channel: &Channel<R>) -> Result<Infallible, PeerError> {
        loop {
            self.wake.raised().await;
            channel.send(Message::Progress(self.reports.take()));
        }
    }
}

impl<R: Runtime> Shard<R> {
    /// Follows the leaders at the other end of `channel`, until that fails.
    pub(in crate::shard) async fn serve_uplink(self: &Rc<Self>, channel: Channel<R>) -> PeerError {
        let uplink = Rc::new(Uplink {
            leader: channel.peer().id,
            is_open: Cell::new(true),
            reports: RefCell::default(),
            wake: Signal::default(),
        });
        let receive = async {
            loop {
                match channel.receive().await? {
                    Message::Lead(leads) => {
                        leads.into_iter().for_each(|it| self.on_lead(&uplink, it))
                    }
                    Message::Copy(copies) => copies.into_iter().for_each(|it| self.on_copy(it)),
                    _ => {}
                }
                self.runtime.yield_if_due().await;
            }
        };
        let Err(error) = uplink.send(&channel).or(receive).await;
        uplink.is_open.set(false);
        error
    }

    fn on_lead(self: &Rc<Self>, uplink: &Rc<Uplink>, lead: Lead) {
        let accepts = |partition: &Rc<Partition<R>>| {
            let replica = &partition.replica;
            replica.leadership.get() == (uplink.leader, lead.epoch)
                && lead.round > replica.round.get()
                && !matches!(*replica.role.borrow(), Role::Aligning)
                && partition.log.is_writable()
        };
        let Some(partition) = self.partition(lead.partition).ok().filter(accepts) else {
            return uplink.report(Follower::answer(&lead, Stance::Lost));
        };
        partition.replica.round.set(lead.round);
        let own = partition.log.outline();
        if lead.is_inquiry {
            // It could not lead the other past the damage, and would hand back.
            let is_stuck = lead.outline.end >= partition.high_watermark()
                && partition.log.damage().iter().any(|it| it.start == lead.outline.end);
            let is_ahead = is_ahead(&own, &lead.outline) && !is_stuck;
            let stance = if is_ahead { Stance::Ahead } else { Stance::NotAhead };
            return uplink.report(Follower::answer(&lead, stance));
        }
        if partition.room() == Room::Nothing {
            return uplink.report(Follower::decline(&lead));
        }
        let agreed = agreement(&own, &lead.outline);
        if !partition.store.needs_alignment(&partition.log, agreed, &lead.outline) {
            return partition.follow(uplink, &lead);
        }
        partition.replica.role.replace(Role::Aligning);
        let (shard, uplink) = (self.clone(), uplink.clone());
        self.runtime.spawn(async move { shard.align(&partition, &uplink, &lead, agreed).await });
    }

    async fn align(
        self: &Rc<Self>,
        partition: &Rc<Partition<R>>,
        uplink: &Rc<Uplink>,
        lead: &Lead,
        agreed: Offset,
    ) {
        let (log, watermark) = (&partition.log, partition.high_watermark());
        // The leader knows no epochs from before its start, so nothing there counts as agreed.
        if agreed.max(lead.outline.start) < watermark {
            tracing::warn!(
                "{}: broker {} leads without the committed records from offset {agreed} to \
                 {watermark}, as after an unclean election; they are dropped here too",
                self.partition_name(log.id()),
                uplink.leader,
            );
        }
        partition.confine_watermark(Offset(0), agreed);
        let aligned = partition.store.align(log, agreed, &lead.outline).await;
        partition.confine_watermark(log.start_offset(), log.flushed_offset());
        partition.replica.role.replace(Role::Idle);
        if aligned.is_ok() && partition.replica.leadership.get() == (uplink.leader, lead.epoch) {
            return partition.follow(uplink, lead);
        }
        uplink.report(Follower::answer(lead, Stance::Lost));
        self.latest_image()
            .topic_by_id(log.id().topic)
            .inspect(|topic| self.assign(partition, topic));
    }

    fn on_copy(&self, mut copy: Copied) {
        let Ok(partition) = self.partition(copy.partition) else { return };
        let (store, log) = (&partition.store, &partition.log);
        let accepted = partition.following(|follower, _| {
            follower
                .is_in_round_of(&copy)
                .then(|| (follower.accept(&copy), follower.begin_deletion(copy.deleted_below)))
        });
        let Some((follows, deletes)) = accepted.flatten() else { return };
        if partition.room() < Room::ForCopies && copy.batches.iter().any(|it| !it.is_empty()) {
            partition.following(|follower, _| follower.set_full(true));
            return partition.step_down();
        }
        let append = |batches| store.append_copy(log, batches, copy.origin);
        match follows.then(|| copy.batches.pop().map_or(Ok(()), append)) {
            Some(Ok(())) => {}
            Some(Err(CopyError::Corrupt)) => {
                let (name, from) = (self.partition_name(copy.partition), copy.from);
                tracing::warn!("{name}: the leader's batches from offset {from} came damaged");
                return partition.step_down();
            }
            _ => return partition.step_down(),
        }
        partition.advance_as_follower();
        store.follow_start(log, copy.log_start.min(partition.high_watermark()));
        if deletes {
            let below = copy.deleted_below;
            self.runtime.spawn(async move {
                if partition.store.delete_records(&partition.log, below).await.is_ok() {
                    partition.following(|follower, _| follower.on_deleted(below));
                    partition.advance_as_follower();
                }
            });
        }
    }
}

impl<R: Runtime> Partition<R> {
    fn follow(&self, uplink: &Rc<Uplink>, lead: &Lead) {
        if self.room() < Room::ForCopies && self.log.end_offset() < lead.outline.end {
            // Only the leader applies retention, so its start is what makes room here.
            let start = lead.outline.start.min(self.log.flushed_offset());
            self.raise_watermark(start);
            self.store.follow_start(&self.log, start);
            return uplink.report(Follower::decline(lead));
        }
        let follower = Follower::new(lead, self.log.end_offset());
        self.replica.role.replace(Role::Following(follower, uplink.clone()));
        self.advance_as_follower();
    }

    pub(super) fn advance_as_follower(&self) {
        let Some(committed) = self.following(|follower, uplink| {
            let flushed = self.log.flushed_offset();
            follower.set_full(self.room() < Room::ForAll);
            follower.news(flushed, self.log.end_offset()).inspect(|news| uplink.report(*news));
            if follower.is_whole() {
                self.replica.trust.set(Trust::Whole);
            }
            follower.committed(flushed)
        }) else {
            return;
        };
        if !self.log.is_writable() {
            self.step_down();
        } else if committed > self.high_watermark() {
            self.raise_watermark(committed);
            self.store.watermark_moved();
        }
    }

    fn following<T>(&self, act: impl FnOnce(&mut Follower, &Uplink) -> T) -> Option<T> {
        match &mut *self.replica.role.borrow_mut() {
            Role::Following(follower, uplink) => Some(act(follower, uplink)),
            _ => None,
        }
    }
}
