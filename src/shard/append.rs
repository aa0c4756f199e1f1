//! Appends one request's batches to this shard's partitions, and answers when all are committed.

use std::cell::RefCell;
use std::rc::Rc;

use bytes::Bytes;
use kafka_protocol::ResponseError;
use tokio::sync::oneshot;

use super::Shard;
use super::partition::{CommitObserver, CommitWaiter};
use crate::ids::{Offset, PartitionId};
use crate::refusal::Refusal;
use crate::runtime::Runtime;
use crate::storage::{AppendError, SequenceError};

/// A validated batch. `tag` comes back with its outcome.
pub struct Append<T> {
    pub partition: PartitionId,
    pub batch: Bytes,
    pub tag: T,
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
    pub fn append<T: 'static>(&self, appends: Vec<Append<T>>, reply: oneshot::Sender<Outcomes<T>>) {
        let outcomes = RefCell::new(Vec::with_capacity(appends.len()));
        let pending = Rc::new(Pending { outcomes, reply: Some(reply) });
        let now_ms = self.runtime.wall_clock_ms();
        for (ticket, Append { partition, batch, tag }) in appends.into_iter().enumerate() {
            let outcome = self.partition(partition).map_err(unavailable).and_then(|partition| {
                let (log, bytes) = (&partition.log, batch.len());
                let epoch = partition.leader_epoch.get();
                let appended = (partition.store.append(log, batch, epoch, now_ms))
                    .map_err(|cause| self.refusal(cause, log.id()))?;
                let (end, observer) = (appended.end, pending.clone());
                partition.await_commit(CommitWaiter { end, bytes, observer, ticket });
                let (base, max_timestamp) = (appended.base, appended.max_timestamp);
                Ok(Stored { base, max_timestamp, log_start: log.start_offset() })
            });
            pending.outcomes.borrow_mut().push((tag, outcome));
        }
    }

    fn refusal(&self, cause: AppendError, partition: PartitionId) -> Refusal {
        let AppendError::Sequence(sequence) = &cause else {
            return unavailable(ResponseError::KafkaStorageError);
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
        _ => Refusal::new(error, "This broker does not lead the partition."),
    }
}
