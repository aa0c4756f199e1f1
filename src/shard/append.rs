//! Appends one request's batches to this shard's partitions, and answers when all are durable.

use std::cell::RefCell;
use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;
use kafka_protocol::ResponseError;
use tokio::sync::oneshot;

use super::Shard;
use super::partition::{CommitObserver, CommitWaiter, Partition};
use crate::ids::{Offset, PartitionId};
use crate::refusal::Refusal;
use crate::runtime::Runtime;
use crate::storage::{AppendError, Appended, Room, SequenceError};

const DISK_IS_FULL: &str = "The broker's disk is full. It takes records again once there is room.";

/// A validated batch. `tag` comes back with its outcome.
pub struct Append<T> {
    pub partition: PartitionId,
    pub batch: Bytes,
    pub tag: T,
}

/// When an append is answered.
#[derive(Clone, Copy)]
pub enum Acknowledgement {
    /// Once this broker has flushed it.
    Flushed,
    /// Once every replica in sync has, or with an error after the timeout.
    Committed { timeout: Duration },
}

pub struct Stored {
    pub base: Offset,
    pub max_timestamp: i64,
    pub log_start: Offset,
}

type Outcomes<T> = Vec<(T, Result<Stored, Refusal>)>;

/// Sends the outcomes when the last waiter lets go of it.
struct Pending<T> {
    outcomes: RefCell<Outcomes<T>>,
    reply: Option<oneshot::Sender<Outcomes<T>>>,
}

impl<T> CommitObserver for Pending<T> {
    fn failed(&self, ticket: usize, error: ResponseError) {
        self.outcomes.borrow_mut()[ticket].1 = Err(unavailable(error));
    }
}

impl<T> Drop for Pending<T> {
    fn drop(&mut self) {
        if let Some(reply) = self.reply.take() {
            let _ = reply.send(self.outcomes.take());
        }
    }
}

impl<R: Runtime> Shard<R> {
    pub fn append<T: Copy + 'static>(
        &self,
        mut appends: Vec<Append<T>>,
        acknowledgement: Acknowledgement,
        reply: oneshot::Sender<Outcomes<T>>,
    ) {
        let outcomes = RefCell::new(Vec::with_capacity(appends.len()));
        let pending = Rc::new(Pending { outcomes, reply: Some(reply) });
        let now_ms = self.runtime.wall_clock_ms();
        let deadline = match acknowledgement {
            Acknowledgement::Flushed => None,
            Acknowledgement::Committed { timeout } => Some(self.agenda.after(timeout)),
        };
        for (ticket, Append { partition, batch, tag }) in appends.iter_mut().enumerate() {
            let bytes = batch.len();
            let appended = self.append_one(*partition, batch, deadline.is_some(), now_ms);
            let stored = appended.as_ref().map_err(Refusal::clone).map(|(partition, appended)| {
                let Appended { base, max_timestamp, .. } = *appended;
                Stored { base, max_timestamp, log_start: partition.log.start_offset() }
            });
            // It may fail as soon as it waits, so its outcome has a place before that.
            pending.outcomes.borrow_mut().push((*tag, stored));
            let Ok((partition, Appended { end, .. })) = appended else { continue };
            let waiter = CommitWaiter { end, bytes, observer: pending.clone(), ticket };
            match deadline {
                Some(deadline) => partition.await_commit(waiter, deadline),
                None => partition.await_flush(waiter),
            }
        }
    }

    fn append_one(
        &self,
        id: PartitionId,
        batch: &mut Bytes,
        awaits_followers: bool,
        now_ms: i64,
    ) -> Result<(Rc<Partition<R>>, Appended), Refusal> {
        let partition = self.partition(id).map_err(unavailable)?;
        let epoch = partition.leads_in().filter(|_| !awaits_followers || !partition.is_stranded());
        let epoch = epoch.ok_or_else(|| unavailable(ResponseError::NotLeaderOrFollower))?;
        if partition.room() < Room::ForAll && partition.log.is_writable() {
            return Err(Refusal::new(ResponseError::KafkaStorageError, DISK_IS_FULL));
        }
        let appended = partition.append(batch, epoch, now_ms).map_err(|it| self.refusal(it, id))?;
        Ok((partition, appended))
    }

    fn refusal(&self, cause: AppendError, partition: PartitionId) -> Refusal {
        let AppendError::Sequence(sequence) = &cause else {
            return Refusal::new(ResponseError::KafkaStorageError, cause.to_string());
        };
        let reuses_name =
            self.image().topic_by_id(partition.topic).is_some_and(|it| it.reuses_name);
        let error = match sequence {
            SequenceError::StaleEpoch { .. } => ResponseError::InvalidProducerEpoch,
            // A producer of the earlier topic starts afresh on this error, and dies of the other.
            SequenceError::NotFirst { .. } if reuses_name => ResponseError::UnknownProducerId,
            _ => ResponseError::OutOfOrderSequenceNumber,
        };
        Refusal::new(error, cause.to_string())
    }
}

fn unavailable(error: ResponseError) -> Refusal {
    match error {
        ResponseError::UnknownTopicOrPartition => Refusal::unknown_topic(),
        ResponseError::KafkaStorageError => Refusal::new(error, AppendError::Offline.to_string()),
        ResponseError::NotEnoughReplicasAfterAppend => {
            Refusal::new(error, "Fewer replicas than min.insync.replicas are left in sync.")
        }
        ResponseError::RequestTimedOut => {
            Refusal::new(error, "A replica has not answered in time.")
        }
        _ => Refusal::new(error, "This broker does not lead the partition."),
    }
}
