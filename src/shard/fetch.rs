//! Reads one fetch's share of this shard's partitions, and has them watched for more.

use std::rc::Rc;
use std::sync::Arc;

use futures_util::future::join_all;
use kafka_protocol::ResponseError;
use tokio::sync::oneshot;

use super::Shard;
use super::bell::Bell;
use super::partition::Partition;
use crate::ids::{LeaderEpoch, Offset, PartitionId};
use crate::runtime::Runtime;
use crate::storage::{Reading, Records};

pub struct FetchTarget {
    pub partition: PartitionId,
    pub leader_epoch: Option<LeaderEpoch>,
    pub offset: Offset,
    pub max_bytes: usize,
    /// The partition's place in its fetch.
    pub place: usize,
    pub is_watched: bool,
}

#[derive(Clone, Copy)]
pub struct FetchLimits {
    pub max_bytes: usize,
    /// With less than this, the fetch will wait.
    pub min_bytes: usize,
    /// Whether a later fetch may skip the partitions that have had nothing, until they change.
    pub is_session: bool,
}

#[derive(Clone)]
pub struct Fetched {
    pub error: Option<ResponseError>,
    pub high_watermark: Offset,
    pub log_start: Offset,
    pub records: Records,
    /// What counts towards the fetch's `min_bytes`.
    pub available_bytes: usize,
    /// Whether this read has had the bell watch it.
    pub is_now_watched: bool,
}

impl Fetched {
    /// A partition with more than fits counts as full, since waiting would bring it nothing.
    fn fill(&mut self, reading: Reading, max_bytes: usize) {
        let cut_short = reading.next < self.high_watermark;
        self.available_bytes = reading.records.bytes().max(if cut_short { max_bytes } else { 0 });
        self.records = reading.records;
    }

    fn empty(high_watermark: Offset, log_start: Offset) -> Self {
        Self {
            error: None,
            high_watermark,
            log_start,
            records: Records::default(),
            available_bytes: 0,
            is_now_watched: false,
        }
    }

    pub fn failed(error: ResponseError) -> Self {
        Self { error: Some(error), ..Self::empty(Offset(-1), Offset(-1)) }
    }
}

impl<R: Runtime> Shard<R> {
    /// Answers with each target's result. The limits hold as though the fetch had no other shard, so
    /// the caller trims the sum. If there is too little, `bell` hears of what follows.
    pub fn fetch(
        &self,
        targets: Vec<FetchTarget>,
        limits: FetchLimits,
        bell: Arc<Bell>,
        reply: oneshot::Sender<Vec<Fetched>>,
    ) {
        let mut results = Vec::with_capacity(targets.len());
        let mut from_disk = Vec::new();
        let mut unwatched = Vec::new();
        // What is in hand, and what that becomes at most once the disk has been read.
        let (mut ready_bytes, mut claimed_bytes) = (0, 0);
        for target in &targets {
            let partition = match self.fetchable(target) {
                Ok(partition) => partition,
                Err(error) => {
                    results.push(Fetched::failed(error));
                    continue;
                }
            };
            let (store, log) = (&partition.store, &partition.log);
            let high_watermark = partition.high_watermark();
            let mut result = Fetched::empty(high_watermark, log.start_offset());
            let room = target.max_bytes.min(limits.max_bytes.saturating_sub(claimed_bytes));
            let mut reading = Reading::new(target.offset, high_watermark, room, claimed_bytes == 0);
            store.read_memory(log, &mut reading);
            if reading.is_done() {
                result.fill(reading, target.max_bytes);
                ready_bytes += result.available_bytes;
                claimed_bytes += result.records.bytes();
            } else {
                claimed_bytes += room.min(store.bytes_from_at_most(log, target.offset)).max(1);
                from_disk.push((results.len(), partition.clone(), reading));
            }
            unwatched.extend((!target.is_watched).then_some((results.len(), partition)));
            results.push(result);
        }
        for (index, partition) in unwatched {
            let (target, result) = (&targets[index], &mut results[index]);
            let is_idle = target.offset >= result.high_watermark;
            if ready_bytes < limits.min_bytes || (limits.is_session && is_idle) {
                partition.watch(&bell, target.place);
                result.is_now_watched = true;
            }
        }
        if from_disk.is_empty() {
            return drop(reply.send(results));
        }
        self.runtime.spawn(async move {
            let reads = from_disk.into_iter().map(async |(index, partition, mut reading)| {
                let outcome = partition.store.read(&partition.log, &mut reading).await;
                (index, outcome.map(|()| reading).map_err(|it| partition.read_error(it)))
            });
            for (index, outcome) in join_all(reads).await {
                match outcome {
                    Ok(reading) => results[index].fill(reading, targets[index].max_bytes),
                    Err(error) => {
                        let is_now_watched = results[index].is_now_watched;
                        results[index] = Fetched { is_now_watched, ..Fetched::failed(error) };
                    }
                }
            }
            let _ = reply.send(results);
        });
    }

    fn fetchable(&self, target: &FetchTarget) -> Result<Rc<Partition<R>>, ResponseError> {
        let partition = self.partition(target.partition)?;
        partition.check_read(target.leader_epoch)?;
        // Every reply has the watermark, and this is the error that every client retries.
        if !partition.can_answer_at(target.offset) {
            return Err(ResponseError::NotLeaderOrFollower);
        }
        let in_range = partition.log.start_offset()..=partition.log.end_offset();
        in_range
            .contains(&target.offset)
            .then_some(partition)
            .ok_or(ResponseError::OffsetOutOfRange)
    }
}
