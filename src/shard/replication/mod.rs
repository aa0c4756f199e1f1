//! Gives each of a shard's replicas the role that the metadata names, and drives its state machine.
//!
//! A leader's shard has a `downlink` to each shard on which it has followers; that shard's end of
//! the connection is an `uplink`. The `agenda` does what depends on time. `mending` and
//! `reinstating` make up for damage.

mod agenda;
mod downlink;
mod leading;
mod mending;
mod reinstating;
mod uplink;
mod worklist;

use std::cell::{Cell, RefCell};
use std::rc::{Rc, Weak};

use kafka_protocol::ResponseError::{NotLeaderOrFollower, UnknownTopicOrPartition};

pub use agenda::{Agenda, Tick};
pub use downlink::Downlinks;

use super::Shard;
use super::partition::Partition;
use crate::ids::{BrokerId, LeaderEpoch, Offset, PartitionId};
use crate::metadata::Topic;
use crate::replication::{Follower, Leader, Trust};
use crate::runtime::Runtime;
use leading::Leading;
use uplink::Uplink;

const NO_LEADERSHIP: (BrokerId, LeaderEpoch) = (BrokerId::NOBODY, LeaderEpoch(-1));

/// The part of a partition that concerns the other brokers.
pub struct Replica<R: Runtime> {
    partition: Weak<Partition<R>>,
    agenda: Rc<Agenda<R>>,
    is_on_agenda: Cell<bool>,
    /// Who leads, as far as this broker knows.
    leadership: Cell<(BrokerId, LeaderEpoch)>,
    /// The latest of that leadership. An earlier one may still arrive on a broken connection.
    round: Cell<u32>,
    trust: Cell<Trust>,
    role: RefCell<Role<R>>,
}

enum Role<R: Runtime> {
    /// Waits for a leader.
    Idle,
    /// The log is being cut back. Nothing else may change it, so no other role begins.
    Aligning,
    Following(Follower, Rc<Uplink>),
    Leading(Leading<R>),
}

/// A replica as it is at one moment.
#[derive(Clone, Debug)]
pub struct ReplicaStatus {
    pub id: PartitionId,
    pub leads_in: Option<LeaderEpoch>,
    pub generation: u32,
    pub watermark: Offset,
    pub start: Offset,
    pub flushed: Offset,
    pub end: Offset,
    pub epochs: Vec<(LeaderEpoch, Offset)>,
}

impl<R: Runtime> Replica<R> {
    pub fn new(partition: Weak<Partition<R>>, agenda: Rc<Agenda<R>>, trust: Trust) -> Self {
        Self {
            partition,
            agenda,
            is_on_agenda: Cell::new(false),
            leadership: Cell::new(NO_LEADERSHIP),
            round: Cell::new(0),
            trust: Cell::new(trust),
            role: RefCell::new(Role::Idle),
        }
    }

    fn partition(&self) -> Rc<Partition<R>> {
        self.partition.upgrade().expect("a replica is a part of its partition")
    }
}

impl<R: Runtime> Partition<R> {
    /// Acts on a flush, a new start or a failure of the log, and on a change in its room.
    pub(super) fn follow_log(&self) {
        self.advance_as_leader();
        self.advance_as_follower();
        if !self.log.is_writable() && !self.log.is_deleted() {
            self.replica.agenda.note_failure(self.log.id());
        }
    }

    pub(super) fn ask_for_mending(&self) {
        self.replica.agenda.damaged.add(self.log.id());
    }

    /// Ends the role of a partition that has been deleted.
    pub(super) fn retire(&self) {
        self.turn_away(UnknownTopicOrPartition);
        self.replica.leadership.set(NO_LEADERSHIP);
        self.step_down();
    }

    /// Ends the present role, and tells those that depend on it.
    pub(super) fn step_down(&self) {
        if matches!(*self.replica.role.borrow(), Role::Aligning) {
            return;
        }
        match self.replica.role.replace(Role::Idle) {
            Role::Following(follower, uplink) => uplink.report(follower.farewell()),
            Role::Leading(_) => self.turn_away(NotLeaderOrFollower),
            _ => {}
        }
    }
}

impl<R: Runtime> Shard<R> {
    /// Brings a partition's role in line with `topic`, which is from this shard's latest image.
    pub(super) fn assign(self: &Rc<Self>, partition: &Rc<Partition<R>>, topic: &Topic) {
        let (image, me, id) = (self.latest_image(), self.run(), partition.log.id());
        // Until the controller knows of this run, the metadata speaks of an earlier one.
        let is_known = image.broker(me.id).is_some_and(|broker| broker.run() == me);
        let Some(state) = topic.partition(id.index).filter(|_| is_known) else { return };

        partition.is_internal.set(topic.is_internal());
        partition.log.excuse_producers(state.lost_producers_below, image.next_producer_id());
        let (replica, leadership) = (&partition.replica, (state.leader, state.leader_epoch));
        if replica.leadership.replace(leadership) != leadership {
            replica.round.set(0);
            partition.step_down();
        }
        if state.leader == me.id && matches!(*replica.role.borrow(), Role::Idle) {
            let (log_end, trust) = (partition.log.end_offset(), replica.trust.get());
            let mut leader = Leader::new(id, state, log_end, trust);
            // An earlier leader may have promised this start to a client.
            leader.deleted_below = partition.log.start_offset();
            replica.role.replace(Role::Leading(Leading::new(leader)));
        }
        self.update_leader(partition, topic, state, &image);
        self.review_standing(partition, state);
        self.conclude_inquiry(partition);
        if topic.is_internal() {
            self.follow_leadership(partition);
        }
    }

    /// Whether a crash may have cost some replica its last write, and nobody has vouched for it yet.
    pub fn awaits_a_witness(&self) -> bool {
        self.partitions.borrow().values().any(|it| it.replica.trust.get() == Trust::Crashed)
    }

    pub fn replicas(&self) -> Vec<ReplicaStatus> {
        let status = |partition: &Rc<Partition<R>>| ReplicaStatus {
            id: partition.log.id(),
            leads_in: partition.leads_in(),
            generation: partition.log.generation(),
            watermark: partition.high_watermark(),
            start: partition.log.start_offset(),
            flushed: partition.log.flushed_offset(),
            end: partition.log.end_offset(),
            epochs: partition.log.outline().epochs,
        };
        self.partitions.borrow().values().map(status).collect()
    }
}
